"""The base of signals that fit the package's own learners to the features."""

import numpy as np

from mlflow_conformal.core.types import Array
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.encoding import Encoder
from mlflow_conformal.models.training import Training
from mlflow_conformal.models.votes import Votes
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.context import in_pieces

MOST_ROWS = 12_000


class Learner(Signal):
    """It learns by folds, so that one fit also measures the training rows as if they were new."""

    needs_labels = reads_features = reads_model = True

    def _prepare(self) -> None:
        Votes.none().average()  # Compiles the kernels.

    def suits(self, model: Model) -> bool:
        """Whether it can learn from this model's output."""
        return True

    def learn(self, training: Training) -> None:
        memo = training.batch.memo
        if (self, "learnt") not in memo:
            sample = training.sample(MOST_ROWS)
            self.encoder_ = Encoder().fit(sample.batch.features)
            memo[self, "learnt"] = self._fit(in_pieces(sample.batch, self._features), sample)

    def learn_and_measure(self, training: Training) -> None:
        """Learn from at most ``MOST_ROWS`` rows, and leave their held-out values for ``read``."""
        self.learn(training)
        training.batch.memo[self] = training.batch.memo[self, "learnt"]

    def measure(self, batch: Batch) -> Array:
        return in_pieces(batch, lambda piece: self._of(self._features(piece), piece))

    def transform(self, measured: Array) -> Array:
        return measured

    def _features(self, batch: Batch) -> Array:
        if len(batch) == 0 or self.encoder_.only_free_text:
            return np.zeros((len(batch), max(len(self.encoder_.center_), 1)), np.float32)
        return self.encoder_.transform(batch.features)

    def _fit(self, X: Array, training: Training) -> Array:
        """Learn from encoded features. Gives the rows' held-out values."""
        raise NotImplementedError

    def _of(self, X: Array, batch: Batch) -> Array:
        raise NotImplementedError
