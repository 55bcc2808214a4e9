"""A classifier's probabilities, improved by what its held-out errors show."""

import numpy as np

from mlflow_conformal.core import limits
from mlflow_conformal.core.types import Array
from mlflow_conformal.learners.probabilities import Probabilities
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.training import Training
from mlflow_conformal.signals.learner import Learner

_MOST_CLASSES = 200


class Sharpened(Learner, kind="sharpened"):
    """The probabilities that are scored in place of the model's."""

    def suits(self, model: Model) -> bool:
        return model.classes_ is not None and len(model.classes_) <= _MOST_CLASSES

    def describe(self) -> str:
        return "sharpened"

    def disclosures(self) -> list[str]:
        return ["trees and smooth functions fitted to the training rows"]

    def _fit(self, X: Array, training: Training) -> Array:
        p = training.batch.output
        limits.refuse_above(p.shape[1], _MOST_CLASSES, "classes to sharpen", "Use 'hinge'.")
        self.stack_, held_out = Probabilities().fit(X, p, training.y, training.seed)
        return _steady(held_out)

    def _of(self, X: Array, batch: Batch) -> Array:
        return _steady(self.stack_.predict(X, batch.output))


def _steady(p: Array) -> Array:
    """Matrix products round differently in each batch, which must not part equal rows."""
    fractions, exponents = np.frexp(p)
    return np.asarray(np.ldexp(np.round(fractions * 2**20) / 2**20, exponents))
