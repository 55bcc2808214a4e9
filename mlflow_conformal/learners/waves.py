"""Cosines that the processor takes many at a time. Importing this module compiles them."""

from math import factorial

import numpy as np

from mlflow_conformal.core.threads import compiled
from mlflow_conformal.core.types import Array

# Taylor's series in turns, highest power first. It is exact to 1e-15 within half a turn.
_TERMS = tuple((-4 * np.pi**2) ** k / factorial(2 * k) for k in reversed(range(14)))


@compiled("float64[:, ::1](float64[:, ::1])")
def cos(angles: Array) -> Array:
    """NumPy takes ten times as long, and in float32 it differs between machines."""
    given, found = angles.ravel(), np.empty(angles.size)
    for cell in range(len(given)):
        turns = given[cell] * (0.5 / np.pi)
        square, total = (turns - np.rint(turns)) ** 2, 0.0
        for term in _TERMS:
            total = total * square + term
        found[cell] = total
    return found.reshape(angles.shape)
