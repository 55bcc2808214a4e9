"""Calibrated probabilities, with their bounds, around a classification model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mlflow_conformal.core.checks import as_vector
from mlflow_conformal.core.contracts import Answers, Basis, Claim, Field, Metric, Outcomes, Request
from mlflow_conformal.core.types import Array, Estimator, PerRow, Seed, TableLike
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.predictors.answers import ABOUT_FIELDS
from mlflow_conformal.predictors.base import as_predictor
from mlflow_conformal.predictors.calibrator import Recipe
from mlflow_conformal.predictors.scored import ScoredPredictor
from mlflow_conformal.predictors.unranked import grouping_signals
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.signals.base import SignalLike
from mlflow_conformal.tasks.classification.answers import probability_field
from mlflow_conformal.tasks.classification.labels import as_classes, label_type
from mlflow_conformal.tasks.classification.partitions import CLASS
from mlflow_conformal.tasks.probabilities.calibration import (
    ProbabilityCalibration,
    ProbabilityScorer,
)
from mlflow_conformal.tasks.probabilities.outcomes import ReliabilityPlot, beyond, scoring_rules


@dataclass(eq=False, repr=False)
class VennAbers(ScoredPredictor, kind="venn_abers"):
    """Inductive Venn-Abers probabilities (Vovk, Petej and Fedorova 2015).

    A class's bounds are the isotonic regressions of that class on the model's probability, with
    the new row added once as not of the class and once as of it.

    Parameters
    ----------
    model : estimator, callable, str or Column
        As for `ConformalClassifier`.
    mondrian : Groups, Bins, callable or list, optional
        Categories that are each calibrated on their own.
    classes : sequence, optional
        As for `ConformalClassifier`.
    random_state : int or Generator, default=0
        With ``entity``, it seeds the choice of one row of each.

    Examples
    --------
    >>> scored = {"p": [0.1, 0.4, 0.6, 0.9]}
    >>> calibrated = mc.VennAbers(mc.Column("p")).calibrate(scored, [0, 1, 0, 1])
    >>> calibrated.predict_bounds({"p": [0.95]})[:, 1]
    array([[0.5, 1. ]])
    >>> calibrated.predict_proba({"p": [0.95]}).round(2)
    array([[0.33, 0.67]])
    """

    task = "probabilities"

    model: Estimator
    mondrian: SignalLike = None
    classes: Sequence[object] | None = None
    random_state: Seed = 0

    @property
    def classes_(self) -> Array:
        """The labels, of shape (n_classes,), in the order of every answer's columns."""
        return self._calibration.scorer.classes

    def predict(self, X: TableLike) -> Array:
        """Give the likeliest labels.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n,)
            Labels from ``classes_``.
        """
        return np.asarray(self.classes_[self.predict_proba(X).argmax(axis=1)])

    def predict_proba(self, X: TableLike) -> Array:
        """Give calibrated probabilities: ``upper / (1 − lower + upper)``, scaled to add up to 1.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n, n_classes)
            In the order of ``classes_``.
        """
        readings, codes = self._calibration.placed(self.schema.read(X))
        return self._calibration.probabilities(readings.output, codes)

    def predict_bounds(self, X: TableLike) -> Array:
        """Give each class's two Venn-Abers probabilities. They are far apart where rows are few.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n, n_classes, 2)
            The lower and the upper one, in the order of ``classes_``.
        """
        readings, codes = self._calibration.placed(self.schema.read(X))
        return self._calibration.bounds(readings.output, codes)

    def fields(self) -> Sequence[Field]:
        classes = self.classes_
        bounds = (Field(name, float, CLASS, classes) for name in ("lower", "upper"))
        prediction = Field("prediction", label_type(classes))
        return [prediction, probability_field(classes), *bounds, *ABOUT_FIELDS]

    def answer(self, inputs: Table, request: Request) -> Answers:
        calibration = self._calibration
        readings, codes = calibration.placed(inputs)
        bounds = calibration.bounds(readings.output, codes)
        probabilities = calibration.probabilities(readings.output, codes)
        return Answers(
            request,
            prediction=self.classes_[probabilities.argmax(axis=1)],
            probabilities=probabilities,
            lower=bounds[..., 0],
            upper=bounds[..., 1],
            model_probabilities=readings.output,
            sample=np.full(len(inputs), codes),
            **calibration.about(readings, codes, False, self.calibration_id),
        )

    def judge(self, answers: Answers, y: PerRow) -> Outcomes:
        calibration = self._calibration
        given = vars(answers)
        level = answers.request.confidence
        p = given["probabilities"]
        raw = given["model_probabilities"]
        groups = calibration.groups(answers)
        y = calibration.scorer.targets(as_vector(y, "y", len(p)))
        sizes = calibration.scores.effective_sizes[given["sample"]]
        basis = Basis(given["sample"], sizes, np.full(len(y), float(1 - level)))
        log_loss, brier_score = scoring_rules(p, y)
        widths = (given["upper"] - given["lower"]).mean(axis=1)
        return Outcomes(
            (
                Claim(
                    "coverage",
                    beyond(p, y, level),
                    1 - level,
                    None,
                    next(iter(groups), None),
                    basis,
                ),
            ),
            log_loss,
            (
                brier_score,
                *scoring_rules(raw, y, "model_"),
                Metric("accuracy", p.argmax(axis=1) == y, at_level=False),
                Metric("mean_bound_width", widths, at_level=False),
            ),
            groups=groups,
            vacuous=given["status"] != "ok",
            errors=1 - p[np.arange(len(y)), y],
            plots={"reliability": ReliabilityPlot(p, raw, y, calibration.scorer.labels[1])},
            why_vacuous="have the bounds 0 and 1",
        )

    def _recipe(self, sample: Sample) -> Recipe:
        scorer = ProbabilityScorer(classes=as_classes(self.classes))
        signals = partial(grouping_signals, self.mondrian)
        return Recipe(self.model, scorer, signals, None, self.random_state, ProbabilityCalibration)

    @property
    def _calibration(self) -> ProbabilityCalibration:
        calibration = as_predictor(self).calibration_
        assert isinstance(calibration, ProbabilityCalibration)
        return calibration
