"""Prophet's forecasts."""

from collections.abc import Sequence
from copy import copy

import pandas as pd

from mlflow_conformal.core.types import ColumnName, Estimator
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.runners.base import Columns, Runner


class ProphetRunner(Runner):
    """Gives Prophet's table, which is sorted by date."""

    flavor = "prophet"

    @staticmethod
    def takes(model: Estimator) -> bool:
        return type(model).__module__ == "prophet.forecaster"

    def choices(self, data: pd.DataFrame, spare: Sequence[ColumnName]) -> Sequence[Columns]:
        conditions = [one["condition_name"] for one in self.model.seasonalities.values()]
        names = ["ds", *self.model.extra_regressors, *filter(None, conditions)]
        limits = {"cap": self.model.growth == "logistic", "floor": self.model.logistic_floor}
        names += [name for name, needed in limits.items() if needed]
        return [list(dict.fromkeys(names))]

    def answer(self, table: Table, columns: Columns) -> pd.DataFrame:
        model = copy(self.model)
        if self.selection.column in (None, "yhat"):  # Its own intervals take most of its time.
            model.uncertainty_samples = 0
        return model.predict(table.data(columns))
