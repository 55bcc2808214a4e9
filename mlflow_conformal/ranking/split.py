"""The table of calibration scores by category: p-values and thresholds come from here."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mlflow_conformal.core.types import Array, Codes, Numbers
from mlflow_conformal.ranking.segments import Segments, sorting

Side: TypeAlias = Literal["lower", "upper"]
# An exact level, or floats: one for each row, or those that a stream has adapted.
Level: TypeAlias = Fraction | Array
# A score of the members' readings and a candidate target.
Score: TypeAlias = Callable[..., Array]
Bounds: TypeAlias = tuple[float, float]

_SLACK = 4 * 2.0**-52


class Placement(NamedTuple):
    """Where test rows stand: their categories (-1 if unseen) and their weights."""

    codes: Any = 0
    weights: Array | None = None


class Block(NamedTuple):
    """Some rows, a line of ascending points for each, and the probability of each column."""

    rows: Array
    points: Array
    shares: Array


class Tally(NamedTuple):
    """How much calibration mass lies below a score and on it, out of how much."""

    below: Any
    tied: Any
    total: Any
    own: Any = 1

    def at_least(self, tau: Numbers = 1.0) -> Any:
        """The conformal p-value, with the share ``tau`` of the ties."""
        above = self.total - self.below - self.tied
        return (above + tau * (self.tied + self.own)) / (self.total + self.own)

    def at_most(self, tau: Numbers = 1.0) -> Any:
        """The predictive distribution's value, with the share ``tau`` of the ties."""
        return (self.below + tau * (self.tied + self.own)) / (self.total + self.own)

    def p_value(self, tau: Numbers | None, two_sided: bool = False) -> Array:
        """The p-value of a score whose large values, or both extremes, are strange."""
        if not two_sided:
            return np.asarray(self.at_least(1.0 if tau is None else tau))
        low, high = (1.0, 1.0) if tau is None else (tau, 1 - tau)
        return np.asarray(np.minimum(1.0, 2 * np.minimum(self.at_most(low), self.at_least(high))))


def rank(level: Any, sizes: Any, side: Side) -> Any:
    """The rank ⌈level·(q+1)⌉, or its floor for the lower side, exactly if ``level`` is a fraction.

    >>> rank(Fraction(9, 10), 9, "upper"), rank(Fraction(1, 20), 9, "lower")
    (9, 0)
    """
    if isinstance(level, Fraction):
        scaled = level.numerator * (sizes + 1)
        return scaled // level.denominator if side == "lower" else -(-scaled // level.denominator)
    scaled = np.round(level * (sizes + 1), 6)  # So that 0.9 · 10 is 9.
    return np.clip(np.floor(scaled) if side == "lower" else np.ceil(scaled), 0, sizes + 1).astype(
        int
    )


def rows_needed(level: Fraction) -> int:
    """The fewest calibration rows that give a finite upper threshold at ``level``."""
    return ceil(level / (1 - level))


def shift(anchor: Numbers, unit: Numbers, score: Numbers, side: Side) -> Array:
    """``anchor + score·unit``, rounded towards ``side`` so that a tied target stays inside."""
    slack = _SLACK if side == "upper" else -_SLACK
    end: Array = np.abs(anchor)
    end *= slack
    end += anchor
    score = np.asarray(score)[()]  # A scalar's arithmetic is quicker than an array's.
    end += score * (1 + slack * np.sign(score)) * unit
    return end


def picked(shares: Array, draws: Array) -> Array:
    """The positions that uniform draws pick, each with its share of the probability."""
    return np.searchsorted(shares.cumsum()[:-1], draws, "right")


