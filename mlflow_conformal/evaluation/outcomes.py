"""How a predictor did on each labelled row. Reports, the gate and the monitor start here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from mlflow_conformal.core.arrays import Array, Seed
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_level, generator
from mlflow_conformal.core.distribution import signed_error
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.fingerprints import fingerprints, generator_for
from mlflow_conformal.core.sources import Columns, LocalRows, stack
from mlflow_conformal.core.table import Table
from mlflow_conformal.evaluation.grouping import Grouping
from mlflow_conformal.models.base import Batch
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.predictors.classifier import ConformalClassifier
from mlflow_conformal.predictors.views import ClassView, Draws, RegressionView
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.scores.regression import interval_score

CATEGORY, CLASS = "category", "class"
UNSEEN = "(unseen)"


def as_levels(confidence: Any) -> list[Fraction]:
    """One or several confidence levels, without repeats."""
    several = isinstance(confidence, Iterable) and not isinstance(confidence, str)
    levels = list(dict.fromkeys(map(as_level, confidence if several else [confidence])))
    if not levels:
        raise ConformalError("confidence must have at least one level.")
    return levels


def suffix(level: Fraction) -> str:
    """A level in percent, as metric keys end: ``90`` or ``97.5``."""
    return f"{float(level * 100):.10g}"


@dataclass(frozen=True)
class Outcomes:
    """Arrays with one entry a row.

    Every level has ``covered``, ``size``, ``cost`` (interval score or set size), ``unbounded`` and
    ``lucky`` (covered only for lack of calibration rows). Both tasks have ``p`` (the label's
    p-value), ``uniform`` (smoothed, so uniform under validity), ``code`` and ``fingerprint``;
    and ``score``, unless each calibration row has its own model. ``time`` and ``entity`` are
    there if the ``sample`` declares them.
    """

    predictor: ConformalPredictor[Any]
    levels: Sequence[Fraction]
    columns: Columns
    requested: Mapping[str, Categories]
    sample: Sample

    def __len__(self) -> int:
        return len(self.columns["p"])

    def take(self, rows: Array) -> "Outcomes":
        """The outcomes of some of the rows."""
        groups = {k: Categories(one.codes[rows], one.names) for k, one in self.requested.items()}
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(self, columns=columns, requested=groups)

    def at(self, name: str, level: Fraction) -> Array:
        """A column that depends on the level."""
        return self.columns[f"{name}_{suffix(level)}"]

    @property
    def groupings(self) -> dict[str, Categories]:
        """Mondrian categories, classes and requested groups, by the name of the grouping."""
        found, names = {}, self.predictor.ledger.names
        if names is not None and not self.predictor.by_class_:
            codes = self.columns["code"]
            found[CATEGORY] = Categories(np.where(codes < 0, len(names), codes), [*names, UNSEEN])
        if isinstance(self.predictor, ConformalClassifier):
            found[CLASS] = Categories(self.columns["y"], self.predictor.labels)
        return found | dict(self.requested)

    @property
    def promised(self) -> str | None:
        """The grouping for which the predictor promises coverage, if any."""
        if self.predictor.ledger.names is None:
            return None
        return CLASS if self.predictor.by_class_ else CATEGORY


def observe(
    predictors: Sequence[ConformalPredictor[Any]],
    sample: Sample,
    levels: Sequence[Fraction],
    groups: Any = None,
    smoothing: bool = False,
    random_state: Seed = 0,
    thrifty: bool = False,
) -> list[Outcomes]:
    """Judge predictors on the same rows. A model that several of them wrap runs once.

    ``thrifty`` skips CRPS and calibrated means where they cost test × training rows.
    """
    sample = sample.or_as_before(predictors[0].sample_columns_ or {})
    if len(sample) == 0:
        raise ConformalError("There are no rows to evaluate.")
    grouping = Grouping(groups, sample.rows)
    seed = int(generator(random_state, "evaluation").integers(2**31))
    judge = partial(_judge, levels=levels, smoothing=smoothing, seed=seed, thrifty=thrifty)

    def work(data: Any, labels: Array) -> Columns:
        read = [predictor.read(LocalRows(data, labels)) for predictor in predictors]
        batches = _shared_batches(predictors, [table for table, _ in read])
        columns = {f"groups/{name}": values for name, values in grouping.measure(data).items()}
        for number, (predictor, (table, y)) in enumerate(zip(predictors, read, strict=True)):
            found = judge(predictor, table, y, batches[number])
            columns |= {f"{number}/{name}": values for name, values in found.items()}
        return columns

    parts: dict[str, Columns] = {"groups": {}, "": {}}
    for key, values in sample.map(work).items():
        owner, name = key.split("/", 1) if "/" in key else ("", key)
        parts.setdefault(owner, {})[name] = values
    requested = grouping.finish(parts["groups"])
    # A copy, so that calibrating the predictor again does not change what was measured.
    return [
        Outcomes(one.replace(), levels, parts[str(n)] | parts[""], requested, sample)
        for n, one in enumerate(predictors)
    ]


def _shared_batches(
    predictors: Sequence[ConformalPredictor[Any]], tables: Sequence[Table]
) -> list[Batch | None]:
    shared: dict[Any, Batch] = {}
    batches: list[Batch | None] = []
    for predictor, table in zip(predictors, tables, strict=True):
        member = predictor.members.first
        model = member.model
        key = (
            model.identity(),
            repr(model.columns_ or table.schema.names),
            repr(getattr(predictor, "labels", None)),
        )
        if len(predictor.members) > 1:
            batches.append(None)
        elif key in shared:
            shared[key].summaries += member.summaries()
            batches.append(shared[key].take(slice(None), table))
        else:
            batches.append(shared.setdefault(key, member.batch(table)))
    return batches


def _judge(
    predictor: ConformalPredictor[Any],
    table: Table,
    y: Array,
    batch: Batch | None,
    levels: Sequence[Fraction],
    smoothing: bool,
    seed: int,
    thrifty: bool,
) -> Columns:
    prints = fingerprints(table, y)
    rng = generator_for(prints, seed, "evaluation")
    views = (
        predictor.views(table) if batch is None else [(slice(None), predictor.view(table, batch))]
    )
    parts, one_table = [], "judges" not in predictor.ledger.rows
    for run, view in views:
        if isinstance(view, ClassView):
            part = _classes(view, y[run], levels, smoothing, rng)
        else:
            part = _regression(view, y[run], levels, one_table or not thrifty, rng)
        parts.append(part | ({"score": view.own_scores(y[run])} if one_table else {}))
    return stack(parts) | {"fingerprint": prints, "y": y}


def _at_level(level: Fraction, rows: int, **columns: Any) -> Columns:
    return {f"{name}_{suffix(level)}": np.broadcast_to(v, rows) for name, v in columns.items()}


def _regression(
    view: RegressionView,
    y: Array,
    levels: Sequence[Fraction],
    integrals: bool,
    rng: np.random.Generator,
) -> Columns:
    distribution = view.distribution()
    columns = {
        "code": np.broadcast_to(view.rows.codes, len(y)),
        "p": view.p_values(y, None),
        "uniform": view.tables["signed"]
        .tally(signed_error, view.location[:2], y, view.rows)
        .at_most(rng.random(len(y))),
        "mse": (y - view.output) ** 2,
    }
    if integrals:
        columns |= {"crps": distribution.crps(y), "mse_calibrated": (y - distribution.mean()) ** 2}
    for level in levels:
        intervals, unbounded = view.interval(level)[0], view.unbounded(level)
        lower, upper = intervals.T
        columns |= _at_level(
            level,
            len(y),
            covered=(lower <= y) & (y <= upper),
            size=upper - lower,
            cost=interval_score(intervals, y, level),
            unbounded=unbounded,
            lucky=unbounded,
        )
    return columns


def _classes(
    view: ClassView, y: Array, levels: Sequence[Fraction], smoothing: bool, rng: np.random.Generator
) -> Columns:
    own = (np.arange(len(y)), y)
    smoothed = view.draw(rng)
    draws, uniform = smoothed if smoothing else Draws(), view.own_p_values(y, smoothed)
    columns = {
        "code": y if view.by_class else np.broadcast_to(view.rows.codes, len(y)),
        "p": uniform if smoothing else view.own_p_values(y, draws),
        "uniform": uniform,
    }
    for level in levels:
        sets = view.sets(level, draws)
        size = np.count_nonzero(sets, axis=1)
        lucky = np.broadcast_to(view.unbounded_classes(level), sets.shape)[own]
        columns |= _at_level(
            level,
            len(y),
            covered=sets[own],
            size=size,
            cost=size,
            unbounded=view.unbounded(level),
            lucky=lucky,
        )
    return columns
