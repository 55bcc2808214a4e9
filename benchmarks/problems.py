"""Synthetic rows, and models that cost nothing, so that only the conformal work is timed."""

from functools import cache
from typing import Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.ensemble import RandomForestRegressor

Rows = tuple[np.ndarray, np.ndarray]
# Peers pick another rank where ε(q + 1) is a whole number, which this size avoids.
N = 10_000


class Given(RegressorMixin, BaseEstimator):
    """Predicts one of the columns."""

    def __init__(self, column: int = 0) -> None:
        self.column = column

    def fit(self, X: Any = None, y: Any = None) -> Self:
        self.fitted_ = True
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X[:, self.column]


class GivenProbabilities(ClassifierMixin, BaseEstimator):
    """Takes the columns for probabilities."""

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        self.classes_, self.n_features_in_ = np.arange(X.shape[1]), X.shape[1]
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return X

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X.argmax(axis=1)


def forecasts(n: int, seed: int) -> Rows:
    """One column of predictions, and targets around it."""
    rng = np.random.default_rng(seed)
    h = rng.normal(20, 1, n)
    return h[:, None], h + rng.normal(size=n)


def probabilities(n: int, seed: int, classes: int = 10) -> Rows:
    """Class probabilities, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    p = softmax(2 * rng.normal(size=(n, classes)), axis=1)
    return p, np.minimum((p.cumsum(axis=1) < rng.random((n, 1))).sum(axis=1), classes - 1)


def features(n: int, seed: int, width: int = 8) -> Rows:
    """Friedman's first problem, with noise that grows with one feature."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n, width))
    y = (
        10 * np.sin(np.pi * X[:, 0] * X[:, 1])
        + 20 * (X[:, 2] - 0.5) ** 2
        + 10 * X[:, 3]
        + 5 * X[:, 4]
    )
    return X, y + (0.2 + 2 * X[:, 5]) * rng.normal(size=n)


@cache
def forest(width: int = 8, rows: int = 4000) -> RandomForestRegressor:
    """500 trees of full depth."""
    model = RandomForestRegressor(500, max_features=min(width, 16), n_jobs=-1, random_state=0)
    return model.fit(*features(rows, 0, width))
