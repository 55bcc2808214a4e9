"""Where the signed scores of each category are heading, judged from the latest known ones.

A tracker has a few memories. Each is a table of running means of the score and of its distance
from the tracked centre: overall, by the size of the prediction, or by the row's place in a season.
Two ridge regressions with forgetting turn the memories into a centre and a spread.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, Codes

STEADY, LIVE = "steady", "live"
# Each memory's period in rows (if negative, its bins of the prediction), and a cell's length.
_SLOW = [(1, 500), (1, 40), (-16, 40), (-16, 12)]
# Only a stream knows where a row stands in time. A saved state answers for days on end.
_MEMORIES = {
    STEADY: _SLOW,
    LIVE: [*_SLOW[:3], (-16, 6), (1, 2), (7, 10), (24, 1.4), (24, 10), (48, 4), (168, 3)],
}
_MOST_KEPT = 0.05
_JITTER, _GOLDEN = 0.02, 0.6180339887


@dataclass(eq=False, repr=False)
class Tracker(Part, kind="tracker"):
    """Arrays by category. The last entry is where a new category starts.

    Parameters
    ----------
    memories : ndarray of shape (n_memories, 2)
        Each one's period and length.
    cells : ndarray of shape (n_categories + 1, n_cells, 3)
        Each cell's rows, mean score and mean distance.
    sums, weights : ndarray
        The normal equations of the centre and of the spread, and their solutions.
    state : ndarray of shape (n_categories + 1, 6)
        The rows asked and learnt, the predictions' mean and variance, the latest surprise, and
        the distance that few scores exceed.
    stretch, middle : ndarray of shape (n_categories + 1,)
        The logarithm of the factor that keeps coverage at its level, and the score that it fixes.
    widening : ndarray of shape (n_categories + 1,)
        A further stretch, which this very state needs in order to cover the latest rows.
    allowance : float, default=0
        Another, for a state that is served unchanged and grows stale.
    """

    memories: Array
    cells: Array
    sums: Array
    weights: Array
    state: Array
    stretch: Array
    middle: Array
    widening: Array
    allowance: float = 0.0

    @classmethod
    def start(cls, name: str, scores: Array, codes: Array, n_categories: int) -> Self:
        """One that expects each category's scores to stay as they are."""
        memories, n = np.array(_MEMORIES[name], np.float64), n_categories + 1
        sizes = np.bincount(codes, minlength=n)
        by_category = pd.Series(scores).groupby(codes)
        low, high = (by_category.transform("quantile", p, "nearest") for p in (0.02, 0.98))
        scores = np.clip(scores, low.to_numpy(), high.to_numpy())
        center = np.bincount(codes, scores, n) / (sizes + 1)
        spread = np.bincount(codes, np.abs(scores - center[codes]), n) / np.maximum(sizes, 1)
        spread[spread == 0] = spread.max() or 1.0
        cells = np.zeros((n, int(np.abs(memories[:, 0]).sum()), 3))
        cells[:, :2] = np.column_stack([np.minimum(sizes, 100), center, spread])[:, None]
        weights, k = np.zeros((n, 2, len(memories))), len(memories)
        weights[..., :2] = 0.5
        state = np.zeros((n, 6))
        state[:, -1] = np.where(sizes > 1, 4 * spread, 0)
        return cls(memories, cells, np.zeros((n, 2, k, k + 1)), weights, state, *np.zeros((3, n)))

    def standardized(self, scores: Array, codes: Array) -> Array:
        """The scores that it started from, in its units."""
        _, center, spread = self.cells[codes, 0].T
        return _untied((scores - center) / spread, np.arange(len(scores)))

    def resized(self, n_categories: int) -> Self:
        """A copy with room for so many categories."""
        entries = np.minimum(np.arange(n_categories + 1), len(self.state) - 1)
        arrays = {
            k: v[entries] for k, v in vars(self).items() if k not in ("memories", "allowance")
        }
        return replace(self, **arrays)

    def notes(self, rows: int) -> Array:
        """Room for what `follow` must remember of rows until their scores are known."""
        return np.zeros((rows, 2, len(self.memories) + 2))

    def follow(
        self, codes: Array, predictions: Array, scores: Array, notes: Array, first: int, delay: int
    ) -> tuple[Array, Array, Array]:
        """Give the centre and spread of the rows from ``first`` on, learning each ``delay`` later.

        Also gives their standardized scores, with bursts damped. The earlier rows have their
        ``notes`` already. With a ``delay`` of 0 nothing changes.
        """
        from mlflow_conformal.ranking.kernels import track

        rows = np.array(codes, np.int64) % len(self.state), np.array([predictions, scores, scores])
        track(
            self.memories,
            self.cells,
            self.sums,
            self.weights,
            self.state,
            *rows,
            notes,
            first,
            delay,
        )
        return (
            notes[first:, 0, -2],
            notes[first:, 1, -2],
            _untied(rows[1][2, first:], notes[first:, 0, -1]),
        )

    def expected(self, codes: Codes, predictions: Array) -> tuple[Array, Array]:
        """The centre and spread of rows, as things stand."""
        codes = np.broadcast_to(codes, len(predictions))
        notes = self.notes(len(predictions))
        center, spread, _ = self.follow(codes, predictions, predictions, notes, 0, 0)
        # A stream stretches or shrinks to make up for its past. A saved state would never stop.
        stretch = (
            np.clip(self.stretch[codes], 0, _MOST_KEPT) + self.widening[codes] + self.allowance
        )
        return stretched(center, spread, self.middle[codes], stretch)


def _untied(scores: Array, turns: Array) -> Array:
    """Spread scores out a little, since no stretch can widen a point."""
    return np.asarray(scores + _JITTER * (turns * _GOLDEN % 1 - 0.5))


def stretched(center: Array, spread: Array, middle: Array, stretch: Array) -> tuple[Array, Array]:
    """Widen distributions by the factor ``exp(stretch)``, about the score ``middle``."""
    return center - spread * middle * np.expm1(stretch), spread * np.exp(stretch)
