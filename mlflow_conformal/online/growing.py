"""A calibration table that each row sees as it stood when that row arrived."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlflow_conformal.core.checks import as_finite_vector
from mlflow_conformal.core.types import Array, Codes, Numbers, Seed
from mlflow_conformal.inputs.fingerprints import uniform_draws
from mlflow_conformal.ranking.integrals import crps_of_points
from mlflow_conformal.ranking.segments import Segments, sorting
from mlflow_conformal.ranking.split import (
    Bounds,
    Level,
    Placement,
    Ranking,
    Score,
    Side,
    Tally,
    rank,
)


class GrowingRanking(Ranking):
    """The predict, observe, append loop, for all of a batch's rows at once.

    ``scores`` and ``codes`` are in order of arrival. The last ``new`` of them are the test rows,
    and each is ranked among the ``window`` rows before it.
    """

    def __init__(self, scores: Array, codes: Array, new: int, window: int | None = None) -> None:
        self._scores, self._first = scores, len(scores) - new
        self._window = window or len(scores)
        self._order = sorting(scores, codes)
        self._segments = Segments(
            scores[self._order], np.bincount(codes, minlength=codes.max(initial=0) + 2)
        )
        self._slots = np.empty(len(scores), np.int64)
        self._slots[self._order] = np.arange(len(scores))

    def _ask(self, questions: Any, select: bool = False) -> Array:
        from mlflow_conformal.online.kernels import replay

        rows = len(self._scores) - self._first
        shape = (rows, *np.shape(questions)[1:])
        lines = np.array(np.broadcast_to(questions, shape), np.int64, order="C")
        lines = lines.reshape(rows, int(np.prod(shape[1:])))
        return np.asarray(replay(self._slots, self._window, lines, select).reshape(shape))

    def _span(self, codes: Codes) -> tuple[Any, Array, Array]:
        """Codes that the table knows; the kept rows before each row's category, and those in it."""
        codes = np.minimum(codes, len(self._segments.sizes) - 1)
        starts = self._segments.starts[codes]
        before = self._ask(starts)
        return codes, before, self._ask(starts + self._segments.sizes[codes]) - before

    def sizes_at(self, rows: Placement) -> Array:
        return self._span(rows.codes)[2]

    def tally(
        self, score: Score, readings: Sequence[Numbers], target: Numbers, rows: Placement
    ) -> Tally:
        scores, (codes, before, sizes) = score(*readings, target), self._span(rows.codes)
        below, upto = (
            self._ask(self._segments.starts[codes] + self._segments.count(scores, codes, side))
            for side in ("left", "right")
        )
        return Tally(below - before, upto - below, sizes)

    def threshold(self, level: Level, side: Side, rows: Placement) -> Array:
        _, before, sizes = self._span(rows.codes)
        ranks = rank(level, sizes, side)
        slots = np.minimum(self._ask(before + ranks - 1, select=True), len(self._scores) - 1)
        found = self._scores[self._order[slots]]
        return np.where(ranks > sizes, np.inf, np.where(ranks < 1, -np.inf, found))

    def points(self, center: Array, unit: Any, row: int, code: int) -> Array:
        """One row's points, in ascending order."""
        arrivals = self._order[self._segments.starts[code] :][: self._segments.sizes[code]]
        now = self._first + row
        kept = arrivals[(now - self._window <= arrivals) & (arrivals < now)]
        return np.asarray(center[row] + self._scores[kept] * (unit[row] if np.ndim(unit) else unit))

    def _each(self, center: Array, unit: Any, bounds: Bounds, rows: Placement) -> Any:
        for row, code in enumerate(np.broadcast_to(rows.codes, len(center))):
            points = np.clip(self.points(center, unit, row, code), *bounds)
            yield points if len(points) else np.array([np.nan])

    def mean(self, center: Array, unit: Numbers, bounds: Bounds, rows: Placement) -> Array:
        """The mean of each row's points, clipped to ``bounds``; NaN where there are none."""
        return np.array([points.mean() for points in self._each(center, unit, bounds, rows)])

    def crps(
        self, center: Array, unit: Numbers, y: Array, bounds: Bounds, rows: Placement
    ) -> Array:
        """The CRPS of each row's points, clipped to ``bounds``; NaN where there are none."""
        return np.array(list(map(crps_of_points, self._each(center, unit, bounds, rows), y)))


def tally_in_turn(scores: Array, codes: Array, new: int) -> Tally:
    """Rank each of the last ``new`` scores among the earlier ones of its category."""
    own = slice(len(scores) - new, None)
    return GrowingRanking(scores, codes, new).tally(
        np.asarray, [], scores[own], Placement(codes[own])
    )


def semi_online_p_values(
    scores: Sequence[float] | Array,
    calibration: Sequence[float] | Array = (),
    random_state: Seed = None,
) -> Array:
    """Smoothed p-values of each score among the ``calibration`` scores and those before it.

    On exchangeable scores they are independent and uniform, as a martingale needs.

    Parameters
    ----------
    scores : array-like of shape (n,)
        In order of arrival. Larger is stranger.
    calibration : array-like of shape (n_calibration,), default=()
        Scores that came before them.
    random_state : int or Generator, optional
        The seed of the smoothing.

    Returns
    -------
    ndarray of shape (n,)
        The p-values.

    Examples
    --------
    >>> mc.semi_online_p_values([1.0, 2.0, 3.0, 4.0], random_state=0) <= [1, 1 / 2, 1 / 3, 1 / 4]
    array([ True,  True,  True,  True])
    """
    both = np.concatenate([as_finite_vector(s, "The score", len(s)) for s in (calibration, scores)])
    tally = tally_in_turn(both, np.zeros(len(both), np.intp), len(scores))
    turns = np.arange(len(calibration), len(both), dtype=np.uint64)
    keys = both[len(calibration) :].view(np.uint64) + turns
    return np.asarray(tally.at_least(uniform_draws(random_state, lambda: keys, (1, len(keys)))[0]))
