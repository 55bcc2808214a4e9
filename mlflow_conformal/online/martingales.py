"""Conformal test martingales: bets against exchangeability, from Vovk's algorithms.

Each starts with a capital of 1 and bets on smoothed semi-online p-values. If the rows are
exchangeable, the capital ever reaches ``1/α`` with probability at most ``α`` (Ville 1939),
however often it is looked at.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.checks import as_count, as_finite, as_level, refuse_rows
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.threads import pieces

_TENTHS = np.arange(1, 10) / 10
_GRID = tuple((float(a), float(b)) for a in _TENTHS for b in _TENTHS)


class Martingale:
    """A betting strategy. Capital is kept in logarithms, so it never overflows."""

    def _log_capital(self, p: Array) -> Array:
        raise NotImplementedError

    def log_capital(self, p_values: Any) -> Array:
        """The natural logarithm of the capital after each p-value."""
        p = as_finite(p_values, "The p-value").ravel()
        refuse_rows((p < 0) | (p > 1), "The p-value is outside [0, 1]", "Pass probabilities.")
        return self._log_capital(p) if len(p) else p

    def capital(self, p_values: Any) -> Array:
        """The capital after each p-value."""
        with np.errstate(over="ignore"):
            return np.exp(self.log_capital(p_values))

    def first_alarm(self, p_values: Any, false_alarm_rate: float = 0.05) -> int | None:
        """The position at which the capital first reaches ``1 / false_alarm_rate``, if it does."""
        bar = -np.log(float(as_level(false_alarm_rate, "false_alarm_rate")))
        reached = np.flatnonzero(self.log_capital(p_values) >= bar)
        return int(reached[0]) if len(reached) else None


@dataclass(frozen=True)
class SimpleJumper(Martingale):
    """Bets ``1 + e·(p − ½)`` for each ``e`` in ``slopes``; each step, ``jump`` of it is rebet.

    >>> SimpleJumper().first_alarm([0.01] * 20)
    10
    """

    jump: float = 0.01
    slopes: Sequence[float] = (-1.0, 0.0, 1.0)

    def _log_capital(self, p: Array) -> Array:
        jump, slopes = float(as_level(self.jump, "jump")), [float(e) for e in self.slopes]
        if not slopes or max(map(abs, slopes)) >= 2:
            raise ConformalError("slopes must lie strictly between −2 and 2.")
        shares, gains = [1 / len(slopes)] * len(slopes), []
        spread = jump / len(slopes)
        for offset in (p - 0.5).tolist():
            won = [share * (1 + e * offset) for share, e in zip(shares, slopes, strict=True)]
            gains.append(sum(won))
            kept = (1 - jump) / gains[-1]
            shares = [amount * kept + spread for amount in won]
        return np.asarray(np.log(gains).cumsum())


def _log_step(p: Array, a: Any, b: Any) -> Array:
    """The bet that a share ``b`` of the p-values, not ``a``, is at most ``a``."""
    return np.asarray(np.where(p <= a, np.log(b / a), np.log((1 - b) / (1 - a))))


def _as_bets(bets: Sequence[tuple[float, float]]) -> Array:
    pairs = as_finite(bets, "bets")
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not ((pairs > 0) & (pairs < 1)).all():
        raise ConformalError("bets must be pairs (a, b) of numbers strictly between 0 and 1.")
    return pairs


@dataclass(frozen=True)
class SleeperStayer(Martingale):
    """Each step wakes the share ``rate`` of the sleeping capital, which then keeps to one bet.

    A bet ``(a, b)`` says that a share ``b`` of the p-values is at most ``a``.
    """

    rate: float = 0.001
    bets: Sequence[tuple[float, float]] = _GRID

    def _log_capital(self, p: Array) -> Array:
        rate, (a, b) = float(as_level(self.rate, "rate")), _as_bets(self.bets).T[..., None]
        capital, carried = np.empty(len(p)), np.full((len(a), 1), -np.inf)
        for run in pieces(len(p), PIECE_CELLS // len(a)):
            steps = _log_step(p[run], a, b)
            growth = steps.cumsum(axis=1)
            asleep = np.arange(run.start, run.stop) * np.log1p(-rate)
            # Capital woken at step s is worth its stake times the growth since s.
            stakes = np.hstack([carried, np.log(rate / len(a)) + asleep - (growth - steps)])
            awake = growth + np.logaddexp.accumulate(stakes, axis=1)[:, 1:]
            capital[run] = np.logaddexp(special.logsumexp(awake, axis=0), asleep + np.log1p(-rate))
            carried = awake[:, -1:]
        return capital


@dataclass(frozen=True)
class SleeperDrifter(Martingale):
    """Wakes the share ``rate`` every ``period`` steps, with bets that fade as the rows adapt.

    After a change at step ``s``, new rows dilute the old ones. So the bet ``(a, b)`` moves its
    ``a`` towards ``b``: at step ``n`` it is ``(s·a + (n − s)·b) / n``. Time grows as ``n²/period``.
    """

    rate: float = 0.1
    period: int = 100
    bets: Sequence[tuple[float, float]] = _GRID

    def _log_capital(self, p: Array) -> Array:
        rate, (a, b) = float(as_level(self.rate, "rate")), _as_bets(self.bets).T[..., None]
        period = as_count(self.period, "period")
        capital: Array = (np.arange(len(p)) // period + 1) * np.log1p(-rate)
        for wakening, start in enumerate(range(0, len(p), period)):
            awake = np.full((len(a), 1), np.log(rate / len(a)) + wakening * np.log1p(-rate))
            for piece in pieces(len(p) - start, PIECE_CELLS // len(a)):
                run = slice(start + piece.start, start + piece.stop)
                old = max(start, period) / (max(start, period) + np.arange(piece.start, piece.stop))
                awake = awake[:, -1:] + _log_step(p[run], old * a + (1 - old) * b, b).cumsum(axis=1)
                capital[run] = np.logaddexp(capital[run], special.logsumexp(awake, axis=0))
        return capital


@dataclass(frozen=True)
class Mixture(Martingale):
    """Equal shares of the capital in several martingales. It is nearly as quick as the best."""

    martingales: Sequence[Martingale]

    def _log_capital(self, p: Array) -> Array:
        if not self.martingales:
            raise ConformalError("A Mixture needs at least one martingale.")
        parts = [martingale.log_capital(p) for martingale in self.martingales]
        return np.asarray(np.logaddexp.reduce(parts, axis=0) - np.log(len(parts)))
