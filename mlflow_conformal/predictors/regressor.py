"""Intervals, p-values and predictive distributions around a regression model."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from mlflow_conformal.core.arrays import Array, Seed
from mlflow_conformal.core.checks import as_finite, as_level, as_vector, refuse_rows
from mlflow_conformal.core.distribution import Distribution, PiecewiseDistribution, signed_error
from mlflow_conformal.core.errors import ConformalError, suggestion
from mlflow_conformal.core.fingerprints import fingerprints, uniform_draws
from mlflow_conformal.core.integrals import Bounds
from mlflow_conformal.core.sources import Columns
from mlflow_conformal.predictors.answering import joined
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.predictors.views import RegressionView, View
from mlflow_conformal.scores.regression import REGRESSION_SCORES, Location, RegressionScore
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.difficulty import as_signal
from mlflow_conformal.signals.mondrian import as_categorizer
from mlflow_conformal.signals.quantiles import Band, LeafQuantiles, TreeQuantiles
from mlflow_conformal.signals.residuals import ResidualQuantiles

BANDS = {"cqr": TreeQuantiles, "cqr_leaves": LeafQuantiles, "cqr_residuals": ResidualQuantiles}


class ConformalRegressor(RegressorMixin, ConformalPredictor[RegressionView], kind="regressor"):  # type: ignore[misc]
    """A regression model with a coverage guarantee.

    Parameters
    ----------
    model
        A fitted estimator or Pipeline, a function, an MLflow model URI, or a `Column` of
        predictions. With ``cv``, an estimator to fit.
    nonconformity
        ``"absolute"``, ``"signed"``, ``"relative"``; ``"cqr"``, ``"cqr_leaves"`` or
        ``"cqr_residuals"``; or a band such as ``CQR(lower, upper)``.
    difficulty
        Scales each row's answer: ``"knn"``, ``"variance"``, ``"model"``, their classes, a
        `Column`, a function, or an object with ``apply(X)``.
    mondrian
        Categories that each get the guarantee: `Groups`, `Bins`, or a function.
    bounds
        The least and greatest possible target. Either may be None.
    weights
        Corrects for covariate shift: a `Column`, a function, or a `DensityRatio`.
    cv
        Calibrate without a calibration set: a number of folds, a splitter, or ``"oob"``.
    random_state
        The seed of every random step of calibration.

    Examples
    --------
    >>> from mlflow_conformal import Column
    >>> forecasts = {"forecast": [24, 24, 24, 22, 14, 34, 17, 14, 14]}
    >>> y = [25, 23, 27, 18, 12, 33, 19, 11, 14]
    >>> cp = ConformalRegressor(Column("forecast")).calibrate(forecasts, y)
    >>> cp.predict_interval({"forecast": [20]}, confidence=0.8).round(6)
    array([[17., 23.]])
    """

    task = "regression"

    def __init__(
        self,
        model: Any,
        nonconformity: Any = "absolute",
        difficulty: Any = None,
        mondrian: Any = None,
        bounds: tuple[float | None, float | None] | None = None,
        weights: Any = None,
        cv: Any = None,
        random_state: Seed = 0,
    ) -> None:
        self.model = model
        self.nonconformity = nonconformity
        self.difficulty = difficulty
        self.mondrian = mondrian
        self.bounds = bounds
        self.weights = weights
        self.cv = cv
        self.random_state = random_state

    def predict(self, X: Any) -> Array:
        """The model's own predictions, of shape ``(n,)``."""
        return self.outputs(X)

    def predict_interval(self, X: Any, confidence: float = 0.9) -> Array:
        """Intervals of shape ``(n, 2)``. An end is infinite if calibration rows are too few."""
        level, parts = as_level(confidence), []
        for _, view in self.views(X):
            self._warn_unbounded(view, level, view.unbounded(level))
            parts.append(view.interval(level)[0])
        return joined(parts)

    def predict_p(
        self, X: Any, y: Any, smoothing: bool = False, random_state: Seed = None
    ) -> Array:
        """The p-value of each row's ``y``. Intervals hold those above ``1 − confidence``."""
        table = self.schema.read(X)
        targets = as_finite(as_vector(y, "y", len(table)), "y")
        keys = partial(fingerprints, table, targets)
        tau = uniform_draws(random_state, keys, (1, len(table)))[0] if smoothing else None
        return joined(
            [
                v.p_values(targets[run], None if tau is None else tau[run])
                for run, v in self.views(table)
            ]
        )

    def predict_distribution(self, X: Any) -> Distribution:
        """The conformal predictive distribution of each row."""
        table = self.schema.read(X)
        runs = self.members.runs(len(table))
        if len(runs) == 1:
            return self.view(table).distribution()
        # Copies, so that later changes to the input or to this predictor do not reach the answers.
        frozen, table = self.replace(), table.take(np.arange(len(table)))
        return PiecewiseDistribution(lambda run: frozen.view(table.take(run)).distribution(), runs)

    def targets(self, y: Array) -> Array:
        values = as_finite(y, "y")
        outside = (values < self.bounds_[0]) | (values > self.bounds_[1])
        refuse_rows(
            outside, f"y is outside bounds={self.bounds}", "Correct it, or widen the bounds."
        )
        return values

    def describe_score(self) -> str:
        return self.signals["band"].describe() if "band" in self.signals else self.score_

    def _signals(self) -> dict[str, Signal]:
        self.bounds_ = _as_bounds(self.bounds)
        signals: dict[str, Signal] = {}
        spec, self.score_ = self.nonconformity, "absolute"
        if isinstance(spec, Band):
            signals["band"] = spec.fresh()
        elif isinstance(spec, str) and spec in BANDS:
            signals["band"] = BANDS[spec]()
        elif isinstance(spec, str) and spec in REGRESSION_SCORES:
            self.score_ = spec
        else:
            known = [*REGRESSION_SCORES, *BANDS]
            raise ConformalError(f"{spec!r} is no score for regression. {suggestion(spec, known)}")
        if self.difficulty is not None:
            signals["difficulty"] = as_signal(self.difficulty)
        if self.mondrian is not None:
            signals["mondrian"] = as_categorizer(self.mondrian, signals.get("difficulty"))
        return signals

    @property
    def _score(self) -> RegressionScore:
        return REGRESSION_SCORES[self.score_]

    @property
    def two_sided(self) -> bool:
        return self._score.two_sided

    @property
    def main_score(self) -> str:
        return self._score.table

    def errors_of(self, scores: Columns) -> list[Array]:
        return [scores["signed"], np.abs(scores["signed"])]

    def _locate(self, readings: dict[str, Any]) -> Location:
        return self._score.locate(
            readings["output"], readings.get("difficulty", 1.0), readings.get("band")
        )

    def _scores(self, observed: dict[str, Any]) -> Columns:
        location, y = self._locate(observed), observed["y"]
        scores = {"signed": as_finite(signed_error(location.center, location.unit, y), "The score")}
        if not self._score.two_sided:
            scores["distance"] = self._score(*location, y)
        return scores

    def _view(self, view: View, readings: dict[str, Any]) -> RegressionView:
        location = self._locate(readings)
        return RegressionView(
            **vars(view), score=self._score, location=location, bounds=self.bounds_
        )


def _as_bounds(bounds: Any) -> Bounds:
    try:
        low, high = (None, None) if bounds is None else bounds
        limits = -np.inf if low is None else float(low), np.inf if high is None else float(high)
    except (TypeError, ValueError):
        limits = np.nan, np.nan
    if not limits[0] < limits[1]:
        raise ConformalError(
            f"bounds must be (low, high) with low < high, or None; not {bounds!r}."
        )
    return limits
