"""A regressor's intervals and distributions, and how they are judged."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from mlflow_conformal.core.checks import as_finite, as_level, generator
from mlflow_conformal.core.contracts import Field, Metric, Outcomes, Param, PValues
from mlflow_conformal.core.types import Array, Numbers
from mlflow_conformal.predictors.answers import SHARED_FIELDS, Adapt, ConformalAnswers, StreamResult
from mlflow_conformal.predictors.conformal_calibration import CATEGORY
from mlflow_conformal.ranking.curves import CurvedDistribution, Curves
from mlflow_conformal.ranking.distribution import Distribution, clip, signed_error
from mlflow_conformal.ranking.split import Ranking, Tally
from mlflow_conformal.tasks.regression.scorer import RegressionScorer
from mlflow_conformal.tasks.regression.scores import (
    Location,
    RegressionScore,
    Signed,
    interval_score,
)

# A request of the package's own may also name a column, which has a value for each row.
QUANTILES = Param(
    "quantiles", many=True, check=lambda p: as_level(p, "A quantile"), slips=("quantile",)
)
THRESHOLDS = Param(
    "thresholds", many=True, check=lambda t: as_finite([t], "A threshold"), slips=("threshold",)
)
FIELDS = (
    Field("prediction"),
    Field("lower", nullable=True),
    Field("upper", nullable=True),
    Field("quantiles", per="quantile", heading="quantile"),
    Field("p_below", per="threshold"),
    Field("p_above", per="threshold"),
    *SHARED_FIELDS,
)


class RegressionAnswers(ConformalAnswers):
    """The properties are the ``FIELDS`` of the reply."""

    @property
    def prediction(self) -> Array:
        return self.readings.output

    @property
    def lower(self) -> Array:
        return self.intervals[:, 0]

    @property
    def upper(self) -> Array:
        return self.intervals[:, 1]

    @property
    def quantiles(self) -> Array:
        return self._side_by_side(
            [self.distribution().quantile(p) for p in self._asked("quantiles")]
        )

    @property
    def p_below(self) -> Array:
        tau = self._tau if self.request.params.get("smoothing") else 1.0
        return self._side_by_side([tally.at_most(tau) for tally in self._at_thresholds])

    @property
    def p_above(self) -> Array:
        tau = 1 - self._tau if self.request.params.get("smoothing") else 1.0
        return self._side_by_side([tally.at_least(tau) for tally in self._at_thresholds])

    def _side_by_side(self, columns: list[Array]) -> Array:
        return np.array(columns).reshape(len(columns), len(self)).T

    def _asked(self, param: str) -> list[Numbers]:
        """A list's items, with its values in place of the name of a column."""
        return [
            as_finite(self.table.column(one) if len(self) else [], f"Column {one!r}")
            if isinstance(one, str)
            else one
            for one in self.request.params.get(param, ())
        ]

    @cached_property
    def _at_thresholds(self) -> list[Tally]:
        tau = self._tau if self.request.params.get("smoothing") else None
        return [self.distribution()._tally(t, tau) for t in self._asked("thresholds")]

    @cached_property
    def _tau(self) -> Array:
        return generator(self.request.seed).random(len(self))

    @property
    def _scorer(self) -> RegressionScorer:
        assert isinstance(self.calibration.scorer, RegressionScorer)
        return self.calibration.scorer

    @cached_property
    def location(self) -> Location:
        """What the score reads of each row, for CV+ under each member."""
        return self._scorer.locate(self.each)

    @cached_property
    def _curves(self) -> Curves | None:
        return self._scorer.curves(self.readings)

    @cached_property
    def _signed(self) -> tuple[Ranking, Location]:
        """The ranking behind the distributions, and what its scores are measured from."""
        at = self._scorer.locate_signed(self.each)
        if self.tracked is None:
            return self.rankings["signed"], at
        name, shift, spread = self.tracked
        return self.rankings[name], Location.around(at.center + at.unit * shift, at.unit * spread)

    @cached_property
    def _method(self) -> tuple[RegressionScore, Ranking, Location]:
        """The same for the intervals, after their score."""
        if self.calibration.scores.auto:
            return Signed(), *self._signed
        return self._scorer.score, self.rankings[self._scorer.main_score], self.location

    def as_served(self, reply: Mapping[str, Array]) -> None:
        self._ends = np.column_stack([reply["lower"], reply["upper"]]), reply["status"] == "empty"

    @cached_property
    def _ends(self) -> tuple[Array, Array]:
        (score, ranking, at), level = self._method, self.level(self.placement.codes)
        if self._curves is None:
            ends = np.array(score._ends(ranking, at, level, self.placement))
        else:
            quantile = self.distribution()._quantile
            ends = np.array(
                [quantile((1 - level) / 2, "lower"), quantile((1 + level) / 2, "upper")]
            )
        empty = ends[0] > ends[1]
        if empty.any():  # Ends that cross are closed up in the middle of their band.
            middle = at.low[empty] / 2 + at.high[empty] / 2
            ends[:, empty] = middle.reshape(len(middle), -1).mean(axis=1)
        return clip(ends, self._scorer.bounds).T, empty

    @property
    def intervals(self) -> Array:
        """Of shape ``(n, 2)``."""
        return self._ends[0]

    def empty(self) -> Array:
        return self._ends[1]

    def unbounded(self) -> Array:
        level = self.level(self.placement.codes)
        top = (1 + level) / 2 if self.calibration.two_sided else level
        return self.rankings[self._scorer.main_score].unbounded(top, self.placement)

    def distribution(self) -> Distribution:
        """The predictive distributions."""
        ranking, at = self._signed
        of = partial(Distribution, ranking, at.center, at.unit, self.placement)
        if self._curves is None:
            return of(self._scorer.bounds)
        return CurvedDistribution(of((-np.inf, np.inf)), self._curves, self._scorer.bounds)

    def p_values(self, y: Array, tau: Array | None = None) -> Array:
        """The p-value of each row's ``y``; smoothed if ``tau`` is given."""
        score, ranking, at = self._method
        if self._curves is None:
            tally = ranking.tally(score._of, at, y, self.placement)
        else:
            tally = self.distribution()._tally(y, tau)
        return tally.p_value(tau, self.calibration.two_sided)

    def judge(self, y: Array) -> Outcomes:
        diagnosed = self.request.diagnostics != "none"
        # These need the most working memory, so they come while little else is held.
        errors, p_values = (self._errors(y), self._own_p_values(y)) if diagnosed else ([], None)
        lower, upper, groups = self.lower, self.upper, self.groups()
        unbounded = np.broadcast_to(self.unbounded(), len(y))
        covered, within = (lower <= y) & (y <= upper), CATEGORY if groups else None
        costs = interval_score(lower, upper, y, self.request.confidence)
        return Outcomes(
            (self.coverage(covered, self.placement.codes, within),),
            Metric("interval_score", costs),
            (Metric("unbounded_rate", unbounded), *errors),
            Metric("mean_width", upper - lower, "Interval width", median="median_width"),
            groups,
            p_values,
            unbounded,
        )

    def _errors(self, y: Array) -> list[Metric]:
        residuals = y - self.prediction
        metrics = [
            Metric("mae", np.abs(residuals), at_level=False),
            Metric("mse", residuals**2, at_level=False, root="rmse"),
        ]
        # For CV+ these take test rows × training rows.
        if self.calibration.scores.held_out_by is None or self.request.diagnostics == "all":
            mean, crps = self.distribution().mean(), self.distribution().crps(y)
            metrics += [
                Metric("crps", crps, at_level=False),
                Metric("mse_calibrated", (y - mean) ** 2, at_level=False, root="rmse_calibrated"),
            ]
        return metrics

    def _own_p_values(self, y: Array) -> PValues:
        (ranking, at), straight = self._signed, self._scorer.straightened(self.readings, y)
        uniform = ranking.tally(signed_error, at[:2], straight, self.placement).at_most(self._tau)
        plain, signed = self.p_values(y), uniform.astype(np.float32) - 0.5
        scores = None
        if self.each is self.readings:
            scores = self._scorer.scores(self.readings, y)[self._scorer.main_score]
        return PValues(plain, uniform, (signed, np.abs(signed)), scores)

    def replay(self, y: Array, adapt: Adapt) -> StreamResult:
        plain = self.p_values(y)
        self.levels = adapt(plain, self.placement.codes)
        return StreamResult(
            covered=(self.lower <= y) & (y <= self.upper) & ~self.empty(),
            p_values=self.p_values(y, self._tau) if self.request.params["smoothing"] else plain,
            levels=np.full(len(y), self.levels, np.float64),
            intervals=self.intervals,
            distribution=self.distribution(),
        )
