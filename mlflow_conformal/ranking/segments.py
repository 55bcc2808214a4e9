"""Sort and search values within categories, for all categories at once."""

from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from mlflow_conformal.core.types import Array

# From this size on, a search is faster if its queries are sorted first.
_LARGE = 1000
# From this many rows on, a search for each column is faster than one for all.
_TALL = 50
# From this many on, those searches are worth importing Numba for.
_HUGE = 500_000
# So few searches are not worth building the keys for.
_FEW = 4


def sorting(values: Array, codes: Any) -> Array:
    """The order by category, and within it by value."""
    order = np.argsort(values)
    if np.ndim(codes) and codes.any():
        narrow = codes[order].astype(np.min_scalar_type(-codes.max() - 1))  # Sorts by radix.
        order = order[np.argsort(narrow, kind="stable")]
    return order


class Segments:
    """Values that ascend within each category. The last category is empty."""

    def __init__(self, values: Array, sizes: Array) -> None:
        self.values, self.sizes = values, sizes
        self.starts = np.cumsum(sizes) - sizes
        self._single = len(sizes) == 2

    @classmethod
    def of(cls, values: Array, codes: Array) -> Self:
        """Sort values."""
        sizes = np.bincount(codes, minlength=int(codes.max(initial=0)) + 2)
        return cls(values[sorting(values, codes)], sizes)

    def merged(self, values: Array, codes: Array) -> Self:
        """With more values, which may be of new categories."""
        order, last = sorting(values, codes), len(self.sizes) - 1
        values, codes = values[order], codes[order]
        known = np.minimum(codes, last)
        places = self.starts[known] + self.count(values, known, "right")
        sizes = np.bincount(codes, minlength=max(last, int(codes.max(initial=0)) + 1) + 1)
        sizes[: last + 1] += self.sizes
        return type(self)(np.insert(self.values, places, values), sizes)

    def without(self, places: Array) -> Self:
        """Without the values at these places."""
        if len(places) == 0:
            return self
        codes = np.searchsorted(self.starts + self.sizes, places, "right")
        sizes = self.sizes - np.bincount(codes, minlength=len(self.sizes))
        return type(self)(np.delete(self.values, places), sizes)

    @cached_property
    def keys(self) -> Array:
        """The values, in a form that ascends across the categories too."""
        codes = 0 if self._single else np.repeat(np.arange(len(self.sizes)), self.sizes)
        return self._keys(self.values, codes)

    def _keys(self, values: Array, codes: Any) -> Array:
        if self._single:
            return values
        # Complex numbers sort by their real part first.
        keys = np.empty(np.shape(values), np.complex128)
        keys.real, keys.imag = codes, values
        return keys

    def _run(self, code: int) -> Array:
        return self.values[self.starts[code] :][: self.sizes[code]]

    def count(self, values: Array, codes: Any, side: Literal["left", "right"]) -> Any:
        """The values of each row's category that are below (or, for ``right``, not above) it."""
        if np.shape(codes)[:1] == (1,) and values.ndim == 2 and len(values) >= _TALL:
            if values.size >= _HUGE and side == "right":
                from mlflow_conformal.ranking.search import count_by_column

                own, asked = (np.require(v, float, ["C", "W"]) for v in (self.values, values))
                return count_by_column(own, self.starts[codes[0]], self.sizes[codes[0]], asked)
            runs = map(self._run, codes[0])
            columns = np.ascontiguousarray(values.T)  # Each has one category.
            return np.array(
                [run.searchsorted(column, side) for run, column in zip(runs, columns, strict=True)]
            ).T
        if not self._single and 0 < values.size == np.size(codes) <= _FEW:
            pairs = zip(np.ravel(codes).tolist(), values.ravel().tolist(), strict=True)
            each = [self._run(code).searchsorted(value, side) for code, value in pairs]
            return np.array(each).reshape(values.shape)
        queries = self._keys(values, codes)
        if min(queries.size, len(self.keys)) < _LARGE:
            found = np.searchsorted(self.keys, queries, side)
        else:
            order = sorting(values.ravel(), 0 if self._single else queries.real.ravel().astype(int))
            found = np.empty(queries.shape, np.intp)
            found.ravel()[order] = np.searchsorted(self.keys, queries.ravel()[order], side)
        if self._single and np.ndim(codes) == 0 and codes == 0:
            return found
        return np.minimum(np.maximum(found - self.starts[codes], 0), self.sizes[codes])
