"""Conformal predictive distributions (Vovk, Shen, Manokhin and Xie 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from mlflow_conformal.core.checks import as_finite, as_level, per_row, refuse_rows
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.types import Array, Numbers
from mlflow_conformal.ranking.split import Bounds, Placement, Ranking, Side, Tally

_LARGEST = np.finfo(np.float64).max


def signed_error(center: Array, unit: Numbers, y: Array) -> Array:
    """The score of a distribution. Calibration and queries share it, so that ties are exact."""
    error: Array = (y - center) / unit
    return error


def _error_of_point(side: int, center: Array, unit: Numbers, t: ArrayLike) -> Array:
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
    """One predictive distribution for each of ``n`` rows, from ``predict_distribution``.

    Nothing is computed until it is asked for.

    Examples
    --------
    >>> distribution = predictor.predict_distribution({"h": [15.0]})
    >>> distribution.median().round(), distribution.p_above(20) < 0.01
    (array([15.]), array([ True]))
    """

    _ranking: Ranking
    _center: Array
    _unit: Numbers
    _rows: Placement
    _bounds: Bounds

    def __len__(self) -> int:
        return len(self._center)

    def __repr__(self) -> str:
        return f"<Distribution of {count(len(self))}>"

    def _tally(self, t: ArrayLike) -> Tally:
        """How many of each row's points lie below ``t``, and on it."""
        targets = per_row(t, "The threshold", len(self))
        readings = self._center, self._unit
        low, high = (
            self._ranking.tally(partial(_error_of_point, side), readings, targets, self._rows)
            for side in (-1, 1)
        )
        return Tally(low.below, high.below + high.tied - low.below, low.total, low.own)

    def cdf(self, t: ArrayLike, tau: Numbers = 1.0) -> Array:
        """Give the distribution function ``Q(t, tau)``.

        Parameters
        ----------
        t : float or array-like of shape (n,)
            The threshold.
        tau : float or array-like of shape (n,), default=1
            The share of the ties that counts as below it.

        Returns
        -------
        ndarray of shape (n,)
            At the true targets it is uniform, if ``tau`` is uniform on [0, 1].
        """
        share = per_row(tau, "tau", len(self))
        refuse_rows((share < 0) | (share > 1), "tau is outside [0, 1]", "Pass a probability.")
        return np.asarray(self._tally(t).at_most(share))

    def p_below(self, t: ArrayLike) -> Array:
        """Give the p-value of ``y ≤ t``.

        Parameters
        ----------
        t : float or array-like of shape (n,)
            The threshold.

        Returns
        -------
        ndarray of shape (n,)
            At most 0.01 rules it out with 99% confidence.
        """
        return np.asarray(self._tally(t).at_most())

    def p_above(self, t: ArrayLike) -> Array:
        """Give the p-value of ``y ≥ t``.

        Parameters
        ----------
        t : float or array-like of shape (n,)
            The threshold.

        Returns
        -------
        ndarray of shape (n,)
            At most 0.01 rules it out with 99% confidence.
        """
        return np.asarray(self._tally(t).at_least())

    def quantile(self, p: float, side: Side | None = None) -> Array:
        """Give the threshold at level ``p``, never interpolated.

        Parameters
        ----------
        p : float
            Strictly between 0 and 1.
        side : {"lower", "upper"}, optional
            The lower threshold has at most probability ``p`` below it, and the upper at least ``p``
            at or below it. The default is the cautious one: lower if ``p < 0.5``.

        Returns
        -------
        ndarray of shape (n,)
            Infinite where calibration rows are too few.
        """
        level = as_level(p, "A quantile")
        if side not in (None, "lower", "upper"):
            raise ConformalError(f"side must be 'lower' or 'upper', not {side!r}.")
        return self._quantile(level, side or _cautious_side(level))

    def interval(self, confidence: float = 0.9) -> Array:
        """Give intervals that leave equal probability in each tail.

        Parameters
        ----------
        confidence : float, default=0.9
            Strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (n, 2)
            Lower and upper ends.
        """
        tail = (1 - as_level(confidence)) / 2
        return np.stack([self._quantile(tail, "lower"), self._quantile(1 - tail, "upper")], axis=1)

    def median(self) -> Array:
        """Give the calibrated median.

        Returns
        -------
        ndarray of shape (n,)
            The upper quantile at 0.5.
        """
        return self.quantile(0.5)

    def mean(self) -> Array:
        """Give the calibrated mean.

        Returns
        -------
        ndarray of shape (n,)
            NaN for a row whose category has no calibration rows.
        """
        return clip(
            self._ranking.mean(self._center, self._unit, self._bounds, self._rows), self._bounds
        )

    def crps(self, y: ArrayLike) -> Array:
        """Give the continuous ranked probability score.

        Parameters
        ----------
        y : float or array-like of shape (n,)
            The true targets.

        Returns
        -------
        ndarray of shape (n,)
            Smaller is better; NaN where there are no calibration rows.
        """
        targets = as_finite(per_row(y, "y", len(self)), "y")
        return self._crps(targets)

    def _crps(self, y: Array) -> Array:
        return np.asarray(self._ranking.crps(self._center, self._unit, y, self._bounds, self._rows))

    def values(self, i: int) -> Array:
        """Give the points at which one row's distribution steps up.

        Parameters
        ----------
        i : int
            The position of a row.

        Returns
        -------
        ndarray of shape (n_calibration,)
            ``C(1) ≤ … ≤ C(q)``, one for each calibration row of its category.
        """
        if not isinstance(i, int | np.integer) or not -len(self) <= i < len(self):
            raise ConformalError(f"There is no row {i} among {count(len(self))}.")
        return self._values(i % len(self))

    def _values(self, row: int) -> Array:
        code = int(np.broadcast_to(self._rows.codes, len(self))[row])
        return clip(self._ranking.points(self._center, self._unit, row, code), self._bounds)

    def _quantile(self, level: Fraction, side: Side) -> Array:
        return clip(
            self._ranking.quantile(self._center, self._unit, level, side, self._rows), self._bounds
        )


class PiecewiseDistribution(Distribution):
    """Distributions of more rows than many members' predictions fit in memory for.

    Each question builds the ``piece`` of some rows at a time, and so runs the members again.
    """

    def __init__(self, piece: Callable[[slice], Distribution], pieces: list[slice]) -> None:
        self._piece, self._pieces = piece, pieces

    def __len__(self) -> int:
        return int(self._pieces[-1].stop)

    def _tally(self, t: ArrayLike) -> Tally:
        targets = per_row(t, "The threshold", len(self))
        parts = [
            np.broadcast_arrays(*self._piece(part)._tally(targets[part])) for part in self._pieces
        ]
        return Tally(*np.concatenate(parts, axis=1))

    def mean(self) -> Array:
        return np.concatenate([self._piece(part).mean() for part in self._pieces])

    def _crps(self, y: Array) -> Array:
        return np.concatenate([self._piece(part).crps(y[part]) for part in self._pieces])

    def _values(self, row: int) -> Array:
        return self._piece(slice(row, row + 1)).values(0)

    def _quantile(self, level: Fraction, side: Side) -> Array:
        return np.concatenate([self._piece(part)._quantile(level, side) for part in self._pieces])


def _cautious_side(level: Fraction) -> Side:
    """The side on which a quantile errs outwards."""
    return "lower" if 2 * level < 1 else "upper"
