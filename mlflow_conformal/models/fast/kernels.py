"""What boosted trees need before and after the walker. Importing this module compiles it."""

import math

import numpy as np
from numba import uint64

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array

_PRECISIONS = ("float32", "float64")


@compiled("float32[:, ::1](float64[:, ::1], int64[::1], float64[::1], int64[::1])")
def rank(X: Array, used: Array, limits: Array, starts: Array) -> Array:
    """For each ``used`` column, how many of its limits are below each value.

    A rank goes the same way as its value at every split, and float32 holds it exactly. It is given
    twice: with gaps above all ranks, and with gaps below.
    """
    cells = np.empty((len(X), 2 * len(used)), np.float32)
    low, values = np.empty(len(X), np.uint64), np.empty(len(X))
    for k in range(len(used)):
        first, size = uint64(starts[k]), uint64(starts[k + 1] - starts[k])
        for row in range(len(X)):
            low[row], values[row] = first, X[row, used[k]]
        while size > 1:  # All rows take each step of the search together, without branches.
            half = size >> uint64(1)
            for row in range(len(X)):
                low[row] += half * uint64(limits[low[row] + half - uint64(1)] < values[row])
            size -= half
        for row in range(len(X)):
            below = np.float32(low[row] - first + uint64(limits[low[row]] < values[row]))
            gap = np.isnan(values[row])
            cells[row, 2 * k], cells[row, 2 * k + 1] = (
                np.inf if gap else below,
                -1 if gap else below,
            )
    return cells


def _add(values: Array, leaves: Array, outputs: Array, start: Array) -> Array:
    """Add each tree's leaves to its output, in the libraries' order and precision."""
    sums = np.empty((len(start), leaves.shape[1]), values.dtype)
    for output in range(len(start)):
        sums[output] = start[output]
    for tree in range(len(leaves)):
        own, found = sums[outputs[tree]], leaves[tree]
        for row in range(len(own)):
            own[row] += values[uint64(~found[row])]
    return sums


def _exp(values: Array) -> Array:
    """The C library's exponential, as the boosters use it. NumPy's can differ in the last bit."""
    result = np.empty(values.shape, values.dtype)
    for row, column in np.ndindex(values.shape):
        result[row, column] = math.exp(values[row, column])
    return result


add = {
    np.dtype(t): compiled(f"{t}[:, ::1]({t}[::1], int32[:, ::1], int64[::1], {t}[::1])")(_add)
    for t in _PRECISIONS
}
exp = {np.dtype(t): compiled(f"{t}[:, ::1]({t}[:, :])")(_exp) for t in _PRECISIONS}
