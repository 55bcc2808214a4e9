"""A calibration as it changes from row to row. It needs the model's readings, and not the model."""

from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from mlflow_conformal.core.checks import as_amount
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.types import Array, Codes
from mlflow_conformal.inputs.used_rows import UsedRows
from mlflow_conformal.online.growing import GrowingRanking
from mlflow_conformal.online.steering import Control, Follower
from mlflow_conformal.online.turns import Turns
from mlflow_conformal.predictors.answers import ConformalAnswers, StreamResult
from mlflow_conformal.predictors.calibrator import Calibrator
from mlflow_conformal.predictors.conformal_calibration import ConformalCalibration
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.ranking.segments import Segments
from mlflow_conformal.ranking.split import Level, Placement
from mlflow_conformal.ranking.tracker import LIVE, STEADY, Tracker

Adaptation: TypeAlias = float | Literal["auto"]
_WINDOW, _MISSES_A_WINDOW = 2_000, 20
# A saved state answers for a long time, so its tracker must not count on fresh labels.
_LEAST_DELAYS = {STEADY: 48, LIVE: 1}


def as_adaptation(adapt: object) -> Adaptation:
    """A checked ``adapt`` argument."""
    if not isinstance(adapt, str | bool):
        return as_amount(adapt, "adapt")
    if adapt not in ("auto", False):
        raise ConformalError(f"adapt must be 'auto' or a step such as 0.005, not {adapt!r}.")
    return "auto" if adapt else 0.0


class Course:
    """A stream's state. Its ``calibration`` ends with the rows that still wait for their turn."""

    def __init__(
        self,
        start: ConformalCalibration,
        confidence: Fraction,
        window: int | None,
        adapt: Adaptation,
    ) -> None:
        self._confidence, self._auto, self._waiting = confidence, adapt == "auto", 0
        self._by_category = self._auto and window is None
        own_window = max(_WINDOW, int(_MISSES_A_WINDOW / (1 - confidence)))
        self._window = own_window if self._by_category else window
        old, signed = start.scores, start.scorer.signed_score
        scores = {name: one for name, one in old.scores.items() if name not in _LEAST_DELAYS}
        self._followers: dict[str, Follower] = {}
        for name in _LEAST_DELAYS if adapt and signed else ():
            if old.trackers:
                tracker, scores[name] = old.trackers[name], old.scores[name]
            else:
                raw = scores[str(signed)]
                tracker = Tracker.start(name, raw, old.codes, len(old.sizes) - 1)
                scores[name] = tracker.standardized(raw, old.codes)
            self._followers[name] = Follower(tracker, confidence, _LEAST_DELAYS[name])
        self._levels = None
        if adapt and not (self._auto and signed):
            levels = np.full(
                len(old.sizes), old.level(confidence, np.arange(len(old.sizes))), float
            )
            self._levels = Control.of_levels(levels, confidence, None if adapt == "auto" else adapt)
        self._tables = {name: Segments.of(one, old.codes) for name, one in scores.items()}
        guarantee = start.guarantee
        if adapt or guarantee == Guarantee.LONG_RUN:
            guarantee = (Guarantee.LONG_RUN if adapt else Guarantee.APPROXIMATE).value
        self.calibration = replace(
            start,
            scores=replace(old, scores=scores, adapted=None, trackers=None),
            guarantee=guarantee,
            confidence=float(confidence),
        )

    def advance(
        self,
        answers: ConformalAnswers,
        y: Array,
        prints: Array,
        delay: int,
        tracker: str = LIVE,
        sample: Sample | None = None,
    ) -> StreamResult:
        """Turn ``answers`` into those that each row got at its turn, and learn from the rows."""
        old, calibrator = self.calibration, Calibrator(self.calibration)
        observed, draft = calibrator.observed(answers.readings, y, prints), calibrator.draft
        new = calibrator.score(observed)
        new.scores |= answers.judged_scores(y)
        untested = (
            draft.guarantee == Guarantee.FINITE_SAMPLE and old.premises[1].status != "declared"
        )
        if sample and untested and (found := calibrator.test(sample, observed, new)).violated:
            draft.guarantee, draft.premises = Guarantee.APPROXIMATE.value, (old.premises[0], found)
        draft.scores = scores = old.scores.extended(new)
        scores.auto, codes = self._auto, scores.codes[len(old) :]
        for name, follower in self._followers.items():
            signed = new.scores[str(old.scorer.signed_score)]
            standard = follower.standardize(codes, answers.readings.output, signed, delay)
            scores.scores[name] = np.append(old.scores.scores[name], standard)

        turns = Turns.of(
            scores.codes, len(y), self._waiting, delay, self._window, self._by_category
        )
        rankings = {
            name: GrowingRanking(table, scores.scores[name], turns)
            for name, table in self._tables.items()
        }
        expected = {
            name: one.expected(rankings[name], delay) for name, one in self._followers.items()
        }
        answers.calibration, answers.placement = draft, Placement(codes)
        answers.rankings = dict(rankings)
        answers.tracked = (tracker, *expected[tracker]) if expected else None
        result = answers.replay(y, partial(self._levels_in_force, answers, delay))

        self._tables = {name: ranking.table_after for name, ranking in rankings.items()}
        self._waiting = min(self._waiting + len(y), delay - 1)
        self.calibration = _keeping(replace(draft, rows=old.rows.extended(UsedRows(prints))), turns)
        return result

    def _levels_in_force(
        self, answers: ConformalAnswers, delay: int, p_values: Array, asked: Codes
    ) -> Level:
        """Move the levels row by row. Gives those of the ``asked`` categories before each turn."""
        if self._levels is None:
            return self._confidence
        codes, needed = answers.placement.codes, 1 + 1e-12 - p_values
        if self._auto:
            needed = np.where(needed < answers.highest_level(codes), needed, np.inf)
        return self._levels.steer(codes, needed, delay, asked)

    def final(self, excess: float = 0.0) -> ConformalCalibration:
        """The calibration once every label is known.

        The state that this course began with was in use meanwhile, and had an ``excess`` of misses
        over those that were due. They show how much a state must allow for growing stale.
        """
        codes = self.calibration.scores.codes
        turns = Turns.of(codes, 0, window=self._window, by_category=self._by_category)
        final = _keeping(replace(self.calibration, id=None), turns)
        scores, n = final.scores, len(final.scores.sizes) - 1
        trackers = {
            name: f.final(scores.rankings[name], n, excess) for name, f in self._followers.items()
        }
        scores.trackers, scores.auto = trackers or None, self._auto
        if self._levels is not None:
            levels = self._levels.final()
            scores.adapted = float(self._confidence), levels[np.minimum(range(n), len(levels) - 1)]
        return final


def _keeping(calibration: ConformalCalibration, turns: Turns) -> ConformalCalibration:
    """Without the rows that have left the window."""
    kept, rows = turns.kept, calibration.rows
    oldest = kept.start if isinstance(kept, slice) else int(kept[0])
    if oldest:
        rows = rows.latest(len(calibration) - oldest)
    return replace(calibration, scores=calibration.scores.take(kept), rows=rows)
