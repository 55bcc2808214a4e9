"""Ridge regression on random Fourier features (Rahimi and Recht 2007), which store no rows.

Each round stretches the directions in which the last fit was steep, as recursive feature machines
do (Radhakrishnan, Beaglehole, Pandit and Belkin 2024).
"""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Self

import numpy as np

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.threads import pieces, spaced
from mlflow_conformal.core.types import Array

_WAVES = (200, 200, 200, 800)
_MOST_DIRECTIONS, _PIECE_ROWS, _CACHED_ROWS = 96, 2_000, 64
_PENALTIES = np.logspace(-8, 2, 21)
# Features are squashed from about this many standard deviations on.
_SOFT = 3.0


@dataclass(eq=False, repr=False)
class Inputs(Part, kind="fourier_inputs"):
    """Features in their known range, standardized; or if they are many, their main components."""

    low: Array
    high: Array
    center: Array
    factor: Array
    components: Array | None = None

    @classmethod
    def fit(cls, X: Array, seed: int) -> Self:
        """Learn the ranges and the components."""
        from sklearn.utils.extmath import randomized_svd

        some = X[spaced(len(X), _PIECE_ROWS)] if X.shape[1] > _MOST_DIRECTIONS else X
        spread = some.std(axis=0, dtype=float)
        factor = np.divide(1 / _SOFT, spread, where=spread > 1e-9, out=np.zeros(len(spread)))
        whole = cls(X.min(axis=0), X.max(axis=0), X.mean(axis=0, dtype=float), factor)
        if X.shape[1] <= _MOST_DIRECTIONS:
            return whole
        Z = whole.of(some)
        components = randomized_svd(Z, _MOST_DIRECTIONS, n_iter=2, random_state=seed)[2].T
        return replace(whole, components=components / ((Z @ components).std() or 1.0))

    def of(self, X: Array) -> Array:
        """A float64 matrix."""
        Z = _SOFT * np.arcsinh((np.clip(X, self.low, self.high) - self.center) * self.factor)
        return np.asarray(Z if self.components is None else Z @ self.components)


@dataclass(eq=False, repr=False)
class Fourier(Part, kind="fourier"):
    """A linear function plus waves, for each of several targets."""

    inputs: Inputs
    frequencies: Array
    phases: Array
    weights: Array
    means: Array

    def _prepare(self) -> None:
        import_module("mlflow_conformal.learners.waves")  # So that no request waits for Numba.

    @classmethod
    def fit(cls, X: Array, Y: Array, seed: int) -> tuple[Self, Array]:
        """Learn the columns of ``Y``. Also gives each row's leave-one-out prediction."""
        rng = np.random.default_rng(seed)
        inputs = Inputs.fit(X, seed)
        means = Y.mean(axis=0)
        Z = np.concatenate([inputs.of(X[rows]) for rows in pieces(len(X), _PIECE_ROWS)])
        stretch, fits = np.eye(Z.shape[1]), []
        for waves in np.minimum(_WAVES, len(X)):
            stretch /= np.sqrt((Z @ stretch).var(axis=0).sum()) or 1.0
            lengths = rng.lognormal(-0.2, 0.6, waves)
            frequencies = stretch @ rng.normal(size=(len(stretch), waves)) * lengths
            phases = rng.uniform(0, 2 * np.pi, waves)
            angles = (Z @ frequencies + phases).astype(np.float32)
            weights, errors = _ridge(_design(Z, np.cos(angles)), Y - means)
            sizes = np.abs(errors).mean(axis=0) + 1e-12
            fits.append(
                (np.log(sizes).sum(), cls(inputs, frequencies, phases, weights, means), errors)
            )
            if len(fits) < len(_WAVES):
                stretch = _stretch(angles, frequencies, weights[:-1] / sizes)
        _, best, errors = min(fits, key=lambda fit: fit[0])
        return best, Y - errors

    def predict(self, X: Array) -> Array:
        """Of shape ``(n, targets)``."""
        from mlflow_conformal.learners.waves import cos

        Z = self.inputs.of(X)
        parts = (Z[rows] for rows in pieces(len(Z), _CACHED_ROWS))
        designs = (_design(one, cos(one @ self.frequencies + self.phases)) for one in parts)
        return np.asarray(np.concatenate([one @ self.weights for one in designs]) + self.means)


def _design(Z: Array, cosines: Array) -> Array:
    waves = cosines * (2 / cosines.shape[1]) ** 0.5
    return np.column_stack([waves, Z / np.sqrt(Z.shape[1]), np.ones(len(Z))])


def _ridge(design: Array, Y: Array) -> tuple[Array, Array]:
    """Weights and leave-one-out errors, under each target's best penalty.

    scikit-learn's RidgeCV takes several times as long, and judges by squared errors.
    """
    powers, basis = np.linalg.eigh(design.T @ design)
    rotated = design @ basis
    shrink = 1 / (np.maximum(powers, 0)[:, None] + powers.mean() * _PENALTIES)
    freedom = np.maximum(1 - rotated**2 @ shrink, 1e-6)
    weights, errors = [], []
    for y, moments in zip(Y.T, Y.T @ rotated, strict=True):
        missed = (y[:, None] - rotated @ (moments[:, None] * shrink)) / freedom
        best = np.abs(missed).mean(axis=0).argmin()
        weights.append(basis @ (moments * shrink[:, best]))
        errors.append(missed[:, best].copy())
    return np.column_stack(weights), np.column_stack(errors)


def _stretch(angles: Array, frequencies: Array, weights: Array) -> Array:
    """A root of the fit's mean outer product of gradients; with few rows, mostly its diagonal."""
    (rows, waves), width = angles.shape, len(frequencies)
    slopes = np.column_stack([-np.sin(angles) * np.sqrt(2 / waves), np.ones((rows, width))])
    directions = np.column_stack([frequencies, np.eye(width) / np.sqrt(width)])
    outer = directions @ (slopes.T @ slopes * (weights @ weights.T)) @ directions.T
    trust = rows / (rows + 5 * width**2)
    powers, basis = np.linalg.eigh(trust * outer + (1 - trust) * np.diag(outer.diagonal()))
    return np.asarray(basis * np.maximum(powers, 0) ** 0.35 @ basis.T)
