"""Tests of claims and uniformity that allow for test rows sharing one calibration set."""

import numpy as np
import pandas as pd
from scipy import special, stats

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.contracts import Basis, Claim
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array, Numbers

SIGNIFICANCE = 0.05
ALL = "all"


def everyone(rows: int) -> Categories:
    """The grouping with one group."""
    return Categories(np.zeros(rows, np.intp), [ALL])


def lower_bound(right: Numbers, rows: Numbers, significance: float = SIGNIFICANCE) -> Array:
    """The Clopper–Pearson bound that the true rate exceeds with confidence 1 − significance."""
    bound = special.betaincinv(np.maximum(right, 1e-9), rows - right + 1, significance)
    return np.where(right > 0, bound, 0.0)


def upper_bound(right: Numbers, rows: Numbers, significance: float = SIGNIFICANCE) -> Array:
    """The bound on the other side."""
    return np.asarray(1 - lower_bound(rows - right, rows, significance))


class ClaimTest:
    """A claim's ``rows`` and ``right`` answers in each group, and how these vary if it holds.

    A category with ``q`` calibration rows covers a Beta(k, q + 1 − k) share of its rows (Vovk
    2012), so the count is beta-binomial. A group that spans categories gets the beta law with the
    mean and variance of their mixture.
    """

    def __init__(self, claim: Claim, groups: Categories | None = None) -> None:
        n = len(claim.loss)
        exact = Basis(*(np.broadcast_to(v, n) for v in (0, np.inf, float(claim.bound))))
        groups = groups or everyone(n)
        codes, loss, basis = take_rows((groups.codes, claim.loss, claim.basis or exact), claim.rows)
        self.rows = np.bincount(codes, minlength=len(groups.names))
        self.right = np.bincount(codes[~loss], minlength=len(groups.names))
        samples = basis.sample.astype(np.intp) + 1
        pairs = pd.factorize(codes * (samples.max(initial=0) + 1) + samples)[0]
        one_of_each = np.empty(pairs.max(initial=-1) + 1, np.intp)
        one_of_each[pairs] = np.arange(len(pairs))
        # For each pair of a group and a calibration sample that occurs:
        self._group, self.basis = take_rows((codes, basis), one_of_each)
        self._shares = np.bincount(pairs) / self.rows[self._group]

    @property
    def rates(self) -> Array:
        """The share of right answers in each group; NaN without rows."""
        return np.asarray(self.right / np.where(self.rows, self.rows, np.nan))

    def _beta(self, expected: Array | None = None) -> tuple[Array, Array]:
        means = 1 - self.basis.loss if expected is None else expected
        variances = means * (1 - means) / (self.basis.size + 2)
        mean, variance = (
            np.bincount(self._group, values, len(self.rows))
            for values in (self._shares * means, self._shares**2 * variances)
        )
        mean = np.clip(mean, 1e-9, 1 - 1e-9)
        strength = np.clip(mean * (1 - mean) / np.maximum(variance, 1e-18) - 1, 1e-3, 1e7)
        return mean * strength, (1 - mean) * strength

    def p_values(self, fewer: int = 0) -> Array:
        """The chance of at most so many right answers, less ``fewer``, in each group."""
        # One call for all groups: each sums the probabilities of 0 … its right answers.
        terms, (a, b) = self.right - fewer + 1, self._beta()
        group = np.repeat(np.arange(len(terms)), terms)
        counts = np.arange(len(group)) - (np.cumsum(terms) - terms)[group]
        chances = stats.betabinom.pmf(counts, self.rows[group], a[group], b[group])
        return np.minimum(np.bincount(group, chances, len(terms)), 1)

    def band(
        self,
        significance: float = SIGNIFICANCE,
        rows: Array | None = None,
        expected: Array | None = None,
    ) -> Array:
        """The central range of each group's observed rate, by a beta approximation."""
        (a, b), rows = self._beta(expected), np.maximum(self.rows if rows is None else rows, 1)
        pooled = np.maximum(rows * (a + b + 1) / (a + b + rows) - 1, 1e-3) / (a + b)
        tails = significance / 2, 1 - significance / 2
        return np.array([special.betaincinv(a * pooled, b * pooled, p) for p in tails])

    def uniformity(self, p_values: Array) -> tuple[float, float]:
        """The Kolmogorov–Smirnov distance from uniform, and its two-sample p-value."""
        n, sizes = len(p_values), self.basis.size
        distance = float(np.abs(np.sort(p_values) - (np.arange(n) + 0.5) / n).max() + 0.5 / n)
        variance = 1 / n + (self._shares[sizes > 0] ** 2 / sizes[sizes > 0]).sum()
        return distance, float(special.kolmogorov(distance / np.sqrt(variance)))
