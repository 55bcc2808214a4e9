"""Distributions of any shape: a rising curve takes each row's targets to scores, which are ranked.

Any such curve that was fitted without the calibration labels gives a valid predictive system
(Vovk, Petej, Toccaceli, Gammerman, Ahlberg and Carlsson 2020).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from mlflow_conformal.core.checks import per_row
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array, Numbers
from mlflow_conformal.ranking.distribution import Distribution, clip
from mlflow_conformal.ranking.split import Block, Bounds, Level, Side, Tally

# The scores at the knots, as quantiles of the standard normal. Saved models depend on them.
KNOT_SCORES = np.array([-4, -2.5, -1.9, -1.35, -0.85, -0.4, 0, 0.4, 0.85, 1.35, 1.9, 2.5, 4])
_EPSILON, _LARGEST = np.finfo(np.float64).eps, np.finfo(np.float64).max
_SIGNS = {"lower": -1, "upper": 1}
_BELOW, _ABOVE, _ALL = (-np.inf, 0.0), (0.0, np.inf), (-np.inf, np.inf)


def _nudged(values: Array, side: Side, ulps: Numbers, offset: float = 0.0) -> Array:
    """Move values past their rounding error."""
    size = np.minimum(np.abs(values), _LARGEST) + offset
    return np.asarray(values + _SIGNS[side] * ulps * _EPSILON * size)


@dataclass(frozen=True)
class Curves:
    """For each row, the targets at ``KNOT_SCORES``, and the slopes before, between and after them.

    Where knots coincide, one target has a whole range of scores, and so a probability of its own.
    """

    knots: Array
    slopes: Array

    @classmethod
    def through(cls, knots: Array, least_slope: Array) -> Self:
        """Straight lines between the knots, which go on outside with at least ``least_slope``."""
        inner = np.diff(knots) / np.diff(KNOT_SCORES)
        tails = np.maximum(inner[:, [0, -1]], least_slope[:, None])
        return cls(knots, np.column_stack([tails[:, 0], inner, tails[:, 1]]))

    def score(self, y: Numbers, side: Side) -> Array:
        """The least or the greatest score of each row's target."""
        passed = np.less if side == "lower" else np.less_equal
        piece = passed(self.knots, np.reshape(y, (-1, 1))).sum(axis=1)
        rows, knot = np.arange(len(piece)), np.maximum(piece - 1, 0)
        return np.asarray(
            KNOT_SCORES[knot] + (y - self.knots[rows, knot]) / self.slopes[rows, piece]
        )

    def score_within(self, y: Array, share: Numbers) -> Array:
        """The score that has a ``share`` of the target's own probability below it."""
        low, high = self.score(y, "lower"), self.score(y, "upper")
        return np.asarray(np.clip(ndtri((1 - share) * ndtr(low) + share * ndtr(high)), low, high))

    def target(self, scores: Array, side: Side | None = None) -> Array:
        """The targets of one score a row or of several, rounded towards ``side``."""
        scores = scores if side is None else _nudged(scores, side, 32, KNOT_SCORES[-1])
        piece = np.searchsorted(KNOT_SCORES, scores)
        rows = np.arange(len(scores)).reshape(-1, *[1] * (scores.ndim - 1))
        knot, slope = np.maximum(piece - 1, 0), self.slopes[rows, piece]
        targets: Array = self.knots[rows, knot] + (scores - KNOT_SCORES[knot]) * slope
        return targets if side is None else _nudged(targets, side, 4 * (slope > 0))


class CurvedDistribution(Distribution):
    """The distributions of ``scores``, taken to targets by ``curves`` whose knots are in bounds."""

    def __init__(self, scores: Distribution, curves: Curves, bounds: Bounds) -> None:
        self._scores, self._curves, self._bounds = scores, curves, bounds

    def __len__(self) -> int:
        return len(self._scores)

    def _tally(self, t: Numbers, tau: Numbers | None = None) -> Tally:
        targets, curves = per_row(t, "The threshold", len(self)), self._curves
        sides: tuple[Side, Side] = "lower", "upper"
        low, high = (
            _nudged(curves.score(_nudged(targets, side, 2), side), side, 16, KNOT_SCORES[-1])
            for side in sides
        )
        if tau is not None:  # Calibration drew one of a target's scores, so smoothing does too.
            drawn = curves.score_within(targets, tau)
            inside = (curves.score(targets, "lower") < drawn) & (np.asarray(tau) < 1)
            low, high = np.where(inside, drawn, low), np.where(inside, drawn, high)
        return self._scores._between(low, high)

    def _quantile(self, level: Level, side: Side) -> Array:
        return clip(self._curves.target(self._scores._quantile(level, side), side), self._bounds)

    def _values(self, row: int) -> Array:
        return self._targets(np.array([row]), self._scores._values(row)[None])[0]  # type: ignore[no-any-return]

    def _blocks(self) -> Iterator[Block]:
        for block in self._scores._blocks():
            yield block._replace(points=self._targets(block.rows, block.points))

    def _drawn(self, draws: Array) -> Array:
        return self._targets(slice(None), self._scores._drawn(draws))

    def _targets(self, rows: Array | slice, scores: Array) -> Array:
        return clip(take_rows(self._curves, rows).target(scores), self._bounds)

    def mean(self) -> Array:
        of = self._scores

        def part(edge: Numbers, within: Bounds) -> Array:
            return of._ranking.mean(of._center - edge, of._unit, within, of._rows)

        return clip(self._curves.knots[:, -1] + self._summed(part), self._bounds)

    def _crps(self, y: Array) -> Array:
        of, inside = self._scores, clip(y, self._bounds)
        score = self._curves.score(inside, "lower")

        def part(edge: Numbers, within: Bounds) -> Array:
            own = clip(score - edge, within)
            return of._ranking.crps(of._center - edge, of._unit, own, within, of._rows)

        return np.asarray(np.maximum(self._summed(part), 0) + np.abs(y - inside))

    def _summed(self, part: Callable[[Numbers, Bounds], Array]) -> Array:
        """An integral over targets, from its ``part`` over the scores on one side of an edge."""
        slopes = self._curves.slopes
        total = slopes[:, -1] * part(KNOT_SCORES[-1], _ALL)
        for edge, bend in zip(KNOT_SCORES, np.diff(slopes).T, strict=True):
            total -= bend * part(edge, _BELOW)
        if self._bounds[0] > -np.inf:
            total -= slopes[:, 0] * part(self._curves.score(self._bounds[0], "lower"), _BELOW)
        if self._bounds[1] < np.inf:
            total -= slopes[:, -1] * part(self._curves.score(self._bounds[1], "upper"), _ABOVE)
        return np.asarray(total)
