"""From the rates that are asked for, and one category's calibration rows, to a rule."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.types import Array
from mlflow_conformal.tasks.risk.thresholds import (
    ROUNDING,
    RankedRows,
    fewest_rows,
    recall_threshold,
)

PRECISION, RECALL, NPV, ACCURACY = RATES = "precision", "recall", "npv", "accuracy"


class Rule(NamedTuple):
    """Accept scores ``above`` one threshold, and reject those ``below`` another.

    ``unproven`` are the rates for which no threshold could be shown.
    """

    above: float
    below: float
    unproven: tuple[str, ...] = ()


def rates_to_prove(rates: dict[str, float]) -> dict[str, float]:
    """The rates to prove. Beside others, accuracy follows from that of both kinds of decision."""
    if ACCURACY not in rates or len(rates) == 1:
        return rates
    both = {name: max(rates.get(name, 0), rates[ACCURACY]) for name in (PRECISION, NPV)}
    return {name: rate for name, rate in rates.items() if name != ACCURACY} | both


@dataclass(frozen=True)
class Rows:
    """Each row's ``score``, whether it is ``right`` to accept it, and a uniform ``draw``."""

    score: Array
    right: Array
    draw: Array

    def _ranked(self, test: str) -> RankedRows:
        if test == NPV:
            return RankedRows(-self.score, ~self.right, self.draw, offset=1)
        return RankedRows(self.score, self.right, self.draw)

    def rule(self, tests: dict[str, float], risk: float) -> Rule:
        """The rule that decides the most rows, if each test may err with this ``risk``."""
        proven = {
            name: self._ranked(name).proven(rate, risk)
            for name, rate in tests.items()
            if name != RECALL
        }
        unproven = [name for name, thresholds in proven.items() if not len(thresholds)]
        aboves = np.append(np.inf, proven.get(PRECISION, proven.get(ACCURACY, [])))
        belows = np.append(-np.inf, -proven.get(NPV, np.zeros(0)))
        if RECALL in tests:
            most = recall_threshold(self.score[self.right], tests[RECALL], risk)
            if most == -np.inf:
                unproven.append(RECALL)
            if NPV not in tests:
                belows = np.append(
                    belows, np.unique(self.score[self.score <= most]) * (1 - ROUNDING)
                )
            belows = belows[belows <= most]
            if PRECISION not in tests:  # Nothing limits how many are accepted.
                return Rule(np.nextafter(belows[-1], -np.inf), belows[-1], tuple(unproven))
        return Rule(*self._widest(aboves, belows), tuple(unproven))

    def _widest(self, aboves: Array, belows: Array) -> tuple[float, float]:
        """The pair that decides most rows and none twice; of several, the nearest to even odds."""
        ordered = np.sort(self.score)
        unaccepted = ordered.searchsorted(aboves, "right")
        rejected = ordered.searchsorted(belows, "left")
        partners = rejected.searchsorted(unaccepted, "right") - 1
        referred = unaccepted - rejected[partners]
        best = np.lexsort((np.abs(unaccepted - ordered.searchsorted(0.5, "right")), referred))[0]
        above, below = aboves[best], belows[partners[best]]
        if below > above:  # Both claim the gap between two calibration rows.
            above = np.clip(0.5, above, np.nextafter(below, -np.inf))
            below = np.nextafter(above, np.inf)
        return above, below

    def advice(self, test: str, rate: float, risk: float, unit: str) -> str:
        """Which rate, or how many rows, would do."""
        if test == RECALL:
            positives, needed = int(self.right.sum()), fewest_rows(rate, risk)
            best = int(100 * risk ** (1 / positives)) / 100 if positives else None
            more = f"It needs {needed:,} positive {unit}, and has {positives:,}."
        else:
            ranked = self._ranked(test)
            best = ranked.highest_rate(rate, risk)
            rows = ranked.rows_needed(rate, risk)
            more = (
                f"Even the surest of its {len(self.score):,} {unit} miss that rate, so it takes a "
                "better model or far more of them."
                if rows is None
                else f"About {rows:,} {unit} would do, and it has {len(self.score):,}."
            )
        return more + (f" These show {suffix(best)}%." if best else "")
