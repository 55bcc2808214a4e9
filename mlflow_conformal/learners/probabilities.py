"""Class probabilities: a stack of the model's, a smooth fit's and boosted trees'."""

from typing import Self

import numpy as np
from scipy.special import log_softmax, softmax

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.progress import step
from mlflow_conformal.core.types import Array
from mlflow_conformal.learners.boosting import Boosted, Growth, Loss
from mlflow_conformal.learners.fourier import Fourier

# Every leaf holds a number for each class, so past this many the trees are left out.
_MOST_CLASSES = 32
_GROWTH = Growth(6, 5, 0.12, 100, patience=8)
_MODEL_FLOOR, _OWN_FLOOR = 1e-3, 2e-2


class Probabilities(Part, kind="probabilities_stack"):
    """A multinomial regression on the opinions, with one weight for all classes, and offsets."""

    def fit(self, X: Array, p: Array, y: Array, seed: int) -> tuple[Self, Array]:
        """Learn from held-out probabilities ``p``. Also gives what `predict` does, held out."""
        step("fitting smooth functions")
        truth = (y[:, None] == np.arange(p.shape[1])).astype(float)
        self.smooth_, smooth = Fourier.fit(X, truth, seed)
        self.trees_, opinions = None, [smooth]
        if p.shape[1] <= _MOST_CLASSES:
            step("boosting trees")
            brier = Loss(
                lambda found: ((truth - found) ** 2).sum(axis=1), lambda found: truth - found
            )
            self.trees_, boosted = Boosted.fit(X, smooth, brier, _GROWTH, seed)
            opinions.append(boosted)
        terms = _terms(p, opinions)
        self.weights_, self.offsets_ = _regression(terms, truth)
        return self, self._pooled(terms)

    def predict(self, X: Array, p: Array) -> Array:
        """Of the shape of ``p``."""
        smooth = self.smooth_.predict(X)
        boosted = [] if self.trees_ is None else [smooth + self.trees_.predict(X)]
        return self._pooled(_terms(p, [smooth, *boosted]))

    def _pooled(self, terms: Array) -> Array:
        return np.asarray(softmax(terms @ self.weights_ + self.offsets_, axis=1))


def _terms(p: Array, opinions: list[Array]) -> Array:
    """Of shape ``(n, classes, terms)``. The first alone gives back the model's probabilities."""
    own = [np.log(np.maximum(one, 0) + _OWN_FLOOR) for one in opinions]
    return np.stack([np.log(np.maximum(p, 0) + _MODEL_FLOOR / p.shape[1]), p, *opinions, *own], -1)


def _regression(terms: Array, truth: Array) -> tuple[Array, Array]:
    """The likeliest weights and offsets, under a prior that trusts the model."""
    from scipy.optimize import minimize

    n = terms.shape[-1]
    prior = np.zeros(n + truth.shape[1])
    prior[0] = 1
    firmness = np.where(np.arange(len(prior)) < n, 1.0, 10.0)

    def cost(found: Array) -> tuple[float, Array]:
        logs = log_softmax(terms @ found[:n] + found[n:], axis=1)
        errors, pull = np.exp(logs) - truth, firmness * (found - prior)
        slope = np.append(errors.ravel() @ terms.reshape(-1, n), errors.sum(axis=0)) + pull
        return pull @ (found - prior) / 2 - np.vdot(logs, truth), slope

    best = minimize(cost, prior, jac=True, method="L-BFGS-B", options={"maxiter": 60}).x
    return best[:n], best[n:]
