"""A request's params, and the columns of its reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np

from mlflow_conformal.core import limits
from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.checks import as_finite, as_level
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.sources import Columns, stack
from mlflow_conformal.core.table import Table
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.predictors.classifier import ConformalClassifier
from mlflow_conformal.predictors.views import ClassView, Draws, RegressionView

# MLflow drops unknown params without a word. These are declared so that they can be refused.
MISTAKES = {
    "alpha": "confidence, which is 1 − alpha",
    "confidence_level": "confidence",
    "quantile": "quantiles, a list",
    "threshold": "thresholds, a list",
}


@dataclass(frozen=True)
class Question:
    """The checked params of a request."""

    confidence: Fraction
    quantiles: Sequence[float] = ()
    thresholds: Sequence[float] = ()
    smoothing: bool = False

    @classmethod
    def of(cls, params: dict[str, Any], default_confidence: float, task: str) -> Self:
        """Check the params."""
        for mistake, meant in MISTAKES.items():
            if params.get(mistake) is not None:
                raise ConformalError(f"There is no param {mistake!r}. Use {meant}.")
        quantiles, thresholds = params.get("quantiles") or (), params.get("thresholds") or ()
        for name, values in [("quantiles", quantiles), ("thresholds", thresholds)]:
            if values and task != "regression":
                raise ConformalError(f"{name} are for regressors; a classifier gives sets.")
            limits.refuse_above(len(values), limits.LIST_LENGTH, name, "Ask for fewer.")
        for level in quantiles:
            as_level(level, "A quantile")
        if thresholds:
            thresholds = as_finite(thresholds, "A threshold").tolist()
        confidence = params.get("confidence")
        level = as_level(default_confidence if confidence is None else confidence)
        return cls(level, quantiles, thresholds, bool(params.get("smoothing")))

    def cells_a_row(self, predictor: ConformalPredictor[Any]) -> int:
        """The list entries in each row of the reply, at least 1."""
        classes = len(getattr(predictor, "classes_", ()))
        return max(classes + len(self.quantiles) + 2 * len(self.thresholds), 1)


def answer(
    predictor: ConformalPredictor[Any],
    table: Table,
    question: Question,
    own_thresholds: Array | None,
) -> Columns:
    """The reply as arrays. What is a list or a map in each row is a matrix here."""
    cells = len(table) * question.cells_a_row(predictor)
    limits.refuse_above(cells, limits.REPLY_CELLS, "cells in the reply", "Send fewer rows at once.")
    rng = np.random.default_rng() if question.smoothing else None
    parts = []
    for run, view in predictor.views(table):
        if isinstance(predictor, ConformalClassifier):
            part, empty = _sets(view, question, predictor)
        else:
            own = [] if own_thresholds is None else [own_thresholds[run]]
            part, empty = _intervals(view, question, own, rng)
        categories = view.categories
        part["confidence"] = np.full(len(view), float(question.confidence))
        part["category"] = np.full(len(view), None) if categories is None else categories.labels()
        part["status"] = view.status(question.confidence, empty)
        part["calibration_id"] = np.full(len(view), predictor.calibration_id, object)
        parts.append(part)
    return stack(parts)


def _intervals(
    view: RegressionView, question: Question, own: list[Array], rng: np.random.Generator | None
) -> tuple[Columns, Array]:
    distribution, (ends, empty) = view.distribution(), view.interval(question.confidence)
    tallies = [distribution.tally(t) for t in [*own, *question.thresholds]]
    tau = None if rng is None else rng.random(len(view))
    lists = {
        "quantiles": [distribution.quantile(p) for p in question.quantiles],
        "p_below": [tally.at_most(1.0 if tau is None else tau) for tally in tallies],
        "p_above": [tally.at_least(1.0 if tau is None else 1 - tau) for tally in tallies],
    }
    columns = {"prediction": view.output, "lower": ends[:, 0], "upper": ends[:, 1]}
    return columns | {k: np.array(v).reshape(len(v), len(view)).T for k, v in lists.items()}, empty


def _sets(
    view: ClassView, question: Question, predictor: ConformalClassifier
) -> tuple[Columns, Array]:
    draws = view.draw(None) if question.smoothing else Draws()
    p_values, sets = view.p_values(draws), view.sets(question.confidence, draws)
    prediction = predictor.labels_of(view.table, view.output)
    return {"prediction": prediction, "prediction_set": sets, "p_values": p_values}, sets.sum(
        axis=1
    ) == 0
