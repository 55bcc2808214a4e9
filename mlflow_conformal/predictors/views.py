"""Rows on which the model has run. Every answer about them comes from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mlflow_conformal.core.arrays import Array, Seed
from mlflow_conformal.core.calibration import Calibration, Level, Ranking, Rows
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.distribution import Distribution, clip
from mlflow_conformal.core.fingerprints import fingerprints, uniform_draws
from mlflow_conformal.core.integrals import Bounds
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.table import Table
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.predictors.ledger import Ledger
from mlflow_conformal.scores.classification import ClassScore
from mlflow_conformal.scores.regression import Location, RegressionScore, interval_score

STATUSES = np.array(["ok", "unbounded", "unseen_category", "empty"], dtype=object)


@dataclass(frozen=True)
class View:
    """What both tasks know of the rows. ``output`` is the mean of the members' outputs.

    A stream puts its own ``tables`` in place of the ledger's, and may set the rows' ``levels``.
    """

    table: Table
    ledger: Ledger
    tables: Mapping[str, Ranking]
    output: Array
    categories: Categories | None
    rows: Rows
    levels: Level | None

    def __len__(self) -> int:
        return len(self.table)

    @property
    def cells(self) -> Rows:
        """Where each thing that is ranked stands."""
        return self.rows

    def level(self, confidence: Fraction) -> Level:
        """The level at which the tables are read."""
        return (
            self.ledger.level(confidence, self.cells.codes) if self.levels is None else self.levels
        )

    def unbounded(self, confidence: Fraction) -> Any:
        """Which rows have too few calibration rows for ``confidence``; may be one for all."""
        raise NotImplementedError

    def status(self, confidence: Fraction, empty: Array) -> Array:
        """Each row's word from ``STATUSES``."""
        unseen = self.ledger.sizes[self.rows.codes] == 0
        codes = np.where(unseen, 2, np.where(self.unbounded(confidence), 1, 3 * empty))
        return np.asarray(STATUSES[codes])


@dataclass(frozen=True)
class RegressionView(View):
    """Rows of a regressor."""

    score: RegressionScore
    location: Location
    bounds: Bounds

    @property
    def ranking(self) -> Ranking:
        """The table of the score that intervals use."""
        return self.tables[self.score.table]

    def unbounded(self, confidence: Fraction) -> Any:
        return self.ranking.unbounded(self.score.top_level(self.level(confidence)), self.rows)

    def interval(self, confidence: Fraction) -> tuple[Array, Array]:
        """Intervals of shape ``(n, 2)``, and which of them are empty."""
        ends = self.score.ends(self.ranking, self.location, self.level(confidence), self.rows)
        empty = ends[0] > ends[1]
        if empty.any():  # Ends that cross are closed up in the middle of their band.
            middle = self.location.low[empty] / 2 + self.location.high[empty] / 2
            ends[:, empty] = middle.reshape(len(middle), -1).mean(axis=1)
        return clip(ends, self.bounds).T, empty

    def costs(self, y: Array, confidence: Fraction) -> Array:
        """Each row's interval score."""
        return interval_score(self.interval(confidence)[0], y, confidence)

    def own_scores(self, y: Array) -> Array:
        """The score of each row's ``y``."""
        return self.score(*self.location, y)

    def p_values(self, y: Array, tau: Array | None) -> Array:
        """The p-value of each row's ``y``; smoothed if ``tau`` is given."""
        tally = self.ranking.tally(self.score, self.location, y, self.rows)
        return np.asarray(tally.p_value(tau, self.score.two_sided))

    def distribution(self) -> Distribution:
        """The predictive distributions."""
        center, unit, *_ = self.location
        return Distribution(self.tables["signed"], center, unit, self.rows, self.bounds)


class Draws(NamedTuple):
    """A ``tau`` for each row's ties, and a ``u`` for a randomised score, which has its own table.

    The defaults mean no smoothing.
    """

    tau: Array | None = None
    table: str = "plain"
    u: Any = 1.0


