"""Conformal predictive distributions (Vovk, Shen, Manokhin and Xie 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.calibration import Rows, Side, Tally
from mlflow_conformal.core.checks import as_finite, as_level, per_row, refuse_rows
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.integrals import Bounds

_LARGEST = np.finfo(np.float64).max


def signed_error(center: Array, unit: Any, y: Any) -> Array:
    """The score of a distribution. Calibration and queries share it, so that ties are exact."""
    error: Array = (y - center) / unit
    return error


def _error_of_point(side: int, center: Array, unit: Any, t: Any) -> Array:
    """The least (``side`` −1) or greatest score ``a`` whose ``center + a·unit`` rounds to ``t``."""
    error = t - center
    rounding = np.minimum(2.0**-53 * (np.abs(t) + 3 * np.abs(error)), _LARGEST)
    score: Array = (error + side * rounding) / unit
    return score


def clip(values: Array, bounds: Bounds) -> Array:
    """Keep values within the target's bounds."""
    return values if bounds == (-np.inf, np.inf) else np.clip(values, *bounds)


@dataclass(repr=False, eq=False)
class Distribution:
    """One predictive distribution for each row. Nothing is computed until it is asked for.

    Arguments named ``t``, ``tau`` and ``y`` are scalars or have one value a row.
    """

    table: Any  # A ranking of signed scores that also has points, mean and crps.
    center: Array
    unit: Any
    rows: Rows
    bounds: Bounds

    def __len__(self) -> int:
        return len(self.center)

    def __repr__(self) -> str:
        return f"<Distribution of {count(len(self))}>"

    def tally(self, t: Any) -> Tally:
        """How many of each row's points lie below ``t``, and on it."""
        targets = per_row(t, "The threshold", len(self))
        readings = self.center, self.unit
        low, high = (
            self.table.tally(partial(_error_of_point, side), readings, targets, self.rows)
            for side in (-1, 1)
        )
        return Tally(low.below, high.below + high.tied - low.below, low.total, low.own)

    def cdf(self, t: Any, tau: Any = 1.0) -> Array:
        """``Q(t, tau)``. At the true targets it is uniform, if ``tau`` is uniform on [0, 1]."""
        share = per_row(tau, "tau", len(self))
        refuse_rows((share < 0) | (share > 1), "tau is outside [0, 1]", "Pass a probability.")
        return np.asarray(self.tally(t).at_most(share))

    def p_below(self, t: Any) -> Array:
        """The p-value of ``y ≤ t``: at most 0.01 rules that out with 99% confidence."""
        return np.asarray(self.tally(t).at_most())

    def p_above(self, t: Any) -> Array:
        """The p-value of ``y ≥ t``: at most 0.01 rules that out with 99% confidence."""
        return np.asarray(self.tally(t).at_least())

    def quantile(self, p: float, side: Side | None = None) -> Array:
        """The threshold at level ``p``, never interpolated.

        The ``lower`` one has at most probability ``p`` below it, and the ``upper`` one at least
        ``p`` at or below it. The default is the cautious one: lower if ``p < 0.5``.
        """
        level = as_level(p, "A quantile")
        if side not in (None, "lower", "upper"):
            raise ConformalError(f"side must be 'lower' or 'upper', not {side!r}.")
        return self._reach(level, side or _cautious_side(level))

    def interval(self, confidence: float = 0.9) -> Array:
        """Intervals of shape ``(n, 2)`` that leave equal probability in each tail."""
        tail = (1 - as_level(confidence)) / 2
        return np.stack([self._reach(tail, "lower"), self._reach(1 - tail, "upper")], axis=1)

    def median(self) -> Array:
        """The calibrated median."""
        return self.quantile(0.5)

    def mean(self) -> Array:
        """The calibrated mean; NaN for a row whose category has no calibration rows."""
        return clip(self.table.mean(self.center, self.unit, self.bounds, self.rows), self.bounds)

    def crps(self, y: Any) -> Array:
        """The continuous ranked probability score; NaN where there are no calibration rows."""
        targets = as_finite(per_row(y, "y", len(self)), "y")
        return self._crps(targets)

    def _crps(self, y: Array) -> Array:
        return np.asarray(self.table.crps(self.center, self.unit, y, self.bounds, self.rows))

    def values(self, i: int) -> Array:
        """The points ``C(1) ≤ … ≤ C(q)`` at which row ``i``'s distribution steps up."""
        if not isinstance(i, int | np.integer) or not -len(self) <= i < len(self):
            raise ConformalError(f"There is no row {i} among {count(len(self))}.")
        return self._values(i % len(self))

    def _values(self, row: int) -> Array:
        code = int(np.broadcast_to(self.rows.codes, len(self))[row])
        return clip(self.table.points(self.center, self.unit, row, code), self.bounds)

    def _reach(self, level: Fraction, side: Side) -> Array:
        return clip(self.table.reach(self.center, self.unit, level, side, self.rows), self.bounds)


class PiecewiseDistribution(Distribution):
    """Distributions of more rows than many members' predictions fit in memory for.

    Each question builds the ``piece`` of one run of rows at a time, and so runs the members again.
    """

    def __init__(self, piece: Callable[[slice], Distribution], runs: list[slice]) -> None:
        self._piece, self._runs = piece, runs

    def __len__(self) -> int:
        return int(self._runs[-1].stop)

    def tally(self, t: Any) -> Tally:
        targets = per_row(t, "The threshold", len(self))
        parts = [np.broadcast_arrays(*self._piece(run).tally(targets[run])) for run in self._runs]
        return Tally(*np.concatenate(parts, axis=1))

    def mean(self) -> Array:
        return np.concatenate([self._piece(run).mean() for run in self._runs])

    def _crps(self, y: Array) -> Array:
        return np.concatenate([self._piece(run).crps(y[run]) for run in self._runs])

    def _values(self, row: int) -> Array:
        return self._piece(slice(row, row + 1)).values(0)

    def _reach(self, level: Fraction, side: Side) -> Array:
        return np.concatenate([self._piece(run)._reach(level, side) for run in self._runs])


def _cautious_side(level: Fraction) -> Side:
    """The side on which a quantile errs outwards."""
    return "lower" if 2 * level < 1 else "upper"
