"""The middle of the target: a stack (Wolpert 1992) of the model and learners that err otherwise."""

from typing import Self

import numpy as np

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.progress import step
from mlflow_conformal.core.types import Array
from mlflow_conformal.learners.boosting import Boosted, Growth, Loss
from mlflow_conformal.learners.fourier import Fourier
from mlflow_conformal.learners.warps import Warp

# The first opinions: the model's, a constant, and the smooth fit under each warp.
_MODEL, _CONSTANT, _SMOOTH = 0, 1, 2
_DEEP, _SHALLOW = Growth(8, 3, 0.08, 250), Growth(4, 4, 0.15, 200)
_ON_SMOOTH, _ON_MODEL = Growth(7, 4, 0.1, 120), Growth(4, 4, 0.1, 60)


class Center(Part, kind="center"):
    """Weighs the model, smooth fits, and boosted trees that start from those or from nothing.

    Targets come with their median at 0. ``boosters_`` holds each one's start, warp and trees.
    """

    def fit(self, X: Array, h: Array, y: Array, seed: int) -> tuple[Self, Array, Array]:
        """Learn from held-out predictions ``h``. Also gives what `predict` does, held out."""
        step("fitting smooth functions")
        self.warps_ = warps = Warp.family(y)
        self.reach_ = float((y - h).min()), float((y - h).max())
        self.smooth_, smooth = Fourier.fit(X, np.column_stack([one.of(y) for one in warps]), seed)
        opinions = self._first_opinions(h, smooth)
        pilot = np.column_stack(opinions) @ _weights(np.column_stack(opinions), y)
        even = int(np.argmin([warp.cost(y, pilot) for warp in warps]))
        closest = int(np.argmin([np.abs(y - one).mean() for one in opinions[_SMOOTH:]]))
        plan = [
            (_CONSTANT, even, _DEEP),
            (_CONSTANT, int(even == 0), _SHALLOW),
            (_SMOOTH + closest, closest, _ON_SMOOTH),
            (_MODEL, even, _ON_MODEL),
        ]
        first, boosters = len(opinions), []
        for number, (start, scale, growth) in enumerate(plan, 1):
            step(f"boosting trees, {number} of {len(plan)}")
            warp = warps[scale]
            loss = _huber(warp.of(y), 4 * np.abs(warp.of(y) - warp.of(pilot)).mean())
            trees, found = Boosted.fit(X, warp.of(opinions[start])[:, None], loss, growth, seed)
            boosters.append((start, warp, trees))
            opinions.append(warp.inverse(found[:, 0]))
        weights = _weights(np.column_stack(opinions), y)
        kept = np.flatnonzero((np.arange(len(weights)) < first) | (weights > 0))
        self.boosters_, self.weights_ = [boosters[k - first] for k in kept[first:]], weights[kept]
        return self, *self._pooled(np.column_stack(opinions)[:, kept])

    def predict(self, X: Array, h: Array) -> tuple[Array, Array]:
        """Each row's centre, and how far the opinions lie from it."""
        opinions = self._first_opinions(h, self.smooth_.predict(X))
        for start, warp, trees in self.boosters_:
            opinions.append(warp.inverse(warp.of(opinions[start]) + trees.predict(X)[:, 0]))
        return self._pooled(np.column_stack(opinions))

    def _first_opinions(self, h: Array, smooth: Array) -> list[Array]:
        fits = [warp.inverse(one) for warp, one in zip(self.warps_, smooth.T, strict=True)]
        return [h, np.zeros(len(h)), *fits]

    def _pooled(self, opinions: Array) -> tuple[Array, Array]:
        h, voices = opinions[:, _MODEL], self.weights_ + 0.05
        voices[_CONSTANT] = 0
        # Outside the known targets only the model can follow, so the centre stays within its reach.
        center = h + np.clip(opinions @ self.weights_ - h, *self.reach_)
        return center, np.sqrt((opinions - center[:, None]) ** 2 @ voices)


def _huber(y: Array, limit: float) -> Loss:
    """Squared errors up to ``limit``, and absolute ones beyond."""
    column = y[:, None]
    return Loss(
        lambda found: np.hypot(column - found, limit / 2)[:, 0],
        lambda found: np.clip(column - found, -limit, limit),
    )


def _weights(opinions: Array, y: Array) -> Array:
    """Non-negative weights with nearly the least absolute error, by reweighted least squares."""
    from scipy.optimize import nnls

    trust, ridge = np.ones(len(y)), 1e-9 * np.eye(opinions.shape[1])
    for _ in range(6):
        design, targets = opinions * trust[:, None], y * trust
        design = np.vstack([design, ridge * np.linalg.norm(targets)])  # Opinions may be equal.
        weights: Array = nnls(design, np.pad(targets, (0, len(ridge))), maxiter=1000)[0]
        errors = np.abs(y - opinions @ weights)
        trust = np.maximum(errors, errors.mean() + 1e-12) ** -0.5
    return weights
