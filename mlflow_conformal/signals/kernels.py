"""The compiled part of the neighbour search. Importing this module compiles it."""

import numpy as np

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array


@compiled(
    "void(float32[:, ::1], float32[:, ::1], float32[:, ::1], float64[::1], boolean,"
    " int64[:, ::1], float64[:, ::1])",
    fastmath={"reassoc", "contract"},
)
def select(
    rough: Array,
    queries: Array,
    stored: Array,
    slack: Array,
    measure: bool,
    nearest: Array,
    squares: Array,
) -> None:
    """Fill ``nearest`` with each query's neighbours, ties going to the earlier stored row.

    ``rough`` orders the stored rows to within ``slack``. Rows that it cannot separate are measured
    exactly, so the answer does not depend on how a matrix product was rounded. ``squares`` gets
    the squared distances if ``measure`` is set.
    """
    k, n_stored = nearest.shape[1], len(stored)
    best, shortlist = np.empty(k, np.float32), np.empty(n_stored, np.int64)
    for i in range(len(queries)):
        row, listed, bar = rough[i], 0, np.float32(np.inf)
        best[:] = np.inf
        for j in range(n_stored):
            if row[j] <= bar:
                shortlist[listed] = j
                listed += 1
                if row[j] < best[k - 1]:
                    for place in range(k - 1, 0, -1):  # Insertion without branches.
                        best[place] = max(best[place - 1], min(best[place], row[j]))
                    best[0] = min(best[0], row[j])
                    bar = np.float32(best[k - 1] + slack[i])
        kept = 0
        for j in shortlist[:listed]:
            shortlist[kept] = j
            kept += row[j] <= bar
        if kept == k and not measure:
            nearest[i] = shortlist[:k]
            continue
        squares[i] = np.inf
        query = queries[i]
        for j in shortlist[:kept]:
            other, square = stored[j], 0.0
            for column in range(len(query)):
                square += np.float64(query[column] - other[column]) ** 2
            place = k
            while place > 0 and square < squares[i, place - 1]:
                if place < k:
                    squares[i, place], nearest[i, place] = (
                        squares[i, place - 1],
                        nearest[i, place - 1],
                    )
                place -= 1
            if place < k:
                squares[i, place], nearest[i, place] = square, j
