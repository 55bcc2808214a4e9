"""Labelled rows to learn from, with predictions by models that never saw them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.inputs.table import Schema, Table
from mlflow_conformal.models.base import Batch, Model, Results
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.votes import Summary

FOLDS = 5


@dataclass(frozen=True)
class Training:
    """Rows whose ``batch.output`` is out of sample. For a classifier ``y`` holds class codes.

    ``of_model`` says that they were given as the model's own training rows.
    """

    batch: Batch
    y: Array
    seed: int
    of_model: bool = False

    def __len__(self) -> int:
        return len(self.y)

    @classmethod
    def seen_by(cls, model: Model, table: Table, y: Array, seed: int) -> "Training":
        """Rows that ``model`` may have been fitted on."""
        return cls(Batch(table, model, run=_HeldOut(model, table, y, seed).run), y, seed, True)

    def take(self, rows: Array) -> "Training":
        """Some of the rows."""
        return Training(self.batch.take(rows), self.y[rows], self.seed)

    def sample(self, most: int) -> "Training":
        """At most ``most`` rows, drawn at random."""
        if len(self) <= most:
            return self
        return self.take(np.sort(generator(self.seed, "sample").choice(len(self), most, False)))

    def folds(self, n_folds: int = FOLDS) -> list[tuple[Array, Array]]:
        """Random splits into the rows to learn from and the rows held out."""
        return _folds(len(self), n_folds, self.seed)

    def errors(self) -> Array:
        """Absolute residuals, averaged over any targets; or 1 − the true class's probability."""
        output, y = self.batch.output, self.y
        if output.shape != y.shape:
            return np.asarray(1 - output[np.arange(len(y)), y])
        return np.asarray(
            np.abs(y - output) if y.ndim == 1 else np.abs(own_units(y - output)).mean(1)
        )


def own_units(values: Array) -> Array:
    """Each of several columns over its standard deviation. A single one stays as it is."""
    return values if values.ndim == 1 else values / np.where((unit := values.std(axis=0)), unit, 1)


def _folds(rows: int, n_folds: int, seed: int) -> list[tuple[Array, Array]]:
    fold = generator(seed, "folds").permutation(rows) % n_folds
    return [
        (np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(min(n_folds, rows))
    ]


def gather(parts: Sequence[Array], rows: Sequence[Array]) -> Array:
    """Put values computed fold by fold back in the order of their rows."""
    return np.concatenate(parts)[np.argsort(np.concatenate(rows))]


def in_bag(model: Model, rows: int) -> Array | None:
    """Which rows each member of a bagged ensemble drew, if every row escaped some member."""
    final = getattr(model, "final", None)
    samples = getattr(final, "estimators_samples_", None)
    if not samples or max(sample.max() for sample in samples) >= rows:
        return None
    drawn = np.zeros((len(samples), rows), bool)
    for member, sample in enumerate(samples):
        drawn[member, sample] = True
    return None if drawn.all(axis=0).any() else drawn


def grown_on(model: Model, y: Array) -> bool:
    """Whether ``y`` are the targets, in order, that a bagged forest drew its bags from."""
    final = getattr(model, "final", None)
    if not getattr(final, "bootstrap", False) or not model.has_votes:
        return False
    assert final is not None
    trees: list[Estimator] = [getattr(member, "tree_", None) for member in final.estimators_[:3]]
    if None in trees or (
        final.max_samples is None and trees[0].weighted_n_node_samples[0] != len(y)
    ):
        return False
    for tree, bag in zip(trees, final.estimators_samples_, strict=False):
        if bag.max() >= len(y):
            return False
        # A tree's root holds the mean target of its bag.
        if model.classes_ is None:
            expected, unit = y[bag].mean(keepdims=True), unit_of(y)
        else:
            expected, unit = np.bincount(y[bag], minlength=len(model.classes_)) / len(bag), 1.0
        root = tree.value[0, 0]
        if root.shape != expected.shape or not np.allclose(root, expected, 0, 1e-9 * unit):
            return False
    return bool(np.ptp(y) > 0)


def fit_forest(features: Array, y: Array, seed: int, min_samples_leaf: int) -> EstimatorModel:
    """A regression forest of our own on encoded features."""
    from sklearn.ensemble import RandomForestRegressor

    forest = RandomForestRegressor(
        min_samples_leaf=min_samples_leaf, max_features=0.33, n_jobs=-1, random_state=seed
    )
    return EstimatorModel.bound(forest.fit(features, y), features)


def array_batch(features: Array, model: Model) -> Batch:
    """Encoded features as input to a model of our own."""
    return Batch(Table(features, Schema.of(features)), model)


def unit_of(values: Array) -> float:
    """A positive number of the values' magnitude, to fit learners free of the target's units."""
    return float(np.abs(values).mean()) or 1.0


def unitless(values: Array, unit: float) -> Array:
    """Values in ``unit``, coarse enough that rounding in another unit grows the same trees."""
    return np.asarray(np.round(values / unit * 2**12) / 2**12)


class CrossFitted:
    """Each row's results under a copy of the model that was fitted on the other folds."""

    def __init__(
        self,
        model: EstimatorModel,
        table: Table,
        y: Array,
        seed: int,
        params: Mapping[str, object] | None = None,
    ) -> None:
        splits = _folds(len(y), FOLDS, seed)
        self._rows = [held for _, held in splits]
        self._copies = [
            Batch(table.take(held), model.refit(table, y, learnt, params))
            for learnt, held in splits
        ]

    def run(self, batch: Batch, summaries: Sequence[Summary]) -> Results:
        """The results for all the rows, in their order."""
        return {
            key: gather([copy.read(key) for copy in self._copies], self._rows)
            for key in (None, *summaries)
        }


class _HeldOut:
    """Out-of-bag predictions, else those of copies fitted on folds, else the model's own."""

    def __init__(self, model: Model, table: Table, y: Array, seed: int) -> None:
        self.model, self.table, self.y, self.seed = model, table, y, seed

    def run(self, batch: Batch, summaries: Sequence[Summary]) -> Results:
        if isinstance(self.model, EstimatorModel) and self._in_bag is not None:
            return self.model.run_out_of_bag(batch, summaries, self._in_bag)
        if self._cross_fitted is not None:
            return self._cross_fitted.run(batch, summaries)
        return self.model.run(batch, summaries)

    @cached_property
    def _in_bag(self) -> Array | None:
        return in_bag(self.model, len(self.y)) if grown_on(self.model, self.y) else None

    @cached_property
    def _cross_fitted(self) -> CrossFitted | None:
        """None if the model cannot be fitted again."""
        if not isinstance(self.model, EstimatorModel):
            return None
        try:
            copies = CrossFitted(self.model, self.table, self.y, self.seed)
            copies.run(Batch(self.table, self.model), ())
        except ConformalError:
            return None
        return copies
