"""What a predictor is and what it can support, without any test rows."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import count
from mlflow_conformal.evaluation.display import Displayed, printable
from mlflow_conformal.evaluation.outcomes import suffix
from mlflow_conformal.predictors.base import ConformalPredictor, as_predictor
from mlflow_conformal.premises.assumptions import as_lines
from mlflow_conformal.signals.difficulty import KNNDifficulty
from mlflow_conformal.signals.quantiles import LeafQuantiles
from mlflow_conformal.signals.residuals import ResidualQuantiles


def settings(predictor: ConformalPredictor[Any]) -> dict[str, str]:
    """The method in words, as it is logged."""
    found = {
        "task": predictor.task,
        "model": predictor.members.first.model.describe(),
        **predictor.method,
    }
    for name in ("bounds", "cv"):
        if getattr(predictor, name, None) is not None:
            value = getattr(predictor, name)
            given = isinstance(value, list) and name == "cv"
            found[name] = count(len(value), "split") if given else " ".join(repr(value).split())
    found |= {role: str(name) for role, name in (predictor.sample_columns_ or {}).items()}
    return found | {
        "guarantee": predictor.guarantee.value,
        "calibration_rows": str(len(predictor.ledger)),
        "calibration_id": predictor.calibration_id,
    }


@dataclass(frozen=True, repr=False)
class Description(Displayed):
    """A predictor's ``settings``, the reach of its ``categories``, and what it ``discloses``."""

    predictor: ConformalPredictor[Any]
    confidence: Fraction

    @property
    def settings(self) -> dict[str, str]:
        """The method in words."""
        return settings(self.predictor)

    @property
    def assumptions(self) -> pd.DataFrame:
        """The premises of the guarantee."""
        return self.predictor.assumptions

    @property
    def summary(self) -> str:
        """The method in one line."""
        skipped = ("task", "guarantee", "calibration_rows", "calibration_id")
        return printable(
            "; ".join(f"{k}: {v}" for k, v in self.settings.items() if k not in skipped)
        )

    @property
    def rows_needed(self) -> int:
        """The calibration rows that each category needs at this confidence."""
        return self.predictor.rows_needed(self.confidence)

    @property
    def categories(self) -> pd.DataFrame:
        """Each category's rows, its highest finite confidence, and the rows that it lacks."""
        ledger = self.predictor.ledger
        sizes, tails = ledger.sizes[:-1], 2 if self.predictor.two_sided else 1
        effective = ledger.effective_sizes()[:-1]
        table = pd.DataFrame({"category": ledger.names or ["all"], "rows": sizes})
        edges = getattr(self.predictor.signals.get("mondrian"), "edges_", None)
        if edges is not None:
            table["up_to"] = [*edges, np.inf, np.nan]
        if "weight" in ledger.rows:
            table["effective_rows"] = effective
        table["highest_confidence"] = np.maximum(1 - tails / (effective + 1), 0)
        table[f"rows_lacking_for_{suffix(self.confidence)}"] = (
            np.maximum(self.rows_needed - effective, 0).round().astype(int)
        )
        listed = (sizes > 0) | self.predictor.by_class_
        return table[listed].reset_index(drop=True)

    @property
    def discloses(self) -> list[str]:
        """What a saved copy tells its reader about the data."""
        facts = [f"the scores of {count(len(self.predictor.ledger), 'calibration row')}"]
        facts += self.predictor.schema.disclosures()
        if (names := self.predictor.ledger.names) and not self.predictor.by_class_:
            facts.append(f"the names of {count(len(names), 'category', 'categories')}")
        for source in self.predictor.members.first.sources():
            if isinstance(source, KNNDifficulty):
                labels = "" if source.labels_ is None else ", with their labels or errors"
                facts.append(f"the features of {count(len(source.rows_), 'training row')}{labels}")
            elif isinstance(source, LeafQuantiles):
                facts.append(f"the labels of {count(len(source.table_.labels_), 'training row')}")
            elif isinstance(source, ResidualQuantiles):
                facts.append(
                    f"the residuals of {count(len(source.table_.labels_), 'training row')}"
                )
        return facts

    def blocks(self) -> list[str | pd.DataFrame]:
        shown = self.settings | {"guarantee": self.predictor.guarantee.statement}
        schema = self.predictor.schema
        shown["input"] = (
            f"rows of shape {schema.shape}"
            if schema.columns is None
            else count(len(schema.names), "column")
        )
        shown["stores"] = "; ".join(self.discloses)
        lines = [f"  {name.replace('_', ' '):<17}{value}" for name, value in shown.items()]
        return [type(self.predictor).__name__, *lines, *as_lines(self.assumptions), self.categories]


def describe(predictor: ConformalPredictor[Any], confidence: float | None = None) -> Description:
    """Say what a calibrated predictor is, and whether each category supports ``confidence``.

    That is by default the level at which it is served.
    """
    level = as_predictor(predictor).default_confidence if confidence is None else confidence
    return Description(predictor, as_level(level))
