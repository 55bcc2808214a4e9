"""Evidence, batch after batch, that a predictor has stopped keeping its claims.

Given its calibration set, a valid claim's error rate is below a high quantile of a beta law. A
test martingale bets that it is above (Podkopaev and Ramdas 2022), on the mean loss of each unit
(Waudby-Smith and Ramdas 2024).
"""

import json
from dataclasses import dataclass, field
from io import BytesIO
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.contracts import Claim
from mlflow_conformal.core.types import Array, Numbers
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.evaluation.repeats import Hashes, repeats
from mlflow_conformal.evaluation.units import Units, units_of
from mlflow_conformal.evaluation.validity import ALL, SIGNIFICANCE, ClaimTest, subject

ALARM_LEVEL = float(-np.log10(SIGNIFICANCE))
REMEMBERED_ROWS = 50_000
_REMEMBERED_ERRORS = 2_000
# Shares of the false alarms: for claims overall, not in groups; for an unlucky calibration set.
_OVERALL, _CALIBRATION = 0.8, 0.5
_ODDS_OF_A_MISS = np.array([1.15, 1.5, 2.3, 4.0, 12.0])
_SHARES_OF_BETS = np.array([0.05, 0.1, 0.6, 0.15, 0.1])
# Within a batch that has times, a change is sought at each stretch of so many rows.
_STRETCH, _MOST_STRETCHES = 100, 500


class Line(NamedTuple):
    """A batch in the history. ``coverage`` is the main claim's rate, on the ``judged`` rows."""

    rows: int
    coverage: float
    evidence: float
    alarm: bool
    batch: str | None = None
    start: str | None = None
    end: str | None = None
    checked: str | None = None
    units: int | None = None
    judged: int | None = None


def _asleep(wakings: Numbers) -> Array:
    """The capital that has not been bet yet. Some is left for a change at any later time."""
    return np.asarray((1.0 + wakings) ** -0.25)


