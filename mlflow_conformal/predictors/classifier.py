"""Prediction sets and p-values around a classification model."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin

from mlflow_conformal.core import limits
from mlflow_conformal.core.arrays import Array, Seed
from mlflow_conformal.core.categories import Categories, positions, spell
from mlflow_conformal.core.checks import as_level, refuse_rows
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.sources import Columns, LocalRows, SparkRows
from mlflow_conformal.core.table import Table
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.classes import backwards_class
from mlflow_conformal.models.sampling import SAMPLE_ROWS
from mlflow_conformal.predictors.answering import joined
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.predictors.views import ClassView, Draws, View
from mlflow_conformal.premises.assumptions import Assumption, Status
from mlflow_conformal.scores.classification import UserScore, as_class_score
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.mondrian import ByClass, as_categorizer


class ConformalClassifier(ClassifierMixin, ConformalPredictor[ClassView], kind="classifier"):  # type: ignore[misc]
    """A classification model with a coverage guarantee.

    Parameters
    ----------
    model
        A fitted estimator or Pipeline; or a function, MLflow model URI or `Column` that gives
        probabilities or logits. With ``cv``, an estimator to fit.
    nonconformity
        ``"hinge"``, ``"margin"``, ``"aps"``, ``"raps"``, ``"saps"``, ``"top_k"``, or a function
        from ``(n, classes)`` probabilities to scores of that shape.
    mondrian
        Categories that each get the guarantee: `ByClass`, `Groups`, `Bins`, or a function.
    classes
        The labels of the model's columns, if neither it nor its output names them and they are not
        0 … k − 1 or booleans.
    weights, cv, random_state
        As for `ConformalRegressor`.

    Examples
    --------
    >>> from mlflow_conformal import Column
    >>> scored = {"p_spam": [0.9, 0.8, 0.7, 0.6, 0.4, 0.3, 0.2, 0.1, 0.1]}
    >>> y = ["spam", "spam", "spam", "ham", "ham", "ham", "ham", "ham", "ham"]
    >>> clf = ConformalClassifier(Column("p_spam")).calibrate(scored, y)
    >>> clf.predict_set({"p_spam": [0.95, 0.5]}, confidence=0.9)
    array([[False,  True],
           [ True,  True]])
    """

    task = "classification"

    def __init__(
        self,
        model: Any,
        nonconformity: Any = "hinge",
        mondrian: Any = None,
        classes: Any = None,
        weights: Any = None,
        cv: Any = None,
        random_state: Seed = 0,
    ) -> None:
        self.model = model
        self.nonconformity = nonconformity
        self.mondrian = mondrian
        self.classes = classes
        self.weights = weights
        self.cv = cv
        self.random_state = random_state

    def predict(self, X: Any) -> Array:
        """The model's own label of each row, which is the likeliest unless it has thresholds."""
        return self.labels_of(self.schema.read(X))

    def labels_of(self, table: Table, output: Array | None = None) -> Array:
        """``predict`` for checked rows, whose probabilities may be known."""
        codes = self.members.own_labels(table)
        if codes is None:
            codes = (self.members.output(table) if output is None else output).argmax(axis=1)
        return np.asarray(self.classes_[codes])

    def predict_proba(self, X: Any) -> Array:
        """The model's own probabilities, in the order of ``classes_``."""
        return self.outputs(X)

    def predict_set(
        self, X: Any, confidence: float = 0.9, smoothing: bool = False, random_state: Seed = None
    ) -> Array:
        """Booleans of shape ``(n, classes)``: the labels that each row keeps.

        Smoothing makes coverage exact rather than conservative, at the price of random answers.
        Under a whole-number ``random_state`` a row gets the same answer in any batch.
        """
        level, parts = as_level(confidence), []
        for _, view in self.views(X):
            self._warn_unbounded(view, level, view.unbounded_classes(level))
            parts.append(view.sets(level, view.draw(random_state) if smoothing else Draws()))
        return joined(parts)

    def predict_p(self, X: Any, smoothing: bool = False, random_state: Seed = None) -> Array:
        """The p-value of each label, of shape ``(n, classes)``."""
        return joined(
            [v.p_values(v.draw(random_state) if smoothing else Draws()) for _, v in self.views(X)]
        )

    def targets(self, y: Array) -> Array:
        refuse_rows(pd.isna(y), "y is missing", "Label or remove those rows.")
        found = Categories.of(y)
        # A file may spell True as 1, or 1 as True.
        aliases = {"True": "1", "False": "0", "1": "True", "0": "False"}
        index = positions(self.labels)
        codes = found.among({aliases[n]: index[n] for n in aliases if n in index} | index)
        if (codes < 0).any():
            raise ConformalError(
                f"y has labels that the model does not know in {count(int((codes < 0).sum()))}: "
                f"{listing(pd.Series(y[codes < 0]).unique().tolist())}. Its classes are "
                f"{listing(self.classes_.tolist(), 10)}. Correct the labels, or retrain the model."
            )
        return codes

    @property
    def labels(self) -> list[str]:
        """The classes as text."""
        return [spell(label) for label in self.classes_.tolist()]

    def describe_score(self) -> str:
        if isinstance(self.score_, UserScore):
            return f"{getattr(self.score_.function, '__name__', 'function')}(probabilities)"
        named = isinstance(self.nonconformity, str) or repr(self.score_).endswith("()")
        return self.score_.kind_name if named else repr(self.score_)

    def _signals(self) -> dict[str, Signal]:
        self.score_ = as_class_score(self.nonconformity)
        self.by_class_ = isinstance(self.mondrian, ByClass)
        if self.mondrian is None or self.by_class_:
            return {}
        return {"mondrian": as_categorizer(self.mondrian, None)}

    def _bind_classes(self, model: Model, table: Table | None, rows: LocalRows | SparkRows) -> None:
        declared = None if self.classes is None else np.asarray(pd.Index(list(self.classes)))
        if table is not None:
            model.bind_classes(table, rows.labels(), declared)
        elif declared is None:
            model.classes_ = np.asarray(pd.Index(pd.unique(rows.labels())).dropna().sort_values())
        else:
            model.classes_ = declared
        assert model.classes_ is not None
        self.classes_ = classes = model.classes_
        if classes.ndim != 1 or not 2 <= len(classes) == len(set(self.labels)):
            raise ConformalError(
                f"Classes must be two or more distinct labels: {listing(classes)}."
            )
        limits.refuse_above(len(classes), limits.CATEGORIES, "classes", "Is this a regression?")
        if table is not None and model.output_.source in ("names", "assumed"):
            self._refuse_backwards(model, table, self.targets(rows.preview().y))

    def _refuse_backwards(self, model: Model, table: Table, y: Array) -> None:
        some = np.arange(0, len(y), -(-len(y) // (4 * SAMPLE_ROWS)))
        code = backwards_class(Batch(table.take(some), model).output, y[some])
        if code is not None:
            raise ConformalError(
                f"What was taken for the probability of {self.classes_.tolist()[code]!r} is lowest "
                "in that class's own rows. Pass classes=[…] (--classes) in the order of the "
                "model's columns; a single column stands for the second of two."
            )

    def _method_assumptions(self) -> list[Assumption]:
        known: dict[str, tuple[Status, str]] = {
            "model": ("checked", "The model names the class of each probability."),
            "names": ("checked", "The names of the model's columns hold the labels."),
            "classes": ("declared", "The model's columns are in the order of classes."),
            "assumed": ("assumed", "The model's columns are in the order of the sorted labels."),
        }
        order = Assumption("class order", *known[self.members.first.model.output_.source])
        return [order, *super()._method_assumptions()]

    def _observe(self, measured: Columns, y: Array, rng: np.random.Generator) -> Columns:
        observed = measured | {"y": y}
        probabilities, own = observed.pop("output"), (np.arange(len(y)), y)
        observed["plain"] = self.score_(probabilities)[own]
        if self.score_.randomised:
            observed["randomised"] = self.score_(probabilities, rng.random(len(y)))[own]
        return observed

    def _scores(self, observed: dict[str, Any]) -> Columns:
        return {name: observed[name] for name in ("plain", "randomised") if name in observed}

    def _categories(self, observed: dict[str, Any]) -> Categories | None:
        if self.by_class_:
            return Categories(observed["y"], self.labels)
        return super()._categories(observed)

    def _view(self, view: View, readings: dict[str, Any]) -> ClassView:
        return ClassView(
            **vars(view),
            score=self.score_,
            probabilities=readings["output"],
            by_class=self.by_class_,
        )
