"""The mean and CRPS of predictive distributions, from running sums over the scores."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_conformal.core.categories import rows_by_code
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.core.types import Array
from mlflow_conformal.ranking.split import Block, Bounds, Placement, SplitRanking, picked


def crps_of_points(points: Array, y: Array) -> Any:
    """The CRPS of equally likely points that ascend along the last axis."""
    errors, levels = points - y, (np.arange(points.shape[-1]) + 0.5) / points.shape[-1]
    return 2 * (errors * ((errors > 0) - levels)).mean(axis=-1)


class SignedRanking(SplitRanking):
    """A table of signed scores ``a``, read as the distribution of ``center + a·unit``.

    Each score carries its share of the category's weight, and F is their cumulative share.
    """

    def points(self, center: Array, unit: Any, row: int, code: int) -> Array:
        """One row's points, in ascending order."""
        scores = self.scores[self.starts[code] :][: self.sizes[code]]
        return np.asarray(center[row] + scores * (unit[row] if np.ndim(unit) else unit))

    def blocks(self, center: Array, unit: Any, rows: Placement) -> Iterator[Block]:
        units = np.broadcast_to(unit, len(center))
        for members, scores, shares in self._categories(rows, len(center)):
            for piece in pieces(len(members), PIECE_CELLS // (4 * len(scores))):
                own = members[piece]
                yield Block(own, center[own, None] + scores * units[own, None], shares)

    def drawn(self, center: Array, unit: Any, draws: Array, rows: Placement) -> Array:
        found = np.full(draws.shape, np.nan)
        for members, scores, shares in self._categories(rows, len(center)):
            found[members] = scores[picked(shares, draws[members])]
        return np.asarray(center[:, None] + found * np.reshape(unit, (-1, 1)))

    def _categories(self, rows: Placement, n: int) -> Iterator[tuple[Array, Array, Array]]:
        """The rows of each category that has scores, with those scores and their shares."""
        for code, members in rows_by_code(np.broadcast_to(rows.codes, n)):
            own = slice(self.starts[code], self.starts[code] + self.sizes[code])
            if self.sizes[code] and len(members):
                yield members, self.scores[own], self._portions[own]

    def mean(self, center: Array, unit: Any, bounds: Bounds, rows: Placement) -> Array:
        """The mean of each row's points, clipped to ``bounds``; NaN where there are none."""
        codes = rows.codes
        first, last, clipped = 0, self.sizes[codes], 0.0
        if bounds[0] > -np.inf:
            limit = (bounds[0] - center) / unit
            first = self.count(limit, codes)
            clipped += limit * self.up_to(self._share, first, codes)
        if bounds[1] < np.inf:
            limit = (bounds[1] - center) / unit
            last = self.count(limit, codes)
            clipped += limit * (1 - self.up_to(self._share, last, codes))
        inner = self.up_to(self._moment, last, codes) - self.up_to(self._moment, first, codes)
        return np.where(self.sizes[codes] > 0, center + (inner + clipped) * unit, np.nan)

    def crps(self, center: Array, unit: Any, y: Array, bounds: Bounds, rows: Placement) -> Array:
        """∫F² up to ``y`` plus ∫(1 − F)² from it, within ``bounds``; NaN without points."""
        inside = np.clip(y, *bounds)
        with np.errstate(invalid="ignore"):  # Categories without scores read the end marker.
            area = np.add(*self._areas((inside - center) / unit, rows.codes))
            if bounds[0] > -np.inf:
                area -= self._areas((bounds[0] - center) / unit, rows.codes)[0]
            if bounds[1] < np.inf:
                area -= self._areas((bounds[1] - center) / unit, rows.codes)[1]
        return np.where(self.sizes[rows.codes] > 0, area * unit + np.abs(y - inside), np.nan)

    def _areas(self, z: Array, codes: Any) -> tuple[Array, Array]:
        """∫F² below ``z`` and ∫(1 − F)² above it. Sums of positive terms lose no precision."""
        counts = self.count(z, codes)
        after = self.starts[codes] + counts
        share = self.up_to(self._share, counts, codes)
        left, right = self._knots
        below = left[after - 1] + share**2 * (z - self.scores[after - 1])
        above = right[after] + (1 - share) ** 2 * (self.scores[after] - z)
        return np.where(counts > 0, below, 0.0), np.where(counts < self.sizes[codes], above, 0.0)

    @cached_property
    def _portions(self) -> Array:
        totals = self.mass(self.sizes, slice(None))
        portions: Array = 1 / np.repeat(np.where(totals > 0, totals, 1), self.sizes)
        return portions if self.weights is None else portions * self.weights

    @cached_property
    def _share(self) -> Array:
        return self.running(self._portions)

    @cached_property
    def _moment(self) -> Array:
        return self.running(self._portions * self.scores[:-1])

    @cached_property
    def _knots(self) -> tuple[Array, Array]:
        """Both integrals at each score."""
        gaps = np.diff(self.scores)
        gaps[(self.starts + self.sizes - 1)[self.sizes > 0]] = 0
        share = self._share[:-1]
        return self.running(np.roll(share**2 * gaps, 1)), self.running((1 - share) ** 2 * gaps, -1)
