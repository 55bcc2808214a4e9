"""Scores of a numeric target, each with its inverse."""

from fractions import Fraction
from typing import ClassVar, NamedTuple, Self

import numpy as np

from mlflow_conformal.core.checks import as_finite, refuse_rows
from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, Numbers
from mlflow_conformal.ranking.cross import CrossRanking
from mlflow_conformal.ranking.distribution import signed_error
from mlflow_conformal.ranking.split import Level, Placement, Ranking, shift


class Location(NamedTuple):
    """Each row's prediction, its unit of error, and its band, which may be just the prediction."""

    center: Array
    unit: Numbers
    low: Array
    high: Array

    @classmethod
    def around(cls, center: Array, unit: Numbers) -> Self:
        """One without a band."""
        return cls(center, unit, center, center)


class RegressionScore(Part):
    """The base of your own score for a regressor. It must increase with the target.

    Implement `score` and `inverse`. Each tail then gets half of the error rate.

    Examples
    --------
    >>> class LogRatio(mc.RegressionScore):
    ...     def score(self, prediction, difficulty, y):
    ...         return np.log(y / prediction) / difficulty
    ...
    ...     def inverse(self, prediction, difficulty, score):
    ...         return prediction * np.exp(score * difficulty)
    >>> predictor = mc.ConformalRegressor(mc.Column("h"), LogRatio())
    >>> _ = predictor.calibrate({"h": [10] * 19}, np.geomspace(5, 20, 19))
    >>> predictor.predict_interval({"h": [100]}).round()
    array([[ 50., 200.]])
    """

    # The name under which its calibration scores are kept.
    _ranking: ClassVar[str] = "own"
    _two_sided: ClassVar[bool] = True

    def score(self, prediction: Array, difficulty: Numbers, y: Array) -> Array:
        """Say how far above or below expectation targets are.

        Parameters
        ----------
        prediction, y : ndarray of shape (n,)
            The model's predictions, and candidate targets.
        difficulty : ndarray of shape (n,), or float
            1, unless the predictor has a difficulty.

        Returns
        -------
        ndarray of shape (n,)
            The scores.
        """
        raise NotImplementedError

    def inverse(self, prediction: Array, difficulty: Numbers, score: Array) -> Array:
        """Find the targets that have given scores.

        Parameters
        ----------
        prediction, difficulty
            As for `score`.
        score : ndarray of shape (n,)
            Finite scores.

        Returns
        -------
        ndarray of shape (n,)
            The targets.
        """
        raise NotImplementedError

    def _unit(self, prediction: Array, difficulty: Numbers) -> Numbers:
        return difficulty

    def _of(self, center: Array, unit: Numbers, low: Array, high: Array, y: Array) -> Array:
        with as_conformal_error(type(self).__name__):
            return as_finite(self.score(center, unit, y), "The score")

    def _ends(self, ranking: Ranking, at: Location, level: Level, rows: Placement) -> list[Array]:
        """The lowest and the highest target that conform."""
        if isinstance(ranking, CrossRanking):
            raise ConformalError("A score of your own needs a calibration set, or cv='oob'.")
        ends = []
        for side, tail in ("lower", (1 - level) / 2), ("upper", (1 + level) / 2):
            scores = np.full(len(at.center), ranking.threshold(tail, side, rows))  # type: ignore[arg-type]
            with as_conformal_error(type(self).__name__):
                end = self.inverse(at.center, at.unit, np.where(np.isinf(scores), 0, scores))
            rounded = shift(at.center, 1.0, end - at.center, side)  # type: ignore[arg-type]
            ends.append(np.where(np.isinf(scores), scores, rounded))
        return ends


class Absolute(RegressionScore, kind="absolute"):
    """How far the target lies outside the band, in the row's own unit."""

    _ranking, _two_sided = "distance", False

    def _of(self, center: Array, unit: Numbers, low: Array, high: Array, y: Array) -> Array:
        return np.asarray(np.maximum(low - y, y - high) / unit)

    def _ends(self, ranking: Ranking, at: Location, level: Level, rows: Placement) -> list[Array]:
        lower = ranking.mirrored_quantile(at.low, at.unit, level, rows)
        return [lower, ranking.quantile(at.high, at.unit, level, "upper", rows)]


class Signed(RegressionScore, kind="signed"):
    """The error with its sign, in the row's own unit."""

    _ranking = "signed"

    def _of(self, center: Array, unit: Numbers, low: Array, high: Array, y: Array) -> Array:
        return signed_error(center, unit, y)

    def _ends(self, ranking: Ranking, at: Location, level: Level, rows: Placement) -> list[Array]:
        lower = ranking.quantile(at.center, at.unit, (1 - level) / 2, "lower", rows)
        return [lower, ranking.quantile(at.center, at.unit, (1 + level) / 2, "upper", rows)]


class Curved(Signed, kind="curved"):
    """The target's place on its row's curve, whose knots and least slope fill the band's slot."""


class Relative(Signed, kind="relative"):
    """The signed error as a share of the prediction."""

    def _unit(self, prediction: Array, difficulty: Numbers) -> Numbers:
        remedy = "Use nonconformity='signed', or a model whose predictions are positive."
        refuse_rows(prediction <= 0, "The relative score's prediction is not positive", remedy)
        return difficulty * prediction


SCORES = {"absolute": Absolute, "signed": Signed, "relative": Relative}


def interval_score(lower: Array, upper: Array, y: Array, confidence: Fraction) -> Array:
    """The width, plus 2/ε times the distance by which ``y`` is missed (Winkler 1972)."""
    miss = np.maximum(np.maximum(lower - y, y - upper), 0)
    return np.asarray(upper - lower + 2 / float(1 - confidence) * miss)
