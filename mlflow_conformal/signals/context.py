"""What our own learners see of a row: its features, and what the model says about it."""

from typing import Self

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.parts import Part
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.encoding import Encoder
from mlflow_conformal.models.training import Training
from mlflow_conformal.signals.base import Prediction


class Context(Part, kind="context"):
    """The encoded features, followed by the encoded prediction."""

    def fit(self, training: Training) -> Self:
        """Learn the ranges of both."""
        self.features_ = Encoder().fit(training.batch.features)
        self.opinion_ = Encoder().fit(Prediction().measure(training.batch))
        return self

    def of(self, batch: Batch) -> Array:
        """A finite float32 matrix."""
        if len(batch) == 0:
            return np.zeros((0, len(self.features_.center_) + 1), np.float32)
        opinion = self.opinion_.transform(Prediction().measure(batch))
        return np.hstack([self.features_.transform(batch.features), opinion])