class Ranking:
    """What predictors ask of a table of scores: one model's, several members', or a stream's."""

    def sizes_at(self, rows: Placement) -> Array:
        """The number of scores in each row's category."""
        raise NotImplementedError

    def tally(
        self, score: Score, readings: Sequence[Numbers], target: Numbers, rows: Placement
    ) -> Tally:
        """Compare ``score(*readings, target)`` with the scores of each row's category."""
        raise NotImplementedError

    def threshold(self, level: Level, side: Side, rows: Placement) -> Array:
        """The score at ``level`` in each row's category; infinite where there are too few."""
        raise NotImplementedError

    def quantile(
        self, anchor: Array, unit: Numbers, level: Level, side: Side, rows: Placement
    ) -> Array:
        """The ``level`` quantile of ``anchor + a·unit`` over calibration scores ``a``."""
        return shift(anchor, unit, self.threshold(level, side, rows), side)

    def mirrored_quantile(
        self, anchor: Array, unit: Numbers, level: Level, rows: Placement
    ) -> Array:
        """The mirror image of an upper ``quantile``, among the points ``anchor − a·unit``."""
        return shift(anchor, unit, -self.threshold(level, "upper", rows), "lower")

    def within(
        self,
        score: Score,
        readings: Sequence[Numbers],
        target: Numbers,
        level: Level,
        rows: Placement,
        tau: Array | None = None,
    ) -> Array:
        """Whether the p-value of ``score(*readings, target)`` is above 1 − level."""
        tally = self.tally(score, readings, target, rows)
        if tau is not None:
            return np.asarray(tally.at_least(tau) > np.float64(1 - level))
        return np.asarray(tally.below < rank(level, tally.total, "upper"))

    def points(self, center: Array, unit: Numbers, row: int, code: int) -> Array:
        """Of signed scores ``a``: one row's points ``center + a·unit``, in ascending order."""
        raise NotImplementedError

    def blocks(self, center: Array, unit: Numbers, rows: Placement) -> Iterator[Block]:
        """The points of all rows that have any, a bounded number at a time."""
        for row, code in enumerate(np.broadcast_to(rows.codes, len(center)).tolist()):
            if size := len(points := self.points(center, unit, row, code)):
                yield Block(np.array([row]), points[None], np.full(size, 1 / size))

    def drawn(self, center: Array, unit: Numbers, draws: Array, rows: Placement) -> Array:
        """The points that each row's uniform ``draws`` pick; NaN where there are none."""
        found = np.full(draws.shape, np.nan)
        for own, points, shares in self.blocks(center, unit, rows):
            found[own] = np.take_along_axis(points, picked(shares, draws[own]), axis=1)
        return found

    def mean(self, center: Array, unit: Numbers, bounds: Bounds, rows: Placement) -> Array:
        """The mean of each row's points, clipped to ``bounds``; NaN where there are none."""
        raise NotImplementedError

    def crps(
        self, center: Array, unit: Numbers, y: Array, bounds: Bounds, rows: Placement
    ) -> Array:
        """Likewise their continuous ranked probability score."""
        raise NotImplementedError

    def unbounded(self, level: Level, rows: Placement) -> Array:
        """Whether the upper threshold at ``level`` is infinite."""
        sizes = self.sizes_at(rows)
        return np.asarray(rank(level, sizes, "upper") > sizes)


