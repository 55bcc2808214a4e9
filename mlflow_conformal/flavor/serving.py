"""The object behind ``mlflow.pyfunc``. It keeps no state between requests."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from mlflow_conformal.core.contracts import Request
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.types import Array, ColumnName, TableLike
from mlflow_conformal.flavor.repairs import SPELT_GAP, Repairs
from mlflow_conformal.flavor.replies import as_frame, reply_arrays
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.predictors.base import Predictor


class RequestError(MlflowException, ConformalError):
    """Bad input, in the form that MLflow's server turns into a 400 with our message."""


@dataclass(frozen=True)
class ServingOptions:
    """What a predictor is saved with. See `save_model`."""

    confidence: float
    threshold_column: str | None = None
    input_schema: bool | None = None
    pip_requirements: list[str] | None = None
    extra_pip_requirements: list[str] = field(default_factory=list)
    quantile_column: str | None = None

    @property
    def columns(self) -> dict[str, str]:
        """The input columns that give a param a value for each row, by the param's name."""
        named = {"thresholds": self.threshold_column, "quantiles": self.quantile_column}
        return {param: column for param, column in named.items() if column is not None}


class ServedPredictor:
    """A predictor with the options that it was saved with."""

    # Whether a reply's arrays include those that judge it later.
    recorded = False

    def __init__(self, predictor: Predictor, options: ServingOptions) -> None:
        self.predictor, self.options = predictor, options
        self.params, self.fields = predictor.params(), predictor.fields()
        self._repairs = Repairs(predictor.schema)

    def get_raw_model(self) -> Predictor:
        """The predictor, for ``PyFuncModel.get_raw_model``."""
        return self.predictor

    def predict(self, model_input: TableLike, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Answer a request."""
        X, _, reply = self.answered(model_input, params or {})
        return as_frame(self.fields, reply, X)

    def answered(
        self, model_input: TableLike, params: Mapping[str, object]
    ) -> tuple[TableLike, Request, dict[str, Array]]:
        """A request's rows and params, and the arrays of its reply."""
        try:
            request, X = self.request(params), self._repairs.rows(model_input)
            table = self._repairs.table(X)
            for name, words, rows in self._repairs.doubts(X):
                self._refuse_doubt(table.take(np.flatnonzero(rows)), name, words, request)
            return X, request, self.reply(table, request)
        except ConformalError as error:
            raise RequestError.invalid_parameter_value(str(error)) from error

    def _refuse_doubt(
        self, gaps: Table, name: ColumnName, words: list[str], request: Request
    ) -> None:
        """Raise unless these rows get one answer, whether they hold gaps or any of the words."""
        request = replace(request, seed=np.random.SeedSequence(0))
        with suppress(ConformalError):
            first, *others = (
                self.reply(gaps.with_column(name, np.full(len(gaps), cell, object)), request)
                for cell in (None, *words)
            )
            if all(np.array_equal(first[key], other[key]) for other in others for key in first):
                return
        raise ConformalError(
            f"Column {name!r} is missing in {count(len(gaps))}, or held {listing(words)}, which is "
            "a value there but which MLflow reads from CSV as missing. Send JSON, with "
            f"{SPELT_GAP!r} for a value that is really missing."
        )

    def request(self, params: Mapping[str, object]) -> Request:
        """Check a request's params. A column's values come before those that it lists."""
        request = Request.of(self.params, params, self.options.confidence)
        lists = {name: [one, *request.params[name]] for name, one in self.options.columns.items()}
        return replace(request, params={**request.params, **lists}) if lists else request

    def reply(self, table: Table, request: Request) -> dict[str, Array]:
        """The reply to checked rows and params."""
        return reply_arrays(self.predictor, self.fields, table, request, self.recorded)
