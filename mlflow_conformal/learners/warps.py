"""Scales on which a skewed or heavy-tailed target is easier to learn."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array


@dataclass(eq=False)
class Warp(Part, kind="warp"):
    """From ``low`` to ``high``: linear within ``width`` of ``origin``, and logarithmic beyond."""

    origin: float
    width: float
    low: float
    high: float

    @classmethod
    def family(cls, y: Array) -> list[Self]:
        """One that is all but straight, one for a long upper tail, and one for two long tails."""
        low, middle, high = np.quantile(y, [0, 0.5, 1]).tolist()
        above, around = (float(np.abs(y - origin).mean()) or 1.0 for origin in (low, middle))
        shapes = (middle, 1e3 * around), (low - 0.3 * above, 1e-3 * above), (middle, around / 2)
        return [cls(origin, width, low, high) for origin, width in shapes]

    def of(self, y: Array) -> Array:
        """Warped targets."""
        return np.asarray(np.arcsinh(self._distance(y)))

    def inverse(self, warped: Array) -> Array:
        """Targets, within the known range."""
        ends = self.of(np.array([self.low, self.high]))
        return np.asarray(self.origin + self.width * np.sinh(np.clip(warped, *ends)))

    def cost(self, y: Array, expected: Array) -> float:
        """The negative log-likelihood of errors that are all of one size on this scale."""
        size = np.abs(self.of(y) - self.of(expected)).mean() * self.width + 1e-300
        return float(np.log(size * np.hypot(1, self._distance(expected))).mean())

    def _distance(self, y: Array) -> Array:
        return np.asarray(
            (np.minimum(np.maximum(y, self.low), self.high) - self.origin) / self.width
        )
