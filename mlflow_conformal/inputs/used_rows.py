"""Remember which rows were used, without keeping anything that gives one of them away."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from mlflow_conformal.core.errors import SeenRowsError, count
from mlflow_conformal.core.parts import Part, State
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.fingerprints import BY_CHANCE, nearly_distinct, reused

# With this many bits a row, a quarter of them are set.
_BITS_A_ROW = 3.5
_MOST_SKETCHES = 200
_NO_ROWS = np.zeros(0, np.uint64)


@dataclass(eq=False, repr=False)
class Sketch(Part, kind="sketch"):
    """A Bloom filter so coarse that a quarter of all other rows pass it too.

    It confirms no single row, but many reused rows show as too many passes.

    Parameters
    ----------
    bits
        One bit is set for each row that occurred once.
    rows, once, twice
        The number of rows, and of those distinct rows that occurred once and twice.
    """

    bits: Array
    rows: int
    once: int
    twice: int

    @classmethod
    def of(cls, prints: Array) -> Self:
        """The sketch of rows with these fingerprints."""
        distinct, copies = np.unique(prints, return_counts=True)
        once = distinct[copies == 1]
        bits = np.zeros(int(_BITS_A_ROW * len(once)) + 1, bool)
        bits[once % np.uint64(len(bits))] = True
        return cls(bits, len(prints), len(once), int((copies == 2).sum()))

    def passes(self, distinct: Array, rows: int) -> tuple[int, float]:
        """How many of the ``distinct`` rows among ``rows`` pass, and how many may by chance."""
        # Good and Turing's estimate, with a margin, of an ordinary duplicate of a single row.
        duplicates = rows * 2 * (self.twice + 2 * np.sqrt(self.twice + 1)) / self.rows
        share = self.bits.mean()
        expected = share * len(distinct) + (1 - share) * min(duplicates, len(distinct), self.once)
        return int(self.bits[distinct % np.uint64(len(self.bits))].sum()), float(expected)


class UsedRows(Part, kind="used_rows"):
    """Rows that were put to one use, oldest first. Saving turns their fingerprints into a sketch.

    Parameters
    ----------
    prints
        The fingerprints of the rows that this process has seen.
    sketches
        What is left of those before them.
    """

    def __init__(self, prints: Array = _NO_ROWS, sketches: tuple[Sketch, ...] = ()) -> None:
        self.prints = prints
        self.sketches = sketches

    def __len__(self) -> int:
        return len(self.prints) + sum(sketch.rows for sketch in self.sketches)

    def _state(self) -> State:
        latest = (Sketch.of(self.prints),) if len(self.prints) else ()
        return {"sketches": (*self.sketches, *latest)[-_MOST_SKETCHES:]}

    @property
    def digest(self) -> str:
        """A name for these rows, whatever their order."""
        bits = b"".join(sketch.bits.tobytes() for sketch in self._state()["sketches"])
        return hashlib.sha256(bits).hexdigest()[:16]

    @property
    def nearly_distinct(self) -> bool:
        """Whether these rows show that their table has almost no duplicates."""
        return nearly_distinct(self.prints) or any(
            sketch.once >= max(0.98 * sketch.rows, 50) for sketch in self.sketches
        )

    def extended(self, newer: Self) -> Self:
        """These rows followed by newer ones."""
        return type(self)(np.concatenate([self.prints, newer.prints]), self.sketches)

    def latest(self, window: int) -> Self:
        """The last ``window`` rows, and any that share a sketch with them."""
        after = len(self.prints) + np.cumsum([0, *(one.rows for one in self.sketches[:0:-1])])
        kept = int((after < window).sum())
        return type(self)(self.prints[-window:], self.sketches[-kept:] if kept else ())

    def count_among(self, prints: Array) -> tuple[int, bool]:
        """How many other rows are these, beyond what chance explains; and whether that is exact."""
        if exact := int(reused(self.prints, prints).sum()):
            return exact, True
        if not self.sketches or not len(prints):
            return 0, True
        distinct = np.unique(prints)
        alone = np.array([one.passes(distinct, len(prints)) for one in self.sketches[::-1]])
        # Each sketch on its own, and the latest few together.
        passes, expected = np.concatenate([alone, alone.cumsum(axis=0)]).T
        trials = len(distinct) * np.append(np.ones(len(alone), int), np.arange(len(alone)) + 1)
        chance = special.bdtrc(passes - 1, trials, np.minimum(expected / trials, 1))
        excess = ((passes - trials / 4) * 4 / 3)[chance < BY_CHANCE]
        return int(np.clip(excess, 1, len(prints)).max(initial=0)), False

    def refuse_reuse(self, prints: Array, rows: str, use: str, remedy: str) -> None:
        """Raise if ``rows`` with these fingerprints were already put to this ``use``."""
        repeated, exact = self.count_among(prints)
        if repeated:
            raise SeenRowsError(
                f"{'' if exact else 'About '}{repeated:,} of the "
                f"{count(len(prints), rows + ' row')} were also used for {use}, which would "
                f"overstate coverage. {remedy}"
            )
