"""Members fitted on folds or resamples, for predictors that have no calibration set."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlflow_conformal.core import limits
from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_count, as_vector, generator
from mlflow_conformal.core.errors import ConformalError, blaming
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.table import Table
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.training import FOLDS, Training, in_bag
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


def fit(
    cv: Any, new_member: Callable[[], Member], table: Table, y: Array, groups: Any, seed: int
) -> Fitted:
    """Fit members as ``cv`` says, or explain why their signals would be unsound."""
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
        return _fit_out_of_bag(template, table, y, seed)
    shared = template.signals.get("mondrian")
    if shared is not None and (shared.source().reads_model or shared.source().learns):
        raise ConformalError(
            f"{shared.describe()} is unsound with cv={cv!r}: each member would put a row in "
            "another category. Use categories of the input's columns, or cv='oob'."
        )
    splits = _splits(cv, table, y, groups, seed)
    members, readings, judges = _fit_folds(new_member, table, y, splits, seed)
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
    from sklearn.model_selection import GroupKFold, KFold

    if groups is not None:
        groups = Categories.of(as_vector(groups, "groups", len(y))).codes
    if not hasattr(cv, "get_n_splits"):
        if isinstance(cv, str):
            raise ConformalError(f"cv must be a number, a splitter or 'oob', not {cv!r}.")
        folds = as_count(cv, "cv", least=2)
        cv = KFold(folds, shuffle=True, random_state=seed) if groups is None else GroupKFold(folds)
    with blaming("Splitting the rows"):
        members = cv.get_n_splits(table.source, y, groups)
        limits.refuse_above(members, limits.MEMBERS, "folds", "Ten folds do nearly as well.")
        splits = list(cv.split(table.source, y, groups))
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


def _refitted(member: Member, table: Table, y: Array) -> Member:
    """The member with its model, and any quantile models, fitted on these rows."""
    for signal in member.signals.values():
        if isinstance(signal, CQR):
            signal.models_ = [
                model.refit(table, y) if isinstance(model, EstimatorModel) else model
                for model in signal.models_
            ]
    assert isinstance(member.model, EstimatorModel)
    return Member(member.model.refit(table, y), member.signals)


def _fit_folds(
    new_member: Callable[[], Member],
    table: Table,
    y: Array,
    splits: list[tuple[Array, Array]],
    seed: int,
) -> tuple[list[Member], dict[str, Any], Array]:
    """Fit a member on each split.

    Also gives each row's mean readings by the members that judge it, and a mask of those.
    """
    members, sums = [], {}
    judges = np.zeros((len(y), len(splits)), bool)
    for number, (fitted_on, held) in enumerate(splits):
        own = table.take(fitted_on)
        member = _refitted(new_member(), own, y[fitted_on])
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


def _fit_out_of_bag(member: Member, table: Table, y: Array, seed: int) -> Fitted:
    """Fit one bagged ensemble, and measure each row by the members that never drew it."""
    if any(isinstance(signal, CQR | LeafQuantiles) for signal in member.signals.values()):
        raise ConformalError(
            "With cv='oob' these quantiles would have seen the rows that calibrate them. "
            "Use nonconformity='cqr', or cv=5."
        )
    member = _refitted(member, table, y)
    model = member.model
    drawn = in_bag(model, len(y))
    if drawn is None or not isinstance(model, EstimatorModel):
        raise ConformalError(
            f"cv='oob' needs a bagged ensemble in which every row is left out of some member, and "
            f"this {model.describe()} is not. Use bootstrap=True and 50 or more members, or cv=5."
        )
    training = Training(Batch(table, model, run=partial(model.run, silent=drawn)), y, seed)
    measured = member.measure_held_out(training, FOLDS)
    member.learn(training)
    member.settle(measured)
    return Fitted(
        Members([member]), member.finish(measured), np.arange(len(y)), Guarantee.APPROXIMATE
    )
