"""Tests of coverage and uniformity that allow for test rows sharing one calibration set."""

from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special, stats

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.calibration import rank
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.predictors.base import ConformalPredictor

SIGNIFICANCE = 0.05


def lower_bound(covered: Any, rows: Any, significance: float = SIGNIFICANCE) -> Any:
    """The Clopper–Pearson bound that true coverage exceeds with confidence 1 − significance."""
    bound = special.betaincinv(np.maximum(covered, 1e-9), rows - covered + 1, significance)
    return np.where(covered > 0, bound, 0.0)


def upper_bound(covered: Any, rows: Any, significance: float = SIGNIFICANCE) -> Any:
    """The bound on the other side."""
    return 1 - lower_bound(rows - covered, rows, significance)


class Mix(NamedTuple):
    """The rows of each group, and for each pair that occurs, a category's share of a group."""

    rows: Array
    group: Array
    category: Array
    shares: Array

    @classmethod
    def of(cls, groups: Categories, categories: Array, n_categories: int) -> Self:
        """Count the pairs. The last category stands for unseen ones."""
        pairs = groups.codes * n_categories + categories % n_categories
        cells, counts = np.unique(pairs, return_counts=True)
        rows, (group, category) = groups.sizes(), np.divmod(cells, n_categories)
        return cls(rows, group, category, counts / rows[group])


class CoverageLaw:
    """How the number of covered rows in each group varies, if the predictor is valid.

    A category with ``q`` calibration rows covers a Beta(k, q + 1 − k) share of its rows (Vovk
    2012), so the count is beta-binomial. A group that spans categories gets the beta law with the
    mean and variance of their mixture.
    """

    def __init__(self, predictor: ConformalPredictor[Any], level: Fraction, mix: Mix) -> None:
        sizes = predictor.ledger.effective_sizes()
        exact = (
            predictor.guarantee == Guarantee.FINITE_SAMPLE and "weight" not in predictor.ledger.rows
        )
        means = np.full(len(sizes), float(level))
        if exact and not predictor.two_sided:
            means = rank(level, predictor.ledger.sizes, "upper") / (sizes + 1)
        variances = means * (1 - means) / (sizes + 2)
        self.rows, group, category, shares = mix
        n_groups = len(self.rows)
        mean = np.clip(np.bincount(group, shares * means[category], n_groups), 1e-9, 1 - 1e-9)
        variance = np.maximum(np.bincount(group, shares**2 * variances[category], n_groups), 1e-18)
        strength = np.clip(mean * (1 - mean) / variance - 1, 1e-3, 1e7)
        self.a, self.b = mean * strength, (1 - mean) * strength

    def p_values(self, covered: Array) -> Array:
        """The chance of so few covered rows in each group."""
        # One call for all groups: each sums the probabilities of 0 … its covered rows.
        group = np.repeat(np.arange(len(covered)), covered + 1)
        counts = np.arange(len(group)) - (np.cumsum(covered + 1) - covered - 1)[group]
        chances = stats.betabinom.pmf(counts, self.rows[group], self.a[group], self.b[group])
        return np.minimum(np.bincount(group, chances), 1)

    def band(self, significance: float = SIGNIFICANCE, rows: Any = None) -> tuple[Array, Array]:
        """The central range of each group's observed coverage, by a beta approximation."""
        strength, rows = self.a + self.b, np.maximum(self.rows if rows is None else rows, 1)
        pooled = np.maximum(rows * (strength + 1) / (strength + rows) - 1, 1e-3) / strength
        low, high = (
            special.betaincinv(self.a * pooled, self.b * pooled, p)
            for p in (significance / 2, 1 - significance / 2)
        )
        return low, high


def uniformity(p_values: Array, categories: Array, sizes: Array) -> tuple[float, float]:
    """The Kolmogorov–Smirnov distance from uniform, and its p-value under the two-sample law."""
    n = len(p_values)
    gaps = np.sort(p_values) - (np.arange(n) + 0.5) / n
    distance = float(np.abs(gaps).max() + 0.5 / n)
    shares = np.bincount(categories % len(sizes), minlength=len(sizes)) / n
    variance = 1 / n + (shares[sizes > 0] ** 2 / sizes[sizes > 0]).sum()
    return distance, float(special.kolmogorov(distance / np.sqrt(variance)))
