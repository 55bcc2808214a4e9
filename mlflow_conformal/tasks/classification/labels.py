"""Match a model's probabilities, and the targets, to the classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mlflow_conformal.core import limits
from mlflow_conformal.core.assumptions import Assumption, Status
from mlflow_conformal.core.categories import Categories, positions, spell
from mlflow_conformal.core.checks import refuse_rows
from mlflow_conformal.core.errors import ConformalError, count, listing, suggestion
from mlflow_conformal.core.threads import spaced
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.sources import LocalRows, SparkRows
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.classes import backwards_class, better_order
from mlflow_conformal.predictors.scorer import Scorer

_CHECKED_ROWS = 1_000
_CLASS_ORDER: dict[str, tuple[Status, str]] = {
    "model": ("checked", "The model names the class of each probability."),
    "names": ("checked", "The names of the model's columns hold the labels."),
    "classes": ("declared", "The model's columns are in the order of classes."),
    "assumed": ("assumed", "The model's columns are in the order of the sorted labels."),
}


def as_classes(classes: Sequence[object] | None) -> Array:
    """A ``classes`` argument as an array, which is empty if none are declared."""
    return np.asarray(pd.Index([] if classes is None else list(classes)))


def label_type(classes: Array) -> type:
    """The type in which a reply gives these labels."""
    kind = type(classes.tolist()[0])
    return kind if kind in (bool, int, float) else str


@dataclass(eq=False, kw_only=True)
class LabelScorer(Scorer):
    """What tasks with classes share. ``classes`` are the user's, until ``bind`` finds them."""

    classes: Array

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
        assert isinstance(bound, LabelScorer)
        self.classes = bound.classes

    def _refuse_backwards(self, model: Model, table: Table, y: Array) -> None:
        some = spaced(len(y), _CHECKED_ROWS)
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

    def _index(self) -> dict[str, int]:
        # A file may spell True as 1, or 1 as True.
        aliases = {"True": "1", "False": "0", "1": "True", "0": "False"}
        index = positions(self.labels)
        return {aliases[name]: index[name] for name in aliases if name in index} | index

    def position_of(self, label: object, argument: str) -> int:
        """Where the class that an ``argument`` names stands."""
        if (position := self._index().get(spell(label))) is None:
            raise ConformalError(
                f"{argument} names {label!r}, which is no class. "
                + suggestion(label, self.classes.tolist())
            )
        return position

    def targets(self, y: Array) -> Array:
        refuse_rows(pd.isna(y), "y is missing", "Label or remove those rows.")
        codes = Categories.of(y).among(self._index())
        if (codes < 0).any():
            raise ConformalError(
                f"y has labels that the model does not know in {count(int((codes < 0).sum()))}: "
                f"{listing(pd.Series(y[codes < 0]).unique().tolist())}. Its classes are "
                f"{listing(self.classes.tolist(), 10)}. Correct the labels, or retrain the model."
            )
        return codes

    def assumptions(self, model: Model) -> list[Assumption]:
        return [Assumption("class order", *_CLASS_ORDER[model.output_.source])]
