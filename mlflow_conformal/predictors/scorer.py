"""What a conformal task adds to the shared calibration."""

from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from mlflow_conformal.core.assumptions import Assumption
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.contracts import Metric
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.sources import LocalRows, SparkRows
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Model
from mlflow_conformal.predictors.members import Readings


class Scorer(Part):
    """Turns a task's targets and a model's readings into calibration scores."""

    # The score that a stream's trackers follow, if one increases with the target.
    signed_score: ClassVar[str | None] = None
    # Whether ``y`` may have several columns.
    takes_several_targets: ClassVar[bool] = False

    @property
    def main_score(self) -> str:
        """The name of the score behind unsmoothed answers."""
        raise NotImplementedError

    @property
    def two_sided(self) -> bool:
        """Whether both extremes of that score are strange."""
        return False

    def bind(self, model: Model, table: Table | None, rows: LocalRows | SparkRows) -> None:
        """Learn how to read the model's output. Without a table, the model is not fitted yet."""

    def adopt(self, bound: "Scorer") -> None:
        """Take over what another scorer learnt in ``bind``."""

    def targets(self, y: Array) -> Array:
        """Checked targets: floats, or the positions of labels."""
        raise NotImplementedError

    def scored(self, readings: Readings[Any]) -> Array:
        """The output that ``compress`` gets."""
        return readings.output

    def compress(self, output: Array, y: Array, rng: np.random.Generator) -> Array:
        """The few numbers of each row's output that ``scores`` reads. Only they leave Spark."""
        return output

    def scores(self, readings: Readings[Categories], y: Array) -> dict[str, Array]:
        """The rows' scores by name, from readings with a compressed output."""
        raise NotImplementedError

    def errors(self, scores: dict[str, Array]) -> list[Array]:
        """The series to test for dependence."""
        return [scores[self.main_score]]

    def categories(self, readings: Readings[Categories], y: Array) -> Categories | None:
        """The calibration rows' Mondrian categories."""
        return None if readings.mondrian is None else readings.mondrian.in_order()

    def placed(self, readings: Readings[Categories]) -> Readings[Categories]:
        """Test rows' readings, with their categories named as `categories` names them."""
        return readings

    def levels(self, confidence: Fraction, n_categories: int) -> list[Fraction]:
        """The level of each category in a request for ``confidence``."""
        return [confidence] * n_categories

    def sentence(self, share: str, target: str | None, size: Metric | None) -> str | None:
        """That a ``share`` of the answers cover; or given their ``size``, that they did."""
        return None

    def scope(self) -> str:
        """The end of the promise, if it also holds in categories that the targets decide."""
        return ""

    def settings(self) -> dict[str, str]:
        """The score, in words."""
        raise NotImplementedError

    def assumptions(self, model: Model) -> list[Assumption]:
        """What reading the model's output takes for granted."""
        return []
