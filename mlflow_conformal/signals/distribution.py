"""Each row's whole distribution, learnt from the model's held-out predictions."""

from collections.abc import Sequence

import numpy as np

from mlflow_conformal.core.progress import step
from mlflow_conformal.core.types import Array
from mlflow_conformal.learners.center import Center
from mlflow_conformal.learners.shape import Shape
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.training import Training, unit_of, unitless
from mlflow_conformal.models.votes import Summary, spread
from mlflow_conformal.signals.learner import Learner

# An extreme target that so many rows share is a limit, on which quantiles come to rest.
_PILE_SHARE, _PILE_ROWS = 0.01, 5
_GRID = 2.0**-20


class LearntDistribution(Learner, kind="learnt_distribution"):
    """The knots of each row's curve from targets to scores, followed by its spread."""

    reads_votes_ = False

    def summaries(self) -> Sequence[Summary]:
        return [spread] if self.reads_votes_ else []

    def describe(self) -> str:
        return "distribution"

    def disclosures(self) -> list[str]:
        return ["trees and smooth functions fitted to the training rows, and the targets' range"]

    def _fit(self, X: Array, training: Training) -> Array:
        batch, y = training.batch, training.y
        self.reads_votes_ = getattr(batch.model, "forest", None) is not None
        self.origin_ = float(np.median(y))
        self.unit_ = max(unit_of(training.errors()), 1e-9 * unit_of(y))
        ends = np.array([y.min(), y.max()])
        least = max(_PILE_ROWS, _PILE_SHARE * len(y))
        self.limits_ = np.where((y[:, None] == ends).sum(axis=0) >= least, ends, [-np.inf, np.inf])
        piled = y[:, None] == self.limits_
        h, y = (unitless(values - self.origin_, self.unit_) for values in (batch.output, y))
        self.center_, center, doubt = Center().fit(X, h, y, training.seed)
        step("learning each row's spread and shape")
        doubts = self._doubts(doubt, batch)
        self.shape_, knots = Shape().fit(X, center, doubts, y, piled, training.seed)
        return self._in_units(knots)

    def _of(self, X: Array, batch: Batch) -> Array:
        center, doubt = self.center_.predict(X, (batch.output - self.origin_) / self.unit_)
        return self._in_units(self.shape_.predict(X, center, self._doubts(doubt, batch)))

    def _doubts(self, own: Array, batch: Batch) -> Array:
        return np.column_stack([own, *(batch.read(one) / self.unit_ for one in self.summaries())])

    def _in_units(self, found: Array) -> Array:
        # Matrix products round differently in each batch, which must not part equal rows.
        found = np.round(found / _GRID) * _GRID
        knots = np.clip(self.origin_ + np.sort(found[:, :-1]) * self.unit_, *self.limits_)
        return np.column_stack([knots, np.maximum(found[:, -1], _GRID) * self.unit_])
