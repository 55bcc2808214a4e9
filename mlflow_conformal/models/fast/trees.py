"""Any library's boosted trees, laid out for the walker."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlflow_conformal.core.types import Array
from mlflow_conformal.models.fast.cells import require

_EXACT_RANKS = 2**24


class Tree(NamedTuple):
    """Arrays with an entry for each node. The root is first, and a leaf has a negative ``left``.

    A value goes left if it is at most ``limit``, or at a node of ``sets`` if its whole part is in
    that set. The tree's ``value`` is added to one ``output``.
    """

    feature: Array
    limit: Array
    gaps_left: Array
    left: Array
    right: Array
    value: Array
    sets: Mapping[int, Array]
    output: int


class _Splits(NamedTuple):
    feature: Array
    limit: Array
    gaps_left: Array
    left: Array
    right: Array


class Trees:
    """The sum of trees, from ``start`` on and in its precision.

    Values up to ``below_levels`` are in no set, and those from there to 1 count as level 0.
    """

    def __init__(self, trees: Sequence[Tree], start: Array, below_levels: float = -1.0) -> None:
        from mlflow_conformal.models.kernels import are_small

        require(trees)
        sizes = np.array([len(tree.left) for tree in trees])
        firsts = sizes.cumsum() - sizes
        feature, limit, gaps_left, left, right, value = (
            np.concatenate(arrays) for arrays in zip(*(tree[:6] for tree in trees), strict=True)
        )
        inner = left >= 0
        codes = np.where(inner, inner.cumsum() - 1, -(~inner).cumsum())
        children = (codes[(child + firsts.repeat(sizes))[inner]] for child in (left, right))
        splits = _Splits(feature[inner], limit[inner], gaps_left[inner], *children)
        sets = {
            codes[first + node]: levels
            for first, tree in zip(firsts, trees, strict=True)
            for node, levels in tree.sets.items()
        }
        self.start, self._values = start, value[~inner].astype(start.dtype)
        self._roots = codes[firsts].astype(np.int32)
        self._outputs = np.array([tree.output for tree in trees], np.int64)
        self._lay_out(_without_sets(splits, sets, below_levels) if sets else splits)
        self.swept = are_small(self._nodes, self._roots)

    def _lay_out(self, splits: _Splits) -> None:
        """The walker compares float32, so each limit becomes its rank among its feature's."""
        require(0 < len(splits.limit) < _EXACT_RANKS and not np.isnan(splits.limit).any())
        self.used, feature = np.unique(splits.feature.astype(np.int64), return_inverse=True)
        limits, order = np.unique(splits.limit, return_inverse=True)
        pairs, place = np.unique(feature * len(limits) + order, return_inverse=True)
        self._limits = limits[pairs % len(limits)].astype(np.float64)
        self._starts = pairs.searchsorted(np.arange(len(self.used) + 1) * len(limits))
        ranks = (place - self._starts[feature]).astype(np.float32).view(np.int32)
        words: list[Array] = [ranks, 2 * feature + splits.gaps_left, splits.left, splits.right]
        self._nodes = np.column_stack(words).astype(np.int32).ravel()

    def __len__(self) -> int:
        return len(self._roots)

    def sums(self, X: Array) -> Array:
        """The margins, of shape ``(rows, outputs)``."""
        from mlflow_conformal.models import kernels as walker
        from mlflow_conformal.models.fast import kernels

        X = np.array(X, np.float64, order="C")
        cells = kernels.rank(X, self.used, self._limits, self._starts)
        leaves = np.empty((len(self._roots), len(X)), np.int32)
        walker.walk(self._nodes, self._nodes.view(np.float32), self._roots, cells, 0, leaves)
        sums: Array = kernels.add[self.start.dtype](self._values, leaves, self._outputs, self.start)
        return sums.T

    def probes(self, rows: int, width: int) -> Array:
        """Rows on the limits and next to them, of which half have gaps and zeros."""
        rng, X = np.random.default_rng(0), np.zeros((rows, width))
        picked = rng.integers(self._starts[:-1], self._starts[1:], (rows, len(self.used)))
        limits = np.clip(self._limits[picked], -1e30, 1e30).astype(self.start.dtype)
        beside = rng.choice([-np.inf, np.inf], limits.shape).astype(limits.dtype)
        on = rng.random(limits.shape) < 0.4
        X[:, self.used] = np.where(on, limits, np.nextafter(limits, beside))
        for odd in (np.nan, 0):
            X[::2][rng.random(X[::2].shape) < 0.1] = odd
        return X


def _without_sets(splits: _Splits, sets: Mapping[int, Array], below_levels: float) -> _Splits:
    """Make each split by a set a binary search among the borders of that set's runs of levels.

    The searches end at the split's own two children, so that no subtree is copied.
    """
    nodes, borders = np.array(list(sets)), []
    for node, levels in sets.items():
        own = np.setxor1d(levels, levels + 1, assume_unique=True).astype(np.float64)
        own = np.where(own == 0, below_levels, np.nextafter(own, -np.inf))
        # Only gaps lie beyond infinity.
        borders.append(np.append(own, np.inf) if splits.gaps_left[node] else own)
    sizes = np.array([len(own) for own in borders])
    require(sizes.all())
    owner, ends = nodes.repeat(sizes), sizes.cumsum()
    # Runs lie outside and inside the set in turn, and the first is outside.
    leaves_set = (np.arange(ends[-1]) - (ends - sizes).repeat(sizes)) % 2 == 1
    left = np.where(leaves_set, splits.left[owner], splits.right[owner])
    right = np.where(leaves_set, splits.right[owner], splits.left[owner])
    low, high, before = ends - sizes, ends, len(splits.left)
    tops = (low + high) // 2
    while len(low):
        middle = (low + high) // 2
        lower, upper = low < middle, middle + 1 < high
        left[middle[lower]] = before + (low + middle)[lower] // 2
        right[middle[upper]] = before + (middle + 1 + high)[upper] // 2
        low = np.append(low[lower], middle[upper] + 1)
        high = np.append(middle[lower], high[upper])
    gaps_left = np.zeros(len(owner), bool)
    searches = _Splits(splits.feature[owner], np.concatenate(borders), gaps_left, left, right)
    joined = _Splits(*map(np.append, splits, searches))
    for array in joined:
        array[nodes] = array[before + tops]
    joined.left[before + tops] = joined.right[before + tops] = -1  # Now they are nobody's parents.
    return joined
