"""A table of scores that grows, and optionally forgets, one row at a time."""

import copy
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from math import inf
from typing import Self

from mlflow_conformal.core.arrays import Array


class Window:
    """Sorted scores by category, of the latest ``size`` rows or of all."""

    def __init__(self, scores: Array, codes: Array, size: int | None = None) -> None:
        kept = slice(-size if size else 0, None)
        self._size = size
        self._arrivals = deque(zip(scores[kept].tolist(), codes[kept].tolist(), strict=True))
        self._sorted: defaultdict[int, list[float]] = defaultdict(list)
        for score, code in self._arrivals:
            self._sorted[code].append(score)
        for run in self._sorted.values():
            run.sort()

    def copy(self) -> Self:
        """A window that goes its own way from here."""
        other = copy.copy(self)
        other._arrivals = self._arrivals.copy()
        other._sorted = defaultdict(list, {code: run.copy() for code, run in self._sorted.items()})
        return other

    def scores(self, code: int) -> list[float]:
        """A category's scores, in ascending order."""
        return self._sorted[code]

    def tally(self, score: float, code: int) -> tuple[int, int, int]:
        """The scores of the category that are below ``score``, that equal it, and in all."""
        run = self._sorted[code]
        below = bisect_left(run, score)
        return below, bisect_right(run, score, below) - below, len(run)

    def at(self, rank: int, code: int) -> float:
        """The score of a rank, from 1, with −∞ before the first and +∞ after the last."""
        run = self._sorted[code]
        return -inf if rank < 1 else inf if rank > len(run) else run[rank - 1]

    def append(self, score: float, code: int) -> None:
        """Add a row, and drop the oldest if the window is full."""
        insort(self._sorted[code], score)
        if self._size:
            self._arrivals.append((score, code))
            if len(self._arrivals) > self._size:
                score, code = self._arrivals.popleft()
                del self._sorted[code][bisect_left(self._sorted[code], score)]
