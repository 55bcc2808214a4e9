"""Which earlier rows each row of a stream is ranked among."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from mlflow_conformal.core.types import Array

NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Turns:
    """A run of ``new`` rows. Those that only some of them see ``enter`` and ``leave`` at a turn.

    Attributes
    ----------
    codes
        The categories of all rows in order of arrival, the new ones last.
    changing
        The positions of the rows that enter or leave.
    """

    codes: Array
    new: int
    changing: Array
    enter: Array
    leave: Array

    @classmethod
    def of(
        cls,
        codes: Array,
        new: int,
        waiting: int = 0,
        delay: int = 1,
        window: int | None = None,
        by_category: bool = False,
    ) -> Self:
        """The new rows, and those ``waiting`` before them, enter ``delay`` turns after their own.

        Each pushes out the row that is ``window`` before it, overall or ``by_category``.
        """
        first = len(codes) - new

        def entering(rows: Array) -> Array:
            return np.where(rows < first - waiting, 0, np.maximum(rows - first + delay, 0))

        old = pushers = np.zeros(0, np.intp)
        if window is not None and by_category and np.bincount(codes).max() > window:
            order = np.argsort(codes.astype(np.int16), kind="stable")  # Sorts by radix.
            same = codes[order[:-window]] == codes[order[window:]]
            old, pushers = order[:-window][same], order[window:][same]
        elif window is not None and not by_category:
            old = np.arange(max(len(codes) - window, 0))
            pushers = old + window
        changing = np.append(
            np.sort(old[old < first - waiting]), range(first - waiting, len(codes))
        )
        leave = np.full(len(changing), NEVER)
        leave[np.searchsorted(changing, old)] = entering(pushers)
        return cls(codes, new, changing.astype(np.intp), entering(changing).astype(np.int64), leave)

    @cached_property
    def kept(self) -> Array | slice:
        """The rows that later ones can still see."""
        gone = self.changing[self.leave <= self.new]
        if len(gone) == 0 or gone[-1] == len(gone) - 1:
            return slice(len(gone), None)
        return np.delete(np.arange(len(self.codes)), gone)
