"""What our own learners see of a row: its features, and what the model says about it."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.core.types import Array
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.encoding import Encoder
from mlflow_conformal.models.training import Training
from mlflow_conformal.models.votes import Summary, spread
from mlflow_conformal.signals.base import Prediction

_PIECE_ROWS = 2_000


def in_pieces(batch: Batch, work: Callable[[Batch], Array]) -> Array:
    """Apply ``work`` to a few rows at a time, so that sparse features are never all dense."""
    if len(batch) <= _PIECE_ROWS:
        return work(batch)
    batch.features  # noqa: B018 - The pieces then share the model's preprocessing.
    return np.concatenate([work(batch.take(rows)) for rows in pieces(len(batch), _PIECE_ROWS)])


class Context(Part, kind="context"):
    """The encoded features, followed by the prediction and, of a forest, the trees' spread."""

    def fit(self, training: Training) -> Self:
        """Learn their ranges."""
        self.spread_ = getattr(training.batch.model, "forest", None) is not None
        self.features_ = Encoder().fit(training.batch.features)
        self.opinion_ = Encoder().fit(self._opinion(training.batch))
        return self

    @property
    def n_features(self) -> int:
        """The number of leading columns that are features."""
        return len(self.features_.center_)

    def summaries(self) -> Sequence[Summary]:
        """What it reads of the model's votes."""
        return [spread] if self.spread_ else []

    def _opinion(self, batch: Batch) -> Array:
        summaries = [batch.read(summary) for summary in self.summaries()]
        return np.column_stack([Prediction().measure(batch), *summaries])

    def of(self, batch: Batch) -> Array:
        """A finite float32 matrix."""
        opinion = self.opinion_.transform(self._opinion(batch))
        return np.hstack([self.features_.transform(batch.features), opinion])
