"""PyTorch tensors as arrays, and columns that hold an array in each row."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array, TableLike


def is_tensor(value: object) -> bool:
    """Whether it is one of PyTorch's tensors."""
    return hasattr(value, "requires_grad") and hasattr(value, "numpy")


def from_tensor(value: Any) -> Any:
    """A tensor as an array, whatever its device and gradient. Anything else stays as it is."""
    if not is_tensor(value):
        return value
    short = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16.
    return (value.float() if short else value).numpy(force=True)


def as_column(values: Any) -> TableLike:
    """Values for a frame's column. With more than one axis, each cell is an array."""
    array = np.atleast_1d(from_tensor(values))
    return array if array.ndim == 1 else pd.Series(list(array), dtype=object)


def element_type(column: pd.Series) -> str:
    """The dtype that the cells share, if all are numeric arrays; or else an empty string."""
    cells = column if column.dtype == object else ()
    if len(cells) == 0 or not all(isinstance(cell, np.ndarray) for cell in cells):
        return ""
    dtype, *others = {cell.dtype for cell in column}
    return str(dtype) if dtype.kind in "fiub" and not others else ""


def as_elements(values: Any, dtype: Any, title: str) -> Array:
    """Numbers in ``dtype``. Floats may lose precision, but nothing is rounded to a whole number."""
    with suppress(TypeError, ValueError, OverflowError), np.errstate(invalid="ignore"):
        array = np.asarray(from_tensor(values))
        cast = array.astype(dtype, copy=False)
        if values is not None and (cast.dtype.kind == "f" or np.array_equal(cast, array)):
            return cast
    raise ConformalError(f"{title} must hold numbers of type {np.dtype(dtype)}. Correct it.")


def stacked(cells: Array, title: str) -> Array:
    """A column as one array, with the rows on its first axis."""
    if cells.dtype != object or not isinstance(cells[0], np.ndarray | list):
        return cells
    if len({np.shape(cell) for cell in cells}) > 1:
        raise ConformalError(f"{title} holds arrays of several shapes. Pad them to one.")
    return np.array(cells.tolist())
