"""From a regressor's readings and targets to calibration scores."""

from dataclasses import dataclass

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_finite, refuse_rows
from mlflow_conformal.core.parts import kind_of
from mlflow_conformal.core.types import Array
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.ranking.distribution import signed_error
from mlflow_conformal.ranking.split import Bounds
from mlflow_conformal.tasks.regression.scores import Location, RegressionScore


@dataclass(eq=False)
class RegressionScorer(Scorer, kind="regression_scorer"):
    """The ``score`` of intervals. Distributions always rank the signed errors."""

    score: RegressionScore
    bounds: Bounds
    signed_score = "signed"

    @property
    def main_score(self) -> str:
        return self.score._ranking

    @property
    def two_sided(self) -> bool:
        return self.score._two_sided

    def targets(self, y: Array) -> Array:
        values = as_finite(y, "y")
        outside = (values < self.bounds[0]) | (values > self.bounds[1])
        refuse_rows(outside, f"y is outside bounds={self.bounds}", "Correct it, or widen them.")
        return values

    def locate(self, readings: Readings[Categories]) -> Location:
        """What a score reads of each row."""
        center, band = readings.output, readings.band
        unit = self.score._unit(center, 1.0 if readings.difficulty is None else readings.difficulty)
        low, high = (center, center) if band is None else (band[..., 0], band[..., 1])
        return Location(center, unit, low, high)

    def scores(self, readings: Readings[Categories], y: Array) -> dict[str, Array]:
        at = self.locate(readings)
        signed = as_finite(signed_error(at.center, at.unit, y), "The score")
        return {"signed": signed, self.main_score: self.score._of(*at, y)}

    def errors(self, scores: dict[str, Array]) -> list[Array]:
        return [scores["signed"], np.abs(scores["signed"])]

    def settings(self) -> dict[str, str]:
        return {"nonconformity": kind_of(self.score) or repr(self.score)}
