"""The object behind ``mlflow.pyfunc``. It keeps no state between requests."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.checks import as_finite
from mlflow_conformal.core.columns import GAP_WORDS
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.sources import Columns
from mlflow_conformal.flavor.replies import Question, answer
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.storage import archive


class RequestError(MlflowException, ConformalError):
    """Bad input, in the form that MLflow's server turns into a 400 with our message."""


def _lost_words(predictor: ConformalPredictor[Any]) -> dict[Any, str]:
    """By column, the text that a gap in a request stands for.

    The server reads a CSV cell such as NA as a gap. Where calibration saw one such word and no
    gaps, that word is what was sent. A category is never guessed: it stays unseen.
    """
    mondrian, words = predictor.signals.get("mondrian"), {}
    grouped = (mondrian and mondrian.source().named_columns()) or ()
    for column in predictor.schema.columns or ():
        seen = GAP_WORDS.intersection(column.fragile or ())
        if len(seen) == 1 and not column.gap and column.name not in grouped:
            [words[column.name]] = seen
    return words


class ServedPredictor:
    """A predictor with the options that it was saved with."""

    def __init__(self, predictor: ConformalPredictor[Any], options: dict[str, Any]) -> None:
        self.predictor = predictor
        self.options = options
        self.confidence: float = options["confidence"]
        self.threshold_column: str | None = options["threshold_column"]
        self._lost_words = _lost_words(predictor)
        self._coded = [
            c for c in predictor.schema.columns or () if c.coded and "<NA>" not in (c.fragile or ())
        ]

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a saved predictor."""
        served = cls(*archive.read(folder))
        served.predictor.ledger.tables  # noqa: B018 - sorts now, not in the first request
        return served

    def get_raw_model(self) -> ConformalPredictor[Any]:
        """The predictor, for ``PyFuncModel.get_raw_model``."""
        return self.predictor

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Answer a request."""
        try:
            reply = self.reply(self._repaired(model_input), self.question(params or {}))
        except ConformalError as error:
            raise RequestError.invalid_parameter_value(str(error)) from error
        columns = {name: self._cells(name, values) for name, values in reply.items()}
        frame = pd.DataFrame(columns, copy=False)
        # Objects are quicker to encode than pandas' own text.
        frame.columns = pd.Index(list(columns), dtype=object)
        return frame

    def _repaired(self, X: Any) -> Any:
        """Undo what MLflow does to text: it loses some words, and spells Arrow's gaps out."""
        if not self._lost_words and not self._coded:
            return X
        frame = self.predictor.schema.read(X).source
        repairs = {c.name: frame[c.name].astype(object).replace("<NA>", None) for c in self._coded}
        for name, word in self._lost_words.items():
            column = repairs.get(name, frame[name]).astype(object)
            repairs[name] = column.mask(column.isna(), word)
        return pd.DataFrame(dict(frame.items()) | repairs)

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
        table, own = self.predictor.schema.read(X), None
        if self.threshold_column is not None:
            values = table.column(self.threshold_column) if len(table) else np.zeros(0)
            own = as_finite(values, f"Column {self.threshold_column!r}")
        return answer(self.predictor, table, question, own)
