"""Compiled kernels, and running them on pieces of a batch across the cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import ceil
from typing import Any, TypeVar

import numpy as np
from joblib import cpu_count

from mlflow_conformal.core.types import Array

T = TypeVar("T")


def compiled(signature: str, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile with Numba at import, so that no request waits for it, and release the GIL."""
    import numba

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        kernel: Callable[..., Any]
        try:
            kernel = numba.njit(signature, nogil=True, cache=True, **options)(function)
        except (RuntimeError, OSError):  # There is nowhere to write the cache.
            kernel = numba.njit(signature, nogil=True, **options)(function)
        return kernel

    return decorate


def pieces(rows: int, size: int) -> list[slice]:
    """Cut ``rows`` into pieces of at most ``size``. No rows give one empty piece."""
    size = max(size, 1)
    return [slice(start, min(start + size, rows)) for start in range(0, max(rows, 1), size)]


def spaced(rows: int, most: int) -> Array:
    """The positions of at most ``most`` rows, at even steps through all of them."""
    return np.arange(0, rows, max(ceil(rows / most), 1))


@cache
def _cores() -> int:
    return int(cpu_count())


def across_cores(work: Callable[[slice], T], rows: int, least: int, most: int) -> list[T]:
    """Apply ``work`` to pieces of at most ``most`` rows, on threads if each gets ``least``.

    The threads end with the call, so a server that forks inherits none.
    """
    threads = min(_cores(), rows // max(least, 1))
    if threads <= 1:
        return [work(piece) for piece in pieces(rows, most)]
    rounds = ceil(rows / (max(most, 1) * threads))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, pieces(rows, ceil(rows / (rounds * threads)))))
