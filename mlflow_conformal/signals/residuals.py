"""A band learnt from the model's held-out residuals. It suits any model."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from mlflow_conformal.core.errors import count
from mlflow_conformal.core.parts import Part, changed
from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.training import Training, array_batch, fit_forest, unit_of, unitless
from mlflow_conformal.models.votes import Summary
from mlflow_conformal.signals.context import Context, in_pieces
from mlflow_conformal.signals.quantiles import Band, LeafTable

_MOST_ROWS = 20_000
_FEWEST_TO_SHIFT = 50
_FOLDS = 4


class Shift(Part, kind="shift"):
    """The predictable part of the residuals: a stack of three learners that err differently.

    Ridge and kernel ridge regression fit the residuals. Boosted trees fit the target anew, and
    their disagreement with the model counts. Weights are non-negative and fitted out of fold.
    """

    learners_: list[Estimator]

    def fit(self, context: Array, n_features: int, h: Array, y: Array, training: Training) -> Array:
        """Learn from unitless predictions ``h`` and targets ``y``. Gives the held-out shifts."""
        from scipy.optimize import nnls

        residuals, self.n_features_ = y - h, n_features
        self.range_ = float(residuals.min()), float(residuals.max())
        learners = _learners(len(y), context.shape[1], training.seed)
        held_out = np.zeros((len(y), 3))
        for learnt, held in training.folds(_FOLDS):
            fold = self._fitted(learners, context[learnt], h[learnt], y[learnt])
            held_out[held] = fold._opinions(context[held], h[held])
        self.learners_ = self._fitted(learners, context, h, y).learners_
        self.weights_ = nnls(held_out, residuals)[0]
        return np.asarray(held_out @ self.weights_)

    def _fitted(self, learners: list[Estimator], context: Array, h: Array, y: Array) -> Self:
        *smooth, trees = map(clone, learners)
        fitted = [learner.fit(context, y - h) for learner in smooth]
        return changed(self, learners_=[*fitted, trees.fit(context[:, : self.n_features_], y)])

    def _opinions(self, context: Array, h: Array) -> Array:
        *smooth, trees = self.learners_
        opinions = [learner.predict(context) for learner in smooth]
        opinions.append(trees.predict(context[:, : self.n_features_]) - h)
        # Lines extrapolate wildly.
        return np.asarray(np.clip(np.column_stack(opinions), *self.range_))

    def of(self, context: Array, h: Array) -> Array:
        """The expected residual of each row."""
        return np.asarray((self._opinions(context, h) * self.weights_).sum(axis=1))


def _learners(rows: int, width: int, seed: int) -> list[Any]:
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.kernel_approximation import RBFSampler
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    penalties = np.logspace(-3, 5, 17)
    # Random features (Rahimi and Recht 2007), unlike landmarks, store no rows.
    kernel = RBFSampler(gamma=0.3 / width, n_components=min(300, rows * 3 // 5), random_state=seed)
    trees = HistGradientBoostingRegressor(
        learning_rate=0.08,
        max_iter=150,
        max_leaf_nodes=12,
        min_samples_leaf=10,
        max_features=0.5,
        early_stopping=False,
        random_state=seed,
    )
    linear = make_pipeline(StandardScaler(), RidgeCV(penalties))
    return [linear, make_pipeline(StandardScaler(), kernel, RidgeCV(penalties)), trees]


class ResidualQuantiles(Band, kind="residual_quantiles"):
    """The prediction plus quantiles of the residuals of similar rows, by a forest of our own.

    The saved model holds the residuals, but no features of any row.

    Parameters
    ----------
    coverage : float, default=0.9
        The probability between the two quantiles.
    shift : bool, default=True
        First remove the part of the residuals that can be predicted. The prediction stays the
        model's own, so an interval need not be centred on it, or even hold it.

    Examples
    --------
    >>> predictor = mc.ConformalRegressor(mc.Column("h"), mc.ResidualQuantiles())
    >>> predictor.calibrate(X_cal, y_cal).predict_interval(X_test).shape
    (1000, 2)
    """

    needs_labels = reads_features = True

    def __init__(self, coverage: float = 0.9, shift: bool = True) -> None:
        self.coverage = coverage
        self.shift = shift

    def summaries(self) -> Sequence[Summary]:
        return self.context_.summaries() if hasattr(self, "context_") else ()

    def disclosures(self) -> list[str]:
        return [f"the residuals of {count(len(self.table_.labels_), 'training row')}"]

    def learn(self, training: Training) -> None:
        training = training.sample(_MOST_ROWS)
        self.context_ = Context().fit(training)
        self.origin_ = float(np.median(training.y))
        self.unit_ = unit_of(training.errors())
        context = self.context_.of(training.batch).astype(np.float64)
        h, y = (unitless(v - self.origin_, self.unit_) for v in (training.batch.output, training.y))
        self.shift_, shifts = None, np.zeros(len(y))
        if self.shift and len(y) >= _FEWEST_TO_SHIFT:
            self.shift_ = Shift()
            shifts = self.shift_.fit(context, self.context_.n_features, h, y, training)
        X, rest = _with_shifts(context, h, shifts), unitless(y - h - shifts, 1.0)
        self.forest_ = fit_forest(X, rest, training.seed, min_samples_leaf=max(10, len(y) // 250))
        self.table_ = LeafTable().fit(array_batch(X, self.forest_), rest)

    def measure(self, batch: Batch) -> Array:
        return in_pieces(batch, self._of) if len(batch) else np.zeros((0, 2))

    def _of(self, batch: Batch) -> Array:
        context = self.context_.of(batch).astype(np.float64)
        h = (batch.output - self.origin_) / self.unit_
        shifts = np.zeros(len(h)) if self.shift_ is None else self.shift_.of(context, h)
        rows = array_batch(_with_shifts(context, h, shifts), self.forest_)
        offsets = shifts[:, None] + rows.read(self.table_.summary(self.levels))
        return np.asarray(batch.output[:, None] + offsets * self.unit_)


def _with_shifts(context: Array, h: Array, shifts: Array) -> Array:
    return np.column_stack([context, h + shifts, np.abs(shifts)])
