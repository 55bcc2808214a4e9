"""Conformal test martingales: bets against exchangeability, from Vovk's algorithms.

Each starts with a capital of 1 and bets on smoothed semi-online p-values. If the rows are
exchangeable, the capital ever reaches ``1/α`` with probability at most ``α`` (Ville 1939),
however often it is looked at.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mlflow_conformal.core.checks import as_count, as_finite, as_level, refuse_rows
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array

_TENTHS = np.arange(1, 10) / 10
_GRID = tuple((float(a), float(b)) for a in _TENTHS for b in _TENTHS)


class Martingale:
    """A betting strategy. Capital is kept in logarithms, so it never overflows."""

    def _log_capital(self, p: Array) -> Array:
        raise NotImplementedError

    def log_capital(self, p_values: ArrayLike) -> Array:
        """Give the natural logarithm of the capital.

        Parameters
        ----------
        p_values : array-like of shape (n,)
            Smoothed semi-online p-values, in order.

        Returns
        -------
        ndarray of shape (n,)
            Its value after each p-value.
        """
        p = as_finite(p_values, "The p-value").flatten()
        refuse_rows((p < 0) | (p > 1), "The p-value is outside [0, 1]", "Pass probabilities.")
        return self._log_capital(p) if len(p) else p

    def capital(self, p_values: ArrayLike) -> Array:
        """Give the capital, which starts at 1.

        Parameters
        ----------
        p_values : array-like of shape (n,)
            Smoothed semi-online p-values, in order.

        Returns
        -------
        ndarray of shape (n,)
            Its value after each p-value.
        """
        with np.errstate(over="ignore"):
            return np.exp(self.log_capital(p_values))

    def first_alarm(self, p_values: ArrayLike, false_alarm_rate: float = 0.05) -> int | None:
        """Find where the capital first reaches ``1 / false_alarm_rate``.

        Parameters
        ----------
        p_values : array-like of shape (n,)
            Smoothed semi-online p-values, in order.
        false_alarm_rate : float, default=0.05
            The chance of ever raising an alarm on exchangeable rows.

        Returns
        -------
        int or None
            The position of that p-value, if there is one.
        """
        bar = -np.log(float(as_level(false_alarm_rate, "false_alarm_rate")))
        reached = np.flatnonzero(self.log_capital(p_values) >= bar)
        return int(reached[0]) if len(reached) else None


@dataclass(frozen=True)
class SimpleJumper(Martingale):
    """Bets ``1 + e·(p − ½)`` for several ``e``, and moves capital between them.

    Parameters
    ----------
    jump : float, default=0.01
        The share of the capital that is spread anew over the bets at each step.
    slopes : sequence of float, default=(-1, 0, 1)
        Each ``e``, strictly between −2 and 2.

    Examples
    --------
    >>> mc.SimpleJumper().first_alarm([0.01] * 20)
    10
    """

    jump: float = 0.01
    slopes: Sequence[float] = (-1.0, 0.0, 1.0)

    def _log_capital(self, p: Array) -> Array:
        from mlflow_conformal.online import kernels

        slopes = as_finite(self.slopes, "slopes").flatten()
        if len(slopes) == 0 or np.abs(slopes).max() >= 2:
            raise ConformalError("slopes must lie strictly between −2 and 2.")
        return np.asarray(kernels.jumper(p, slopes, float(as_level(self.jump, "jump"))))


def _awake(p: Array, bets: Sequence[tuple[float, float]], stakes: Array, memory: float) -> Array:
    """The log capital of step bets, as ``kernels.step_bets`` has it."""
    from mlflow_conformal.online import kernels

    pairs = as_finite(bets, "bets")
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not ((pairs > 0) & (pairs < 1)).all():
        raise ConformalError("bets must be pairs (a, b) of numbers strictly between 0 and 1.")
    return np.asarray(kernels.step_bets(p, *pairs.T.copy(), stakes, memory))


@dataclass(frozen=True)
class SleeperStayer(Martingale):
    """Wakes some of the sleeping capital at each step, which then keeps to one bet.

    Parameters
    ----------
    rate : float, default=0.001
        The share that wakes at each step.
    bets : sequence of (float, float), default=all pairs of tenths
        A bet ``(a, b)`` says that a share ``b`` of the p-values is at most ``a``.

    Examples
    --------
    >>> mc.SleeperStayer().first_alarm([0.01] * 20) is not None
    True
    """

    rate: float = 0.001
    bets: Sequence[tuple[float, float]] = _GRID

    def _log_capital(self, p: Array) -> Array:
        rate = float(as_level(self.rate, "rate"))
        asleep = np.arange(len(p) + 1) * np.log1p(-rate)
        awake = _awake(p, self.bets, np.log(rate) + asleep[:-1], np.inf)
        return np.asarray(np.logaddexp(awake, asleep[1:]))


@dataclass(frozen=True)
class SleeperDrifter(Martingale):
    """Wakes the share ``rate`` every ``period`` steps, with bets that fade as the rows adapt.

    After a change, new rows dilute the ``s`` old ones. So ``n`` steps after waking, the bet
    ``(a, b)`` has moved its ``a`` to ``(s·a + n·b) / (s + n)``, where ``s`` counts to the end of
    the period in which it woke. Time grows with the square of the rows, over ``period``.

    Parameters
    ----------
    rate : float, default=0.1
        The share of the sleeping capital that wakes each time.
    period : int, default=100
        The steps between wakings.
    bets : sequence of (float, float), default=all pairs of tenths
        A bet ``(a, b)`` says that a share ``b`` of the p-values is at most ``a``.

    Examples
    --------
    >>> mc.SleeperDrifter().first_alarm([0.01] * 20) is not None
    True
    """

    rate: float = 0.1
    period: int = 100
    bets: Sequence[tuple[float, float]] = _GRID

    def _log_capital(self, p: Array) -> Array:
        rate = float(as_level(self.rate, "rate"))
        period = as_count(self.period, "period")
        capital: Array = (np.arange(len(p)) // period + 1) * np.log1p(-rate)
        for wakening, start in enumerate(range(0, len(p), period)):
            stakes = np.full(len(p) - start, -np.inf)
            stakes[0] = np.log(rate) + wakening * np.log1p(-rate)
            awake = _awake(p[start:], self.bets, stakes, start + period)
            capital[start:] = np.logaddexp(capital[start:], awake)
        return capital


@dataclass(frozen=True)
class Mixture(Martingale):
    """Equal shares of the capital in several martingales. It is nearly as quick as the best.

    Parameters
    ----------
    martingales : sequence
        Such as `SimpleJumper` and `SleeperStayer`.

    Examples
    --------
    >>> mc.Mixture([mc.SimpleJumper(), mc.SimpleJumper(0.1)]).capital([0.5]).round(6)
    array([1.])
    """

    martingales: Sequence[Martingale]

    def _log_capital(self, p: Array) -> Array:
        if not self.martingales:
            raise ConformalError("A Mixture needs at least one martingale.")
        parts = [martingale.log_capital(p) for martingale in self.martingales]
        return np.asarray(np.logaddexp.reduce(parts, axis=0) - np.log(len(parts)))
