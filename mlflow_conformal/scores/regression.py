"""Scores of a numeric target, each with its inverse.

All measure how far the target lies outside a band, in a row's own unit. The band is the
prediction itself, or for CQR a pair of quantiles.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.calibration import Ranking, Rows
from mlflow_conformal.core.checks import refuse_rows
from mlflow_conformal.core.distribution import signed_error


class Location(NamedTuple):
    """What a regression score reads of each row."""

    center: Array
    unit: Any
    low: Array
    high: Array


@dataclass(frozen=True)
class RegressionScore:
    """A score for intervals.

    Attributes
    ----------
    two_sided
        The score keeps its sign, and each tail gets half of the error rate.
    relative
        The unit is the prediction, so intervals grow with it.
    """

    two_sided: bool = False
    relative: bool = False

    @property
    def table(self) -> str:
        """The name under which its calibration scores are kept."""
        return "signed" if self.two_sided else "distance"

    def locate(self, center: Array, difficulty: Any, band: Array | None) -> Location:
        """Combine the model's readings."""
        unit = difficulty
        if self.relative:
            remedy = "Use nonconformity='signed', or a model whose predictions are positive."
            refuse_rows(center <= 0, "The relative score's prediction is not positive", remedy)
            unit = difficulty * center
        if band is None:
            return Location(center, unit, center, center)
        return Location(center, unit, band[..., 0], band[..., 1])

    def __call__(self, center: Array, unit: Any, low: Array, high: Array, y: Any) -> Array:
        """The score of target ``y`` at a location."""
        if self.two_sided:
            return signed_error(center, unit, y)
        distance: Array = np.maximum(low - y, y - high) / unit
        return distance

    def ends(self, table: Ranking, location: Location, level: Any, rows: Rows) -> Array:
        """The inverse: the lowest and the highest target that conform, of shape ``(2, n)``."""
        center, unit, low, high = location
        if self.two_sided:
            lower = table.reach(center, unit, (1 - level) / 2, "lower", rows)
        else:
            lower = table.retreat(low, unit, level, rows)
        return np.array([lower, table.reach(high, unit, self.top_level(level), "upper", rows)])

    def top_level(self, level: Fraction | Array) -> Any:
        """The level of the upper threshold that a confidence level needs."""
        return (1 + level) / 2 if self.two_sided else level


def interval_score(intervals: Array, y: Array, confidence: Fraction) -> Array:
    """The width, plus 2/ε times the distance by which ``y`` is missed (Winkler 1972)."""
    lower, upper = intervals.T
    miss = np.maximum(np.maximum(lower - y, y - upper), 0)
    return np.asarray(upper - lower + 2 / float(1 - confidence) * miss)


def capped(costs: Array) -> Array:
    """An unbounded row costs as much as the worst bounded one: leaving it out would flatter."""
    return np.asarray(np.minimum(costs, costs[np.isfinite(costs)].max(initial=0)))


REGRESSION_SCORES = {
    "absolute": RegressionScore(),
    "signed": RegressionScore(two_sided=True),
    "relative": RegressionScore(two_sided=True, relative=True),
}