class SplitRanking(Ranking):
    """Sorted scores by category, optionally weighted. It never changes.

    Arrays by category have one more entry than there are categories. That last one, which the
    code -1 finds, stands for an unseen category and has no scores.

    >>> table = SplitRanking(np.array([1.0, 1, 3, 4, 2, 1, 2, 3, 0]))
    >>> float(table.threshold(Fraction(9, 10), "upper", Placement()))
    4.0
    """

    def __init__(
        self,
        scores: Array,
        codes: Array | None = None,
        n_categories: int = 1,
        weights: Array | None = None,
    ) -> None:
        if codes is None:
            codes = np.zeros(len(scores), np.int8)
        self.sizes: Array = np.bincount(codes, minlength=n_categories + 1)
        self.weights: Array | None = None
        if n_categories == 1 and weights is None:
            ordered = np.sort(scores)
        else:
            order = sorting(scores, codes)
            ordered = scores[order]
            self.weights = None if weights is None else weights[order]
        # The extra entry keeps the position after the last score readable.
        self.scores: Array = np.append(ordered, np.inf)
        self._segments = Segments(self.scores[:-1], self.sizes)
        self.starts: Array = self._segments.starts
        self._latest: dict[tuple[int, int, Side], Array] = {}

    def running(self, values: Array, step: Literal[1, -1] = 1) -> Array:
        """Cumulative sums of values aligned with the scores, begun anew in each category."""
        sums = np.zeros(len(self.scores))
        for start, end in zip(
            self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True
        ):
            values[start:end][::step].cumsum(out=sums[start:end][::step])
        return sums

    def up_to(self, sums: Array, counts: Any, codes: Codes) -> Array:
        """Read ``running`` sums after the first ``counts`` scores of each row's category."""
        return np.where(counts > 0, sums[self.starts[codes] + counts - 1], 0.0)

    def count(self, scores: Array, codes: Codes) -> Any:
        """The scores of each row's category that are not above its own."""
        return self._segments.count(scores, codes, "right")

    def mass(self, counts: Array, codes: Any) -> Array:
        """The weight of the first ``counts`` scores of each row's category."""
        return counts if self.weights is None else self.up_to(self._cumulative, counts, codes)

    @cached_property
    def _cumulative(self) -> Array:
        assert self.weights is not None
        return self.running(self.weights)

    @cached_property
    def _weight_segments(self) -> Segments:
        return Segments(self._cumulative[:-1], self.sizes)

    @cached_property
    def _run_lengths(self) -> Array:
        """For each score, how many equal ones there are in its category."""
        keys = self._segments.keys
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        lengths = np.diff(firsts, append=len(keys))
        return np.append(np.repeat(lengths, lengths), 0).astype(np.int32)

    def sizes_at(self, rows: Placement) -> Array:
        return np.asarray(self.sizes[rows.codes])

    def tally(
        self, score: Score, readings: Sequence[Numbers], target: Numbers, rows: Placement
    ) -> Tally:
        scores, codes = score(*readings, target), rows.codes
        counts = self.count(scores, codes)
        last = self.starts[codes] + counts - 1
        tied = self._run_lengths[last] * ((self.scores[last] == scores) & (counts > 0))
        below = self.mass(counts - tied, codes)
        total = self.mass(self.sizes[codes], codes)
        if rows.weights is None:
            return Tally(below, tied, total)
        return Tally(below, self.mass(counts, codes) - below, total, rows.weights)

    def threshold(self, level: Level, side: Side, rows: Placement) -> Array:
        if rows.weights is not None:
            return self.at(self._weighted_rank(level, side, rows), rows.codes)
        if not isinstance(level, Fraction):
            return self.at(rank(level, self.sizes[rows.codes], side), rows.codes)
        key = level.numerator, level.denominator, side
        latest = self._latest.get(key)
        if latest is None:
            latest = self.at(rank(level, self.sizes, side), slice(None))
            # Replaced whole, so that threads need no lock.
            self._latest = {key: latest} | (self._latest if len(self._latest) < 16 else {})
        return np.asarray(latest[rows.codes])

    def at(self, ranks: Array, codes: Codes | slice) -> Array:
        """The scores of given ranks, from 1, with −∞ before the first and +∞ after the last."""
        sizes = self.sizes[codes]
        scores = self.scores[self.starts[codes] + np.minimum(ranks, sizes) - 1]
        return np.where(ranks > sizes, np.inf, np.where(ranks < 1, -np.inf, scores))

    def _weighted_rank(self, level: Level, side: Side, rows: Placement) -> Any:
        parts, whole = level.as_integer_ratio() if isinstance(level, Fraction) else (level, 1)
        codes, own = rows
        sizes = self.sizes[codes]
        # Multiplying first keeps equal weights exact.
        mass = (self.mass(sizes, codes) + own) * parts / whole
        # Sums of weights such as 1/3 fall a rounding error short of the whole numbers meant.
        mass = mass * (1 - 1e-13 if side == "upper" else 1 + 1e-13)
        if side == "upper":
            return self._weight_segments.count(mass, codes, "left") + 1
        ranks = np.minimum(self._weight_segments.count(mass - own, codes, "right") + 1, sizes)
        return np.where(mass >= own, ranks, 0)

    def within(
        self,
        score: Score,
        readings: Sequence[Numbers],
        target: Numbers,
        level: Level,
        rows: Placement,
        tau: Array | None = None,
    ) -> Array:
        if tau is not None and rows.weights is not None:
            return super().within(score, readings, target, level, rows, tau)
        scores = score(*readings, target)
        inside: Array = scores <= self.threshold(level, "upper", rows)
        if tau is not None:  # Smoothing matters only within one rank of the threshold.
            sure = self.at(rank(level, self.sizes_at(rows), "upper") - 1, rows.codes)
            near = np.unravel_index(np.flatnonzero(inside & (scores >= sure)), scores.shape)
            codes, draws, errors = (
                np.broadcast_to(v, scores.shape)[near]
                for v in (rows.codes, tau, np.float64(1 - level))
            )
            inside[near] = (
                self.tally(np.asarray, [], scores[near], Placement(codes)).at_least(draws) > errors
            )
        return inside

    def unbounded(self, level: Level, rows: Placement) -> Array:
        return np.asarray(self.threshold(level, "upper", rows) == np.inf)
