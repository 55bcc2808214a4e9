"""What the members of an ensemble say about some rows, and summaries of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np

from mlflow_conformal.core.types import Array


class Votes:
    """Member ``t`` gives row ``i`` the vote ``values[~leaves[t, i]]``, if that code is negative."""

    def __init__(self, values: Array, leaves: Array) -> None:
        self.values = values
        self.leaves = leaves

    @classmethod
    def of(cls, outputs: Sequence[Any]) -> Self:
        """Collect each member's predictions."""
        members, rows = len(outputs), len(outputs[0])
        values = np.array(outputs, np.float64).reshape(members * rows, -1)
        return cls(values, ~np.arange(members * rows, dtype=np.int32).reshape(members, rows))

    @classmethod
    def none(cls) -> Self:
        """The votes on no rows."""
        return cls(np.zeros((1, 1)), np.zeros((1, 0), np.int32))

    def without(self, silent: Array) -> Self:
        """Leave out the votes marked in a ``(members, rows)`` mask."""
        return type(self)(self.values, np.where(silent, np.int32(0), self.leaves))

    def average(self, around: Array | None = None) -> Array:
        """Each row's mean vote, or its mean squared distance from ``around``."""
        from mlflow_conformal.models import kernels

        return np.asarray(kernels.average(self.values, self.leaves, around))

    @cached_property
    def mean(self) -> Array:
        """The ensemble's output, of shape ``(rows, outputs)``."""
        return self.average()


# A summary must be hashable: a batch keeps each one's result.
Summary: TypeAlias = Callable[[Votes], Array]


def spread(votes: Votes) -> Array:
    """The members' standard deviation; for classes, the root of their summed variances."""
    deviation: Array = np.sqrt(votes.average(votes.mean).sum(axis=1))
    # Equal votes leave rounding noise around their mean, which must not pass for disagreement.
    deviation[deviation <= 1e-12 * np.abs(votes.mean).max(axis=1, initial=0)] = 0
    return deviation


@dataclass(frozen=True)
class VoteQuantiles:
    """Quantiles of the members' predictions, linearly interpolated."""

    levels: tuple[float, ...]

    def __call__(self, votes: Votes) -> Array:
        leaves = np.ascontiguousarray(votes.leaves.T)
        voting = leaves < 0
        ordered = np.where(voting, votes.values[:, 0][~leaves], np.inf)
        ordered.sort(axis=1)
        places = (voting.sum(axis=1, keepdims=True) - 1) * np.array(self.levels)
        below = np.take_along_axis(ordered, np.floor(places).astype(np.intp), axis=1)
        above = np.take_along_axis(ordered, np.ceil(places).astype(np.intp), axis=1)
        return np.asarray(below + (above - below) * (places % 1))


def leaf_numbers(votes: Votes) -> Array:
    """The leaf that each row reaches in each tree, numbered across the forest."""
    return ~votes.leaves.T
