"""A classifier's sets and p-values, and how they are judged."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.contracts import Claim, Field, Metric, Outcomes, PValues
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.threads import across_cores
from mlflow_conformal.core.types import Array, Numbers
from mlflow_conformal.inputs.fingerprints import fingerprints, uniform_draws
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.predictors.answers import (
    SHARED_FIELDS,
    UNSEEN_CATEGORY,
    Adapt,
    ConformalAnswers,
    StreamResult,
)
from mlflow_conformal.predictors.conformal_calibration import CATEGORY
from mlflow_conformal.predictors.members import Members
from mlflow_conformal.ranking.split import Level, Placement, SplitRanking
from mlflow_conformal.tasks.classification.labels import label_type
from mlflow_conformal.tasks.classification.partitions import CLASS, ByClassOrPool
from mlflow_conformal.tasks.classification.scorer import ClassScorer


def probability_field(classes: Array) -> Field:
    """The field that every reply about classes has."""
    return Field("probabilities", float, CLASS, classes, "probability")


def fields_for(classes: Array) -> list[Field]:
    """The reply of a classifier of these classes."""
    return [
        Field("prediction", label_type(classes)),
        Field("prediction_set", bool, CLASS, classes, "in_set"),
        Field("p_values", float, CLASS, classes, "p_value"),
        *SHARED_FIELDS,
        probability_field(classes),
    ]


def predicted_codes(members: Members, table: Table, output: Array | None = None) -> Array:
    """The class that most members choose themselves, or else the likeliest."""
    votes = [member.model.own_labels(table) for member in members.members]
    if any(vote is None for vote in votes):
        return np.asarray((members.output(table) if output is None else output).argmax(axis=1))
    counts = np.zeros((len(table), np.array(votes).max() + 1), np.intp)
    for vote in votes:
        counts[np.arange(len(table)), vote] += 1
    return np.asarray(counts.argmax(axis=1))


class Draws(NamedTuple):
    """A ``tau`` for each row's ties, and a ``u`` for a randomised score, which is ranked apart.

    The defaults mean no smoothing.
    """

    tau: Array | None = None
    ranking: str = "plain"
    u: Numbers = 1.0


class ClassAnswers(ConformalAnswers):
    """The properties are the fields of the reply."""

    @property
    def prediction(self) -> Array:
        codes = predicted_codes(self.calibration.members, self.table, self.readings.output)
        return np.asarray(self._scorer.classes[codes])

    @cached_property
    def prediction_set(self) -> Array:
        tau, name, u = self._draws
        pairs = self._pairs
        within = partial(self.rankings[name].within, self._scores, [self._scored], u)
        return self._at_levels(lambda level: within(level, pairs, tau))

    def _at_levels(self, find: Callable[[Level], Array]) -> Array:
        """What is found for each class at that class's level."""
        found = find(self.level(self._pairs.codes))
        fixed = self._scorer.fixed_levels()
        for level in set(fixed.values()):
            at_level = [fixed.get(code) == level for code in range(len(self._scorer.classes))]
            found = np.where(at_level, find(level), found)
        return found

    @property
    def _class_levels(self) -> Array:
        return np.array(self._scorer.levels(self.request.confidence, len(self._scorer.classes)))

    @property
    def probabilities(self) -> Array:
        return self.readings.output

    @property
    def p_values(self) -> Array:
        return self._p_values(self._draws)

    @property
    def _scorer(self) -> ClassScorer:
        assert isinstance(self.calibration.scorer, ClassScorer)
        return self.calibration.scorer

    @property
    def _scored(self) -> Array:
        return self._scorer.scored(self.each)

    @property
    def _pairs(self) -> Placement:
        """Where each pair of a row and a class stands."""
        codes, weights = self.placement
        classes = np.arange(len(self._scorer.classes))[None]
        of_rows = np.asarray(codes)[:, None] if np.ndim(codes) else codes
        pairs = self._scorer.codes(of_rows, classes)
        return Placement(pairs, None if weights is None else weights[:, None])

    @cached_property
    def _smoothed(self) -> Draws:
        shape = (2 if self._scorer.score.randomised else 1, len(self))
        tau, *u = uniform_draws(self.request.seed, partial(fingerprints, self.table), shape)
        return Draws(tau[:, None], "randomised", u[0]) if u else Draws(tau[:, None])

    @property
    def _draws(self) -> Draws:
        return self._smoothed if self.request.params.get("smoothing") else Draws()

    @cached_property
    def _plain_scores(self) -> Array:
        return self._scorer.score(self._scored)

    def _scores(self, probabilities: Array, u: Numbers) -> Array:
        """The score, computed once however many questions are asked of these rows."""
        whole = probabilities is self._scored and np.ndim(u) == 0
        return self._plain_scores if whole else self._scorer.score(probabilities, u)

    def _own_scores(self, y: Array, u: Numbers = 1.0) -> Array:
        return np.asarray(self._scores(self._scored, u)[np.arange(len(y)), y])

    def unbounded_classes(self) -> Array:
        """Which classes are kept for lack of calibration rows, in a shape that broadcasts."""
        ranking, pairs = self.rankings["plain"], self._pairs
        return np.atleast_2d(self._at_levels(lambda level: ranking.unbounded(level, pairs)))

    def warn_of_unbounded_classes(self) -> None:
        """Say how many calibration rows the most demanding of them lacks."""
        kept = np.broadcast_to(self.unbounded_classes().any(axis=0), len(self._scorer.classes))
        if kept.any():
            self.warn_if(kept, max(self._class_levels[kept]))

    def unseen(self) -> Array:
        return np.asarray(~self.calibration.scores.sizes[self._pairs.codes].any(axis=1))

    def unbounded(self) -> Array:
        return np.asarray(self.unbounded_classes().all(axis=1))

    def empty(self) -> Array:
        return np.asarray(~self.prediction_set.any(axis=1))

    def _p_values(self, draws: Draws) -> Array:
        ranking, probabilities = self.rankings[draws.ranking], self._scored
        if not isinstance(ranking, SplitRanking):
            tally = ranking.tally(self._scores, [probabilities], draws.u, self._pairs)
            return tally.p_value(draws.tau)
        p = np.empty(probabilities.shape)
        given: list[Any] = [draws.tau, draws.u, *self._pairs]

        def fill(piece: slice) -> None:
            tau, u, *pairs = (v[piece] if np.shape(v)[:1] == (len(p),) else v for v in given)
            tally = ranking.tally(self._scorer.score, [probabilities[piece]], u, Placement(*pairs))
            p[piece] = tally.p_value(tau)

        rows = PIECE_CELLS // len(self._scorer.classes)
        across_cores(fill, len(p), least=rows, most=rows)
        return p

    def _own_p_values(self, y: Array, draws: Draws) -> Array:
        """The p-value of each row's own class, without ranking the other classes."""
        if self.each is not self.readings:
            return np.asarray(self._p_values(draws)[np.arange(len(y)), y])
        own = self.placement._replace(codes=self._scorer.codes(self.placement.codes, y))
        tally = self.rankings[draws.ranking].tally(self._own_scores, [y], draws.u, own)
        return tally.p_value(None if draws.tau is None else draws.tau[:, 0])

    def judge(self, y: Array) -> Outcomes:
        own, sets = (np.arange(len(y)), y), self.prediction_set
        groups, within = self._groups(y), self._scorer.partition._grouping
        size = Metric("mean_set_size", np.count_nonzero(sets, axis=1), "Set size")
        rates = {"singleton": size.values == 1, "empty": size.values == 0}
        rates["unbounded"] = np.broadcast_to(self.unbounded(), len(y))
        p_values = None
        if self.request.diagnostics != "none":
            plain, uniform = (self._own_p_values(y, one) for one in (self._draws, self._smoothed))
            scores = self._own_scores(y) if self.each is self.readings else None
            p_values = PValues(plain, uniform, (-uniform,), scores)
        return Outcomes(
            tuple(self._claims(sets[own], y, within if within in groups else None)),
            size,
            (
                *(Metric(f"{name}_rate", values) for name, values in rates.items()),
                Metric("singleton_accuracy", sets[own], where=rates["singleton"]),
            ),
            size,
            groups,
            p_values,
            np.broadcast_to(self.unbounded_classes(), sets.shape)[own],
            CLASS,
        )

    def _groups(self, y: Array) -> dict[str, Categories]:
        classes, partition = Categories(y, self._scorer.labels), self._scorer.partition
        if isinstance(partition, ByClassOrPool):
            return {CLASS: classes, CATEGORY: self.named(self._scorer.codes(0, y))}
        if partition._grouping in (CATEGORY, CLASS):
            return self.groups() | {CLASS: classes}
        assert self.readings.mondrian is not None
        seen = Categories(
            np.where(self.unseen(), -1, self.readings.mondrian.codes) + 1,
            [UNSEEN_CATEGORY, *self.readings.mondrian.names],
        ).in_order()
        pairs = self._scorer.codes(self.placement.codes, y)
        return {CATEGORY: seen, CLASS: classes, partition._grouping: self.named(pairs)}

    def _claims(self, covered: Array, y: Array, within: str | None) -> Iterator[Claim]:
        """Coverage of all rows at the lowest level of any class, and then each higher level."""
        codes, levels = self._scorer.codes(self.placement.codes, y), self._class_levels
        lowest, *higher = sorted(set(levels))
        yield self.coverage(covered, codes, within, lowest)
        for level in higher:
            claim = self.coverage(covered, codes, within, level)
            yield replace(claim, name=f"coverage_at_{suffix(level)}", where=(levels == level)[y])

    def as_served(self, reply: Mapping[str, Array]) -> None:
        self.prediction_set = reply["prediction_set"]

    def judged_scores(self, y: Array) -> dict[str, Array]:
        return {self._draws.ranking: self._own_scores(y, self._draws.u)}

    def replay(self, y: Array, adapt: Adapt) -> StreamResult:
        own, p = (np.arange(len(y)), y), self.p_values
        self.levels = adapt(p[own], self._pairs.codes)
        if self._scorer.fixed_levels() and not isinstance(self.levels, Fraction):
            raise ConformalError(
                "adapt steers every class to one level, so it excludes levels in ByClass. Use a "
                "window without adapt."
            )
        in_force = self._at_levels(lambda level: np.full(p.shape, level, np.float64))
        sets = self.prediction_set
        return StreamResult(sets[own], p[own], in_force[own], sets=sets, class_p_values=p)
