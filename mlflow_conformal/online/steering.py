"""What a stream moves as labels arrive: each category's level, and its trackers."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Self

import numpy as np
import pandas as pd

from mlflow_conformal.core.types import Array, Codes
from mlflow_conformal.ranking.split import Placement, Ranking
from mlflow_conformal.ranking.tracker import Tracker, stretched

# Near 90%, a unit of log stretch changes the error rate by about this much.
_GAIN = 0.34
# The automatic step is this, over the rows of a category that wait for their labels plus 25.
_STEP, _PATIENCE = 0.085, 25.0
_STRETCHES = (-1.0, 6.0)
_RECENT_ROWS, _RECENT_MISSES = 20_000, 10
# An allowance makes up for a shortfall over the rows in which so many misses are due.
_MISSES_TO_REPAY, _MOST_ALLOWANCE = 80, 4.0


@dataclass
class Control:
    """A value for each category, which a miss raises and a hit lowers (Gibbs and Candès 2021).

    Attributes
    ----------
    values
        The last is where a new category starts.
    step, patience
        A label moves it by ``step``; or if ``patience`` is not 0, by less the more rows wait.
    codes, missed
        Of the rows whose labels are still to come. A miss is 1, and NaN moves nothing.
    """

    values: Array
    error: float
    step: float
    patience: float = 0.0
    limits: tuple[float, float] = (-np.inf, np.inf)
    codes: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    missed: Array = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of_levels(cls, levels: Array, confidence: Fraction, step: float | None) -> Self:
        """Confidence levels, under a fixed step or the automatic one."""
        error = float(1 - confidence)
        if step is not None:
            return cls(levels, error, step)
        limits = max(1 - 3 * error, float(confidence) / 2), 1 + error
        return cls(levels, error, _STEP * _noise(error), _PATIENCE, limits)

    @classmethod
    def of_stretches(cls, stretches: Array, confidence: Fraction) -> Self:
        """The logarithms of factors on the intervals' widths."""
        error = float(1 - confidence)
        return cls(stretches, error, _STEP / _GAIN / _noise(error), _PATIENCE, _STRETCHES)

    def steer(self, codes: Array, needed: Array, delay: int, asked: Codes | None = None) -> Array:
        """Go through rows that are covered by any value above ``needed``, unless that is NaN.

        Gives the values of the ``asked`` categories, by default its own, as each row found them.
        """
        from mlflow_conformal.online.kernels import steer

        asked = codes if asked is None else asked
        shape = (len(codes), *np.shape(asked)[1:])
        wanted = np.array(np.broadcast_to(asked, shape), np.int64)
        if len(codes) and (more := int(codes.max()) + 2 - len(self.values)) > 0:
            self.values = np.pad(self.values, (0, more), "edge")
        every = np.append(self.codes, codes)
        missed = np.append(self.missed, np.zeros(len(codes)))
        settings = self.error, self.step, self.patience, *self.limits
        lines = np.ascontiguousarray(wanted.reshape(len(codes), int(np.prod(shape[1:]))))
        seen = steer(self.values, every, missed, needed.astype(float), lines, delay, *settings)
        waiting = slice(max(len(every) - delay + 1, 0), None)
        self.codes, self.missed = every[waiting], missed[waiting]
        return np.asarray(seen.reshape(shape))

    def final(self) -> Array:
        """The values once every label is known."""
        copy = replace(self, values=self.values.copy())
        copy.steer(self.codes[:0], self.values[:0], 1)
        return copy.values


def _noise(error: float) -> float:
    """The standard deviation of a miss, beside that at 90%."""
    return float(np.sqrt(error * (1 - error))) / 0.3


