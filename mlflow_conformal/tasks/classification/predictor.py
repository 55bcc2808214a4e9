"""Prediction sets and p-values around a classification model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from sklearn.base import ClassifierMixin

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.contracts import Field, Request
from mlflow_conformal.core.records import concatenate
from mlflow_conformal.core.types import Array, Estimator, Seed, TableLike
from mlflow_conformal.predictors.conformal import ConformalPredictor
from mlflow_conformal.predictors.resampling import Folds
from mlflow_conformal.signals.base import Signal, SignalLike
from mlflow_conformal.signals.mondrian import as_categorizer
from mlflow_conformal.signals.sharpened import Sharpened
from mlflow_conformal.tasks.classification.answers import ClassAnswers, fields_for, predicted_codes
from mlflow_conformal.tasks.classification.labels import as_classes
from mlflow_conformal.tasks.classification.partitions import ByRow, split_mondrian
from mlflow_conformal.tasks.classification.scorer import ClassScorer
from mlflow_conformal.tasks.classification.scores import SHARPENED, ClassScore, as_class_score


@dataclass(eq=False, repr=False)
class ConformalClassifier(ClassifierMixin, ConformalPredictor[ClassAnswers], kind="classifier"):  # type: ignore[misc]
    """A classification model with a coverage guarantee.

    Parameters
    ----------
    model : estimator, callable, str or Column
        A fitted estimator or Pipeline; or a function, MLflow model URI or `Column` that gives
        probabilities or logits. With ``cv``, an estimator to fit.
    nonconformity : str, ClassScore or callable, default="hinge"
        ``"hinge"``, ``"margin"``, ``"aps"``, ``"raps"``, ``"saps"``, ``"top_k"``;
        ``"sharpened"``, the hinge score of probabilities that it first learns to improve; a score
        of your own, or a function from probabilities of shape (n, n_classes) to scores alike.
    mondrian : ByClass, Groups, Bins, callable or list, optional
        Categories that each get the guarantee. A list crosses them.
    classes : sequence, optional
        The labels of the model's columns, if neither it nor its output names them and they are not
        0 … k − 1 or booleans.
    weights, cv, random_state
        As for `ConformalRegressor`.

    Examples
    --------
    >>> from mlflow_conformal import Column
    >>> scored = {"p_spam": [0.9, 0.8, 0.7, 0.6, 0.4, 0.3, 0.2, 0.1, 0.1]}
    >>> y = ["spam", "spam", "spam", "ham", "ham", "ham", "ham", "ham", "ham"]
    >>> predictor = ConformalClassifier(Column("p_spam")).calibrate(scored, y)
    >>> predictor.predict_set({"p_spam": [0.95, 0.5]}, confidence=0.9)
    array([[False,  True],
           [ True,  True]])
    """

    task = "classification"

    model: Estimator
    nonconformity: str | ClassScore | Callable[[Array], Array] = "hinge"
    mondrian: SignalLike | ByRow = None
    classes: Sequence[object] | None = None
    weights: SignalLike = None
    cv: Folds = None
    random_state: Seed = 0

    @property
    def classes_(self) -> Array:
        """The labels, of shape (n_classes,), in the order of every answer's columns."""
        return np.asarray(self._calibration.classes)

    def predict(self, X: TableLike) -> Array:
        """Give the model's own labels, which are the likeliest unless it has thresholds.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n,)
            Labels from ``classes_``.
        """
        codes = predicted_codes(self._calibration.members, self.schema.read(X))
        return np.asarray(self.classes_[codes])

    def predict_proba(self, X: TableLike) -> Array:
        """Give the model's own probabilities.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n, n_classes)
            In the order of ``classes_``.
        """
        return self._calibration.members.output(self.schema.read(X))

    def predict_set(
        self,
        X: TableLike,
        confidence: float = 0.9,
        smoothing: bool = False,
        random_state: Seed = None,
    ) -> Array:
        """Give sets of labels that hold the true one with probability ``confidence``.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.
        confidence : float, default=0.9
            Strictly between 0 and 1.
        smoothing : bool, default=False
            Make coverage exact rather than conservative, at the price of random answers.
        random_state : int or Generator, optional
            Under a whole number, a row gets the same answer in any batch.

        Returns
        -------
        ndarray of bool, of shape (n, n_classes)
            The labels that each row keeps, in the order of ``classes_``.
        """
        request, parts = Request(as_level(confidence), {"smoothing": smoothing}, random_state), []
        for _, answers in self._in_pieces(X, request):
            answers.warn_of_unbounded_classes()
            parts.append(answers.prediction_set)
        return concatenate(parts)

    def predict_p(self, X: TableLike, smoothing: bool = False, random_state: Seed = None) -> Array:
        """Say how well each label conforms. Sets hold those above ``1 − confidence``.

        Parameters
        ----------
        X, smoothing, random_state
            As for `predict_set`.

        Returns
        -------
        ndarray of shape (n, n_classes)
            The p-values, in the order of ``classes_``.
        """
        request = Request(Fraction(1, 2), {"smoothing": smoothing}, random_state)
        return concatenate([answers.p_values for _, answers in self._in_pieces(X, request)])

    def fields(self) -> Sequence[Field]:
        return fields_for(self.classes_)

    @property
    def _answers(self) -> type[ClassAnswers]:
        return ClassAnswers

    def _scorer(self) -> ClassScorer:
        partition, _ = split_mondrian(self.mondrian)
        return ClassScorer(
            as_class_score(self.nonconformity), partition, classes=as_classes(self.classes)
        )

    def _signals(self) -> dict[str, Signal]:
        _, of_rows = split_mondrian(self.mondrian)
        signals: dict[str, Signal] = {"mondrian": as_categorizer(of_rows, None)} if of_rows else {}
        return signals | ({"band": Sharpened()} if self.nonconformity == SHARPENED else {})
