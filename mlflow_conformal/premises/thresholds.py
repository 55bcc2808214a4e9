"""Whether rows hold the very values from which a model's trees made their thresholds.

A threshold is a training value, or midway between two. Among a fraction f of the training rows
the one turns up with chance f, and the two with chance f². In a continuous column, fresh rows
have neither.
"""

from typing import Any

import numpy as np
from scipy import special

from mlflow_conformal.core.types import Array
from mlflow_conformal.premises.leaves import Leaves
from mlflow_conformal.premises.sign import LEVEL, Sign

_COLUMNS = 24
_LEAST_VALUES = 30
_FLOAT32 = 1.2e-7


def thresholds(leaves: Leaves, fraction: float) -> Sign | None:
    """Count the thresholds that the rows explain; None if no training rows give such counts."""
    if leaves.weighted:  # The fraction is then a guess.
        fraction = max(fraction, 0.2)
    columns = np.argsort(-np.bincount(leaves.splits[0].astype(int)), kind="stable")[:_COLUMNS]
    tallies = np.reshape([_tally(leaves, column, fraction) for column in columns], (-1, 3, 2))
    found, by_chance, if_seen = tallies.sum(axis=0)
    # Of new rows of known patients, the constant features give too many and the others too few.
    too_many = _at_least(found, np.maximum(if_seen * [1.2, 1.5], by_chance)) < 0.002
    too_few = special.pdtr(found.sum(), if_seen[1] / 4) < 0.05
    if_alike = tallies[:, 2] * found / np.maximum(if_seen, 1)
    barren = _at_least(tallies[:, 0], tallies[:, 1]) > 0.01
    uneven = (barren & (special.pdtr(tallies[:, 0], if_alike / 2) < 0.001).any(axis=1)).any()
    if uneven or ((too_many or too_few) and not leaves.weighted):
        return None
    if _at_least(found, by_chance) < LEVEL / 10:
        return Sign(True, True, "its trees' thresholds were made from their very values")
    return Sign(_at_least(if_seen[1:], by_chance[1:]) < LEVEL**2, False, "")


def _at_least(found: Array, expected: Array) -> Any:
    """The Poisson chance of so many matches, of the kind that stands out most."""
    return np.where(found >= 1, special.pdtrc(found - 1, expected), 1).min(axis=-1)


def _tally(leaves: Leaves, column: int, fraction: float) -> Array:
    """Matches found, due to chance and due if seen: each for exact values and for midpoints."""
    values, counts = np.unique(leaves.column(column), return_counts=True)
    _, cuts, shares = leaves.splits[:, leaves.splits[0] == column]
    cuts, first = np.unique(cuts, return_index=True)
    single = (counts == 1) & np.isfinite(values)
    above = np.searchsorted(values, cuts)
    usable = np.r_[False, single[:-1] & single[1:], False][above]
    if single.sum() < _LEAST_VALUES or not usable.any():
        return np.zeros((3, 2))
    cuts, shares, above = cuts[usable], shares[first][usable], above[usable]
    low, high = values[above - 1], values[above]
    slack = _FLOAT32 * np.maximum(np.abs(low), np.abs(high))
    exact = np.minimum(cuts - low, high - cuts) <= slack
    midway = np.abs((low + high) / 2 - cuts) <= slack
    # Fresh rows repeat a training value as often as each other's; five more pairs may be missing.
    repeats = 2 * ((counts == 2).sum() + 5) / single.sum()
    # Rounded values meet by accident as often as two of their gaps are equal.
    gaps = np.sort(np.diff(values[single]))
    equal = np.searchsorted(gaps, gaps + 2 * slack.mean(), "right") - np.arange(1, len(gaps) + 1)
    by_chance = repeats ** np.array([1, 2]) + 6 * equal.mean() / len(gaps)
    # Below the root, rows of other nodes may lie between the two.
    if_seen = np.array([fraction, np.mean(fraction**2 / (1 + fraction * (1 / shares - 1)))])
    tally = np.array([[exact.mean(), midway.mean()], by_chance, if_seen]) * len(cuts)
    telling = by_chance < np.minimum(0.7 * if_seen, 0.15)
    telling[1] &= exact.mean() < fraction / 2  # Otherwise this library takes no midpoints here.
    return np.asarray(tally * telling)
