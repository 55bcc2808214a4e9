"""From a classifier's probabilities and labels to calibration scores."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mlflow_conformal.core import limits
from mlflow_conformal.core.assumptions import Assumption, Status
from mlflow_conformal.core.categories import Categories, positions, spell
from mlflow_conformal.core.checks import refuse_rows
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.types import Array, Numbers
from mlflow_conformal.inputs.sources import LocalRows, SparkRows
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.classes import backwards_class, better_order
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.tasks.classification.partitions import ByRow
from mlflow_conformal.tasks.classification.scores import ClassScore

_CHECKED_ROWS = 1_000
_CLASS_ORDER: dict[str, tuple[Status, str]] = {
    "model": ("checked", "The model names the class of each probability."),
    "names": ("checked", "The names of the model's columns hold the labels."),
    "classes": ("declared", "The model's columns are in the order of classes."),
    "assumed": ("assumed", "The model's columns are in the order of the sorted labels."),
}


@dataclass(eq=False)
class ClassScorer(Scorer, kind="class_scorer"):
    """The ``score`` of each class, and the ``partition`` of pairs of a row and a class.

    ``classes`` are those that the user gave, until ``bind`` finds them.
    """

    score: ClassScore
    partition: ByRow
    classes: Array

    main_score = "plain"

    @property
    def labels(self) -> list[str]:
        """The classes as text."""
        return [spell(label) for label in self.classes.tolist()]

    def bind(self, model: Model, table: Table | None, rows: LocalRows | SparkRows) -> None:
        declared = self.classes if len(self.classes) else None
        if table is not None:
            model.bind_classes(table, rows.labels(), declared)
        elif declared is None:
            model.classes_ = np.asarray(pd.Index(pd.unique(rows.labels())).dropna().sort_values())
        else:
            model.classes_ = declared
        self.classes = classes = np.asarray(model.classes_)
        if classes.ndim != 1 or not 2 <= len(classes) == len(set(self.labels)):
            raise ConformalError(
                f"Classes must be two or more distinct labels, not one class or repeats: "
                f"{listing(classes.tolist())}."
            )
        limits.refuse_above(len(classes), limits.CATEGORIES, "classes", "Is this a regression?")
        if table is not None and model.output_.source != "model":
            self._refuse_backwards(model, table, self.targets(rows.preview().y))

    def adopt(self, bound: Scorer) -> None:
        assert isinstance(bound, ClassScorer)
        self.classes = bound.classes

    def _refuse_backwards(self, model: Model, table: Table, y: Array) -> None:
        some = np.arange(0, len(y), -(-len(y) // _CHECKED_ROWS))
        output = Batch(table.take(some), model).output
        if model.output_.source == "classes":
            if (order := better_order(output, y[some])) is not None:
                raise ConformalError(
                    "The labels contradict the order of classes. The model's columns fit "
                    f"{listing(self.classes[order].tolist(), 10)} far better. Correct classes."
                )
        elif (code := backwards_class(output, y[some])) is not None:
            raise ConformalError(
                f"What was taken for the probability of {self.classes.tolist()[code]!r} is lowest "
                "in that class's own rows. Pass classes=[…] (--classes) in the order of the "
                "model's columns; a single column stands for the second of two."
            )

    def targets(self, y: Array) -> Array:
        refuse_rows(pd.isna(y), "y is missing", "Label or remove those rows.")
        # A file may spell True as 1, or 1 as True.
        aliases = {"True": "1", "False": "0", "1": "True", "0": "False"}
        index = positions(self.labels)
        codes = Categories.of(y).among(
            {aliases[n]: index[n] for n in aliases if n in index} | index
        )
        if (codes < 0).any():
            raise ConformalError(
                f"y has labels that the model does not know in {count(int((codes < 0).sum()))}: "
                f"{listing(pd.Series(y[codes < 0]).unique().tolist())}. Its classes are "
                f"{listing(self.classes.tolist(), 10)}. Correct the labels, or retrain the model."
            )
        return codes

    def compress(self, output: Array, y: Array, rng: np.random.Generator) -> Array:
        """The true class's plain score and, if there is one, its randomised score."""
        draws: list[Numbers] = [1.0, rng.random(len(y))] if self.score.randomised else [1.0]
        return np.stack([self.score(output, u)[np.arange(len(y)), y] for u in draws], axis=1)

    def scores(self, readings: Readings[Categories], y: Array) -> dict[str, Array]:
        return dict(zip(("plain", "randomised"), readings.output.T.copy(), strict=False))

    def categories(self, readings: Readings[Categories], y: Array) -> Categories | None:
        return self.partition.categories(
            super().categories(readings, y), Categories(y, self.labels)
        )

    def settings(self) -> dict[str, str]:
        return {"nonconformity": self.score._describe()} | self.partition.settings()

    def assumptions(self, model: Model) -> list[Assumption]:
        return [Assumption("class order", *_CLASS_ORDER[model.output_.source])]