class Follower:
    """A tracker in a stream, with the rows that it has answered and not yet learnt from.

    It learns from none of the latest ``least_delay`` − 1, whatever the stream's delay.
    """

    def __init__(self, tracker: Tracker, confidence: Fraction, least_delay: int) -> None:
        self._tracker, self._least_delay = tracker.resized(len(tracker.state) - 1), least_delay
        self._control = Control.of_stretches(self._tracker.stretch, confidence)
        self._control.patience += least_delay - 1
        self._confidence, none = confidence, np.zeros(0)
        self._waiting = (none.astype(np.int64), none, none, tracker.notes(0))
        self._recent = np.zeros((3, 0))

    def standardize(self, codes: Array, predictions: Array, scores: Array, delay: int) -> Array:
        """The scores of new rows, in units of the centre and spread that each was expected in."""
        if len(codes) and codes.max() + 2 > len(self._tracker.state):
            self._tracker = self._tracker.resized(int(codes.max()) + 1)
        new = codes, predictions, scores, self._tracker.notes(len(codes))
        rows = [np.concatenate(pair) for pair in zip(self._waiting, new, strict=True)]
        first, delay = len(self._waiting[0]), max(delay, self._least_delay)
        center, spread, kept = self._tracker.follow(
            rows[0], rows[1], rows[2], rows[3], first, delay
        )
        self._waiting = tuple(one[max(len(one) - delay + 1, 0) :].copy() for one in rows)  # type: ignore[assignment]
        self._recent = np.hstack([self._recent, new[:3]])[:, -_RECENT_ROWS:]
        self._latest = codes, center, spread, (scores - center) / spread
        return kept

    def expected(self, ranking: Ranking, delay: int) -> tuple[Array, Array]:
        """The centre and spread of those rows, stretched so that coverage keeps its level.

        The step is on the threshold itself (Angelopoulos, Candès and Tibshirani 2023), so no
        answer becomes unbounded.
        """
        codes, center, spread, scores = self._latest
        middle, reach = self._interval(ranking, codes)
        with np.errstate(divide="ignore", invalid="ignore"):
            needed = np.log(np.abs(scores - middle) / reach)
        # An unbounded answer says nothing about the stretch.
        needed = np.where(np.isinf(reach), np.nan, np.where(scores == middle, -np.inf, needed))
        return stretched(center, spread, middle, self._control.steer(codes, needed, delay))

    def _interval(self, ranking: Ranking, codes: Array) -> tuple[Array, Array]:
        """The middle and half the width of the interval of standardized scores."""
        tail, rows = (1 - self._confidence) / 2, Placement(codes)
        low = ranking.threshold(tail, "lower", rows)
        high = ranking.threshold(1 - tail, "upper", rows)
        reach = (high - low) / 2
        return np.add(low, reach, where=np.isfinite(reach), out=np.zeros(len(codes))), reach

    def final(self, ranking: Ranking, n_categories: int, excess: float) -> Tracker:
        """The tracker once every label is known."""
        tracker, (*rows, notes) = self._tracker.resized(n_categories), self._waiting
        tracker.follow(rows[0], rows[1], rows[2], notes, len(notes), 1)
        stretches, codes = self._control.final(), np.arange(n_categories + 1)
        tracker.stretch = stretches[np.minimum(codes, len(stretches) - 1)]
        tracker.middle, reach = self._interval(ranking, codes)
        if self._recent.size:
            tracker.widening = np.zeros(len(codes))
            tracker.widening = self._widening(replace(tracker, allowance=0.0), reach)
        error = self._control.error
        step = excess * error / _MISSES_TO_REPAY / (_GAIN * _noise(error) ** 2)
        tracker.allowance = float(np.clip(tracker.allowance + step, 0, _MOST_ALLOWANCE))
        return tracker

    def _widening(self, tracker: Tracker, reach: Array) -> Array:
        """The stretch that covers the latest rows in hindsight, where the state clearly does not.

        A moving centre smears tied targets, so that most states hold all of them and a few none.
        """
        codes, error = self._recent[0].astype(np.intp), self._control.error
        center, spread = tracker.expected(codes, self._recent[1])
        distance = np.abs((self._recent[2] - center) / spread - tracker.middle[codes])
        rows = pd.DataFrame({"code": codes, "needed": distance / np.maximum(reach[codes], 1e-9)})
        rows = rows.groupby("code").tail(max(int(_RECENT_MISSES / error), 100))
        needed = rows.groupby("code")["needed"].quantile(1 - error, "higher")
        missed = (rows["needed"] > 1).groupby(rows["code"]).agg(["mean", "size"])
        clearly = missed["mean"] > error + 4 * np.sqrt(error * (1 - error) / missed["size"])
        factors = (1.05 * needed[clearly]).reindex(range(len(reach)), fill_value=1.0)
        return np.asarray(np.log(factors.to_numpy()))
