"""Models that are a function, or columns of predictions made elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.types import ColumnName, Estimator, TableLike
from mlflow_conformal.models.base import Batch, Model


class FunctionModel(Model, kind="function_model"):
    """A function from rows to predictions or probabilities."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def call(self, batch: Batch) -> Any:
        return self.function(batch.table.data())

    def native(self) -> Estimator:
        owner = getattr(self.function, "__self__", None)  # As in ``forest.predict_proba``.
        return owner if hasattr(owner, "predict") else None

    def describe(self) -> str:
        return f"function {getattr(self.function, '__name__', type(self.function).__name__)}"

    @property
    def borrowed(self) -> Estimator:
        return self.function


class ColumnModel(Model, kind="column_model"):
    """The column that holds the prediction, or the columns of the classes' probabilities."""

    reads_features = False

    def __init__(self, names: list[ColumnName]) -> None:
        self.names = names

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        self.columns_ = self.names

    def call(self, batch: Batch) -> TableLike:
        if len(self.names) == 1:
            column = batch.table.column(self.names[0])
            # A request may spell a probability as the whole number 0 or 1.
            return column.astype(np.float64) if column.dtype.kind in "iu" else column
        columns = np.stack([batch.table.column(name) for name in self.names], axis=1)
        return (
            columns
            if batch.table.schema.columns is None
            else pd.DataFrame(columns, None, self.names)
        )

    def _names_of(self, output: TableLike) -> Sequence[ColumnName] | None:
        return self.names if all(isinstance(name, str) for name in self.names) else None

    def describe(self) -> str:
        return f"column {', '.join(map(str, self.names))}"
