"""The compiled tree grower. Importing this module compiles it."""

import numpy as np
from numba import uint64

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array

# A split is sought among runs of 8 of the 256 bins. They start at random, which smooths the fit.
_RUN, _CELLS = 8, 33


@compiled(
    "int64(uint8[:, ::1], float64[:, ::1], float64[::1], int64[::1], int64, int64, int64, int64,"
    " int32[:, ::1], int64[::1])",
    fastmath=True,
    error_model="numpy",
)
def grow(
    bins: Array,
    pulls: Array,
    weights: Array,
    rows: Array,
    depth: int,
    least: int,
    tries: int,
    seed: int,
    nodes: Array,
    leaves: Array,
) -> int:
    """Grow a least-squares tree, and give the number of its splits.

    ``bins`` has a line for each feature, and ``pulls`` are weighted targets. Rows without weight
    follow the splits but do not choose them. Each node ``tries`` some features, and each leaf has
    ``least`` weight. ``nodes`` gets each split's bin, feature and children, ``leaves`` each row's.
    """
    n_features, width = len(bins), pulls.shape[1]
    sums, mass = np.zeros((_CELLS, width)), np.zeros(_CELLS)
    total, left = np.zeros(width), np.zeros(width)
    order, spare = np.arange(n_features), np.zeros(len(rows), np.int64)
    # Each entry: where a node's rows start, where their weighted ones end and they end, its depth,
    # and its parent's word for it.
    stack = np.zeros((depth + 2, 5), np.int64)
    for row in rows:
        stack[0, 1] += weights[row] > 0
    stack[0, 2], words = len(rows), nodes.ravel()
    waiting, n_splits, n_leaves, state = 1, 0, 0, seed
    while waiting:
        waiting -= 1
        start, middle, end, level, word = stack[waiting]
        total[:], weight = 0.0, 0.0
        for row in rows[start:middle]:
            weight += weights[row]
            for k in range(width):
                total[k] += pulls[row, k]
        best, feature, limit = 1e-12, -1, 0
        for attempt in range(tries if level < depth and weight >= 2 * least else 0):
            state = (state * 48271 + 1) % 2147483647
            pick, offset = attempt + state // _RUN % (n_features - attempt), state % _RUN
            order[attempt], order[pick] = order[pick], order[attempt]
            line = bins[order[attempt]]
            sums[:], mass[:], left[:], before = 0.0, 0.0, 0.0, 0.0
            for row in rows[start:middle]:
                at = uint64(row)
                cell = uint64(line[at] + offset) // uint64(_RUN)
                mass[cell] += weights[at]
                if width == 1:  # A loop of one step would cost more than its body.
                    sums[cell, 0] += pulls[at, 0]
                else:
                    for k in range(width):
                        sums[cell, k] += pulls[at, k]
            for cell in range(_CELLS - 1):
                if mass[cell] > 0:
                    before, gain = before + mass[cell], 0.0
                    for k in range(width):
                        left[k] += sums[cell, k]
                        gain += (left[k] * weight - total[k] * before) ** 2
                    if least <= before <= weight - least:
                        gain /= before * (weight - before) * weight
                        if gain > best:
                            best, feature = gain, order[attempt]
                            limit = (cell + 1) * _RUN - 1 - offset
        if level:
            words[word] = ~n_leaves if feature < 0 else n_splits
        if feature < 0:
            for row in rows[start:end]:
                leaves[row] = n_leaves
            n_leaves += 1
            continue
        cut, moved, weighted = start, 0, 0
        for place in range(start, end):  # A stable partition keeps the weighted rows first.
            row = rows[place]
            rows[cut] = spare[moved] = row
            goes_left = bins[feature, row] <= limit
            cut, moved = cut + goes_left, moved + (not goes_left)
            weighted += goes_left and place < middle
        for place in range(moved):
            rows[cut + place] = spare[place]
        nodes[n_splits, 0], nodes[n_splits, 1] = limit, feature
        stack[waiting] = cut, cut + middle - start - weighted, end, level + 1, 4 * n_splits + 3
        stack[waiting + 1] = start, start + weighted, cut, level + 1, 4 * n_splits + 2
        waiting, n_splits = waiting + 2, n_splits + 1
    return n_splits
