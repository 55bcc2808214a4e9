"""Ranking when each calibration row has its own model: CV+, jackknife+ and their kin.

A test row is compared with calibration row *i* through the members that never saw *i*
(Vovk 2015; Barber, Candès, Ramdas and Tibshirani 2021; Kim, Xu and Barber 2020). Readings have
the members on their second axis.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_conformal.core.categories import rows_by_code
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.threads import across_cores
from mlflow_conformal.core.types import Array, Codes, Numbers
from mlflow_conformal.ranking.integrals import crps_of_points
from mlflow_conformal.ranking.split import (
    Bounds,
    Level,
    Placement,
    Ranking,
    Score,
    Side,
    SplitRanking,
    Tally,
    rank,
    shift,
)

# With this many scores a fold, searching each fold beats comparing with every score.
_LONG_FOLD = 64
# Means and CRPS read a long fold as this many blocks, if that leaves a quarter of the scores.
_BLOCKS = 128


def blend(reading: Any, held_out_by: Array) -> Any:
    """A reading for each calibration row: that of its fold, or the mean over its members."""
    if np.ndim(reading) == 0:
        return reading
    if held_out_by.ndim == 1:
        return reading[:, held_out_by]
    return np.moveaxis(
        np.tensordot(reading, held_out_by / held_out_by.sum(axis=1)[:, None], (1, 1)), -1, 1
    )


def _block_starts(ordered: Array) -> Array:
    """Blocks are smallest in the tails, and tied scores make one of their own."""
    if len(ordered) <= _BLOCKS:
        return np.arange(len(ordered))
    shares = (1 - np.cos(np.linspace(0, np.pi, _BLOCKS, endpoint=False))) / 2
    marks = ordered[(shares * len(ordered)).astype(int)]
    first, after = ordered.searchsorted(marks), ordered.searchsorted(marks, "right")
    return np.union1d(first, after[(after > first + 1) & (after < len(ordered))])


class CrossRanking(Ranking):
    """Scores by category, each with the members that judge it.

    ``held_out_by`` gives each score's fold, or marks its members in a row of booleans.
    """

    def __init__(self, scores: Array, codes: Array, n_categories: int, held_out_by: Array) -> None:
        self.scores, self.held_out_by = scores, held_out_by
        self.sizes: Array = np.bincount(codes, minlength=n_categories + 1)
        self._held = dict(rows_by_code(codes))
        self._n_folds = int(held_out_by.max()) + 1
        self._folds = None
        if held_out_by.ndim == 1 and len(scores) >= _LONG_FOLD * self._n_folds:
            cells = codes * np.intp(self._n_folds) + held_out_by
            self._folds = SplitRanking(scores, cells, n_categories * self._n_folds)

    def _cells(self, codes: Codes, fold: Codes) -> Array:
        return np.where(codes < 0, -1, codes * self._n_folds + fold)

    def _sweep(
        self, work: Callable[[Array, Array], Any], out: Array, codes: Codes, width: int = 1
    ) -> Array:
        """Fill ``out`` with ``work(test rows, calibration rows)``, a bounded piece at a time."""
        for code, rows in rows_by_code(np.broadcast_to(codes, len(out))):
            if code in self._held:
                held = self._held[code]

                def fill(piece: slice, rows: Array = rows, held: Array = held) -> None:
                    out[rows[piece]] = work(rows[piece], held)

                size = PIECE_CELLS // (4 * len(held) * width)
                across_cores(fill, len(rows), size + 1, size)
        return out

    def _seen_by(self, reading: Any, rows: Array, held: Array) -> Any:
        return blend(reading[rows] if np.ndim(reading) else reading, self.held_out_by[held])

    def tally(self, score: Score, readings: Sequence[Any], target: Any, rows: Placement) -> Tally:
        """Compare each calibration score with the test row's score under its members."""
        total = self.sizes[rows.codes]
        if self._folds is not None:
            parts = [
                self._folds.tally(
                    score,
                    [reading[:, fold] if np.ndim(reading) else reading for reading in readings],
                    target,
                    Placement(self._cells(rows.codes, fold)),
                )
                for fold in range(self._n_folds)
            ]
            return Tally(sum(p.below for p in parts), sum(p.tied for p in parts), total)

        def count(test: Array, held: Array) -> Array:
            seen = [self._seen_by(reading, test, held) for reading in readings]
            scores = score(*seen, target[test][:, None] if np.ndim(target) else target)
            own = self.scores[held].reshape(-1, *[1] * (scores.ndim - 2))
            return np.stack([(own < scores).sum(axis=1), (own == scores).sum(axis=1)], axis=-1)

        n, _, *classes = readings[0].shape
        counts = np.zeros((n, *classes, 2), np.intp)
        width = int(np.prod(classes))
        if np.shape(rows.codes)[1:] == tuple(classes) and width > 1:  # A category for each class.
            for column, code in enumerate(rows.codes.T):
                found = self._sweep(count, np.zeros_like(counts), code, width)
                counts[:, column] = found[:, column]
        else:
            self._sweep(count, counts, np.ravel(rows.codes), width)
        return Tally(counts[..., 0], counts[..., 1], total)

    def sizes_at(self, rows: Placement) -> Any:
        return self.sizes[rows.codes]

    def quantile(
        self, anchor: Array, unit: Numbers, level: Level, side: Side, rows: Placement
    ) -> Array:
        """The ``level`` quantile of ``anchor + a·unit``, each score with its own members."""
        n = len(anchor)
        codes = np.broadcast_to(rows.codes, n)
        sizes = self.sizes[codes]
        ranks = rank(level, sizes, side)
        finite = np.clip(ranks, 1, np.maximum(sizes, 1))

        def select(test: Array, held: Array) -> Any:
            seen = self._seen_by(anchor, test, held), self._seen_by(unit, test, held)
            points = shift(*seen, self.scores[held], side)
            places = finite[test] - 1
            if np.ptp(places):
                points.sort(axis=1)
            else:
                points.partition(places[0], axis=1)
            return points[np.arange(len(test)), places]

        if self._folds is None or n * len(self.scores) < PIECE_CELLS:
            ends = self._sweep(select, np.zeros(n), codes)
        else:
            depth = finite if side == "lower" else sizes + 1 - finite
            ends = self._merge(anchor, unit, depth, side, codes)
        return np.where(ranks > sizes, np.inf, np.where(ranks < 1, -np.inf, ends))

    def mirrored_quantile(
        self, anchor: Array, unit: Numbers, level: Level, rows: Placement
    ) -> Array:
        return -self.quantile(-anchor, unit, level, "upper", rows)

    def _merge(self, anchor: Array, unit: Numbers, depth: Array, side: Side, codes: Array) -> Array:
        """The point ``depth`` places from one end of the folds' sorted lists, unmerged."""
        folds = self._folds
        assert folds is not None
        cells = self._cells(codes[:, None], np.arange(self._n_folds))
        passed, everyone = np.zeros(anchor.shape, np.intp), np.arange(len(anchor))
        sign, origin = (1, 0) if side == "lower" else (-1, folds.sizes[cells] + 1)

        def ahead(steps: Codes) -> Array:
            return sign * shift(
                anchor, unit, folds.at(origin + sign * (passed + steps), cells), side
            )

        while (depth > 1).any():
            # The fold whose next points come first cannot hold the answer among them.
            steps = np.where(depth > 1, (depth - 2) // self._n_folds + 1, 0)
            passed[everyone, ahead(steps[:, None]).argmin(axis=1)] += steps
            depth = depth - steps
        ends: Array = sign * ahead(1).min(axis=1)
        return ends

    def _points(self, center: Array, unit: Numbers, test: Array, held: Array) -> Array:
        spread = self.scores[held] * self._seen_by(unit, test, held)
        points: Array = self._seen_by(center, test, held) + spread
        return points

    def points(self, center: Array, unit: Numbers, row: int, code: int) -> Array:
        """One row's points, in ascending order."""
        held = self._held.get(code, np.zeros(0, np.intp))
        return np.sort(self._points(center, unit, np.array([row]), held)[0])

    @cached_property
    def _outline(self) -> "tuple[CrossRanking, Array] | None":
        """The means of blocks of each fold's sorted scores, and how many scores each stands for.

        Each row has its own order of the points, so exact integrals cost rows × scores. Blocks
        keep the mean, and err in the CRPS by the square of their size.
        """
        folds = self._folds
        if folds is None or 4 * np.minimum(folds.sizes, _BLOCKS).sum() > len(self.scores):
            return None
        spans = zip(folds.starts, folds.sizes, strict=True)
        cuts = [start + _block_starts(folds.scores[start:][:size]) for start, size in spans]
        cells = np.repeat(np.arange(len(cuts)), list(map(len, cuts)))
        firsts = np.concatenate(cuts)
        counts = np.diff(firsts, append=len(self.scores))
        means = np.add.reduceat(folds.scores[: len(self.scores)], firsts) / counts
        codes, fold = np.divmod(cells, self._n_folds)
        return CrossRanking(means, codes, len(self.sizes) - 1, fold), counts

    def mean(self, center: Array, unit: Numbers, bounds: Bounds, rows: Placement) -> Array:
        """The mean of each row's points, clipped to ``bounds``; NaN where there are none."""
        table, counts = self._outline or (self, None)

        def average(test: Array, held: Array) -> Any:
            points = np.clip(table._points(center, unit, test, held), *bounds)
            return np.average(points, 1, None if counts is None else counts[held])

        return table._sweep(average, np.full(len(center), np.nan), rows.codes)

    def crps(
        self, center: Array, unit: Numbers, y: Array, bounds: Bounds, rows: Placement
    ) -> Array:
        """The CRPS of each row's points, clipped to ``bounds``; NaN where there are none."""
        table, counts = self._outline or (self, None)

        def integrate(test: Array, held: Array) -> Any:
            points = np.clip(table._points(center, unit, test, held), *bounds)
            if counts is None:
                return crps_of_points(np.sort(points, axis=1), y[test, None])
            order = points.argsort(axis=1, kind="stable")  # It merges the folds' sorted runs.
            errors = np.take_along_axis(points, order, axis=1) - y[test, None]
            shares = (counts[held] / counts[held].sum())[order]
            levels = shares.cumsum(axis=1) - shares / 2
            return 2 * (shares * errors * ((errors > 0) - levels)).sum(axis=1)

        return table._sweep(integrate, np.full(len(center), np.nan), rows.codes)
