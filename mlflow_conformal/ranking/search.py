"""Binary searches without branches. Importing this module compiles them."""

import numpy as np
from numba import uint64

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array


@compiled("int64[:, ::1](float64[::1], int64[::1], int64[::1], float64[:, ::1])")
def count_by_column(values: Array, starts: Array, sizes: Array, queries: Array) -> Array:
    """How many values of its column's sorted run are not above each query.

    A row's searches take each step together, so the processor overlaps their memory reads.
    """
    counts = np.zeros(queries.shape, np.int64)
    steps = int(np.log2(max(sizes.max(), 1))) + 1
    for row in range(len(queries) if len(values) else 0):
        own, asked = counts[row], queries[row]
        for step in range(steps - 1, -1, -1):
            for column in range(len(own)):
                more = min(own[column] + (1 << step), sizes[column])
                value = values[uint64(max(starts[column] + more - 1, 0))]
                own[column] += (more - own[column]) * (not value > asked[column])
    return counts
