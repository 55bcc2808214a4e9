"""Sort and search values within categories, for all categories at once."""

from typing import Any, Literal

import numpy as np

from mlflow_conformal.core.types import Array

# From this size on, a search is faster if its queries are sorted first.
_LARGE = 1000
# From this many rows on, a search for each column is faster than one for all.
_TALL = 50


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
        self._values, self.sizes = values, sizes
        self.starts = np.cumsum(sizes) - sizes
        self._single = len(sizes) == 2
        self.keys = self._keys(
            values, 0 if self._single else np.repeat(np.arange(len(sizes)), sizes)
        )

    def _keys(self, values: Array, codes: Any) -> Array:
        if self._single:
            return values
        # Complex numbers sort by their real part first.
        keys = np.empty(np.shape(values), np.complex128)
        keys.real, keys.imag = codes, values
        return keys

    def count(self, values: Array, codes: Any, side: Literal["left", "right"]) -> Any:
        """The values of each row's category that are below (or, for ``right``, not above) it."""
        if np.shape(codes)[:1] == (1,) and values.ndim == 2 and len(values) >= _TALL:
            runs = (self._values[self.starts[code] :][: self.sizes[code]] for code in codes[0])
            columns = np.ascontiguousarray(values.T)  # Each has one category.
            return np.array(
                [run.searchsorted(column, side) for run, column in zip(runs, columns, strict=True)]
            ).T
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
