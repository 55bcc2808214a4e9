"""What Venn-Abers keeps: each row's probabilities and class, and the tables made from them."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mlflow_conformal.core.categories import Categories, rows_by_code
from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.contracts import Outcomes
from mlflow_conformal.core.types import Array, Codes
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.predictors.unranked import UnrankedCalibration
from mlflow_conformal.tasks.classification.labels import LabelScorer
from mlflow_conformal.tasks.probabilities.bounds import Bounds

_BOUNDS, _MERGED = slice(0, 2), slice(2, 3)
# The commonest classes are tested for drift. Each one more adds to the false alarms.
_WATCHED_CLASSES = 4


class ProbabilityScorer(LabelScorer, kind="probability_scorer"):
    """Keeps the probability of each class; of two, only the second's."""

    def columns(self, output: Array) -> Array:
        """The probabilities that are calibrated."""
        return output[:, 1:] if output.shape[1] == 2 else output

    def compress(self, output: Array, y: Array, rng: np.random.Generator) -> Array:
        return np.ascontiguousarray(self.columns(output), np.float64)

    def scores(self, readings: Readings[Categories], y: Array) -> dict[str, Array]:
        return {"probabilities": readings.output, "label": y}

    def errors(self, scores: dict[str, Array]) -> list[Array]:
        p, y = scores["probabilities"], scores["label"]
        if p.shape[1] == 1:
            signed = y - p[:, 0]
            return [signed, np.abs(signed)]
        watched = np.sort(np.argsort(-np.bincount(y, minlength=p.shape[1]))[:_WATCHED_CLASSES])
        return [1 - p[np.arange(len(y)), y], *((y == code) - p[:, code] for code in watched)]

    def settings(self) -> dict[str, str]:
        return {"probabilities": "Venn-Abers"}


@dataclass(eq=False, repr=False, kw_only=True)
class ProbabilityCalibration(UnrankedCalibration, kind="probability_calibration"):
    """A table for each category and class. Of two classes, only the second needs one."""

    scorer: ProbabilityScorer

    def _tables(self) -> list[list[Bounds]]:
        def of(probabilities: Array, label: Array) -> list[Bounds]:
            first = len(self.scorer.classes) - probabilities.shape[1]
            return [Bounds.of(p, label == code) for code, p in enumerate(probabilities.T, first)]

        return self.derived("tables", lambda: [of(**scores) for scores in self.by_category()])

    def warm_up(self) -> None:
        self._tables()

    def _look_up(self, output: Array, codes: Codes, wanted: slice) -> Array:
        """Of shape ``(wanted, classes, n)``."""
        tables, columns = self._tables(), self.scorer.columns(output).T
        found = np.empty((wanted.stop - wanted.start, *output.T.shape))
        parts = rows_by_code(np.asarray(codes)) if np.ndim(codes) else [(0, slice(None))]
        for code, rows in parts:
            for place, (table, scores) in enumerate(zip(tables[code], columns, strict=True)):
                found[:, place - len(columns), rows] = table.at(scores[rows], wanted)
        if len(columns) == 1:
            found[:, 0] = 1 - found[::-1, 1]
        return found

    def bounds(self, output: Array, codes: Codes) -> Array:
        """Of shape ``(n, classes, 2)``, for the model's probabilities in these categories."""
        return self._look_up(output, codes, _BOUNDS).T

    def probabilities(self, output: Array, codes: Codes) -> Array:
        """Of shape ``(n, classes)``. Those of more than two classes are scaled to add up to 1."""
        [merged] = self._look_up(output, codes, _MERGED)
        return np.asarray(merged if len(merged) == 2 else merged / merged.sum(axis=0)).T

    def promise(self, confidence: Fraction) -> str:
        where = "" if self.scores.names is None else " in each category"
        return (
            f"For each class{where}, one of a row's two bounds is a perfectly calibrated "
            "probability, in expectation over the calibration rows and the new row."
        )

    def summary(self, outcomes: Outcomes) -> str:
        [claim] = outcomes.claims
        level = suffix(1 - claim.bound)
        return (
            f"The true class lay within the likeliest {level}% of the probability in "
            f"{claim.rate:.1%} of the rows."
        )
