"""Quantiles of the target around a centre: boosted trees for their spread, then for their shape."""

from typing import Self

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import ndtr

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array
from mlflow_conformal.learners.boosting import Boosted, Growth, Loss
from mlflow_conformal.learners.piles import Piles, with_piles
from mlflow_conformal.models.training import unit_of
from mlflow_conformal.ranking.curves import KNOT_SCORES

# The outermost knots are too rare to learn, and continue the others.
_SCORES = KNOT_SCORES[1:-1]
_LEVELS, _DENSITIES = ndtr(_SCORES), np.exp(-(_SCORES**2) / 2) / np.sqrt(2 * np.pi)
_NOISES = np.sqrt(_LEVELS * (1 - _LEVELS))
_SPREAD, _SHAPE = Growth(4, 15, 0.06, 200), Growth(3, 30, 0.06, 80, patience=10)
_BLUR, _FEWEST_BETWEEN = 0.2, 10


class Shape(Part, kind="shape"):
    """Learns from features, the centre, and ``doubts``: columns that grow with the uncertainty."""

    def fit(
        self, X: Array, center: Array, doubts: Array, y: Array, piled: Array, seed: int
    ) -> tuple[Self, Array]:
        """Learn targets, of which some are ``piled`` on the least or the greatest value.

        Also gives what `predict` does, held out.
        """
        X = np.column_stack([X, _blurred(center, doubts, np.abs(y - center), seed)])
        between = ~piled.any(axis=1)
        found = np.empty((len(y), len(KNOT_SCORES) + 1))
        self.piles_ = None
        if between.all() or between.sum() < _FEWEST_BETWEEN:
            return self, self._fit_between(X, center, y, seed)
        found[between] = self._fit_between(X[between], center[between], y[between], seed)
        found[~between] = self._between(X[~between], center[~between])
        self.piles_, piles = Piles().fit(X, piled, seed)
        return self, with_piles(found, piles)

    def predict(self, X: Array, center: Array, doubts: Array) -> Array:
        """Each row's targets at ``KNOT_SCORES``, followed by its spread."""
        X = np.column_stack([X, center, doubts])
        found = self._between(X, center)
        return found if self.piles_ is None else with_piles(found, self.piles_.predict(X))

    def _fit_between(self, X: Array, center: Array, y: Array, seed: int) -> Array:
        self.unit_, errors = unit_of(y - center), (y - center)[:, None]
        sizes = np.abs(errors) / self.unit_ + 0.02
        laplace = Loss(
            lambda log: (log + sizes * np.exp(-log))[:, 0],
            lambda log: np.minimum(sizes * np.exp(-log) - 1, 4),
        )
        self.spread_, logs = Boosted.fit(X, np.zeros_like(sizes), laplace, _SPREAD, seed)
        errors = errors / (self.unit_ * np.exp(logs))
        self.usual_ = np.quantile(errors, _LEVELS)
        # In these units, a step is about Newton's at every level.
        self.strides_ = (np.gradient(self.usual_, _SCORES) + 0.3) * _NOISES / _DENSITIES

        def pinball(moves: Array) -> Array:
            missed = errors - self._quantiles(moves)
            return np.asarray(missed * (_LEVELS - (missed < 0)) @ (1 / _DENSITIES))

        loss = Loss(pinball, lambda moves: (_LEVELS - (errors < self._quantiles(moves))) / _NOISES)
        self.shape_, moves = Boosted.fit(X, np.zeros((len(y), len(_LEVELS))), loss, _SHAPE, seed)
        return self._knots(center, logs, moves)

    def _between(self, X: Array, center: Array) -> Array:
        return self._knots(center, self.spread_.predict(X), self.shape_.predict(X))

    def _quantiles(self, moves: Array) -> Array:
        return np.asarray(self.usual_ + moves * self.strides_)

    def _knots(self, center: Array, logs: Array, moves: Array) -> Array:
        spread, inner = self.unit_ * np.exp(logs), np.sort(self._quantiles(moves))
        outer = inner[:, [0, -1]] + 1.5 * (inner[:, [0, -1]] - inner[:, [2, -3]])
        knots = np.column_stack([outer[:, 0], inner, outer[:, 1]])
        return np.column_stack([center[:, None] + spread * knots, spread])


def _blurred(center: Array, doubts: Array, sizes: Array, seed: int) -> Array:
    """The centre and the doubts, with a little noise.

    Among rows with equal features, a held-out prediction is lowest where the row's own target is
    highest. Trees would learn to read the target from it.
    """
    noise = _BLUR * np.random.default_rng(seed).normal(size=(len(center), 1 + doubts.shape[1]))
    order, local = np.argsort(center), np.empty(len(center))
    local[order] = uniform_filter1d(sizes[order], max(len(center) // 10, 30))
    blurred = doubts + noise[:, 1:] * np.hypot(doubts, 0.3 * local[:, None])
    return np.column_stack([center + noise[:, 0] * local, blurred])
