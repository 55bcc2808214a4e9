"""Intervals for several targets, and how they are judged."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.contracts import Field, Metric, Outcomes, Param, PValues
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array
from mlflow_conformal.predictors.answers import SHARED_FIELDS, ConformalAnswers
from mlflow_conformal.predictors.conformal_calibration import CATEGORY
from mlflow_conformal.ranking.distribution import Distribution, clip
from mlflow_conformal.ranking.split import shift
from mlflow_conformal.tasks.regression.scores import interval_score
from mlflow_conformal.tasks.several.scorer import JOINT, JointScorer, scaled_errors, units_of

TOGETHER = Param(JOINT, bool, True)
# Past so many outputs, a report gives only the worst one's coverage.
_MOST_LISTED = 12


def fields_for(outputs: Sequence[str]) -> list[Field]:
    """The reply, in which each number is a map by output."""
    names = np.array(outputs, object)
    numbers = (Field(name, float, "output", names) for name in ("prediction", "lower", "upper"))
    return [*numbers, Field(JOINT, bool), *SHARED_FIELDS]


class JointAnswers(ConformalAnswers):
    """The properties are the fields of the reply."""

    @property
    def prediction(self) -> Array:
        return self.readings.output

    @property
    def lower(self) -> Array:
        return self.intervals[..., 0]

    @property
    def upper(self) -> Array:
        return self.intervals[..., 1]

    @property
    def joint(self) -> Array:
        return np.full(len(self), self._together)

    @property
    def _together(self) -> bool:
        return bool(self.request.params.get(JOINT, True))

    @cached_property
    def intervals(self) -> Array:
        """Of shape ``(n, outputs, 2)``."""
        center = self.prediction
        units = units_of(self.readings)
        scorer = self.calibration.scorer
        assert isinstance(scorer, JointScorer)
        names = [JOINT] if self._together else map(str, range(center.shape[1]))
        level, rows = self.request.confidence, self.placement
        top = np.stack([self.rankings[name].threshold(level, "upper", rows) for name in names], -1)
        ends = shift(center, units, -top, "lower"), shift(center, units, top, "upper")
        return clip(np.stack(ends, axis=-1), scorer.bounds)

    def as_served(self, reply: Mapping[str, Array]) -> None:
        self.intervals = np.stack([reply["lower"], reply["upper"]], axis=-1)

    def unbounded(self) -> Array:
        return self.rankings[JOINT].unbounded(self.request.confidence, self.placement)

    def empty(self) -> Array:
        return np.zeros(len(self), bool)

    def distribution(self) -> Distribution:
        """Refuse to give one."""
        raise ConformalError(
            "Several targets have intervals, but no predictive distribution. For one, calibrate a "
            "predictor on a single target, with Output(model, column=…)."
        )

    def p_values(self, y: Array, tau: Array | None = None) -> Array:
        """The p-value of each row's targets together; smoothed if ``tau`` is given."""
        return self.rankings[JOINT].tally(self._score, [], y, self.placement).p_value(tau)

    def _score(self, y: Array) -> Array:
        return np.asarray(scaled_errors(self.readings, y).max(axis=1))

    def judge(self, y: Array) -> Outcomes:
        lower, upper, groups = self.lower, self.upper, self.groups()
        each, unbounded = (lower <= y) & (y <= upper), np.broadcast_to(self.unbounded(), len(y))
        covered = np.asarray(each.all(axis=1) if self._together else each.mean(axis=1))
        costs = interval_score(lower, upper, y, self.request.confidence)
        p_values = None
        if self.request.diagnostics != "none":
            uniform = self.p_values(y, generator(self.request.seed).random(len(y)))
            p_values = PValues(self.p_values(y), uniform, (-uniform,), self._score(y))
        return Outcomes(
            (self.coverage(covered, self.placement.codes, CATEGORY if groups else None),),
            Metric("interval_score", _typical(costs)),
            (Metric("unbounded_rate", unbounded), *self._by_output(each)),
            Metric("mean_width", _typical(upper - lower), "Interval width", median="median_width"),
            groups,
            p_values,
            unbounded,
        )

    def _by_output(self, covered: Array) -> list[Metric]:
        worst = covered[:, covered.sum(axis=0).argmin()]
        names, widths = self.calibration.outputs or [], self.upper - self.lower
        plain = all(re.fullmatch(r"[a-z0-9_]{1,60}", name) for name in names)  # Fit for a key.
        return [Metric("worst_output_coverage", worst)] + [
            Metric(f"output_{name if plain else at}_{what}", values[:, at])
            for at, name in enumerate(names if len(names) <= _MOST_LISTED else ())
            for what, values in (("coverage", covered), ("width", widths))
        ]


def _typical(values: Array) -> Array:
    """The geometric mean over the outputs, whose ratios do not depend on their units."""
    # A width that bounds have closed up would hide all the others.
    floors = 1e-3 * np.where(np.isfinite(values), values, 0).max(axis=0, initial=0)
    return np.asarray(np.exp(np.log(np.maximum(values, floors + 1e-300)).mean(axis=1)))
