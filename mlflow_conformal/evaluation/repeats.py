"""Which labelled rows were seen before. A row's own target never decides that.

Dropping only the rows whose target recurs would leave the surprises, and look like drift.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.fingerprints import reused, runs_of

# So many rows in the same order are the same rows, even in a table of few distinct ones.
_RUN = 32


class Hashes(NamedTuple):
    """Of rows: without and with their target; their time; their entity and time. 0 if unknown."""

    features: Array
    prints: Array
    times: Array
    keys: Array

    def take(self, rows: Array) -> Self:
        """Some of the rows."""
        return type(self)(*(hashes[rows] for hashes in self))


def repeats(old: Hashes, new: Hashes, measured: bool, whole: bool = False) -> Array:
    """Mark the ``new`` rows that are among the ``old``.

    ``measured`` targets hardly ever tie. ``whole`` says that ``old`` is one batch, which may have
    been sent again.
    """
    found = _among(new.keys, old.keys) & (new.keys != 0)
    # Rows of different times are different rows.
    doubtful = _among(new.times, old.times) | (new.times == 0) | (old.times == 0).any()
    doubtful &= (new.keys == 0) | (old.keys == 0).any()
    old = old.take(_among(old.times, new.times) | (old.times == 0) | (new.times == 0).any())
    new = new.take(doubtful)
    same = reused(old.prints, new.prints)
    if not measured:
        same &= _same_targets(old.features, old.prints, new.features, new.prints).any()
        runs = (runs_of(hashes, _RUN) for hashes in (*old[:2], *new[:2]))
        if (starts := _same_targets(*runs)).any():
            same |= np.convolve(starts, np.ones(_RUN)) > 0
    found[doubtful] |= same | (whole and np.array_equal(np.sort(old.prints), np.sort(new.prints)))
    return np.asarray(found)


def _among(values: Array, others: Array) -> Array:
    return np.asarray(pd.Index(values).isin(others))


def _same_targets(old: Array, old_prints: Array, new: Array, new_prints: Array) -> Array:
    """Mark the features that recur, unless even one of those has a new target."""
    latest = ~pd.Index(old).duplicated("last")
    places = pd.Index(old[latest]).get_indexer(new)
    known = places >= 0
    return np.asarray(known & (old_prints[latest][places[known]] == new_prints[known]).all())
