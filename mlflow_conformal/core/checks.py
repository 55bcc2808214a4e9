"""Turn arguments into the values that the mathematics expects, or say why not."""

import zlib
from fractions import Fraction
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.types import Array, Seed, TableLike

_FINEST = 10**9


def as_level(value: Any, name: str = "confidence") -> Fraction:
    """The decimal that a probability strictly between 0 and 1 was meant to be.

    >>> as_level(0.9)
    Fraction(9, 10)
    """
    if isinstance(value, Real) and 0 < float(value) < 1:
        # Through text, so that float32's 0.9 is 0.9.
        return _exact(float(str(value)) if isinstance(value, np.floating) else float(value))
    percent = isinstance(value, Real) and 1 < float(value) < 100
    hint = f" For {value:g}%, pass {float(value) / 100:g}." if percent else ""
    raise ConformalError(f"{name} must be a number strictly between 0 and 1, not {value!r}.{hint}")


@lru_cache(maxsize=256)
def _exact(value: float) -> Fraction:
    step = Fraction(1, _FINEST)
    return min(max(Fraction(value).limit_denominator(_FINEST), step), 1 - step)


def suffix(level: Fraction | float) -> str:
    """A level in percent, as metric keys end: ``90`` or ``97.5``."""
    return f"{float(level * 100):.10g}"


def as_count(value: Any, name: str, least: int = 1) -> int:
    """A whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConformalError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def as_amount(value: Any, name: str) -> float:
    """A finite number that is not negative."""
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise ConformalError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)


def as_vector(values: TableLike, name: str, rows: int) -> Array:
    """One value a row, aligned by position."""
    # NumPy would spell a list's numbers and gaps as text if one item is text.
    array = np.asarray(pd.Series(values) if _is_flat_list(values) else values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (rows,):
        raise ConformalError(
            f"{name} must have one value for each of {count(rows)}, but its shape is {array.shape}."
        )
    return array


def _is_flat_list(values: Any) -> bool:
    return isinstance(values, list | tuple) and len(values) > 0 and np.ndim(values[0]) == 0


def as_floats(values: TableLike, name: str) -> Array:
    """Float64 values, with NaN for gaps."""
    array = np.asarray(values)
    if array.dtype.kind in "fiub":
        return array.astype(np.float64, copy=False)
    if array.dtype.kind not in "OUST":
        raise ConformalError(f"{name} must hold numbers, not {array.dtype}. Convert it first.")
    cells = array.astype(object).ravel()
    cells[pd.isna(cells)] = np.nan
    try:
        return cells.astype(np.float64).reshape(array.shape)
    except (TypeError, ValueError, OverflowError):
        bad = [cell for cell in cells if not _is_number(cell)]
        raise ConformalError(
            f"{name} must hold numbers, but has something else in {count(len(bad))}: "
            f"{listing(bad, 3)}. Correct those rows."
        ) from None


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def as_finite(values: TableLike, name: str) -> Array:
    """Float64 values without NaN or infinity."""
    array = as_floats(values, name)
    if not np.vdot(array, array) < np.inf:  # One quick pass; only overflow is a false alarm.
        refuse_rows(
            ~np.isfinite(array), f"{name} is missing or infinite", "Fill in or remove those rows."
        )
    return array


def as_finite_vector(values: TableLike, name: str, rows: int) -> Array:
    """One finite number a row."""
    return as_finite(as_vector(values, name, rows), name)


def per_row(values: TableLike, name: str, rows: int) -> Array:
    """One number a row, from a scalar or a vector. Infinities are allowed."""
    array = as_floats(as_vector(values, name, rows) if np.ndim(values) else values, name)
    refuse_rows(np.isnan(array), f"{name} is missing", "Give a number for each row.")
    return np.broadcast_to(array, rows)


def refuse_rows(bad: Array, fault: str, remedy: str) -> None:
    """Raise if any row is bad, with their number and the first one's position."""
    if bad.any():
        rows = np.flatnonzero(np.atleast_1d(bad).reshape(len(np.atleast_1d(bad)), -1).any(axis=1))
        raise ConformalError(
            f"{fault} in {count(len(rows))}, first at position {rows[0]}. {remedy}"
        )


def capped(costs: Array) -> Array:
    """An unbounded row costs as much as the worst bounded one: leaving it out would flatter."""
    return np.asarray(np.minimum(costs, costs[np.isfinite(costs)].max(initial=0)))


def generator(seed: Seed, purpose: str = "") -> np.random.Generator:
    """A generator that is never NumPy's global one.

    A purpose gives a whole-number seed a stream of its own, so that our draws are independent
    of data that the user made from the same seed.
    """
    if isinstance(seed, np.random.RandomState):
        seed = int(seed.randint(2**31))
    if seed is None or isinstance(seed, np.random.Generator | np.random.SeedSequence):
        return np.random.default_rng(seed)
    number = as_count(seed, "random_state", least=0)
    return np.random.default_rng([number, zlib.crc32(purpose.encode())] if purpose else number)
