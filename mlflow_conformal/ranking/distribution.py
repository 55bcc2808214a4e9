"""Conformal predictive distributions (Vovk, Shen, Manokhin and Xie 2017)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mlflow_conformal.core.checks import (
    as_count,
    as_finite,
    as_level,
    as_vector,
    generator,
    per_row,
    refuse_rows,
)
from mlflow_conformal.core.errors import ConformalError, as_conformal_error, count
from mlflow_conformal.core.types import Array, Numbers, Seed
from mlflow_conformal.ranking.split import Block, Bounds, Level, Placement, Ranking, Side, Tally

_LARGEST = np.finfo(np.float64).max
# Ranks read a level that is a float to this precision.
_FINEST = 1e-6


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

    def _tally(self, t: Any, tau: Numbers | None = None) -> Tally:
        """How many of each row's points lie below ``t``, and on it, to be smoothed by ``tau``."""
        targets = per_row(t, "The threshold", len(self))
        return self._between(targets, targets)

    def _between(self, least: Array, most: Array) -> Tally:
        readings = self._center, self._unit
        low, high = (
            self._ranking.tally(partial(_error_of_point, side), readings, targets, self._rows)
            for side, targets in ((-1, least), (1, most))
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
        return np.asarray(self._tally(t, share).at_most(share))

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

    def quantile(self, p: ArrayLike, side: Side | None = None) -> Array:
        """Give the threshold at level ``p``, never interpolated.

        Parameters
        ----------
        p : float or array-like of shape (n,)
            Strictly between 0 and 1.
        side : {"lower", "upper"}, optional
            The lower threshold has at most probability ``p`` below it, and the upper at least ``p``
            at or below it. The default is the cautious one: lower if ``p < 0.5``.

        Returns
        -------
        ndarray of shape (n,)
            Infinite where calibration rows are too few.
        """
        if side not in (None, "lower", "upper"):
            raise ConformalError(f"side must be 'lower' or 'upper', not {side!r}.")
        if np.ndim(p) == 0:
            level = as_level(p, "A quantile")
            return self._quantile(level, side or ("lower" if 2 * level < 1 else "upper"))
        levels = _as_levels(p, len(self))
        return np.where(
            levels < 0.5 if side is None else side == "lower",
            self._quantile(np.minimum(levels, 1 - _FINEST), "lower"),
            self._quantile(np.maximum(levels, _FINEST), "upper"),
        )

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

    def sample(self, n: int = 1, random_state: Seed = None) -> Array:
        """Draw targets, independently for each row.

        Parameters
        ----------
        n : int, default=1
            The number of draws for each row.
        random_state : int or Generator, optional
            The seed.

        Returns
        -------
        ndarray of shape (n_rows, n)
            Some of each row's `values`; NaN where there are no calibration rows.
        """
        shape = len(self), as_count(n, "n")
        return self._drawn(generator(random_state, "targets").random(shape))

    def expectation(self, f: Callable[..., ArrayLike], *columns: ArrayLike) -> Array:
        """Give the mean of a function of the target.

        Parameters
        ----------
        f : callable
            ``f(y, *columns)`` works element by element on a matrix of some rows' targets.
        *columns : array-like of shape (n,)
            What else ``f`` needs of each row, such as its price.

        Returns
        -------
        ndarray of shape (n,)
            NaN where there are no calibration rows.
        """
        means = np.full(len(self), np.nan)
        for block, own in self._blocks_with(columns):
            means[block.rows] = _mean_of("f", f, block, own)
        return means

    def decide(
        self, actions: ArrayLike, utility: Callable[..., ArrayLike], *columns: ArrayLike
    ) -> Array:
        """Choose each row's action of the highest expected utility (Vovk and Bendtsen 2018).

        Parameters
        ----------
        actions : sequence
            What can be done. Of equally good actions, the first is chosen.
        utility : callable
            ``utility(y, action, *columns)`` gives the gain from one action, as ``f`` does in
            `expectation`.
        *columns : array-like of shape (n,)
            What else ``utility`` needs of each row.

        Returns
        -------
        ndarray of shape (n,)
            Items of ``actions``.
        """
        options, best = _as_actions(actions), np.full(len(self), -1)
        for block, own in self._blocks_with(columns):
            gains = [_mean_of("utility", utility, block, [one, *own]) for one in options.tolist()]
            best[block.rows] = np.argmax(gains, axis=0)
        remedy = "Calibrate on rows of that category, or pool rare ones with min_size."
        refuse_rows(best < 0, "There are no calibration rows to decide by", remedy)
        return np.asarray(options[best])

    def _blocks_with(self, columns: Sequence[ArrayLike]) -> Iterator[tuple[Block, list[Array]]]:
        vectors = [as_vector(column, "A column", len(self)) for column in columns]
        for block in self._blocks():
            block.points.flags.writeable = False  # Every action must see the same targets.
            yield block, [vector[block.rows, None] for vector in vectors]

    def _blocks(self) -> Iterator[Block]:
        for block in self._ranking.blocks(self._center, self._unit, self._rows):
            yield block._replace(points=clip(block.points, self._bounds))

    def _drawn(self, draws: Array) -> Array:
        return clip(self._ranking.drawn(self._center, self._unit, draws, self._rows), self._bounds)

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

    def _quantile(self, level: Level, side: Side) -> Array:
        return clip(
            self._ranking.quantile(self._center, self._unit, level, side, self._rows), self._bounds
        )


def _as_levels(p: ArrayLike, rows: int) -> Array:
    given = as_vector(p, "A quantile", rows)
    # Through text, so that float32's 0.9 is 0.9.
    levels = per_row(given.astype(str) if given.dtype == np.float32 else given, "A quantile", rows)
    remedy = "Give levels such as 0.9."
    refuse_rows((levels <= 0) | (levels >= 1), "A quantile is not strictly between 0 and 1", remedy)
    return levels


def _as_actions(actions: Any) -> Array:
    items = list(actions) if np.iterable(actions) and not isinstance(actions, str) else []
    if not items:
        raise ConformalError(f"actions must be a list of one action or more, not {actions!r}.")
    # NumPy would spell numbers as text if one item is text, and pandas would make None a NaN.
    return np.asarray(pd.Series(items, dtype=object if any(one is None for one in items) else None))


def _mean_of(name: str, function: Callable[..., ArrayLike], block: Block, more: list[Any]) -> Array:
    with as_conformal_error(f"{name}, which must work on arrays as np.minimum and np.where do,"):
        values = np.asarray(function(block.points, *more), float)
        # A constant is one number too, but does not change with the targets.
        summed = values.ndim == 0 and function(block.points[:1, :1] + 1, *more) != values
        if summed or values.ndim == 1:
            raise ConformalError(f"{name} must work element by element, and keep the shape of y.")
        means: Array = np.einsum(
            "ij,j->i", np.broadcast_to(values, block.points.shape), block.shares
        )
    if np.isnan(means).any():
        row = block.rows[np.isnan(means)][0]
        raise ConformalError(f"{name} is NaN for a target of row {row}. Define it for all.")
    return means
