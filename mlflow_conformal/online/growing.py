"""A calibration table that each row sees as it stood when that row arrived."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_conformal.core.checks import as_finite_vector
from mlflow_conformal.core.types import Array, Codes, Numbers, Seed
from mlflow_conformal.inputs.fingerprints import uniform_draws
from mlflow_conformal.online.turns import Turns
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

    ``scores`` are in order of arrival, and ``table`` has those before the new ones in order of
    size. Only the rows that come or go are sorted, so one new row costs little.
    """

    def __init__(self, table: Segments, scores: Array, turns: Turns) -> None:
        self._turns, first = turns, len(scores) - turns.new
        self._segments = table.merged(scores[first:], turns.codes[first:])
        own, codes = scores[turns.changing], turns.codes[turns.changing]
        order = sorting(own, codes)
        own, codes, steps = own[order], codes[order], np.arange(len(order))
        places = self._segments.starts[codes] + self._segments.count(own, codes, "left")
        # Equal scores take the places of their run one after the other.
        self._slots = steps + np.maximum.accumulate(places - steps)
        self._enter, self._leave = turns.enter[order], turns.leave[order]
        self._latest: tuple[Any, Any] = None, None

    @property
    def table_after(self) -> Segments:
        """The sorted scores that later rows can still see."""
        return self._segments.without(self._slots[self._leave <= self._turns.new])

    @cached_property
    def _events(self) -> Array:
        turns, size = np.append(self._enter, self._leave), len(self._slots)
        due = np.flatnonzero(turns < self._turns.new)
        due = due[np.argsort(turns[due])]
        return np.column_stack([turns[due], due % max(size, 1), np.where(due < size, -1, 1)])

    def _ask(self, questions: Any, select: bool = False) -> Array:
        from mlflow_conformal.online.kernels import replay

        shape = (self._turns.new, *np.shape(questions)[1:])
        lines = np.array(np.broadcast_to(questions, shape), np.int64, order="C")
        lines = lines.reshape(shape[0], int(np.prod(shape[1:])))
        return np.asarray(replay(self._slots, self._events, lines, select).reshape(shape))

    def _span(self, codes: Codes) -> tuple[Any, Array, Array]:
        """Codes that the table knows; the kept rows before each row's category, and those in it."""
        if self._latest[0] is not codes:
            known = np.minimum(codes, len(self._segments.sizes) - 1)
            starts = self._segments.starts[known]
            before = self._ask(starts)
            sizes = self._ask(starts + self._segments.sizes[known]) - before
            self._latest = codes, (known, before, sizes)
        return self._latest[1]  # type: ignore[no-any-return]

    def sizes_at(self, rows: Placement) -> Array:
        return self._span(rows.codes)[2]

    def tally(
        self, score: Score, readings: Sequence[Numbers], target: Numbers, rows: Placement
    ) -> Tally:
        scores = score(*readings, target)
        codes, before, sizes = self._span(rows.codes)
        below, upto = (
            self._ask(self._segments.starts[codes] + self._segments.count(scores, codes, side))
            for side in ("left", "right")
        )
        return Tally(below - before, upto - below, sizes)

    def threshold(self, level: Level, side: Side, rows: Placement) -> Array:
        _, before, sizes = self._span(rows.codes)
        ranks = rank(level, sizes, side)
        found = self._segments.values.take(self._ask(before + ranks - 1, select=True), mode="clip")
        return np.where(ranks > sizes, np.inf, np.where(ranks < 1, -np.inf, found))

    def points(self, center: Array, unit: Any, row: int, code: int) -> Array:
        """One row's points, in ascending order."""
        start, size = self._segments.starts[code], self._segments.sizes[code]
        own = slice(*np.searchsorted(self._slots, [start, start + size]))
        absent = self._slots[own][(row < self._enter[own]) | (self._leave[own] <= row)]
        scores = np.delete(self._segments.values[start : start + size], absent - start)
        return np.asarray(center[row] + scores * (unit[row] if np.ndim(unit) else unit))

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
    codes, old = np.zeros(len(both), np.intp), slice(len(calibration))
    ranking = GrowingRanking(Segments.of(both[old], codes[old]), both, Turns.of(codes, len(scores)))
    tally = ranking.tally(np.asarray, [], both[len(calibration) :], Placement())
    turns = np.arange(len(calibration), len(both), dtype=np.uint64)
    keys = both[len(calibration) :].view(np.uint64) + turns
    return np.asarray(tally.at_least(uniform_draws(random_state, lambda: keys, (1, len(keys)))[0]))
