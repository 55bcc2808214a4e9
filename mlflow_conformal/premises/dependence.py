"""Tests of whether the errors of rows resemble each other: in sequence, in time or by entity.

A finding must be both significant and strong enough to move coverage. Errors are reduced to ranks,
with ties broken at random, so that on exchangeable rows every order is equally likely.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.types import Array, ColumnName
from mlflow_conformal.premises.columns import is_named_as_id, is_sorted
from mlflow_conformal.ranking.segments import sorting

FEWEST_ROWS = 30
_MOST_ROWS, _STRETCHES = 20_000, 20
_Z = 3.5
_SERIAL, _SHARED, _BETWEEN_BLOCKS = 0.12, 0.15, 0.03
_BLOCKS = 10
_SORTED_RUNS = 4


def stretches(rows: int, most: int = _MOST_ROWS) -> Array:
    """The positions of all rows; or of stretches of a long table, from its start to its end."""
    if rows <= most:
        return np.arange(rows)
    starts = np.linspace(0, rows - most // _STRETCHES, _STRETCHES, dtype=int)
    return (starts[:, None] + np.arange(most // _STRETCHES)).ravel()


def sorted_by_label(y: Array) -> bool:
    """Whether the rows come in a few blocks of each class, or a few sorted stretches of floats."""
    runs = int(np.clip(len(y) // 50, 1, _SORTED_RUNS))
    if y.dtype.kind == "f":
        return is_sorted(y, runs)
    changes = int((y[1:] != y[:-1]).sum())
    unsorted = len(y) * (1 - ((np.bincount(y) / len(y)) ** 2).sum())
    return 0 < changes < min(runs * len(np.unique(y)), unsorted / 2)


def sorted_by_score(errors: Array, y: Array) -> bool:
    """Whether rows of classes are sorted by the model's score.

    Among the rows of one class that err to one side, the errors are then sorted too.
    """
    if y.dtype.kind == "f":
        return False
    cells = 2 * y.astype(np.intp) + (errors > 0)
    errors = errors[cells == np.bincount(cells).argmax()].astype(float)
    if not sorted_by_label(errors):
        return False
    commonest = np.unique(errors, return_counts=True)[1].max()
    return bool(len(errors) - commonest >= FEWEST_ROWS // 2)  # Fewer may be in order by chance.


class Errors:
    """Rows' errors as standardised ranks within ``strata``, one series for each of ``scores``."""

    def __init__(self, scores: Sequence[Array], strata: Array | int = 0) -> None:
        rows = len(scores[0])
        rng = generator(0, "ties")
        ties, self._shuffle = rng.permutation(rows), rng.permutation(rows)
        codes = np.unique(np.broadcast_to(strata, rows), return_inverse=True)[1]
        sizes = np.bincount(codes)
        self.ranks = np.empty((len(scores), rows))
        for ranks, score in zip(self.ranks, scores, strict=True):
            order = ties[sorting(score[ties], codes[ties])]
            within = np.arange(rows) - (sizes.cumsum() - sizes)[codes[order]]
            ranks[order] = ((within + 0.5) / sizes[codes[order]] - 0.5) * np.sqrt(12)

    def _order(self, keys: Array) -> Array:
        return np.asarray(self._shuffle[np.argsort(keys[self._shuffle], kind="stable")])

    def in_sequence(self, times: Array | None = None, least: float = _SERIAL) -> str | None:
        """What shows that the errors depend on the rows' order, or on their ``times``."""
        in_order = times is None or is_sorted(times)
        ranks = self.ranks if in_order else self.ranks[:, self._order(np.asarray(times))]
        rows = ranks.shape[1]
        serial = (ranks[:, 1:] * ranks[:, :-1]).mean(axis=1).max()
        if serial > max(least, _Z / np.sqrt(rows)):
            return f"consecutive rows have similar errors (rank correlation {serial:.2f})"
        blocks = np.array_split(ranks, _BLOCKS, axis=1)
        between = sum(block.shape[1] * block.mean(axis=1) ** 2 for block in blocks)
        if np.max(between) > max(_BETWEEN_BLOCKS * rows, special.chdtri(_BLOCKS - 1, 2e-4)):
            return "the errors change from one stretch of rows to another"
        return None

    def likeness(self, name: ColumnName, column: pd.Series, codes: Array) -> tuple[float, float]:
        """The correlation of errors in rows with the same code, and its standard error.

        A measurement, unlike a serial number, makes nearby values alike too. That is taken off.
        """
        order = self._order(codes)
        order = order[codes[order] >= 0]
        products = self.ranks[:, order[1:]] * self.ranks[:, order[:-1]]
        same = np.diff(codes[order]) == 0
        if same.all() or not same.any():
            return 0.0, 1.0
        alike, variance = products[:, same].mean(axis=1), 1 / same.sum()
        if is_named_as_id(name):
            return float(alike.max()), float(np.sqrt(variance))
        # Any category may have wider errors than another, so only the first series counts.
        if column.dtype.kind in "fiu":
            alike = alike - products[:, ~same].mean(axis=1)
            variance = variance + 1 / (~same).sum()
        return float(alike[0]), float(np.sqrt(variance))

    def within_entities(self, name: ColumnName, column: pd.Series, codes: Array) -> str | None:
        """What shows that rows with the same value in a column err alike, if anything."""
        alike, error = self.likeness(name, column, codes)
        if alike <= max(_SHARED, _Z * error):
            return None
        return f"rows with the same {name!r} have similar errors (rank correlation {alike:.2f})"


def copies(prints: Array, y: Array) -> str | None:
    """What shows that rows were copied, rather than equal by chance; if anything."""
    _, firsts, counts = np.unique(prints, return_index=True, return_counts=True)
    if y.dtype.kind in "iu" and len(counts) < len(prints):
        rows = np.bincount(y)
        distinct = np.bincount(y[firsts], minlength=y.max() + 1)
        copied = (distinct < 0.6 * rows) & (distinct >= 10)
        if copied.any() and ((distinct >= 0.97 * rows) & (rows >= 100)).any():
            many, few = rows[copied][0], distinct[copied][0]
            return f"the {many:,} rows of one class are copies of only {few:,}"
    if len(counts) > 0.6 * len(prints) or len(counts) < 2:
        return None
    # Chance gives uneven counts, and never the same measurement to many digits.
    too_even = special.chdtr(len(counts) - 1, len(counts) * counts.var() / counts.mean()) < 1e-6
    measured = y.dtype.kind == "f" and len(np.unique(y)) == len(counts) and _has_many_digits(y)
    if not (too_even and len(counts) >= 5) and not measured:
        return None
    return f"the {len(prints):,} rows are copies of only {len(counts):,}"


def _has_many_digits(values: Array) -> bool:
    mantissas = values / 10.0 ** np.floor(np.log10(np.where(values == 0, 1, np.abs(values))))
    return bool(np.mean(np.abs(mantissas - mantissas.round(3)) > 1e-9) > 0.5)
