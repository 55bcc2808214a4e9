"""How a predictor did on each labelled row. Reports, the gate and the monitor start here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeVar

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_level, generator
from mlflow_conformal.core.contracts import Basis, Claim, Outcomes, Request
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import changed
from mlflow_conformal.core.records import concatenate
from mlflow_conformal.core.types import Array
from mlflow_conformal.evaluation.grouping import Grouping, GroupsLike
from mlflow_conformal.inputs.fingerprints import fingerprints, seed_for, with_column
from mlflow_conformal.inputs.sources import LocalRows, as_one_column
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.predictors.base import Predictor, as_predictor
from mlflow_conformal.predictors.conformal_calibration import share_models
from mlflow_conformal.premises.sample import Origins, Sample

L = TypeVar("L")
_MOST_CROSSED = 10_000
_Judged = tuple[dict[Fraction, Outcomes], Array, Array, Array]


def as_levels(confidence: float | Iterable[float]) -> list[Fraction]:
    """One or several confidence levels, without repeats."""
    several = confidence if isinstance(confidence, Iterable) else [confidence]
    levels = list(dict.fromkeys(map(as_level, [several] if isinstance(several, str) else several)))
    if not levels:
        raise ConformalError("confidence must have at least one level.")
    return levels


def or_usual(confidence: L | None, predictor: Predictor) -> L | float:
    """The level that was given; or else 0.9, or a `RiskController`'s own."""
    return as_predictor(predictor)._usual_confidence if confidence is None else confidence


@dataclass(frozen=True)
class Evaluation:
    """A predictor's outcomes at each level, with what is known of the rows.

    ``features`` are hashes of the rows without their targets, and ``fingerprints`` with them.
    """

    predictor: Predictor
    sample: Sample
    origins: Origins
    requested: dict[str, Categories]
    by_level: dict[Fraction, Outcomes]
    y: Array
    features: Array
    fingerprints: Array

    def __len__(self) -> int:
        return len(self.y)

    @property
    def targets(self) -> Array:
        """``y`` as one float a row, or as the codes of labels."""
        y = as_one_column(self.y)
        return y if y.dtype.kind == "f" else Categories.of(y).codes

    @property
    def level(self) -> Fraction:
        """The first level."""
        return next(iter(self.by_level))

    @property
    def outcomes(self) -> Outcomes:
        """Those at the first level, which alone have diagnostics."""
        return self.by_level[self.level]

    @property
    def claim(self) -> Claim:
        """The main promise at the first level."""
        return self.outcomes.claims[0]

    @property
    def promised(self) -> dict[str, float]:
        """The bound of each claim at the first level."""
        return {claim.name: float(claim.bound) for claim in self.outcomes.claims}

    @property
    def groupings(self) -> dict[str, Categories]:
        """The task's own groups and the requested ones, by the name of the grouping."""
        return self.outcomes.groups | self.requested

    @property
    def crosses(self) -> dict[str, Categories]:
        """The groups of each other grouping within each class, if the task has classes."""
        name, found = self.outcomes.by_target, {}
        for other, inner in self.groupings.items() if name else ():
            outer = self.groupings[str(name)]
            done = other.partition(" and ")[0] == name or f"{name} and {other}" in self.groupings
            if not done and len(outer.names) * len(inner.names) <= _MOST_CROSSED:
                names = [f"{a}, {b}" for a in outer.names for b in inner.names]
                codes = outer.codes * len(inner.names) + inner.codes
                found[f"{name} and {other}"] = Categories(codes, names)
        return found


def observe(
    predictors: Sequence[Predictor],
    sample: Sample,
    levels: Sequence[Fraction],
    groups: GroupsLike,
    request: Request,
) -> list[Evaluation]:
    """Judge predictors on the same rows, by a ``request`` at each level. Each model runs once."""
    if len(tasks := {as_predictor(predictor).task for predictor in predictors}) != 1:
        raise ConformalError(
            f"Only predictors of the same task can be compared, not {' and '.join(sorted(tasks))}."
        )
    calibrations = [predictor.calibration_ for predictor in predictors]
    sample = sample.or_as_before(calibrations[0].sample_columns)
    if len(sample) == 0:
        raise ConformalError("There are no rows to evaluate.")
    grouping = Grouping(groups, sample.rows)
    seed = int(generator(request.seed, "evaluation").integers(2**31))

    def judge(predictor: Predictor, table: Table, y: Array, as_given: Array) -> _Judged:
        features, by_level = fingerprints(table), {}
        prints = with_column(features, y)
        table.memo = table.memo or {}
        params = {one.name: one.read(request.params.get(one.name)) for one in predictor.params()}
        asked = replace(request, params=params, seed=seed_for(prints, seed, "evaluation"))
        for level in levels:
            answers = predictor.answer(table, replace(asked, confidence=level))
            by_level[level] = predictor.judge(answers, as_given)
            asked = replace(asked, diagnostics="none")
        return by_level, y, features, prints

    def work(rows: LocalRows) -> tuple[dict[str, Array], tuple[_Judged, ...]]:
        tables, targets = zip(*(one.read(rows) for one in calibrations), strict=True)
        share_models(calibrations, tables)
        judged = []
        for one, table, y in zip(predictors, tables, targets, strict=True):
            pieces = one.calibration_.pieces(len(y))
            given = one.calibration_.aligned(rows)
            judged.append(
                concatenate([judge(one, table.take(at), y[at], given[at]) for at in pieces])
            )
        return grouping.measure(rows.data), tuple(judged)

    (values, judged), origins = sample.map(work)
    requested = grouping.finish(values)
    # A copy, so that calibrating the predictor again does not change what was measured.
    return [
        Evaluation(changed(one), sample, origins, requested, completed(by_level, one), *rest)
        for one, (by_level, *rest) in zip(predictors, judged, strict=True)
    ]


def completed(by_level: dict[Fraction, Outcomes], predictor: Predictor) -> dict[Fraction, Outcomes]:
    """Fill in what a task left out."""

    def based(claim: Claim) -> Claim:
        size = len(predictor.calibration_) * (1 if claim.where is None else claim.where.mean())
        parts = (np.broadcast_to(value, len(claim.loss)) for value in (0, size, float(claim.bound)))
        return replace(claim, basis=claim.basis or Basis(*parts))

    def whole(one: Outcomes) -> Outcomes:
        vacuous = ~np.isfinite(one.cost.values) if one.vacuous is None else one.vacuous
        return replace(one, claims=tuple(map(based, one.claims)), vacuous=vacuous)

    return {level: whole(one) for level, one in by_level.items()}
