"""Members fitted on folds or resamples, for predictors that have no calibration set."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from mlflow_conformal.core import limits
from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_count, as_vector, generator
from mlflow_conformal.core.digests import digest_of
from mlflow_conformal.core.errors import ConformalError, blaming
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.table import Table
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.sampling import SAMPLE_ROWS, evenly_spaced
from mlflow_conformal.models.training import FOLDS, CrossFitted, Training, in_bag
from mlflow_conformal.predictors.members import Member, Members
from mlflow_conformal.signals.quantiles import CQR, LeafQuantiles


class Bootstrap(Part, kind="bootstrap"):
    """Resamples drawn with replacement, as a value for ``cv``.

    Parameters
    ----------
    n_resamples
        The number of members.
    block_size
        Draw runs of this many consecutive rows, for a time series.
    plus
        True gives jackknife+-after-bootstrap (Kim, Xu and Barber 2020). False centres answers on
        the members' mean, as EnbPI does (Xu and Xie 2021); such a predictor can feed a `Stream`.
    random_state
        The seed of the draws.
    """

    def __init__(
        self, n_resamples: int = 30, block_size: int = 1, plus: bool = True, random_state: int = 0
    ) -> None:
        self.n_resamples = n_resamples
        self.block_size = block_size
        self.plus = plus
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """The number of resamples."""
        return as_count(self.n_resamples, "n_resamples", least=2)

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        """The rows of each resample, and the rows that it missed. Groups are drawn whole."""
        rows, rng = np.arange(np.shape(X)[0]), generator(self.random_state, "bootstrap")
        blocks = rows // as_count(self.block_size, "block_size")
        if groups is not None:
            blocks = Categories.of(np.asarray(groups)).codes
        n_blocks = blocks.max() + 1
        for _ in range(self.get_n_splits()):
            copies = np.bincount(rng.integers(n_blocks, size=n_blocks), minlength=n_blocks)[blocks]
            yield np.repeat(rows, copies), rows[copies == 0]


class Fitted(NamedTuple):
    """Members, and their held-out readings of the ``rows`` that some member never saw."""

    members: Members
    readings: dict[str, Any]
    rows: Array
    guarantee: Guarantee


class Job(NamedTuple):
    """The rows to fit on, their groups, and the arguments of the estimator's ``fit``."""

    table: Table
    y: Array
    groups: Array | None
    seed: int
    params: Mapping[str, Any]


def fit(cv: Any, new_member: Callable[[], Member], job: Job) -> Fitted:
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
    if shared is not None and (shared.source().reads_model or shared.source().learns):
        raise ConformalError(
            f"{shared.describe()} is unsound with cv={cv!r}: each member would put a row in "
            "another category. Use categories of the input's columns, or cv='oob'."
        )
    splits = _splits(cv, table, y, groups, seed)
    members, readings, judges = _fit_folds(new_member, job, splits)
    rows = np.flatnonzero(judges.any(axis=1))
    readings, judges = {name: values[rows] for name, values in readings.items()}, judges[rows]
    if shared is not None:
        members[0].signals["mondrian"] = shared
        measured = shared.read(members[0].batch(table.take(rows)))
        shared.settle(measured)
        readings["mondrian"] = shared.finish(measured)
    if getattr(cv, "plus", True) and len(members) > 1:
        readings["judges"] = judges.argmax(axis=1) if judges.sum() == len(rows) else judges
    return Fitted(
        Members(members), readings, rows, _guarantee(cv, splits, len(y), groups is not None)
    )


def _splits(cv: Any, table: Table, y: Array, groups: Any, seed: int) -> list[tuple[Array, Array]]:
    """The rows that each member is fitted on, and those that it judges."""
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
    with blaming("Splitting the rows"):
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


def _guarantee(cv: Any, splits: list[tuple[Array, Array]], rows: int, grouped: bool) -> Guarantee:
    """1 − 2ε is proven for plain folds and the plain bootstrap, on exchangeable rows."""
    if isinstance(cv, Bootstrap):
        proven = cv.plus and cv.block_size == 1
    else:
        judged = np.bincount(np.concatenate([held for _, held in splits]), minlength=rows)
        proven = (judged == 1).all() and all(len(a) + len(b) == rows for a, b in splits)
    return Guarantee.CROSS if proven and not grouped else Guarantee.APPROXIMATE


def _refitted(member: Member, job: Job, rows: Array) -> Member:
    """The member with its model, and any quantile models, fitted on these rows."""
    for signal in member.signals.values():
        if isinstance(signal, CQR):
            signal.models_ = [
                one.refit(job.table, job.y, rows, job.params)
                if isinstance(one, EstimatorModel)
                else one
                for one in signal.models_
            ]
    assert isinstance(member.model, EstimatorModel)
    return Member(member.model.refit(job.table, job.y, rows, job.params), member.signals)


def _fit_folds(
    new_member: Callable[[], Member], job: Job, splits: list[tuple[Array, Array]]
) -> tuple[list[Member], dict[str, Any], Array]:
    """Fit a member on each split.

    Also gives each row's mean readings by the members that judge it, and a mask of those.
    """
    members, sums, (table, y, _, seed, _) = [], {}, job
    judges = np.zeros((len(y), len(splits)), bool)
    for number, (fitted_on, held) in enumerate(splits):
        own = table.take(fitted_on)
        member = _refitted(new_member(), job, fitted_on)
        member.signals.pop("mondrian", None)
        if member.signals:
            member.learn(Training.seen_by(member.model, own, y[fitted_on], seed))
            member.settle(member.measure(member.batch(own)))
        for name, values in member.finish(member.measure(member.batch(table.take(held)))).items():
            if name not in sums:
                sums[name] = np.zeros((len(y), *values.shape[1:]))
            sums[name][held] += values
        judges[held, number] = True
        members.append(member)
    counts = np.maximum(judges.sum(axis=1), 1)
    return members, {name: (total.T / counts).T for name, total in sums.items()}, judges


def _fit_out_of_bag(template: Member, job: Job) -> Fitted:
    """Fit one bagged ensemble, and measure each row by the members that never drew it."""
    if any(isinstance(signal, CQR | LeafQuantiles) for signal in template.signals.values()):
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
    member.settle(measured)
    return Fitted(
        Members([member]), member.finish(measured), np.arange(len(y)), Guarantee.APPROXIMATE
    )


def _transformers_use_labels(model: EstimatorModel, table: Table, y: Array) -> bool:
    """Whether a Pipeline's first steps, which see every row, change with shuffled labels."""
    if not model.head:
        return False
    labels = generator(0, "labels").permutation(y if model.classes_ is None else model.classes_[y])
    with blaming("Fitting the Pipeline's transformers"):
        other = make_pipeline(*map(clone, model.head)).fit(model.input(table), labels)
        some = evenly_spaced(table, SAMPLE_ROWS)
        return digest_of(_dense(other.transform(model.input(some)))) != digest_of(
            _dense(model.features(some))
        )


def _dense(features: Any) -> Array:
    return np.asarray(features.toarray() if sparse.issparse(features) else features)
