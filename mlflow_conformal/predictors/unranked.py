"""What predictors share that read thresholds or tables off their scores, and rank nothing."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.contracts import Answers
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array, Codes
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.predictors.answers import UNSEEN_CATEGORY
from mlflow_conformal.predictors.conformal_calibration import CATEGORY, ConformalCalibration
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.mondrian import as_categorizer

T = TypeVar("T")
_STATUSES = np.array(["ok", "unproven", "unseen_category"], object)
_MOST_KEPT = 16


def grouping_signals(mondrian: object) -> dict[str, Signal]:
    """The signals of a predictor that has only categories."""
    return {} if mondrian is None else {"mondrian": as_categorizer(mondrian, None)}


@dataclass(eq=False, repr=False, kw_only=True)
class UnrankedCalibration(ConformalCalibration):
    """Of each entity, one random row counts."""

    ranks = False

    def _prepare(self) -> None:
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, derive: Callable[[], T]) -> T:
        """What ``derive`` gives, which is kept for later requests."""
        found: T | None = self._derived.get(key)
        if found is None:
            found = derive()  # The record is replaced whole, so that threads need no lock.
            self._derived = {key: found} | (
                self._derived if len(self._derived) < _MOST_KEPT else {}
            )
        return found

    def by_category(self) -> list[dict[str, Array]]:
        """The scores of each category's rows that count. The last, an unseen one, has none."""
        scores = self.scores
        if scores.weights is not None:
            scores = scores.take(scores.weights > 0)
        if scores.names is None:
            return [scores.scores, take_rows(scores.scores, slice(0))]
        parts = np.split(np.argsort(scores.codes, kind="stable"), scores.sizes.cumsum()[:-1])
        return [take_rows(scores.scores, rows) for rows in parts]

    def placed(self, table: Table) -> tuple[Readings[Categories], Codes]:
        """What the model says of these rows, and their places in `by_category`."""
        readings = self.readings(table)
        return readings, self.scores.place(readings).codes

    def about(
        self, readings: Readings[Categories], codes: Codes, unproven: Array | bool, name: str
    ) -> dict[str, Array]:
        """The ``ABOUT_FIELDS`` of some rows, for a calibration of this ``name``."""
        rows, found = len(readings.output), readings.mondrian
        statuses = np.where(self.scores.sizes[codes] == 0, 2, unproven)
        return {
            CATEGORY: np.full(rows, None) if found is None else found.labels(),
            "status": _STATUSES[np.broadcast_to(statuses, rows)],
            "calibration_id": np.full(rows, name, object),
        }

    def groups(self, answers: Answers) -> dict[str, Categories]:
        """The answered rows by Mondrian category."""
        if self.scores.names is None:
            return {}
        given = vars(answers)
        names = np.where(given["status"] == _STATUSES[2], UNSEEN_CATEGORY, given[CATEGORY])
        return {CATEGORY: Categories.of(names).in_order()}

    def main_scores(self) -> None:
        return None

    def rows_needed(self, confidence: Fraction) -> int:
        return 1

    def categories(self, confidence: Fraction) -> pd.DataFrame:
        scores = self.scores
        table = pd.DataFrame({CATEGORY: scores.names or ["all"], "rows": scores.sizes[:-1]})
        if scores.by_entity:
            table["entities"] = scores.effective_sizes[:-1].astype(int)
        return table[self._expected()]

    def shortfalls(self, confidence: Fraction) -> list[str]:
        return []
