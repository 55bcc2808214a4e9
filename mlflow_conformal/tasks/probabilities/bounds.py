"""Venn-Abers bounds for one class against the rest, as a table to look scores up in."""

from typing import NamedTuple, Self

import numpy as np

from mlflow_conformal.core.types import Array


class Bounds(NamedTuple):
    """The ``values`` (lower, upper, merged) of scores up to each of the ``edges``, and beyond."""

    edges: Array
    values: Array

    @classmethod
    def of(cls, scores: Array, labels: Array) -> Self:
        """From calibration rows' scores and boolean labels."""
        from mlflow_conformal.tasks.probabilities.kernels import upper_bounds

        distinct, sizes = np.unique(scores, return_counts=True)
        ones = np.diff(np.sort(scores[labels]).searchsorted(distinct, "right"), prepend=0)
        upper = upper_bounds(sizes, ones)
        lower = 1 - upper_bounds(sizes[::-1].copy(), (sizes - ones)[::-1].copy())[::-1]
        # The lower bound steps at a calibration score, and the upper one just after it.
        steps = (np.nextafter(distinct, -np.inf)[np.diff(lower) > 0], distinct[np.diff(upper) > 0])
        edges = np.unique(np.concatenate(steps))
        probes = np.append(edges, np.inf)
        lower = lower[distinct.searchsorted(probes, "right")]
        upper = upper[distinct.searchsorted(probes, "left")]
        edges = np.append(edges, np.full(2 ** len(edges).bit_length() - 1 - len(edges), np.inf))
        # The merged probability has the least regret in log loss.
        return cls(edges, np.stack([lower, upper, upper / (1 - lower + upper)]))

    def at(self, scores: Array, wanted: slice) -> Array:
        """Some of the three values of each score, of shape ``(wanted, n)``."""
        from mlflow_conformal.tasks.probabilities.kernels import places

        return np.asarray(self.values[wanted].take(places(self.edges, scores), axis=1))