@dataclass(frozen=True)
class ClassView(View):
    """Rows of a classifier."""

    score: ClassScore
    probabilities: Array
    by_class: bool

    @property
    def cells(self) -> Rows:
        """Where each pair of a row and a class stands."""
        codes, weights = self.rows
        if self.by_class:
            codes = np.arange(self.output.shape[1])[None]
        elif np.ndim(codes):
            codes = codes[:, None]
        return Rows(codes, None if weights is None else weights[:, None])

    def unbounded_classes(self, confidence: Fraction) -> Array:
        """Which classes are kept for lack of calibration rows, in a shape that broadcasts."""
        lacking = self.tables["plain"].unbounded(self.level(confidence), self.cells)
        return np.atleast_2d(lacking)

    def unbounded(self, confidence: Fraction) -> Any:
        return self.unbounded_classes(confidence).all(axis=1)

    def status(self, confidence: Fraction, empty: Array) -> Array:
        if self.by_class:  # No row has a category of its own, so none is unseen.
            return np.asarray(STATUSES[np.where(self.unbounded(confidence), 1, 3 * empty)])
        return super().status(confidence, empty)

    def draw(self, seed: Seed, offsets: Any = 0) -> Draws:
        """What smoothing needs. Ask with the same draws to get answers that fit together.

        Equal rows get equal draws from a whole-number seed, unless their ``offsets`` differ.
        """
        shape = (2 if self.score.randomised else 1, len(self))
        tau, *u = uniform_draws(seed, lambda: fingerprints(self.table) + offsets, shape)
        return Draws(tau[:, None], "randomised", u[0]) if u else Draws(tau[:, None])

    def p_values(self, draws: Draws) -> Array:
        """The p-value of each class."""
        table, cells = self.tables[draws.table], self.cells
        if not isinstance(table, Calibration):
            tally = table.tally(self._scores, [self.probabilities], draws.u, cells)
            return np.asarray(tally.p_value(draws.tau, two_sided=False))
        p = np.empty((len(self), self.output.shape[-1]))
        given: list[Any] = [draws.tau, draws.u, *cells]
        for run in pieces(len(p), PIECE_CELLS // p.shape[1]):
            tau, u, *rows = (v[run] if np.shape(v)[:1] == (len(p),) else v for v in given)
            tally = table.tally(self.score, [self.probabilities[run]], u, Rows(*rows))
            p[run] = tally.p_value(tau, two_sided=False)
        return p

    def own_scores(self, y: Array, u: Any = 1.0) -> Array:
        """The score of each row's own class."""
        return np.asarray(self._scores(self.probabilities, u)[np.arange(len(y)), y])

    @cached_property
    def _plain_scores(self) -> Array:
        return self.score(self.probabilities)

    def _scores(self, probabilities: Array, u: Any) -> Array:
        """The score, computed once however many questions are asked of these rows."""
        whole = probabilities is self.probabilities and np.ndim(u) == 0
        return self._plain_scores if whole else self.score(probabilities, u)

    def own_p_values(self, y: Array, draws: Draws) -> Array:
        """The p-value of each row's own class, without ranking the other classes."""
        if "judges" in self.ledger.rows:
            return np.asarray(self.p_values(draws)[np.arange(len(y)), y])
        rows = Rows(y, self.rows.weights) if self.by_class else self.rows
        tally = self.tables[draws.table].tally(self.own_scores, [y], draws.u, rows)
        return np.asarray(tally.p_value(None if draws.tau is None else draws.tau[:, 0], False))

    def costs(self, y: Array, confidence: Fraction) -> Array:
        """Each row's set size."""
        return np.asarray(self.sets(confidence, Draws()).sum(axis=1))

    def sets(self, confidence: Fraction, draws: Draws) -> Array:
        """Which classes each row keeps."""
        table, level = self.tables[draws.table], self.level(confidence)
        return table.within(
            self._scores, [self.probabilities], draws.u, level, self.cells, draws.tau
        )
