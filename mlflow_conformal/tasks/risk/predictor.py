"""Decisions with a guaranteed precision, recall, negative predictive value or accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.contracts import Answers, Field, Outcomes, Param, Request
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array, Estimator, PerRow, Seed, TableLike
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.adapters import as_model
from mlflow_conformal.predictors.answers import ABOUT_FIELDS
from mlflow_conformal.predictors.base import as_predictor
from mlflow_conformal.predictors.calibrator import Recipe
from mlflow_conformal.predictors.scored import ScoredPredictor
from mlflow_conformal.predictors.unranked import grouping_signals
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.signals.base import SignalLike
from mlflow_conformal.tasks.classification.labels import as_classes
from mlflow_conformal.tasks.risk.calibration import RateCalibration
from mlflow_conformal.tasks.risk.multi_label import (
    LabelSetCalibration,
    LabelSetModel,
    LabelSetScorer,
    refuse_confidence,
)
from mlflow_conformal.tasks.risk.rules import RATES, RECALL
from mlflow_conformal.tasks.risk.single_label import DecisionCalibration, RateScorer


@dataclass(eq=False, repr=False)
class RiskController(ScoredPredictor, kind="risk_controller"):
    """Decides as many rows as the named rates allow, and refers the rest to a person.

    The rates hold all at once with probability ``confidence``, over the draw of the calibration
    rows. If ``y`` has a column for each of several labels, it gives sets of labels instead. These
    take only ``recall``, which then holds in expectation.

    Parameters
    ----------
    model : estimator, callable, str or Column
        As for `ConformalClassifier`.
    precision : float, optional
        The least share of the rows decided positive that are positive.
    recall : float, optional
        The least share of the positive rows that are not decided negative. Without ``precision``
        or ``accuracy``, all those are decided positive; otherwise some may be referred.
    npv : float, optional
        The least share of the rows decided negative that are negative.
    accuracy : float, optional
        The least share of all decisions that are right. Alone, it takes any number of classes.
    positive : label, optional
        The positive class. It must be named unless it is 1 or True.
    confidence : float, default=0.9
        The chance that the rates hold. It is not a rate.
    mondrian : Groups, Bins, callable or list, optional
        Categories that each get their own thresholds, and in each of which the rates hold.
    classes : sequence, optional
        As for `ConformalClassifier`.
    random_state : int or Generator, default=0
        With the calibration rows, it seeds the tests' randomisation. Decisions are not random.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> p = rng.uniform(size=2000)
    >>> controller = mc.RiskController(mc.Column("p"), precision=0.9, npv=0.9)
    >>> controller.calibrate({"p": p}, rng.uniform(size=2000) < p).decide({"p": [0.99, 0.5, 0.01]})
    array([True, None, False], dtype=object)
    """

    task = "risk_control"

    model: Estimator
    precision: float | None = None
    recall: float | None = None
    npv: float | None = None
    accuracy: float | None = None
    positive: object = None
    confidence: float = 0.9
    mondrian: SignalLike = None
    classes: Sequence[object] | None = None
    random_state: Seed = 0

    @property
    def classes_(self) -> Array:
        """The classes, or the names of several labels, in the order of every answer's columns."""
        calibration = self._calibration
        return np.asarray(calibration.outputs or calibration.classes)

    def decide(self, X: TableLike, confidence: float | None = None) -> Array:
        """Decide the rows that can be decided.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.
        confidence : float, optional
            Another chance that the rates hold than the controller's own.

        Returns
        -------
        ndarray of shape (n,), or of bool and of shape (n, n_labels)
            Labels from ``classes_``, and None where a row goes to a person. With several labels a
            row, those that each row's set holds.
        """
        calibration = self._calibration
        request = Request.of(self.params(), {"confidence": confidence}, calibration.confidence)
        readings, codes = calibration.placed(self.schema.read(X))
        return calibration.decide(readings.output, codes, request.confidence)["decision"]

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

    def params(self) -> Sequence[Param]:
        return self._calibration.params()

    def fields(self) -> Sequence[Field]:
        return [*self._calibration.fields(), *ABOUT_FIELDS]

    def answer(self, inputs: Table, request: Request) -> Answers:
        calibration = self._calibration
        readings, codes = calibration.placed(inputs)
        found = calibration.decide(readings.output, codes, request.confidence)
        about = calibration.about(readings, codes, found.pop("unproven"), self.calibration_id)
        return Answers(request, probabilities=readings.output, **found, **about)

    def judge(self, answers: Answers, y: PerRow) -> Outcomes:
        return self._calibration.judge(answers, y)

    def _recipe(self, sample: Sample) -> Recipe:
        given = {name: getattr(self, name) for name in RATES}
        rates = {name: float(as_level(v, name)) for name, v in given.items() if v is not None}
        if not rates:
            raise ConformalError("Name a rate to guarantee: precision, recall, npv or accuracy.")
        confidence = float(as_level(self.confidence))
        signals = partial(grouping_signals, self.mondrian)
        rest = signals, None, self.random_state
        if sample.rows.preview().outputs is None:
            scorer = RateScorer(
                classes=as_classes(self.classes), rates=rates, positive=self.positive
            )
            return Recipe(self.model, scorer, *rest, DecisionCalibration, confidence)
        if set(rates) != {RECALL} or self.positive is not None or self.classes is not None:
            raise ConformalError(
                "With a column of y for each label, only recall can be guaranteed, and positive "
                "and classes have no meaning. For another rate, control each label on its own."
            )
        if confidence != RiskController.confidence:
            refuse_confidence()
        model = LabelSetModel(as_model(self.model))
        return Recipe(model, LabelSetScorer(rates[RECALL]), *rest, LabelSetCalibration)

    @property
    def _calibration(self) -> RateCalibration:
        calibration = as_predictor(self).calibration_
        assert isinstance(calibration, RateCalibration)
        return calibration

    @property
    def _usual_confidence(self) -> float:
        return self._calibration.confidence
