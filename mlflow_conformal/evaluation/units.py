"""The units of evidence: rows, entities, or blocks of consecutive rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.contracts import Claim
from mlflow_conformal.core.types import Array

_FEWEST_ROWS, _MOST_ROWS = 12, 50_000
_FALSE_FINDINGS, _LEAST_GROWTH = 0.001, 1.5
# A block is this many times as long as the errors' memory, so that neighbours barely correlate.
_MEMORIES_A_BLOCK = 4
_MEDIAN_OF_A_SQUARE = 0.455


@dataclass(frozen=True)
class Units:
    """Each row's unit. Units are taken as independent, and the rows within one are not.

    Attributes
    ----------
    length
        The rows of a whole block; None for entities.
    equal
        Whether each unit weighs the same, however many rows it has.
    """

    codes: Array
    length: int | None = 1
    equal: bool = False

    @property
    def rows_worth_one(self) -> float:
        """About how many calibration rows of this kind are worth one independent row."""
        if self.length is not None:
            return max(self.length / _MEMORIES_A_BLOCK, 1)
        return 1 if self.equal else max(len(self.codes) / (self.codes.max() + 1) / 2, 1)

    def cells(self, claim: Claim, groups: Array) -> tuple[Array, Array, Array, Array]:
        """For each pair of a group and a unit that occurs: these, its weight and its mean loss."""
        width = int(self.codes.max(initial=0)) + 1
        places, pairs = pd.factorize((groups * width + self.codes)[claim.rows])
        rows = np.bincount(places).astype(np.float64)
        means = np.bincount(places, claim.loss[claim.rows]) / rows
        return pairs // width, pairs % width, np.ones(len(rows)) if self.equal else rows, means


def units_of(table: pd.DataFrame, declared: list[str], errors: Array) -> Units:
    """The units of some evidence. Its ``errors`` may begin with those of the rows before it."""
    rows = len(table)
    if "entity" in table and "independent" not in declared:
        return Units(pd.factorize(table["entity"])[0], None, "entity" in declared)
    length = 1 if "independent" in declared else max(map(block_length, errors))
    return Units(np.arange(rows) * max(rows // length, 1) // rows, length)


def block_length(errors: Array) -> int:
    """How many consecutive rows make one unit; 1 if they show no dependence.

    The Allan (1966) variance of the means of ``m`` rows, times ``m``, is the same for every ``m``
    if the rows are independent, and otherwise grows to the length of their memory. It rests on
    differences between neighbours, so one change of level, which is drift, hardly moves it.
    """
    series = errors[-_MOST_ROWS:].astype(np.float64)
    rows = len(series)
    if rows < _FEWEST_ROWS or (finest := np.mean(np.diff(series) ** 2) / 2) == 0:
        return 1
    sums, memory = np.append(0, series.cumsum()), 0.0
    for m in (2 ** np.arange(1, int(np.log2(rows / 6)) + 1)).tolist():
        squares = (sums[2 * m :] - 2 * sums[m:-m] + sums[: -2 * m]) ** 2 / (2 * m)
        variance, freedom = squares.mean(), 1.3 * rows / m
        if m * m > rows:  # Here one change would move the mean of the squares.
            variance, freedom = np.median(squares) / _MEDIAN_OF_A_SQUARE, 0.45 * rows / m
        growth = variance / finest
        if growth > max(special.chdtri(freedom, _FALSE_FINDINGS) / freedom, _LEAST_GROWTH):
            # The second is the memory of an autoregression, which shows before the growth ends.
            memory = max(memory, variance / series.var(), np.sqrt(2 * growth))
    return max(int(_MEMORIES_A_BLOCK * memory), 1)
