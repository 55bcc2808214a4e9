"""Distributions of more rows than many members' predictions fit in memory for."""

from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from mlflow_conformal.core.checks import per_row
from mlflow_conformal.core.types import Array, Numbers
from mlflow_conformal.ranking.distribution import Distribution
from mlflow_conformal.ranking.split import Block, Level, Side, Tally


class PiecewiseDistribution(Distribution):
    """Each question builds the ``piece`` of some rows at a time, and so runs the members again."""

    def __init__(self, piece: Callable[[slice], Distribution], pieces: list[slice]) -> None:
        self._piece, self._pieces = piece, pieces

    def __len__(self) -> int:
        return int(self._pieces[-1].stop)

    def _joined(self, ask: Callable[[Distribution, slice], Array]) -> Array:
        return np.concatenate([ask(self._piece(part), part) for part in self._pieces])

    def _tally(self, t: Numbers, tau: Numbers | None = None) -> Tally:
        targets = per_row(t, "The threshold", len(self))

        def ask(piece: Distribution, part: slice) -> Array:
            share = tau[part] if isinstance(tau, np.ndarray) else tau
            return np.transpose(np.broadcast_arrays(*piece._tally(targets[part], share)))

        return Tally(*self._joined(ask).T)

    def _quantile(self, level: Level, side: Side) -> Array:
        return self._joined(
            lambda one, part: one._quantile(
                level if isinstance(level, Fraction) else level[part], side
            )
        )

    def mean(self) -> Array:
        return self._joined(lambda piece, _: piece.mean())

    def _crps(self, y: Array) -> Array:
        return self._joined(lambda piece, part: piece.crps(y[part]))

    def _drawn(self, draws: Array) -> Array:
        return self._joined(lambda piece, part: piece._drawn(draws[part]))

    def _values(self, row: int) -> Array:
        return self._piece(slice(row, row + 1)).values(0)

    def _blocks(self) -> Iterator[Block]:
        for part in self._pieces:
            for block in self._piece(part)._blocks():
                yield block._replace(rows=block.rows + part.start)