@dataclass
class Monitor:
    """All that later batches need of the earlier ones.

    Attributes
    ----------
    history
        By the name of the batch.
    subjects
        Each claim or group that is bet on, in words, with its place in the next three.
    capital, wakings, shares
        The log capital of each bet, how often new capital joined, and the share of false alarms.
    alarms
        The subjects that have alarmed.
    errors, hashes
        Those of the latest rows.
    """

    history: dict[str, Line] = field(default_factory=dict)
    subjects: dict[str, int] = field(default_factory=dict)
    alarms: list[str] = field(default_factory=list)
    capital: Array = field(default_factory=lambda: np.zeros((0, len(_ODDS_OF_A_MISS))))
    wakings: Array = field(default_factory=lambda: np.zeros(0))
    shares: Array = field(default_factory=lambda: np.zeros(0))
    errors: Array = field(default_factory=lambda: np.zeros((1, 0), np.float32))
    hashes: Array = field(default_factory=lambda: np.zeros((len(Hashes._fields), 0), np.uint64))

    def to_bytes(self) -> bytes:
        """As a NumPy archive without pickles."""
        arrays = {name: one for name, one in vars(self).items() if isinstance(one, np.ndarray)}
        rest = json.dumps({name: one for name, one in vars(self).items() if name not in arrays})
        np.savez(file := BytesIO(), rest=rest.encode(), **arrays)  # type: ignore[arg-type]
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The inverse of ``to_bytes``."""
        arrays = dict(np.load(BytesIO(content)))
        rest = json.loads(arrays.pop("rest").item())
        history = {name: Line(*line) for name, line in rest.pop("history").items()}
        return cls(history, **rest, **arrays)

    def add(self, name: str, batch: Evidence) -> int:
        """Bet on the rows that have not been seen before. Gives their number."""
        terms = batch.terms
        if name in self.history:
            return 0
        old = Hashes(*self.hashes)
        if terms.batch_id is None:
            batch = batch.without(repeats(old, batch.hashes, terms.measured))
        else:
            batch = batch.without(np.isin(batch.hashes.keys, old.keys[old.keys != 0]))
        if len(batch) == 0:
            return 0
        errors = batch.errors
        errors = np.hstack([self.errors, errors]) if len(self.errors) == len(errors) else errors
        units = units_of(batch.table, terms.declared, errors)
        claims = list(batch.claims())
        ordered = "time" in terms.declared
        evidence = max(self._bet(*one, units, ordered, len(terms.claims)) for one in claims)
        self.errors = errors[:, -_REMEMBERED_ERRORS:]
        self.hashes = np.hstack([self.hashes, batch.hashes])[:, -REMEMBERED_ROWS:]
        figures = len(batch), claims[0][0].rate, evidence, bool(self.alarms)
        start, end = terms.dates or (None, None)
        counts = int(units.codes.max()) + 1, len(claims[0][0].loss[claims[0][0].rows])
        self.history[name] = Line(*figures, terms.batch_id, start, end, terms.checked, *counts)
        return len(batch)

    def _places(self, subjects: list[str], overall: float | None) -> Array:
        """Find subjects, and give new ones a share: ``overall``, or a part of what is left."""
        new = [one for one in subjects if one not in self.subjects]
        self.subjects |= {one: place for place, one in enumerate(new, len(self.subjects))}
        left = 20 / (20 + len(self.shares) + np.arange(len(new) + 1))
        shares = (_OVERALL - 1) * np.diff(left) if overall is None else np.full(len(new), overall)
        self.shares, self.wakings = (
            np.append(self.shares, shares),
            np.pad(self.wakings, (0, len(new))),
        )
        self.capital = np.pad(self.capital, ((0, len(new)), (0, 0)), constant_values=-np.inf)
        return np.array([self.subjects[one] for one in subjects], np.intp)

    def _bet(
        self, claim: Claim, grouping: str, groups: Categories, units: Units, ordered: bool, n: int
    ) -> float:
        """Bet on one of ``n`` claims in each group. Gives the most evidence (log₁₀) on the way."""
        test = ClaimTest(claim, groups, units)
        present = np.flatnonzero(test.counted)
        subjects = [subject(claim.name, grouping, groups.names[at]) for at in present.tolist()]
        places = self._places(subjects, _OVERALL / n if grouping == ALL else None)
        shares = np.ones(len(groups.names))
        shares[present] = self.shares[places]
        highest = np.clip(
            1 - test.lowest(SIGNIFICANCE * _CALIBRATION * shares), float(claim.bound), 0.99
        )
        capital, wakings = self.capital[places], self.wakings[places]
        most = np.full(len(places), -np.inf)
        for gains in _log_gains(claim, groups, units, highest, ordered)[:, present]:
            has_rows = gains.any(axis=1)
            woken = np.log(_asleep(wakings) - _asleep(wakings + 1))
            joining = np.where(has_rows, woken, -np.inf)[:, None] + np.log(_SHARES_OF_BETS)
            capital = np.logaddexp(capital, joining) + gains
            wakings = wakings + has_rows
            total = np.logaddexp(np.logaddexp.reduce(capital, axis=1), np.log(_asleep(wakings)))
            most = np.maximum(most, total)
        self.capital[places], self.wakings[places] = capital, wakings
        evidence = (most + np.log(shares[present] * (1 - _CALIBRATION))) / np.log(10)
        raised = [subjects[at] for at in np.flatnonzero(evidence >= ALARM_LEVEL)]
        self.alarms += [one for one in raised if one not in self.alarms]
        return float(evidence.max(initial=-9))


def _log_gains(
    claim: Claim, groups: Categories, units: Units, highest: Array, ordered: bool
) -> Array:
    """What each bet gains in each group, of shape ``(stretches, groups, bets)``.

    Unordered rows are one stretch, so the way that a file is sorted cannot raise an alarm.
    """
    group, unit, weight, mean = units.cells(claim, groups.codes)
    n_groups, rows = len(highest), len(units.codes)
    whole: Array = np.bincount(group, weight, n_groups).astype(np.float64)
    if units.length is not None:
        whole *= units.length / rows
    else:  # One huge entity counts as two usual ones, or it would drown the rest.
        whole *= (1 if units.equal else 2) / np.maximum(np.bincount(group, None, n_groups), 1)
    # A part of a unit gets that power of the gain, which is fair by Jensen's inequality.
    power, rate = np.minimum(weight / whole[group], 1), highest[group, None]
    stakes = (_ODDS_OF_A_MISS - 1) / (1 - rate + _ODDS_OF_A_MISS * rate)
    gains = power[:, None] * np.log1p(stakes * (mean[:, None] - rate))
    stretches = int(np.clip(rows // _STRETCH, 1, _MOST_STRETCHES)) if ordered else 1
    cells = unit * stretches // (units.codes.max() + 1) * n_groups + group
    sums = (
        pd.DataFrame(gains).groupby(cells).sum().reindex(range(stretches * n_groups), fill_value=0)
    )
    return np.asarray(sums).reshape(stretches, n_groups, -1)
