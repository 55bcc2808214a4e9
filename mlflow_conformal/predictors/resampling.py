"""Members fitted on folds or resamples, for predictors that have no calibration set."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from mlflow_conformal.core import limits
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_count, as_vector, generator
from mlflow_conformal.core.digests import digest_of
from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array, PerRow, TableLike
from mlflow_conformal.inputs.table import Table, as_dense
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.sampling import SAMPLE_ROWS, evenly_spaced
from mlflow_conformal.models.training import FOLDS, CrossFitted, Training, in_bag
from mlflow_conformal.predictors.bootstrap import Bootstrap
from mlflow_conformal.predictors.members import Member, Members, Readings
from mlflow_conformal.signals.mondrian import sources_of

Split: TypeAlias = tuple[Array, Array]


class Splitter(Protocol):
    """One of scikit-learn's, or the like."""

    def get_n_splits(self, X: TableLike, y: PerRow, groups: PerRow) -> int: ...

    def split(self, X: TableLike, y: PerRow, groups: PerRow) -> Iterable[Split]: ...


# The ``cv`` argument.
Folds: TypeAlias = int | Literal["oob"] | Splitter | Iterable[Split] | None


class Fitted(NamedTuple):
    """Members, and their held-out readings of the ``rows`` that some member never saw."""

    members: Members
    readings: Readings[Categories]
    rows: Array
    guarantee: Guarantee
    held_out_by: Array | None = None


class Job(NamedTuple):
    """The rows to fit on, their groups, and the arguments of the estimator's ``fit``."""

    table: Table
    y: Array
    groups: Array | None
    seed: int
    params: Mapping[str, object]


def fit(cv: Folds, new_member: Callable[[], Member], job: Job) -> Fitted:
    """Fit members as ``cv`` says, or explain why their signals would be unsound."""
    table, y, groups, seed, _ = job
    template = new_member()
    if not isinstance(template.model, EstimatorModel):
        raise ConformalError(f"cv= needs an estimator to fit, not a {template.model.describe()}.")
    if "weights" in template.signals:
        raise ConformalError(
            "Weights are unsound with cv=, since the members are fitted on unweighted folds. "
            "Hold out a calibration set instead."
        )
    if isinstance(cv, str) and cv == "oob":
        if groups is not None:
            raise ConformalError("A forest's bags ignore groups. Use cv=5 with groups.")
        return _fit_out_of_bag(template, job)
    shared = template.signals.get("mondrian")
    if shared is not None and any(s.reads_model or s.needs_labels for s in sources_of(shared)):
        raise ConformalError(
            f"{shared.describe()} is unsound with cv={cv!r}: each member would put a row in "
            "another category. Use categories of the input's columns, or cv='oob'."
        )
    splits = _splits(cv, table, y, groups, seed)
    members, readings, held_out = _fit_folds(new_member, job, splits)
    rows = np.flatnonzero(held_out.any(axis=1))
    readings, held_out = take_rows(readings, rows), held_out[rows]
    if shared is not None:
        members[0].signals["mondrian"] = shared
        measured = shared.read(members[0].batch(table.take(rows)))
        shared.fit_unlabelled(measured)
        readings = replace(readings, mondrian=shared.transform(measured))
    guarantee = _guarantee(cv, splits, len(y), groups is not None)
    if not getattr(cv, "plus", True) or len(members) == 1:
        return Fitted(Members(members), readings, rows, guarantee)
    by = held_out.argmax(axis=1) if held_out.sum() == len(rows) else held_out
    return Fitted(Members(members), readings, rows, guarantee, by)


def _splits(cv: Any, table: Table, y: Array, groups: Array | None, seed: int) -> list[Split]:
    """The rows that each member is fitted on, and those that it scores."""
    from sklearn.model_selection import GroupKFold, KFold, check_cv

    if groups is not None:
        groups = Categories.of(as_vector(groups, "groups", len(y))).codes
    if isinstance(cv, list):
        cv = check_cv(cv)
    if not hasattr(cv, "get_n_splits"):
        if isinstance(cv, str):
            raise ConformalError(f"cv must be a number, a splitter or 'oob', not {cv!r}.")
        folds = as_count(cv, "cv", least=2)
        cv = KFold(folds, shuffle=True, random_state=seed) if groups is None else GroupKFold(folds)
    with as_conformal_error("Splitting the rows"):
        members = cv.get_n_splits(table.source, y, groups)
        limits.refuse_above(members, limits.MEMBERS, "folds", "Ten folds do nearly as well.")
        rows = np.arange(len(y))
        splits = [(rows[learnt], rows[held]) for learnt, held in cv.split(table.source, y, groups)]
    if any(np.isin(held, learnt).any() for learnt, held in splits):
        raise ConformalError(
            "cv puts a row on both sides of a split, where it would score too well."
        )
    if groups is not None and any(
        np.isin(groups[held], groups[learnt]).any() for learnt, held in splits
    ):
        raise ConformalError(
            f"{type(cv).__name__} puts a group on both sides of a split. Use GroupKFold."
        )
    return splits


