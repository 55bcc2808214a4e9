"""One score for all of a row's targets: the largest of their errors, each in its own scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from mlflow_conformal.core import limits
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_finite
from mlflow_conformal.core.contracts import Metric
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.sources import LocalRows, SparkRows
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.training import Training
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.ranking.split import Bounds
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.tasks.regression.scorer import within_bounds

JOINT = "joint"
# A scale is the mean of this share of the errors, the largest. The tails decide a joint band.
_TAIL = 0.3
_FEWEST_ROWS, _COMPARED_ROWS, _CLEARLY = 20, 200, 3


class OutputScales(Signal, kind="output_scales"):
    """How large each output's errors are, from rows that give no scores."""

    needs_labels = reads_model = True

    def learn(self, training: Training) -> None:
        _refuse_other_order(training.y[:_COMPARED_ROWS], training.batch.output[:_COMPARED_ROWS])
        errors = np.sort(np.abs(training.y - training.batch.output), axis=0)
        self.scales_ = errors[int((1 - _TAIL) * len(errors)) :].mean(axis=0)
        # An output that showed no error at all still gets some room, in its own unit.
        sizes = np.abs(training.y).mean(axis=0)
        self.scales_ = np.where(self.scales_ > 0, self.scales_, np.where(sizes, 1e-3 * sizes, 1))

    def measure(self, batch: Batch) -> Array:
        return np.broadcast_to(self.scales_, (len(batch), len(self.scales_)))

    def transform(self, measured: Array) -> Array:
        return measured

    def describe(self) -> str:
        return "largest scaled error"


def _refuse_other_order(y: Array, output: Array) -> None:
    """An estimator does not name its outputs, so only its errors show that ``y`` is shuffled."""
    costs = np.log([np.median(np.abs(output - own[:, None]), axis=0) + 1e-300 for own in y.T])
    own, best = optimize.linear_sum_assignment(costs)
    gains = (costs[own, own] - costs[own, best])[own != best]
    if len(y) >= _FEWEST_ROWS and len(gains) and gains.mean() > np.log(_CLEARLY):
        raise ConformalError(
            f"The columns of y fit the model's outputs {listing(best.tolist(), 12)} far better "
            "than those in their own places. Put them in the order of the model's outputs."
        )


def units_of(readings: Readings[Categories]) -> Array:
    """Each row's unit of error for each output."""
    scales, difficulty = np.asarray(readings.band), readings.difficulty
    return scales if difficulty is None else scales * difficulty[:, None]


def scaled_errors(readings: Readings[Categories], y: Array) -> Array:
    """Of shape ``(n, outputs)``."""
    return np.asarray(np.abs(y - readings.output) / units_of(readings))


@dataclass(eq=False)
class JointScorer(Scorer, kind="joint_scorer"):
    """Beside the joint score it keeps each output's own, under its position."""

    bounds: Bounds
    main_score, takes_several_targets = JOINT, True

    def bind(self, model: Model, table: Table | None, rows: LocalRows | SparkRows) -> None:
        names: Sequence[str] = rows.preview().outputs or ()
        limits.refuse_above(len(names), limits.LIST_LENGTH, "targets", "Is y transposed?")
        model.n_outputs_, model.output_names_ = len(names), list(names)

    def targets(self, y: Array) -> Array:
        return within_bounds(y, self.bounds)

    def sentence(self, share: str, target: str | None, size: Metric | None) -> str:
        have = "have" if size is None else "had"
        return f"{share} rows {have} all their targets inside their intervals"

    def scores(self, readings: Readings[Categories], y: Array) -> dict[str, Array]:
        each = as_finite(scaled_errors(readings, y), "The score").T.copy()
        return {JOINT: each.max(axis=0)} | {str(at): own for at, own in enumerate(each)}

    def settings(self) -> dict[str, str]:
        return {}
