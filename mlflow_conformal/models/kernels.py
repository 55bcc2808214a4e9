"""The compiled tree walker. Importing this module compiles it."""

import numpy as np
from numba import uint32, uint64

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array

_LANES = 512
# Sweeping pays from so many rows on, for trees with up to so many splits on average.
_SWEPT_ROWS, _SWEPT_SPLITS = 128, 120
_WALK = "void(int32[::1], float32[::1], int32[::1], float32[:, ::1], uint32, int32[:, ::1])"


def are_small(nodes: Array, roots: Array) -> bool:
    """Whether the trees are so small that many rows are swept through them, which is faster."""
    return len(nodes) <= 4 * _SWEPT_SPLITS * len(roots)


def walk(nodes: Array, limits: Array, roots: Array, X: Array, halve: int, leaves: Array) -> None:
    """Fill ``leaves[tree, row]``.

    A node is four words: its limit, feature, left and right child. ``limits`` is the same memory
    read as floats. A negative child ``c`` is leaf ``~c``.
    """
    # A sweep first turns X over, which costs as much for two columns as it saves on a tree.
    suits = len(X) >= _SWEPT_ROWS and X.shape[1] <= 2 * len(roots) and are_small(nodes, roots)
    (_sweep if suits else _descend)(nodes, limits, roots, X, halve, leaves)


@compiled(_WALK)
def _sweep(nodes: Array, limits: Array, roots: Array, X: Array, halve: int, leaves: Array) -> None:
    """Apply each split to all rows, which the processor does many rows at a time.

    A node may have several parents, and has its turn after all of them.
    """
    waiting, ready = np.zeros((2, len(nodes) // 4 + 1), np.int32)
    for word in range(len(nodes)):
        if word % 4 >= 2 and nodes[word] >= 0:
            waiting[nodes[word]] += 1
    columns = X.T.copy()
    for tree in range(uint64(len(roots))):
        leaves[tree] = ready[0] = roots[tree]
        n_ready = int(roots[tree] >= 0)
        while n_ready:
            n_ready -= 1
            node = ready[n_ready]
            column, limit = uint64(nodes[4 * node + 1] >> halve), limits[4 * node]
            left, right = nodes[4 * node + 2], nodes[4 * node + 3]
            for row in range(uint64(len(X))):
                at, child = leaves[tree, row], left if columns[column, row] <= limit else right
                leaves[tree, row] = child if at == node else at
            for child in (left, right):
                if child >= 0:
                    waiting[child] -= 1
                    ready[n_ready] = child
                    n_ready += waiting[child] == 0


@compiled(_WALK)
def _descend(
    nodes: Array, limits: Array, roots: Array, X: Array, halve: int, leaves: Array
) -> None:
    """Many walks advance together without branches, so the processor overlaps their memory reads.

    Unsigned indices skip wraparound.
    """
    n_trees, n_rows = leaves.shape
    cells, found = X.ravel(), leaves.ravel()
    at = np.empty(_LANES, np.int32)
    slots, offsets = np.empty(_LANES, np.uint32), np.empty(_LANES, np.uint32)
    tree = row = 0
    while tree < n_trees and n_rows:
        active = uint64(0)
        while active < _LANES and tree < n_trees:
            slots[active], offsets[active] = tree * n_rows + row, row * X.shape[1]
            at[active] = found[slots[active]] = roots[tree]
            active += uint64(roots[tree] >= 0)
            tree, row = (tree + 1, 0) if row + 1 == n_rows else (tree, row + 1)
        while active:
            for lane in range(active):
                node = uint64(uint32(at[lane])) * uint64(4)
                value = cells[offsets[lane] + (uint32(nodes[node + uint64(1)]) >> halve)]
                at[lane] = nodes[node + uint64(3) - uint64(value <= limits[node])]
            lanes, active = active, uint64(0)
            for lane in range(lanes):  # Walks that reached a leaf drop out.
                child, slot = at[lane], slots[lane]
                found[slot] = child
                at[active], slots[active], offsets[active] = child, slot, offsets[lane]
                active += uint64(child >= 0)


@compiled("float64[:, ::1](float64[:, ::1], int32[:, ::1], optional(float64[:, ::1]))")
def average(values: Array, leaves: Array, around: Array | None) -> Array:
    """Each row's mean vote, or its mean squared distance from ``around``.

    Trees are summed in order, as scikit-learn does on one thread. Leaves that are not negative
    do not vote.
    """
    n_trees, n_rows = leaves.shape
    width = values.shape[1]
    sums, absent = np.zeros((n_rows, width)), np.zeros(n_rows)
    for tree in range(n_trees):
        for row in range(n_rows):
            leaf = uint64(~leaves[tree, row])
            if leaves[tree, row] >= 0:
                absent[row] += 1
            elif width == 1:  # A loop of one step would cost more than its body.
                vote = values[leaf, 0]
                sums[row, 0] += vote if around is None else (vote - around[row, 0]) ** 2
            else:
                for k in range(width):
                    vote = values[leaf, k]
                    sums[row, k] += vote if around is None else (vote - around[row, k]) ** 2
    for row in range(n_rows):
        for k in range(width):
            sums[row, k] /= n_trees - absent[row]
    return sums
