"""Compare a fast path with the model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mlflow_conformal.core.types import Array

# A link function may round differently in the last bits.
_LAST_BITS = 4
_log = logging.getLogger(__name__)


@contextmanager
def attempt(what: str) -> Iterator[None]:
    """Whatever goes wrong in building a fast path, the model itself is still there."""
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    except Exception:
        _log.debug("There is no fast path for %s.", what, exc_info=True)


def same_answers(found: Array, expected: Any) -> bool:
    """Whether two outputs of a booster are equal, but for the last bits of each row's largest."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    size = np.abs(expected).reshape(len(expected), -1).max(axis=1)
    error = np.abs(found - expected).reshape(len(expected), -1).max(axis=1)
    return bool((error <= _LAST_BITS * np.finfo(found.dtype).eps * size).all())


def same_features(found: Any, expected: Any) -> bool:
    """Whether two matrices are equal in type, in each value and in what they leave out."""
    if type(found) is not type(expected) or found.shape != expected.shape:
        return False
    if isinstance(found, pd.DataFrame):
        return bool(found.equals(expected))
    if sparse.issparse(found):
        parts = ("data", "indices", "indptr")
        return all(same_features(getattr(found, p), getattr(expected, p)) for p in parts)
    return found.dtype == expected.dtype and np.array_equal(found, expected, equal_nan=True)
