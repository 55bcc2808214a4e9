"""From a classifier's probabilities and labels to calibration scores."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.contracts import Metric
from mlflow_conformal.core.types import Array, Codes, Numbers
from mlflow_conformal.inputs.sources import LocalRows, SparkRows
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Model
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.tasks.classification.labels import LabelScorer
from mlflow_conformal.tasks.classification.partitions import ByRow
from mlflow_conformal.tasks.classification.scores import ClassScore


class ClassScorer(LabelScorer, kind="class_scorer"):
    """The ``score`` of each class, and the ``partition`` of pairs of a row and a class."""

    main_score = "plain"

    def __init__(self, score: ClassScore, partition: ByRow, classes: Array) -> None:
        self.score, self.partition, self.classes = score, partition, classes

    def bind(self, model: Model, table: Table | None, rows: LocalRows | SparkRows) -> None:
        super().bind(model, table, rows)
        self.fixed_levels()

    def fixed_levels(self) -> dict[int, Fraction]:
        """The levels of the classes that have their own, by position."""
        return {
            self.position_of(label, "ByClass"): as_level(level, f"The confidence of {label!r}")
            for label, level in (self.partition.confidence or {}).items()
        }

    def levels(self, confidence: Fraction, n_categories: int) -> list[Fraction]:
        fixed = self.fixed_levels()
        return [fixed.get(code % len(self.classes), confidence) for code in range(n_categories)]

    def sentence(self, share: str, target: str | None, size: Metric | None) -> str:
        if size is None:
            return f"{share} sets hold the true {target or 'label'}"
        labels = f"{size.values.mean():.2f} of the {len(self.classes):,} classes"
        return f"{share} sets held the true {target or 'label'}, with {labels} on average"

    def scored(self, readings: Readings[Any]) -> Array:
        """Sharpened probabilities, which fill the band's slot, or else the model's own."""
        return readings.output if readings.band is None else readings.band

    def compress(self, output: Array, y: Array, rng: np.random.Generator) -> Array:
        """The true class's plain score and, if there is one, its randomised score."""
        draws: list[Numbers] = [1.0, rng.random(len(y))] if self.score.randomised else [1.0]
        return np.stack([self.score(output, u)[np.arange(len(y)), y] for u in draws], axis=1)

    def scores(self, readings: Readings[Categories], y: Array) -> dict[str, Array]:
        return dict(zip(("plain", "randomised"), readings.output.T.copy(), strict=False))

    def categories(self, readings: Readings[Categories], y: Array) -> Categories | None:
        return self.partition._categories(
            super().categories(readings, y), Categories(y, self.labels)
        )

    def placed(self, readings: Readings[Categories]) -> Readings[Categories]:
        if readings.mondrian is None:
            return readings
        return replace(readings, mondrian=self.partition._placed(readings.mondrian, self.labels))

    def codes(self, of_rows: Codes, classes: Array) -> Codes:
        """The category of each pair of a placed row and a class, in a shape that broadcasts."""
        return self.partition._codes(of_rows, classes, len(self.classes))

    def scope(self) -> str:
        return self.partition._scope

    def settings(self) -> dict[str, str]:
        return {"nonconformity": self.score._describe()} | self.partition._settings()
