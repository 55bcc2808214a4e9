"""The loops behind Venn-Abers bounds. Importing this module compiles them."""

import numpy as np

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array


@compiled("int64(int64[:, ::1], int64, int64, int64)", inline="always")
def _turn(points: Array, a: int, b: int, c: int) -> int:
    """Positive if the path through three points turns left."""
    left: int = (points[b, 0] - points[a, 0]) * (points[c, 1] - points[a, 1])
    right: int = (points[b, 1] - points[a, 1]) * (points[c, 0] - points[a, 0])
    return left - right


@compiled("float64[::1](int64[::1], int64[::1])")
def upper_bounds(sizes: Array, ones: Array) -> Array:
    """The isotonic fit at one more row with the label 1, put at each score in turn and past all.

    The distinct scores ascend, and each has so many rows, and so many ``ones``. The fit is a slope
    of the lower convex hull of their running sums. As the new row moves right, one point at a
    time drops by (1, 1), and the hull is mended there (Vovk, Petej and Fedorova 2015).
    """
    k = len(sizes)
    points = np.zeros((k + 2, 2), np.int64)
    points[0] = -1
    points[2:, 0], points[2:, 1] = np.cumsum(sizes), np.cumsum(ones)
    hull, top = np.empty(k + 2, np.int64), -1  # From right to left, so that its left end is on top.
    for at in range(k + 1, -1, -1):
        while top > 0 and _turn(points, at, hull[top], hull[top - 1]) <= 0:
            top -= 1
        top += 1
        hull[top] = at
    bounds = np.ones(k + 1)
    for at in range(1, k + 1):
        left, right = hull[top], hull[top - 1]
        bounds[at - 1] = (points[right, 1] - points[left, 1]) / (points[right, 0] - points[left, 0])
        points[at, 0] = points[at - 1, 0] + sizes[at - 1]
        points[at, 1] = points[at - 1, 1] + ones[at - 1]
        if _turn(points, left, right, at) < 0:
            top -= 1
            while top > 0 and _turn(points, at, hull[top], hull[top - 1]) <= 0:
                top -= 1
            top += 1
            hull[top] = at
    return bounds


@compiled("int64[::1](float64[::1], Array(float64, 1, 'A', readonly=True))")
def places(edges: Array, scores: Array) -> Array:
    """Like ``edges.searchsorted(scores)``, without the branches that unsorted scores mispredict.

    There must be one edge less than a power of two.
    """
    found, step = np.zeros(len(scores), np.int64), (len(edges) + 1) // 2
    while step:
        for row in range(len(scores)):
            found[row] += step * (edges[np.uint64(found[row] + step - 1)] < scores[row])
        step //= 2
    return found