def _guarantee(cv: Folds, splits: list[Split], rows: int, grouped: bool) -> Guarantee:
    """1 − 2ε is proven for plain folds and the plain bootstrap, on exchangeable rows."""
    if isinstance(cv, Bootstrap):
        proven = cv.plus and cv.block_size == 1
    else:
        judged = np.bincount(np.concatenate([held for _, held in splits]), minlength=rows)
        proven = (judged == 1).all() and all(len(a) + len(b) == rows for a, b in splits)
    return Guarantee.CROSS if proven and not grouped else Guarantee.APPROXIMATE


def _refitted(member: Member, job: Job, rows: Array) -> Member:
    """The member with its model, and any quantile models, fitted on these rows."""
    for signal in member.sources():
        if signal.models_:
            signal.models_ = [
                one.refit(job.table, job.y, rows, job.params) for one in signal.models_
            ]
    return Member(member.model.refit(job.table, job.y, rows, job.params), member.signals)


def _fit_folds(
    new_member: Callable[[], Member], job: Job, splits: list[Split]
) -> tuple[list[Member], Readings[Categories], Array]:
    """Fit a member on each split.

    Also gives each row's mean readings by the members that never saw it, and a mask of those.
    """
    members, sums, (table, y, _, seed, _) = [], {}, job
    held_out = np.zeros((len(y), len(splits)), bool)
    for number, (fitted_on, held) in enumerate(splits):
        own = table.take(fitted_on)
        member = _refitted(new_member(), job, fitted_on)
        member.signals.pop("mondrian", None)
        if member.signals:
            member.learn(Training.seen_by(member.model, own, y[fitted_on], seed))
            member.fit_unlabelled(member.measure(member.batch(own)))
        readings = member.read(member.batch(table.take(held)))
        for slot in ("output", *member.signals):
            values = getattr(readings, slot)
            if slot not in sums:
                sums[slot] = np.zeros((len(y), *values.shape[1:]))
            sums[slot][held] += values
        held_out[held, number] = True
        members.append(member)
    counts = np.maximum(held_out.sum(axis=1), 1)
    return members, Readings(**{slot: (s.T / counts).T for slot, s in sums.items()}), held_out


def _fit_out_of_bag(template: Member, job: Job) -> Fitted:
    """Fit one bagged ensemble, and measure each row by the trees that never drew it."""
    if not all(signal.works_out_of_bag for signal in template.sources()):
        raise ConformalError(
            "With cv='oob' these quantiles would have seen the rows that calibrate them. "
            "Use nonconformity='cqr', or cv=5."
        )
    table, y, _, seed, params = job
    member = _refitted(template, job, np.arange(len(y)))
    model = member.model
    assert isinstance(model, EstimatorModel)
    if not getattr(model.final, "bootstrap", hasattr(model.final, "estimators_samples_")):
        raise ConformalError(
            f"cv='oob' needs a bagged ensemble, and this {model.describe()} is not. Use "
            "bootstrap=True, or cv=5."
        )
    drawn = None if _transformers_use_labels(model, table, y) else in_bag(model, len(y))
    # Where some row has no honest vote, as under class weights, copies fitted on folds score all.
    run = (
        CrossFitted(model, table, y, seed, params).run
        if drawn is None
        else partial(model.run_out_of_bag, in_bag=drawn)
    )
    training = Training(Batch(table, model, run=run), y, seed)
    measured = member.measure_held_out(training, FOLDS)
    member.learn(training)
    member.fit_unlabelled(measured)
    return Fitted(
        Members([member]), member.transform(measured), np.arange(len(y)), Guarantee.APPROXIMATE
    )


def _transformers_use_labels(model: EstimatorModel, table: Table, y: Array) -> bool:
    """Whether a Pipeline's first steps, which see every row, change with shuffled labels."""
    if not model.head:
        return False
    labels = generator(0, "labels").permutation(y if model.classes_ is None else model.classes_[y])
    with as_conformal_error("Fitting the Pipeline's transformers"):
        other = make_pipeline(*map(clone, model.head)).fit(model.input(table), labels)
        some = evenly_spaced(table, SAMPLE_ROWS)
        shuffled, own = other.transform(model.input(some)), model.features(some)
        return digest_of(np.asarray(as_dense(shuffled))) != digest_of(np.asarray(as_dense(own)))
