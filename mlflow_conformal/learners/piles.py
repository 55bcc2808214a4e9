"""The probability of a target's least and greatest value, where many rows share those."""

from typing import Self

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array
from mlflow_conformal.learners.boosting import Boosted, Growth, Loss
from mlflow_conformal.ranking.curves import KNOT_SCORES, Curves

_GROWTH = Growth(3, 15, 0.06, 200)
_LEVELS = ndtr(KNOT_SCORES)
# A pile takes a knot once it reaches half-way there from the knot before.
_HALF_WAY = ndtr((KNOT_SCORES + np.append(-4.0, KNOT_SCORES[:-1])) / 2)


class Piles(Part, kind="piles"):
    """Boosted trees for the log-odds of each of the two."""

    def fit(self, X: Array, piled: Array, seed: int) -> tuple[Self, Array]:
        """Learn from flags of shape ``(n, 2)``. Also gives what `predict` does, held out."""
        shares = np.clip(piled.mean(axis=0), 1e-9, 1 - 1e-9)
        curvature = np.sqrt(shares * (1 - shares)) / 2 + 1e-3
        loss = Loss(
            lambda odds: (np.logaddexp(0, odds) - piled * odds).sum(axis=1),
            lambda odds: (piled - expit(odds)) / curvature,
        )
        self.usual_ = logit(shares)
        self.trees_, odds = Boosted.fit(X, np.tile(self.usual_, (len(X), 1)), loss, _GROWTH, seed)
        return self, expit(odds)

    def predict(self, X: Array) -> Array:
        """Both probabilities of each row."""
        return np.asarray(expit(self.usual_ + self.trees_.predict(X)))


def with_piles(between: Array, piles: Array) -> Array:
    """The knots and the spread of all targets, from those of the targets ``between`` the piles.

    Knots on a pile are infinite.
    """
    low, high, spread = piles[:, :1], piles[:, 1:], between[:, -1]
    levels = np.clip((_LEVELS - low) / np.maximum(1 - low - high, 1e-9), *_LEVELS[[0, -1]])
    knots = Curves.through(between[:, :-1], spread).target(ndtri(levels))
    knots = np.where(low > _HALF_WAY, -np.inf, np.where(high > _HALF_WAY[::-1], np.inf, knots))
    return np.column_stack([knots, spread])
