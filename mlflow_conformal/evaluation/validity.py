"""Tests of claims and uniformity that allow for test rows sharing one calibration set."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special, stats

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.contracts import Claim
from mlflow_conformal.core.errors import spelled_out
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array, Numbers
from mlflow_conformal.evaluation.units import Units

SIGNIFICANCE = 0.05
ALL = "all"
# Units with misses that are taken to err all together, until others show otherwise.
_DOUBT = 2


def everyone(rows: int) -> Categories:
    """The grouping with one group."""
    return Categories(np.broadcast_to(np.intp(0), rows), [ALL])


def subject(claim: str, grouping: str, group: str) -> str:
    """What a test is about, as a sentence begins with it."""
    where = "overall" if grouping == ALL else f"in {grouping} {group!r}"
    return f"{spelled_out(claim).capitalize()} {where}"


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
    mean and variance of their mixture. A loss between 0 and 1 varies less than one that is either,
    so these laws are conservative for it.

    Given ``units``, ``rows`` and ``right`` are what the ``counted`` rows are worth (Kish 1965).
    """

    def __init__(
        self, claim: Claim, groups: Categories | None = None, units: Units | None = None
    ) -> None:
        groups = groups or everyone(len(claim.loss))
        codes, kept, basis = take_rows((groups.codes, claim.kept, claim.basis), claim.rows)
        assert basis is not None
        self.counted = self.rows = np.bincount(codes, minlength=len(groups.names))
        self.right: Array = np.bincount(codes, kept, len(groups.names))
        width = int(basis.sample.max(initial=0)) + 2
        pairs = codes.astype(np.intp) * width + basis.sample + 1  # Unseen categories are −1.
        if len(groups.names) * width > len(pairs):
            pairs = pd.factorize(pairs)[0]
        sizes = np.bincount(pairs)
        one_of_each = np.zeros(len(sizes), np.int32)
        one_of_each[pairs] = np.arange(len(pairs), dtype=np.int32)
        # For each pair of a group and a calibration sample that occurs:
        self._group, self.basis = take_rows((codes, basis), one_of_each[sizes > 0])
        self._shares = sizes[sizes > 0] / self.rows[self._group]
        if units is not None and units.length != 1:
            self.basis = replace(self.basis, size=self.basis.size / units.rows_worth_one)
            self._weigh(*units.cells(claim, groups.codes))

    def _weigh(self, group: Array, _: Array, weight: Array, mean: Array) -> None:
        def summed(values: Array) -> Array:
            return np.bincount(group, values, len(self.rows))

        total, squares = np.maximum([summed(weight), summed(weight**2)], 1)
        rate = summed(weight * mean) / total
        # The units' variance as a share of the most that it can be, which is where it starts.
        spread = summed((weight * (mean - rate[group])) ** 2) / squares
        erring = summed(mean > 0) * (rate < 1)
        share = (spread / np.maximum(rate * (1 - rate), 1e-12) * erring + _DOUBT) / (
            erring + _DOUBT
        )
        self.rows = np.minimum(total**2 / squares / np.minimum(share, 1), self.counted)
        self.right = self.rows * (1 - rate)

    @property
    def rates(self) -> Array:
        """The share of right answers in each group; NaN without rows."""
        return np.asarray(self.right / np.where(self.rows, self.rows, np.nan))

    def _beta(self, expected: Array | None = None) -> tuple[Array, Array]:
        means = 1 - self.basis.loss.astype(np.float64) if expected is None else expected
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
        rows, (a, b) = np.round(self.rows).astype(int), self._beta()
        terms = np.ceil(rows * np.nan_to_num(self.rates) - 1e-6).astype(int) - fewer + 1
        group = np.repeat(np.arange(len(terms)), terms)
        counts = np.arange(len(group)) - (np.cumsum(terms) - terms)[group]
        chances = stats.betabinom.pmf(counts, rows[group], a[group], b[group])
        return np.minimum(np.bincount(group, chances, len(terms)), 1)

    def exceeded(self, significance: float) -> bool:
        """Whether all rows fared so well that a tighter answer would do.

        A promise that allows for no luck is kept by a margin, so beating it means nothing.
        """
        tight = np.isfinite(self.basis.size).all()
        return bool(tight and 1 - self.p_values(fewer=1)[0] < significance)

    def lowest(self, significance: Array) -> Array:
        """The true rate that a valid claim falls below only with that chance, in each group."""
        return np.asarray(special.betaincinv(*self._beta(), significance))

    def band(
        self,
        significance: float = SIGNIFICANCE,
        rows: Array | None = None,
        expected: Array | None = None,
    ) -> Array:
        """The central range of each group's observed rate, by a beta approximation."""
        a, b = self._beta(expected)
        rows = np.maximum(self.rows if rows is None else rows, 1)
        pooled = np.maximum(rows * (a + b + 1) / (a + b + rows) - 1, 1e-3) / (a + b)
        tails = significance / 2, 1 - significance / 2
        return np.array([special.betaincinv(a * pooled, b * pooled, p) for p in tails])

    def uniformity(self, p_values: Array) -> tuple[float, float]:
        """The Kolmogorov–Smirnov distance from uniform, and its two-sample p-value."""
        n, sizes = len(p_values), self.basis.size
        distance = float(np.abs(np.sort(p_values) - (np.arange(n) + 0.5) / n).max() + 0.5 / n)
        variance = 1 / n + (self._shares[sizes > 0] ** 2 / sizes[sizes > 0]).sum()
        return distance, float(special.kolmogorov(distance / np.sqrt(variance)))
