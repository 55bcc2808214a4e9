"""Rows on which the model has run. Every answer about them comes from here."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.calibration import Ranking, Rows
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.distribution import Distribution, clip
from mlflow_conformal.core.integrals import Bounds
from mlflow_conformal.core.table import Table
from mlflow_conformal.predictors.ledger import Ledger
from mlflow_conformal.scores.classification import ClassScore
from mlflow_conformal.scores.regression import Location, RegressionScore, interval_score

STATUSES = np.array(["ok", "unbounded", "unseen_category", "empty"], dtype=object)


@dataclass(frozen=True)
class View:
    """What both tasks know of the rows. ``output`` is the mean of the members' outputs."""

    table: Table
    ledger: Ledger
    output: Array
    categories: Categories | None
    rows: Rows

    def __len__(self) -> int:
        return len(self.table)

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
        return self.ledger.tables[self.score.table]

    def unbounded(self, confidence: Fraction) -> Any:
        return self.ranking.unbounded(
            self.score.top_level(self.ledger.level(confidence)), self.rows
        )

    def interval(self, confidence: Fraction) -> tuple[Array, Array]:
        """Intervals of shape ``(n, 2)``, and which of them are empty."""
        ends = np.empty((2, len(self)))
        for out, end in zip(
            ends, self.score.ends(self.location, self.ledger.level(confidence)), strict=True
        ):
            anchor = end.anchor if end.sign > 0 else -end.anchor
            reached = self.ranking.reach(anchor, self.location.unit, end.level, end.side, self.rows)
            np.multiply(reached, end.sign, out=out)
        return self.tidy(ends)

    def costs(self, y: Array, confidence: Fraction) -> Array:
        """Each row's interval score."""
        return interval_score(self.interval(confidence)[0], y, confidence)

    def tidy(self, ends: Array) -> tuple[Array, Array]:
        """Close the intervals whose ends cross to the middle of their band, then clip."""
        empty = ends[0] > ends[1]
        if empty.any():
            middle = self.location.low[empty] / 2 + self.location.high[empty] / 2
            ends[:, empty] = middle.reshape(len(middle), -1).mean(axis=1)
        return clip(ends, self.bounds).T, empty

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
        return Distribution(self.ledger.tables["signed"], center, unit, self.rows, self.bounds)


@dataclass(frozen=True)
class ClassView(View):
    """Rows of a classifier. ``rng`` asks for smoothing where it is not None."""

    score: ClassScore
    probabilities: Array
    by_class: bool

    @cached_property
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
        lacking = self.ledger.tables["plain"].unbounded(self.ledger.level(confidence), self.cells)
        return np.atleast_2d(lacking)

    def unbounded(self, confidence: Fraction) -> Any:
        return self.unbounded_classes(confidence).all(axis=1)

    def status(self, confidence: Fraction, empty: Array) -> Array:
        if self.by_class:  # No row has a category of its own, so none is unseen.
            return np.asarray(STATUSES[np.where(self.unbounded(confidence), 1, 3 * empty)])
        return super().status(confidence, empty)

    def scoring(self, rng: np.random.Generator | None) -> tuple[str, Any]:
        """The table to read, and the rows' draws for a randomised score."""
        if rng is not None and self.score.randomised:
            return "randomised", rng.random(len(self))
        return "plain", 1.0

    def p_values(self, rng: np.random.Generator | None) -> Array:
        """The p-value of each class. A row's classes share one draw."""
        tau = None if rng is None else rng.random((len(self), 1))
        name, u = self.scoring(rng)
        tally = self.ledger.tables[name].tally(self._scores, [self.probabilities], u, self.cells)
        return np.asarray(tally.p_value(tau, two_sided=False))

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

    def own_p_values(self, y: Array, rng: np.random.Generator | None) -> Array:
        """The p-value of each row's own class, without ranking the other classes."""
        if "judges" in self.ledger.rows:
            return np.asarray(self.p_values(rng)[np.arange(len(y)), y])
        tau = None if rng is None else rng.random(len(y))
        name, u = self.scoring(rng)
        rows = Rows(y, self.rows.weights) if self.by_class else self.rows
        tally = self.ledger.tables[name].tally(self.own_scores, [y], u, rows)
        return np.asarray(tally.p_value(tau, two_sided=False))

    def costs(self, y: Array, confidence: Fraction) -> Array:
        """Each row's set size."""
        return np.asarray(self.sets(confidence).sum(axis=1))

    def sets(self, confidence: Fraction, smoothed: Array | None = None) -> Array:
        """Which classes each row keeps: exactly by rank, or by their ``smoothed`` p-values."""
        level = self.ledger.level(confidence)
        if smoothed is None:
            table = self.ledger.tables["plain"]
            return table.within(self._scores, [self.probabilities], 1.0, level, self.cells)
        error = float(1 - level) if isinstance(level, Fraction) else (1 - level)[self.cells.codes]
        return np.asarray(smoothed > error)
