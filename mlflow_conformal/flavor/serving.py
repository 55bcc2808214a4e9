"""The object behind ``mlflow.pyfunc``. It keeps no state between requests."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.checks import as_finite
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.sources import Columns
from mlflow_conformal.core.table import Table
from mlflow_conformal.flavor.repairs import SPELT_GAP, Repairs
from mlflow_conformal.flavor.replies import Question, answer
from mlflow_conformal.predictors.base import ConformalPredictor


class RequestError(MlflowException, ConformalError):
    """Bad input, in the form that MLflow's server turns into a 400 with our message."""


class ServedPredictor:
    """A predictor with the options that it was saved with."""

    def __init__(self, predictor: ConformalPredictor[Any], options: dict[str, Any]) -> None:
        self.predictor = predictor
        self.options = options
        self.confidence: float = options["confidence"]
        self.threshold_column: str | None = options["threshold_column"]
        self._repairs = Repairs(predictor.schema)

    def get_raw_model(self) -> ConformalPredictor[Any]:
        """The predictor, for ``PyFuncModel.get_raw_model``."""
        return self.predictor

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Answer a request."""
        try:
            question, X = self.question(params or {}), self._repairs.rows(model_input)
            table = self._repairs.table(X)
            for name, words, rows in self._repairs.doubts(X):
                self._refuse_doubt(table.take(np.flatnonzero(rows)), name, words, question)
            reply = self._answer(table, question)
        except ConformalError as error:
            raise RequestError.invalid_parameter_value(str(error)) from error
        columns = {name: self._cells(name, values) for name, values in reply.items()}
        index = X.index if isinstance(X, pd.DataFrame | pd.Series) else None
        frame = pd.DataFrame(columns, index, copy=False)
        # Objects are quicker to encode than pandas' own text.
        frame.columns = pd.Index(list(columns), dtype=object)
        return frame

    def _refuse_doubt(self, gaps: Table, name: Any, words: list[str], question: Question) -> None:
        """Raise unless these rows get one answer, whether they hold gaps or any of the words."""
        question = replace(question, smoothing=False)
        with suppress(ConformalError):
            first, *others = (
                self._answer(gaps.with_column(name, np.full(len(gaps), cell, object)), question)
                for cell in (None, *words)
            )
            if all(np.array_equal(first[key], other[key]) for other in others for key in first):
                return
        raise ConformalError(
            f"Column {name!r} is missing in {count(len(gaps))}, or held {listing(words)}, which is "
            "a value there but which MLflow reads from CSV as missing. Send JSON, with "
            f"{SPELT_GAP!r} for a value that is really missing."
        )

    def _cells(self, name: str, values: Array) -> Any:
        """A column with one cell a row, and gaps for infinities, which strict JSON lacks."""
        finite = np.isfinite(values) if values.dtype.kind == "f" else np.True_
        if values.ndim == 1:
            return values if finite.all() else pd.arrays.FloatingArray(values.copy(), ~finite)
        classes = getattr(self.predictor, "classes_", np.zeros(0))
        cells: Iterable[Any]
        if name == "prediction_set":
            kept, ends = classes[values.nonzero()[1]].tolist(), values.sum(axis=1).cumsum().tolist()
            cells = (kept[start:end] for start, end in pairwise([0, *ends]))
        elif name == "p_values":
            keys = [str(label) for label in classes.tolist()]
            cells = (dict(zip(keys, row, strict=True)) for row in values.tolist())
        else:
            cells = (values if finite.all() else np.where(finite, values, np.array(None))).tolist()
        return np.fromiter(cells, object, len(values))

    def question(self, params: dict[str, Any]) -> Question:
        """Check a request's params."""
        return Question.of(params, self.confidence, self.predictor.task)

    def reply(self, X: Any, question: Question) -> Columns:
        """The reply to checked params."""
        return self._answer(self.predictor.schema.read(X), question)

    def _answer(self, table: Table, question: Question) -> Columns:
        own = None
        if self.threshold_column is not None:
            values = table.column(self.threshold_column) if len(table) else np.zeros(0)
            own = as_finite(values, f"Column {self.threshold_column!r}")
        return answer(self.predictor, table, question, own)
