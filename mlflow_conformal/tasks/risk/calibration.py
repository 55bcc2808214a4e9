"""What a controller keeps: its rows, from which the thresholds at any confidence follow."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pandas as pd

from mlflow_conformal.core.checks import as_level, suffix
from mlflow_conformal.core.contracts import Answers, Field, Outcomes, Param
from mlflow_conformal.core.errors import count
from mlflow_conformal.core.types import Array, Codes, PerRow
from mlflow_conformal.predictors.unranked import UnrankedCalibration
from mlflow_conformal.tasks.risk.rules import Rule

_MOST_FINDINGS = 3


@dataclass(eq=False, repr=False, kw_only=True)
class RateCalibration(UnrankedCalibration):
    """A rule for each category. Subclasses are for one label a row, and for sets of labels."""

    def rules(self, confidence: Fraction) -> list[Rule]:
        """One for each of `by_category`."""
        return self.derived(confidence, lambda: self._find_rules(confidence))

    def _find_rules(self, confidence: Fraction) -> list[Rule]:
        raise NotImplementedError

    def _advice(
        self, scores: dict[str, Array], rate: str, confidence: Fraction
    ) -> tuple[float, str]:
        """The value of an unproven ``rate``, and what would do for a category of these scores."""
        raise NotImplementedError

    def params(self) -> list[Param]:
        """What a request may ask."""
        raise NotImplementedError

    def fields(self) -> list[Field]:
        """The decision and the probabilities."""
        raise NotImplementedError

    def decide(self, output: Array, codes: Codes, confidence: Fraction) -> dict[str, Array]:
        """The ``decision``, which rows are ``unproven``, and anything else that `judge` reads."""
        raise NotImplementedError

    def judge(self, answers: Answers, y: PerRow) -> Outcomes:
        """Compare with targets as they were given."""
        raise NotImplementedError

    def _thresholds(self, codes: Codes, confidence: Fraction) -> Array:
        """Each row's ``above`` and ``below``, and whether its category has an unproven rate."""
        rules = self.rules(confidence)
        columns = self.derived(
            ("columns", confidence),
            lambda: np.array([(one.above, one.below, bool(one.unproven)) for one in rules]).T,
        )
        return np.asarray(columns[:, codes])

    @property
    def _unit(self) -> str:
        return "entities" if self.scores.by_entity else "calibration rows"

    def warm_up(self) -> None:
        self.rules(as_level(self.confidence))

    def categories(self, confidence: Fraction) -> pd.DataFrame:
        table = super().categories(confidence)
        rules = pd.DataFrame(self.rules(confidence)).loc[table.index]
        return table.assign(
            accepts_above=rules["above"],
            rejects_below=rules["below"],
            unproven=rules["unproven"].map(", ".join),
        ).reset_index(drop=True)

    def shortfalls(self, confidence: Fraction) -> list[str]:
        rules, names = self.rules(confidence), self.scores.names
        missing = [
            (code, rate)
            for code in np.flatnonzero(self._expected())
            for rate in rules[code].unproven
        ]
        if not missing:
            return []
        rows, sentences = self.by_category(), []
        for code, rate in missing[:_MOST_FINDINGS]:
            value, advice = self._advice(rows[code], rate, confidence)
            where = "" if names is None else f" in {names[code]!r}"
            sentences.append(f"No threshold shows {suffix(value)}% {rate}{where}. {advice}")
        if (more := len(missing) - _MOST_FINDINGS) > 0:
            sentences.append(f"The same goes for {count(more, 'more rate')}.")
        sentences.append("Until then, no decision is made that could break such a rate.")
        return [" ".join(sentences)]
