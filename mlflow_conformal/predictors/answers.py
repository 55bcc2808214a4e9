"""What the answers of the conformal tasks share. Each is worked out when it is first read."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.contracts import Answers, Basis, Claim, Field, Outcomes, Request
from mlflow_conformal.core.errors import UnboundedWarning, count
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.parts import State
from mlflow_conformal.core.types import Array, Codes
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.predictors.conformal_calibration import CATEGORY, ConformalCalibration
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.ranking.distribution import Distribution
from mlflow_conformal.ranking.split import Level, Placement, Ranking, rank
from mlflow_conformal.ranking.tracker import STEADY

ABOUT_FIELDS = (
    Field(CATEGORY, str, nullable=True),
    Field("status", str),
    Field("calibration_id", str),
)
SHARED_FIELDS = (Field("confidence"), *ABOUT_FIELDS)
UNSEEN_CATEGORY = "(unseen)"
_READING = "reading/"
_STATUSES = np.array(["ok", "unbounded", "unseen_category", "empty"], dtype=object)


@dataclass(frozen=True)
class StreamResult:
    """What a stream said of each row, before it saw that row's label.

    Parameters
    ----------
    covered : ndarray of shape (n,)
        Whether the set or interval held the label.
    p_values : ndarray of shape (n,)
        The label's semi-online p-value.
    levels : ndarray of shape (n,)
        The confidence level in force, which a step ``adapt`` moves.
    intervals : ndarray of shape (n, 2), optional
        A regressor's intervals.
    distribution : Distribution, optional
        A regressor's predictive distributions.
    sets, class_p_values : ndarray of shape (n, n_classes), optional
        A classifier's sets, and the p-value of each class.

    Examples
    --------
    >>> predictor = mc.ConformalRegressor(mc.Column(0)).calibrate(np.zeros((19, 1)), range(19))
    >>> mc.Stream(predictor).run(np.ones((2, 1)), [5, 50]).covered
    array([ True, False])
    """

    covered: Array
    p_values: Array
    levels: Array
    intervals: Array | None = None
    distribution: Distribution | None = None
    sets: Array | None = None
    class_p_values: Array | None = None

    @property
    def coverage(self) -> float:
        """The share of rows that were covered."""
        return float(self.covered.mean()) if len(self.covered) else float("nan")


# From the rows' own p-values, and the categories whose levels are wanted, to those levels.
Adapt = Callable[[Array, Codes], Level]


class ConformalAnswers(Answers):
    """Rows on which the model has run, placed among the calibration scores.

    Attributes
    ----------
    readings, each
        Those of the members' mean, and for CV+ those of each member.
    rankings, placement, levels, tracked
        A stream puts its own in place of the calibration set's.
    """

    def __init__(
        self,
        calibration: ConformalCalibration,
        table: Table,
        request: Request,
        pooled: Readings[Categories] | None = None,
    ) -> None:
        self.calibration, self.table, self.request = calibration, table, request
        each = pooled or calibration.readings(table)
        self.readings = pooled or calibration.members.pooled(each)
        self.each = self.readings if calibration.scores.held_out_by is None else each
        self.placement = calibration.scores.place(calibration.scorer.placed(self.readings))
        self.levels: Level | None = None
        self.identify: Callable[[], str] = str  # Hashing a large model waits until it is needed.

    @classmethod
    def from_record(
        cls, calibration: ConformalCalibration, record: Mapping[str, Array], request: Request
    ) -> Self:
        """What ``calibration`` answers to rows whose readings an endpoint recorded."""
        slots: State = {k.removeprefix(_READING): v for k, v in record.items() if _READING in k}
        if "mondrian" in slots:
            slots["mondrian"] = Categories.of(slots["mondrian"])
        table = Table(np.empty((len(slots["output"]), 0)), calibration.schema)
        return cls(calibration, table, request, Readings(**slots))

    def _record(self) -> dict[str, Array]:
        return {
            _READING + slot: values.labels() if isinstance(values, Categories) else values
            for slot, values in vars(self.readings).items()
            if values is not None
        }

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        """One for each score."""
        return self.calibration.scores.rankings

    @cached_property
    def tracked(self) -> tuple[str, Array, Array] | None:
        """Once a stream has adapted: a ranking's name, and the signed scores' centre and spread."""
        if not (trackers := self.calibration.scores.trackers):
            return None
        return STEADY, *trackers[STEADY].expected(self.placement.codes, self.readings.output)

    def as_served(self, reply: Mapping[str, Array]) -> None:
        """Take over the fields that decide whether a target is covered."""
        raise NotImplementedError

    def judge(self, y: Array) -> Outcomes:
        """Compare with checked targets."""
        raise NotImplementedError

    def replay(self, y: Array, adapt: Adapt) -> StreamResult:
        """Answer each row at the level that a stream has reached by then."""
        raise NotImplementedError

    def judged_scores(self, y: Array) -> dict[str, Array]:
        """Random scores that a stream must keep as they were drawn for these answers."""
        return {}

    def unbounded(self) -> Array:
        """Which rows have too few calibration rows; it may be one value for all."""
        raise NotImplementedError

    def empty(self) -> Array:
        """Which rows' answers hold no target at all."""
        raise NotImplementedError

    def unseen(self) -> Array:
        """Which rows' categories have no calibration rows."""
        return np.asarray(self.calibration.scores.sizes[self.placement.codes] == 0)

    def level(self, codes: Codes) -> Level:
        """The level at which these categories' rankings are read."""
        scores, asked = self.calibration.scores, self.request.confidence
        level = scores.level(asked, codes) if self.levels is None else self.levels
        if scores.auto and not isinstance(level, Fraction):
            return np.asarray(np.minimum(level, self.highest_level(codes)))
        return level

    def highest_level(self, codes: Codes) -> Array:
        """The highest level with a bounded answer, or the one asked for if that is higher."""
        sizes = self.rankings[self.calibration.scorer.main_score].sizes_at(Placement(codes))
        return np.asarray(np.maximum(sizes / (sizes + 1), float(self.request.confidence)))

    @property
    def confidence(self) -> Array:
        """The level that was asked for."""
        return np.full(len(self), float(self.request.confidence))

    @property
    def category(self) -> Array:
        """Each row's Mondrian category, or None."""
        found = self.readings.mondrian
        return np.full(len(self), None) if found is None else found.labels()

    @property
    def status(self) -> Array:
        """Why an answer is of no use, or ``ok``."""
        codes = np.where(self.unbounded(), 1, 3 * self.empty())
        if self.readings.mondrian is not None:
            codes[self.unseen()] = 2
        return np.asarray(_STATUSES[codes])

    @property
    def calibration_id(self) -> Array:
        """Which calibration answered."""
        return np.full(len(self), self.identify(), object)

    def warn_if(self, unbounded: Array, level: Fraction | None = None) -> None:
        """Say how many calibration rows unbounded answers lack."""
        if len(self) and unbounded.any():
            scores, level = self.calibration.scores, level or self.request.confidence
            warnings.warn(
                f"Some answers are unbounded: {suffix(level)}% confidence needs at least "
                f"{count(self.calibration.rows_needed(level), 'calibration row')}"
                f"{'' if scores.names is None else ' in each category'}"
                f"{'' if scores.weights is None else ', and more with uneven weights'}.",
                UnboundedWarning,
                stacklevel=3,
            )

    def groups(self) -> dict[str, Categories]:
        """The rows by Mondrian category, if the input decides that."""
        by_input = self.readings.mondrian is not None
        return {CATEGORY: self.named(self.placement.codes)} if by_input else {}

    def named(self, codes: Codes) -> Categories:
        """The calibration set's categories of these codes."""
        names = self.calibration.scores.names or []
        return Categories(np.asarray(codes) % (len(names) + 1), [*names, UNSEEN_CATEGORY])

    def coverage(
        self, covered: Array, codes: Codes, within: str | None, level: Fraction | None = None
    ) -> Claim:
        """The promise of coverage, for rows that were ranked in the categories ``codes``."""
        calibration, level = self.calibration, level or self.request.confidence
        sizes, error = calibration.scores.effective_sizes, Fraction(1 - level)
        expected = np.full(len(sizes), float(error))
        exact = calibration.guarantee == Guarantee.FINITE_SAMPLE and not calibration.two_sided
        if exact and calibration.scores.weights is None:
            expected = 1 - rank(level, calibration.scores.sizes, "upper") / (sizes + 1)
        basis = (
            np.broadcast_to(v, len(self))
            for v in (codes, *np.array([sizes, expected], np.float32)[:, codes])
        )
        return Claim(
            "coverage",
            ~covered if covered.dtype == bool else 1 - covered,
            error,
            None,
            within,
            Basis(*basis),
        )
