"""Estimates of how hard each row is to predict (Papadopoulos et al. 2002; Boström et al. 2017)."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from mlflow_conformal.core.checks import as_amount, as_count, as_finite_vector
from mlflow_conformal.core.errors import ConformalError, as_conformal_error, count, suggestion
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.parts import fresh
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.core.types import Array, ColumnName, Estimator, TableLike
from mlflow_conformal.inputs.table import take
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.encoding import Encoder
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.libraries import is_fitted
from mlflow_conformal.models.training import (
    Training,
    array_batch,
    fit_forest,
    own_units,
    unit_of,
    unitless,
)
from mlflow_conformal.models.votes import Summary, spread
from mlflow_conformal.signals.base import Function, Signal, is_function, name_of
from mlflow_conformal.signals.context import Context, in_pieces
from mlflow_conformal.signals.neighbours import Neighbours

Scale: TypeAlias = bool | Literal["minmax"]

_FLOOR = 1e-3
_CUSHIONS = {"std": 0.3, "distance": 2.0, "residual": 0.3}


class ScaledDifficulty(Signal):
    """A raw value, scaled, plus ``beta``, and never below a stored floor. See `Difficulty`."""

    slots = ("difficulty",)
    beta: float | None = None
    scale: Scale = True

    @property
    def _cushion(self) -> float:
        """The default ``beta``, as a share of the mean."""
        return 0.1

    def fit_unlabelled(self, measured: Array) -> None:
        if self.scale not in (True, False, "minmax"):
            raise ConformalError(f"scale must be True, False or 'minmax', not {self.scale!r}.")
        low, high = (measured.min(), measured.max()) if self.scale == "minmax" else (0, np.inf)
        self.range_ = (float(low), float(high))
        positive = np.maximum(measured, low) - low
        self.divisor_ = 1.0
        if self.scale:
            self.divisor_ = float(high - low or 1.0) if high < np.inf else unit_of(positive)
        typical = unit_of(positive) / self.divisor_
        self.beta_ = typical * self._cushion if self.beta is None else as_amount(self.beta, "beta")
        self.floor_ = min(_FLOOR * typical, self.beta_ or np.inf)

    def transform(self, measured: Array) -> Array:
        low, high = self.range_
        scaled = (np.minimum(np.maximum(measured, low), high) - low) / self.divisor_
        return np.asarray(np.maximum(scaled + self.beta_, self.floor_))


class Difficulty(ScaledDifficulty):
    """The base of your own estimate of how hard each row is.

    Implement `estimate`, and `fit` if it learns from errors. As for the built-in estimates, σ is
    the raw value, scaled, plus ``beta``, and never below a stored floor.

    Attributes
    ----------
    scale : bool or "minmax", default=True
        True divides by the mean over the calibration rows, ``"minmax"`` maps their range to [0, 1]
        as crepes does, and False leaves the raw units.
    beta : float, optional
        In the scaled units. By default a tenth of the mean, or more for neighbours.

    Examples
    --------
    >>> class Size(mc.Difficulty):
    ...     def estimate(self, X, prediction):
    ...         return abs(prediction)
    >>> predictor = mc.ConformalRegressor(mc.Column("h"), difficulty=Size())
    >>> _ = predictor.calibrate({"h": [10] * 9}, range(6, 15))
    >>> predictor.predict_interval({"h": [10, 21]}).round(6)
    array([[ 6., 14.],
           [13., 29.]])
    """

    reads_model = True

    def fit(self, X: TableLike, errors: Array) -> object:
        """Learn from rows that never calibrate.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows, as calibration had them.
        errors : ndarray of shape (n,)
            The size of the model's held-out error on each.

        Returns
        -------
        object
            Ignored.
        """
        return self

    def estimate(self, X: TableLike, prediction: Array) -> ArrayLike:
        """Say how hard rows are.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows, as calibration had them.
        prediction : ndarray of shape (n,) or (n, n_classes)
            The model's output.

        Returns
        -------
        array-like of shape (n,)
            Larger for harder rows.
        """
        raise NotImplementedError

    @property
    def needs_labels(self) -> bool:  # type: ignore[override]
        """Whether the subclass has a `fit`."""
        return type(self).fit is not Difficulty.fit

    def named_columns(self) -> None:
        return None

    def learn(self, training: Training) -> None:
        with as_conformal_error(self.describe()):
            self.fit(training.batch.table.data(), training.errors())

    def measure(self, batch: Batch) -> Array:
        with as_conformal_error(self.describe()):
            values = self.estimate(batch.table.data(), batch.output) if len(batch) else ()
        return as_finite_vector(values, f"The difficulty {self.describe()}", len(batch))


class VarianceDifficulty(ScaledDifficulty, kind="variance_difficulty"):
    """The standard deviation of an ensemble's members. It needs no training rows.

    Parameters
    ----------
    beta, scale
        As for `Difficulty`.

    Examples
    --------
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> X, train = h[:, None], (h[1000:, None], y[1000:])
    >>> forest = RandomForestRegressor(20, min_samples_leaf=10).fit(*train)
    >>> predictor = mc.ConformalRegressor(forest, difficulty=mc.VarianceDifficulty())
    >>> predictor.calibrate(X[:1000], y[:1000]).predict_interval(X[:5]).shape
    (5, 2)
    """

    reads_model = True
    # Whether the model predicts several targets, for which it has no votes.
    several_ = False

    def __init__(self, beta: float | None = None, scale: Scale = True) -> None:
        self.beta = beta
        self.scale = scale

    def summaries(self) -> Sequence[Summary]:
        return () if self.several_ else (spread,)

    def measure(self, batch: Batch) -> Array:
        return _spread_of_several(batch) if self.several_ else batch.read(spread)


def _spread_of_several(batch: Batch) -> Array:
    """The trees' standard deviation, averaged over the targets, each in a unit of its own."""
    final = getattr(batch.model, "final", None)
    members = getattr(final, "estimators_", [])
    forests = [final] if members and hasattr(members[0], "tree_") else members
    if not forests or not all(hasattr(getattr(f, "estimators_", [0])[0], "tree_") for f in forests):
        raise ConformalError(
            f"{batch.model.describe()} is no forest, so it has no variance. Use difficulty='model'."
        )

    def spreads(forest: Estimator, X: TableLike) -> Array:
        votes = np.array([tree.predict(X) for tree in forest.estimators_])
        unit = forest.estimators_[0].tree_.value[..., 0].std(axis=0)
        return np.asarray(votes.std(axis=0).reshape(X.shape[0], -1) / np.where(unit, unit, 1))

    X = batch.features.to_numpy() if hasattr(batch.features, "to_numpy") else batch.features
    parts = pieces(len(batch), PIECE_CELLS // 10 // batch.output.shape[1]) if len(batch) else []
    found = [np.hstack([spreads(one, X[part]) for one in forests]).mean(axis=1) for part in parts]
    return np.concatenate([np.zeros(0), *found])


class KNNDifficulty(ScaledDifficulty, kind="knn_difficulty"):
    """What the nearest training rows say. The saved model holds those rows.

    Parameters
    ----------
    k : int, default=25
        The number of neighbours.
    kind : {"std", "distance", "residual"}, default="std"
        The spread of their labels, their summed distance, or the model's mean error on them.
    beta, scale
        As for `Difficulty`.
    max_rows : int, default=10_000
        The most training rows to store; more are sampled.

    Examples
    --------
    >>> predictor = mc.ConformalRegressor(mc.Column("h"), difficulty=mc.KNNDifficulty(k=10))
    >>> predictor.calibrate(X_cal, y_cal).predict_interval(X_test).shape
    (1000, 2)
    """

    needs_labels = reads_features = True

    def __init__(
        self,
        k: int = 25,
        kind: Literal["std", "distance", "residual"] = "std",
        beta: float | None = None,
        scale: Scale = True,
        max_rows: int = 10_000,
    ) -> None:
        self.k = k
        self.kind = kind
        self.beta = beta
        self.scale = scale
        self.max_rows = max_rows

    def learn(self, training: Training) -> None:
        if self.kind not in _CUSHIONS:
            raise ConformalError(f"{self.kind!r} is no kind. {suggestion(self.kind, _CUSHIONS)}")
        sample = training.sample(as_count(self.max_rows, "max_rows"))
        self.k_ = min(as_count(self.k, "k"), len(sample))
        self.encoder_ = Encoder().fit(sample.batch.features)
        self.rows_ = self.encoder_.transform(sample.batch.features)
        if self.encoder_.only_free_text:
            raise ConformalError(
                "The input is free text, in which neighbours cannot be found. Pass a Pipeline that "
                "turns it into numbers as the model, or use a difficulty of your own."
            )
        self.labels_ = None
        if self.kind != "distance":
            self.labels_ = sample.y if self.kind == "std" else sample.errors()
            self.labels_ = own_units(self.labels_)
        self._prepare()

    @property
    def _cushion(self) -> float:
        return _CUSHIONS[self.kind]

    def disclosures(self) -> list[str]:
        labels = "" if self.labels_ is None else ", with their labels or errors"
        return [f"the features of {count(len(self.rows_), 'training row')}{labels}"]

    def _prepare(self) -> None:
        if hasattr(self, "rows_"):
            self._neighbours = Neighbours(self.rows_)

    def measure(self, batch: Batch) -> Array:
        if len(batch) == 0:
            return np.zeros(0)
        parts = pieces(len(batch), 16 * PIECE_CELLS // (self.rows_.shape[1] + self.k_**2))
        return np.concatenate([self._of(take(batch.features, piece)) for piece in parts])

    def _of(self, features: TableLike) -> Any:
        queries = self.encoder_.transform(features)
        found = self._neighbours.find(queries, self.k_, measure=self.labels_ is None)
        if self.labels_ is None:
            return found.sum(axis=1)
        labels = self.labels_[found]
        if self.kind == "residual":
            return labels.mean(axis=1)
        if labels.dtype.kind == "f":  # The difference makes it exactly zero for equal labels.
            return (labels - labels[:, :1]).std(axis=1).reshape(len(labels), -1).mean(axis=1)
        # The spread of one-hot classes: the root of the share of pairs that disagree.
        return np.sqrt((labels[:, :, None] != labels[:, None, :]).mean(axis=(1, 2)))


class ModelDifficulty(ScaledDifficulty, kind="model_difficulty"):
    """A second model that predicts the size of the first one's error.

    Parameters
    ----------
    estimator : estimator, optional
        An unfitted regressor, by default a random forest. It learns held-out errors from the
        encoded features and the prediction; a Pipeline gets the input's own columns instead.
        One that is already fitted is used as it is, on the input's columns.
    beta, scale
        As for `Difficulty`.

    Examples
    --------
    >>> predictor = mc.ConformalRegressor(mc.Column("h"), difficulty=mc.ModelDifficulty())
    >>> predictor.calibrate(X_cal, y_cal).predict_interval(X_test).shape
    (1000, 2)
    """

    reads_model = reads_features = True

    def __init__(
        self, estimator: Estimator = None, beta: float | None = None, scale: Scale = True
    ) -> None:
        self.estimator = estimator
        self.beta = beta
        self.scale = scale

    @property
    def needs_labels(self) -> bool:  # type: ignore[override]
        """Whether the error model is still to be fitted."""
        return self.estimator is None or not is_fitted(self.estimator)

    def named_columns(self) -> Sequence[ColumnName] | None:
        return None if isinstance(self.estimator, Pipeline) or not self.needs_labels else ()

    def summaries(self) -> Sequence[Summary]:
        context = getattr(self, "context_", None)
        return () if context is None else context.summaries()

    def learn(self, training: Training) -> None:
        errors = training.errors()
        self.unit_ = unit_of(errors)
        targets = unitless(errors, self.unit_)
        self.context_ = None if isinstance(self.estimator, Pipeline) else Context().fit(training)
        X = self.context_.of(training.batch) if self.context_ else training.batch.table.data()
        if self.estimator is None:
            self.model_ = fit_forest(X, targets, training.seed, min_samples_leaf=10)
            return
        with as_conformal_error("Fitting the error model"):
            fitted = clone(self.estimator).fit(X, targets)
        self.model_ = EstimatorModel.bound(fitted, X)

    def measure(self, batch: Batch) -> Array:
        if not hasattr(self, "model_"):
            self.context_, self.unit_ = None, 1.0
            self.model_ = EstimatorModel.bound(self.estimator, batch.table.data())
        if len(batch) == 0:
            return np.zeros(0)
        if (context := self.context_) is None:
            return Batch(batch.table, self.model_).output * self.unit_
        found = in_pieces(batch, lambda piece: array_batch(context.of(piece), self.model_).output)
        return found * self.unit_

    def describe(self) -> str:
        name = "" if self.estimator is None else type(self.estimator).__name__
        return f"ModelDifficulty({name})"


DIFFICULTIES: dict[str, type[ScaledDifficulty]] = {
    "knn": KNNDifficulty,
    "variance": VarianceDifficulty,
    "model": ModelDifficulty,
}


def as_signal(spec: object, slot: str = "difficulty") -> Signal:
    """An unfitted numeric signal from a name, a signal, a callable or an object with ``apply``."""
    if is_function(spec):
        return Function(spec)
    named = isinstance(spec, str)
    signal = DIFFICULTIES[spec]() if named and spec in DIFFICULTIES else spec
    if isinstance(signal, Signal) and slot in signal.slots:
        return fresh(signal)
    hint = suggestion(spec, DIFFICULTIES) + " " if named and slot == "difficulty" else ""
    raise ConformalError(
        f"{name_of(spec)} cannot serve as {slot}. {hint}For an input column, use Column(name)."
    )
