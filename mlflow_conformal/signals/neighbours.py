"""Exact nearest neighbours: a float32 matrix product narrows the field, then a kernel decides."""

import numpy as np

from mlflow_conformal.core.threads import across_cores
from mlflow_conformal.core.types import Array

_CELLS_A_PIECE = 1_000_000


class Neighbours:
    """Stored float32 rows, searched by Euclidean distance."""

    def __init__(self, stored: Array) -> None:
        from mlflow_conformal.signals import kernels

        self._select = kernels.select
        self._stored = np.require(stored, requirements=["C", "W"])
        self._halves = (np.einsum("ij,ij->i", stored, stored, dtype=np.float64) / 2).astype("f4")
        self._reach = np.sqrt(2 * float(self._halves.max()))

    def find(self, queries: Array, k: int, measure: bool) -> Array:
        """The positions of each query's ``k`` neighbours; or, to ``measure``, their distances."""
        stored = self._stored
        nearest = np.empty((len(queries), k), np.int64)
        squares = np.empty((len(queries), k))
        lengths = np.sqrt(np.einsum("ij,ij->i", queries, queries), dtype=np.float64)
        # Twice the worst rounding error of a float32 dot product of this length.
        slack = (stored.shape[1] + 8) * 2.0**-23 * self._reach * (lengths + self._reach)

        def work(rows: slice) -> None:
            rough = queries[rows] @ stored.T
            np.subtract(self._halves, rough, out=rough)
            self._select(
                rough, queries[rows], stored, slack[rows], measure, nearest[rows], squares[rows]
            )

        # Narrow rows want a piece that stays in the cache; wide ones, a larger matrix product.
        size = _CELLS_A_PIECE * min(1 + stored.shape[1] // 256, 5) // len(stored)
        across_cores(work, len(queries), size, size)
        return np.sqrt(squares) if measure else np.sort(nearest, axis=1)
