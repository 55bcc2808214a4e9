"""From a regressor's readings and targets to calibration scores."""

from dataclasses import dataclass

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_finite, refuse_rows
from mlflow_conformal.core.contracts import Metric
from mlflow_conformal.core.errors import figure
from mlflow_conformal.core.parts import kind_of
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.fingerprints import uniform_draws, with_column
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.ranking.curves import Curves
from mlflow_conformal.ranking.distribution import clip, signed_error
from mlflow_conformal.ranking.split import Bounds
from mlflow_conformal.tasks.regression.scores import Curved, Location, RegressionScore


def within_bounds(y: Array, bounds: Bounds) -> Array:
    """Checked targets."""
    values = as_finite(y, "y")
    outside = (values < bounds[0]) | (values > bounds[1])
    refuse_rows(outside, f"y is outside bounds={bounds}", "Correct it, or widen them.")
    return values


def typically(widths: Array) -> str:
    """The end of a sentence on intervals."""
    width = float(np.median(widths))
    return (
        f", typically {figure(float(f'{width:.2g}'))} wide"
        if width < np.inf
        else ", mostly unbounded"
    )


@dataclass(eq=False)
class RegressionScorer(Scorer, kind="regression_scorer"):
    """The ``score`` of intervals. Distributions always rank signed scores."""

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
        return within_bounds(y, self.bounds)

    def sentence(self, share: str, target: str | None, size: Metric | None) -> str:
        what = f"{share} {'targets' if target is None else f'values of {target}'}"
        if size is None:
            return f"{what} fall inside their interval"
        return f"{what} fell inside their interval{typically(size.values)}"

    def locate(self, readings: Readings[Categories]) -> Location:
        """What a score reads of each row."""
        center, band = readings.output, readings.band
        unit = self.score._unit(center, 1.0 if readings.difficulty is None else readings.difficulty)
        low, high = (center, center) if band is None else (band[..., 0], band[..., 1])
        return Location(center, unit, low, high)

    def locate_signed(self, readings: Readings[Categories]) -> Location:
        """What the signed score reads of each row. If there are curves, it is on their scale."""
        at, band = self.locate(readings), readings.band
        if isinstance(self.score, Curved):
            return Location.around(np.zeros(len(at.center)), at.unit)
        if band is None or band.shape[-1] == 2:
            return at
        return Location.around(at.low / 2 + at.high / 2, band[..., 2])

    def curves(self, readings: Readings[Categories]) -> Curves | None:
        """The rows' curves, if the score has any."""
        if not isinstance(self.score, Curved) or readings.band is None:
            return None
        return Curves.through(clip(readings.band[:, :-1], self.bounds), readings.band[:, -1])

    def straightened(self, readings: Readings[Categories], y: Array) -> Array:
        """Targets on the scale of the signed score's location.

        One that has a range of scores, as a censored one may, gets one by a hash of its readings.
        """
        if (curves := self.curves(readings)) is None:
            return y
        keys = with_column(np.zeros(len(y), np.uint64), readings.output)
        keys = with_column(keys, curves.slopes[:, -1])
        return curves.score_within(y, uniform_draws(0, lambda: keys, (1, len(y)))[0])

    def scores(self, readings: Readings[Categories], y: Array) -> dict[str, Array]:
        center, unit, *_ = self.locate_signed(readings)
        signed = as_finite(signed_error(center, unit, self.straightened(readings, y)), "The score")
        if self.main_score == "signed":
            return {"signed": signed}
        return {"signed": signed, self.main_score: self.score._of(*self.locate(readings), y)}

    def errors(self, scores: dict[str, Array]) -> list[Array]:
        return [scores["signed"], np.abs(scores["signed"])]

    def settings(self) -> dict[str, str]:
        return {"nonconformity": kind_of(self.score) or repr(self.score)}
