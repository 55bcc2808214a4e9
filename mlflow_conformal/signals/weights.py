"""Weights that correct for a shift in the features (Tibshirani et al. 2019)."""

from typing import Any

import numpy as np
from sklearn.base import clone

from mlflow_conformal.core.assumptions import Assumption
from mlflow_conformal.core.checks import as_finite_vector, generator, refuse_rows
from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.core.parts import State
from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.encoding import Encoder
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.training import array_batch
from mlflow_conformal.signals.base import Signal

_MOST_ROWS = 20_000
_MOST_ODDS = 1e6
_MOST_TO_MULTIPLY = 8
_NOTHING = 1e-150  # Stands for a weight of zero, so that no share is 0/0.


class Weights(Signal, kind="weights"):
    """The values of another signal, taken for a density ratio."""

    def __init__(self, ratio: Signal) -> None:
        self.ratio = ratio

    def source(self) -> Signal:
        return self.ratio

    def fit_unlabelled(self, measured: Array) -> None:
        if self.transform(measured).max() <= _NOTHING:
            raise ConformalError(f"The weight {self.describe()} is 0 in every calibration row.")

    def transform(self, measured: Array) -> Array:
        name = f"The weight {self.describe()}"
        values = as_finite_vector(measured, name, len(measured))
        refuse_rows(values < 0, f"{name} is negative", "A density ratio is at least 0.")
        return np.asarray(np.maximum(values, _NOTHING))

    def describe(self) -> str:
        return self.ratio.describe()

    def assumptions(self) -> list[Assumption]:
        detail = "The weights are the target population's density over the calibration rows'."
        return [
            Assumption("true weights", "assumed" if self.ratio.approximate else "declared", detail)
        ]


class DensityRatio(Signal, kind="density_ratio"):
    """How much likelier a row is in the target population than among the calibration rows.

    A classifier learns to tell the two apart, from features alone. The weights are estimates, so
    the guarantee is approximate. The saved model keeps the classifier, not the target rows.

    Parameters
    ----------
    target : table of shape (n_target, n_features)
        Unlabelled rows from where the model will be used.
    estimator : estimator, optional
        An unfitted classifier with ``predict_proba``; by default logistic regression on the
        features and their squares and products, which notices changes of spread too.
        One of your own learns on a third of the calibration rows, which then give no scores.

    Examples
    --------
    >>> shifted = mc.ConformalRegressor(mc.Column("h"), weights=mc.DensityRatio({"h": h[h > 14]}))
    >>> shifted.calibrate(X_cal, y_cal).effective_sample_size < 1000
    True
    """

    slots = ("weights",)
    reads_features = needs_features = approximate = True

    def __init__(self, target: Any, estimator: Estimator = None) -> None:
        self.target = target
        self.estimator = estimator

    @property
    def needs_own_rows(self) -> bool:  # type: ignore[override]
        """The user's classifier might memorise the rows that it is to weigh."""
        return self.estimator is not None

    def _state(self) -> State:
        return super()._state() | {"target": None}

    def learn_features(self, source: Batch, seed: int) -> None:
        if self.target is None:
            raise ConformalError("A saved DensityRatio has no target rows. Give it new ones.")
        target = Batch(source.table.schema.read(self.target), source.model)
        if len(target) < 2:
            raise ConformalError("DensityRatio needs at least two target rows, and better 100.")
        rng = generator(seed, "density ratio")
        samples = [one.take(rng.permutation(len(one))[:_MOST_ROWS]) for one in (source, target)]
        self.encoder_ = Encoder().fit(samples[0].features)
        X = np.vstack([self.encoder_.transform(sample.features) for sample in samples])
        y = np.repeat([0, 1], [len(sample) for sample in samples])
        estimator = _quadratic_logit(X.shape[1]) if self.estimator is None else self.estimator
        with as_conformal_error("Fitting the density ratio"):
            fitted = clone(estimator).fit(X.astype(float), y)
        self.model_ = EstimatorModel.bound(fitted, X, np.arange(2))
        self.target = None

    def measure(self, batch: Batch) -> Array:
        if len(batch) == 0:
            return np.zeros(0)
        X = self.encoder_.transform(batch.features).astype(float)
        p = np.maximum(array_batch(X, self.model_).output, 1 / _MOST_ODDS)
        return np.asarray(p[:, 1] / p[:, 0])

    def describe(self) -> str:
        return "DensityRatio"


def _quadratic_logit(width: int) -> Estimator:
    """The log ratio of two normal densities is quadratic. Of many features, only squares count."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import FeatureUnion, make_pipeline
    from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, StandardScaler

    squares = FeatureUnion([("linear", "passthrough"), ("square", FunctionTransformer(np.square))])
    terms = PolynomialFeatures(include_bias=False) if width <= _MOST_TO_MULTIPLY else squares
    # The weights are learnt on the rows that they weigh, so the penalty must stop memorising.
    penalties = {"C": [1e-3, 1e-2, 1e-1, 1]}
    logit = GridSearchCV(LogisticRegression(max_iter=1000), penalties, scoring="neg_log_loss", cv=2)
    return make_pipeline(StandardScaler(), terms, StandardScaler(), logit)
