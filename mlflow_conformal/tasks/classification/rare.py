"""Classes that have too few calibration rows for a guarantee of their own."""

import warnings
from fractions import Fraction

import numpy as np

from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.errors import UnboundedWarning, count, listing
from mlflow_conformal.core.types import Array
from mlflow_conformal.ranking.split import rows_needed
from mlflow_conformal.tasks.classification.partitions import ByClass, ByClassOrPool

# Fewer rare classes than this do little harm in every set, where each is sure to be covered.
_FEWEST_TO_POOL = 3


def rare_classes(expected: Array, level: Fraction) -> Array:
    """The positions of the classes whose ``expected`` rows may well prove too few."""
    needed = rows_needed(level)
    return np.flatnonzero(expected < needed + np.sqrt(needed))


def by_class(expected: Array, labels: Array, level: Fraction) -> ByClass:
    """A category for each class; but many rare ones share one, or every set would hold them all.

    The calibration labels must not decide ``expected``, or the pool's guarantee would not be exact.
    """
    rare = rare_classes(expected, level)
    if len(rare) < _FEWEST_TO_POOL:
        return ByClass()
    warnings.warn(
        f"{count(len(rare), 'class', 'classes')} are too rare for {suffix(level)}% coverage of "
        f"their own, and are covered only as one group: {listing(labels[rare].tolist())}. To have "
        "them in every set instead, pass mondrian=ByClass().",
        UnboundedWarning,
        stacklevel=5,
    )
    return ByClassOrPool(rare.tolist())
