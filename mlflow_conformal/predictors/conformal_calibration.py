"""What a conformal predictor keeps: its members, and their scores on the calibration rows."""

import re
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np
import pandas as pd

from mlflow_conformal.core.assumptions import Assumption
from mlflow_conformal.core.categories import MISSING, Categories
from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.contracts import Outcomes
from mlflow_conformal.core.errors import ConformalError, UnboundedWarning, count, in_words
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.sources import LocalRows
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Batch
from mlflow_conformal.predictors.calibration import Calibration
from mlflow_conformal.predictors.calibration_set import CalibrationSet
from mlflow_conformal.predictors.members import Members, Readings
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.predictors.unseen import refuse_trained_rows
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.ranking.split import rows_needed

CATEGORY = "category"
_OWN = re.compile(f"(class and )?{CATEGORY}")
_NO_SCORES = CalibrationSet({}, np.zeros(0, np.int8))


@dataclass(eq=False, repr=False, kw_only=True)
class ConformalCalibration(Calibration, kind="conformal_calibration"):
    """A task's ``scorer``, the ``members`` that run the model, and their ``scores``."""

    # Whether answers come from the scores' ranks, which allow for weights.
    ranks: ClassVar[bool] = True

    scorer: Scorer
    members: Members
    scores: CalibrationSet = _NO_SCORES
    seed: int = 0

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def classes(self) -> Array | None:
        return self.members.first.model.classes_

    @property
    def effective_size(self) -> float:
        """The number of unweighted, independent rows that the calibration rows are worth."""
        return float(self.scores.effective_sizes.sum())

    @property
    def two_sided(self) -> bool:
        """Whether both extremes of the score behind the answers are strange."""
        return self.scorer.two_sided or (self.scores.auto and self.scorer.signed_score is not None)

    def main_scores(self) -> Array | None:
        scores = self.scores
        return scores.scores[self.scorer.main_score] if scores.held_out_by is None else None

    def metrics(self) -> dict[str, float]:
        return {} if self.scores.weights is None else {"effective_sample_size": self.effective_size}

    def identity(self) -> object:
        return [self.scorer, self.members, self.scores]

    def warm_up(self) -> None:
        self.scores.rankings  # noqa: B018

    def read(self, rows: LocalRows) -> tuple[Table, Array]:
        return self.schema.read(rows.data), self.scorer.targets(self.aligned(rows))

    def pieces(self, rows: int) -> list[slice]:
        return self.members.pieces(rows)

    def readings(self, table: Table) -> Readings[Categories]:
        """Run the model and the signals; only once, on a table from `share_models`."""
        if table.memo is None:
            return self.members.read(table)
        if self not in table.memo:
            table.memo[self] = self.members.read(table, table.memo.get(self.members))
        readings: Readings[Categories] = table.memo[self]
        return readings

    def refuse_trained(self, sample: Sample, prints: Array, role: str, remedy: str) -> bool:
        super().refuse_trained(sample, prints, role, remedy)
        if sample.unseen or len(self.members) > 1:  # The folds' rows are all in the record.
            return False
        table, y = self.read(sample.rows.preview())
        shown = [
            refuse_trained_rows(m, table, y, role, remedy) for m in self.members.first.models()
        ]
        return all(shown)

    def require_extensible(self, what: str, new: Sample | None = None) -> None:
        """Refuse ``what`` if the scores of ``new`` rows cannot join the old ones."""
        if self.scores.by_entity or (new is not None and new.entity is not None):
            raise ConformalError(
                f"{what} is unsound with entity, since new rows change the weights of their "
                "entity's old ones. Recalibrate on all the rows instead."
            )
        if self.scores.held_out_by is not None:
            raise ConformalError(
                f"{what} is unsound with CV+ or jackknife+, where each score belongs to the models "
                "that never saw its row. Use cv='oob' or Bootstrap(plus=False)."
            )
        if self.scores.weights is not None:
            raise ConformalError(
                f"{what} is unsound with weights: new rows already come from the target "
                "population, where the weights would correct them a second time. Drop weights."
            )

    def assumptions(self) -> list[Assumption]:
        member = self.members.first
        of_signals = [one for signal in member.signals.values() for one in signal.assumptions()]
        return [*self.premises, *self.scorer.assumptions(member.model), *of_signals]

    def settings(self) -> dict[str, str]:
        member = self.members.first
        signals = {slot: signal.describe() for slot, signal in member.signals.items()}
        own = self.scorer.settings()
        found = {"model": member.model.describe()} | own | signals
        found |= {slot: f"{signals[slot]} × {own[slot]}" for slot in own.keys() & signals.keys()}
        found |= {"adapt": "auto"} if self.scores.auto else {}
        return found | ({"nonconformity": found.pop("band")} if "band" in found else {})

    def promise(self, confidence: Fraction) -> str:
        scores, text = self.scores, self.scorer.sentence(in_words(confidence), self.target, None)
        by_input = "mondrian" in self.members.first.signals
        text = (
            f"{text}, in each {self.title(CATEGORY)}."
            if by_input
            else f"{text}{self.scorer.scope()}."
        )
        if set(self.scorer.levels(confidence, len(scores.sizes) - 1)) != {confidence}:
            text += " Some classes have a level of their own."
        return text

    def summary(self, outcomes: Outcomes) -> str:
        [claim, *others] = outcomes.claims
        if others or np.isnan(claim.rate):
            return super().summary(outcomes)
        text = self.scorer.sentence(in_words(claim.rate), self.target, outcomes.size)
        return super().summary(outcomes) if text is None else f"{text}."

    def title(self, grouping: str) -> str:
        column = getattr(self.members.first.signals.get("mondrian"), "column", None)
        names = column if isinstance(column, list | tuple) else [column]
        named = all(isinstance(name, str) for name in names)
        return (
            grouping.replace(CATEGORY, " and ".join(map(str, names)))
            if named and _OWN.fullmatch(grouping)
            else grouping
        )

    def rows_needed(self, confidence: Fraction) -> int:
        return rows_needed((1 + confidence) / 2 if self.two_sided else confidence)

    def categories(self, confidence: Fraction) -> pd.DataFrame:
        scores, effective = self.scores, self.scores.effective_sizes[:-1]
        table = pd.DataFrame({"category": scores.names or ["all"], "rows": scores.sizes[:-1]})
        edges = getattr(self.members.first.signals.get("mondrian"), "edges_", None)
        if edges is not None:
            table["up_to"] = [*edges, np.inf, np.nan]
        if scores.weights is not None:
            table["effective_rows"] = effective
        table["highest_confidence"] = np.maximum(1 - (1 + self.two_sided) / (effective + 1), 0)
        levels = self.scorer.levels(confidence, len(effective))
        if set(levels) != {confidence}:
            table["confidence"] = np.array(levels, float)
        lacking = np.maximum([self.rows_needed(level) for level in levels] - effective, 0)
        table[f"rows_lacking_for_{suffix(confidence)}"] = lacking.round().astype(int)
        return table[self._expected()].reset_index(drop=True)

    def _expected(self) -> Array:
        """The categories that rows may be in. Bins have one for missing values in any case."""
        names = np.array(self.scores.names or [""], object)
        return np.asarray((names != MISSING) | (self.scores.sizes[:-1] > 0))

    def warn_of_shortfalls(self, confidence: Fraction) -> None:
        """Name the categories that have too few rows for ``confidence``."""
        for message in self.shortfalls(confidence):
            warnings.warn(message, UnboundedWarning, stacklevel=4)

    def shortfalls(self, confidence: Fraction) -> list[str]:
        levels = np.array(self.scorer.levels(confidence, len(self.scores.sizes) - 1))
        found = (self._shortfall_at(level, levels == level) for level in dict.fromkeys(levels))
        return list(filter(None, found))

    def _shortfall_at(self, confidence: Fraction, among: Array) -> str | None:
        needed, sizes = self.rows_needed(confidence), self.scores.effective_sizes[:-1]
        small = np.flatnonzero((sizes < needed) & self._expected() & among)
        names = self.scores.names
        if not len(small):
            return None
        unit = "entities" if self.scores.by_entity else "rows"
        message = f"{suffix(confidence)}% confidence needs at least {needed:,} calibration {unit}"
        if names is None:
            message += f", and there are {sizes[0]:,.0f}."
        else:
            shown = [f"{names[code]!r} has {sizes[code]:,.0f}" for code in small[:5]]
            more = f", and {len(small) - 5:,} more fall short" if len(small) > 5 else ""
            message += f" in each category: {', '.join(shown)}{more}."
        return f"{message} With fewer, an interval is unbounded and a class is in every set."

    def disclosures(self) -> list[str]:
        kept = "scores" if self.ranks else "probabilities and labels"
        facts = [f"the {kept} of {count(len(self), 'calibration row')}", *super().disclosures()]
        if self.scores.trackers:
            facts.append("running means of recent errors and predictions")
        if names := self.scores.names:
            facts.append(f"the names of {count(len(names), 'category', 'categories')}")
        return facts + [fact for one in self.members.first.sources() for fact in one.disclosures()]


def share_models(calibrations: Sequence[Calibration], tables: Sequence[Table]) -> None:
    """Make each model run once on these tables, which hold the same rows, whoever asks."""
    batches: dict[Hashable, Batch] = {}
    for calibration, table in zip(calibrations, tables, strict=True):
        table.memo = {}
        if isinstance(calibration, ConformalCalibration) and len(calibration.members) == 1:
            member, own = calibration.members.first, Table(table.source, table.schema)
            model, classes = member.model, calibration.classes
            columns = repr(model.columns_ or table.schema.names)
            key = model.identity(), columns, None if classes is None else repr(classes.tolist())
            first = batches.setdefault(key, Batch(own, model))
            first.summaries += member.summaries()
            shared = first if first.table is own else first.take(slice(None), own)
            table.memo[calibration.members] = shared
