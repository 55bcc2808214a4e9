"""What calibration keeps of each row, in order of arrival."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from mlflow_conformal.core.categories import Categories, positions
from mlflow_conformal.core.limits import CATEGORIES, refuse_above
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array, Codes
from mlflow_conformal.predictors.members import Readings
from mlflow_conformal.ranking.cross import CrossRanking
from mlflow_conformal.ranking.integrals import SignedRanking
from mlflow_conformal.ranking.split import Level, Placement, Ranking
from mlflow_conformal.ranking.tracker import Tracker


@dataclass(eq=False, repr=False)
class CalibrationSet(Part, kind="ledger"):
    """The calibration rows' scores, and the rankings made from them.

    Parameters
    ----------
    scores
        By the name of the score.
    codes, names
        Each row's Mondrian category, and their names; None without categories.
    weights
        For covariate shift; or, ``by_entity``, so that an entity weighs as much as a test row.
    held_out_by
        For CV+, each row's fold, or a mask of the members that never saw it.
    adapted
        A confidence level, and the level that a stream reached for it in each category.
    trackers
        Those of a stream that adapted. Each has standardized scores under its name.
    auto
        Whether it adapted by itself. The trackers, if there are any, then give the intervals too.
    """

    scores: dict[str, Array]
    codes: Array
    names: list[str] | None = None
    weights: Array | None = None
    held_out_by: Array | None = None
    by_entity: bool = False
    adapted: tuple[float, Array] | None = None
    trackers: dict[str, Tracker] | None = None
    auto: bool = False

    def __len__(self) -> int:
        return len(self.codes)

    def _prepare(self) -> None:
        self._index = positions(self.names or ())
        self._top_weight = 1.0 if self.weights is None else self.weights.max(initial=0)
        self.sizes: Array = np.bincount(self.codes, minlength=len(self.names or [None]) + 1)

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        """One for each score."""
        n_categories, weights = len(self.sizes) - 1, self._relative(self.weights)
        return {
            name: SignedRanking(scores, self.codes, n_categories, weights)
            if self.held_out_by is None
            else CrossRanking(scores, self.codes, n_categories, self.held_out_by)
            for name, scores in self.scores.items()
        }

    @cached_property
    def effective_sizes(self) -> Array:
        """What each category is worth: its rows, its entities, or Kish's effective sample size."""
        if self.weights is None:
            return self.sizes.astype(np.float64)
        weights = self.weights if self.by_entity else self.weights / self._top_weight
        sums, squares = (np.bincount(self.codes, w, len(self.sizes)) for w in (weights, weights**2))
        return np.asarray(sums.round() if self.by_entity else sums**2 / np.maximum(squares, 1e-300))

    def _relative(self, weights: Array | None) -> Array | None:
        """Equal weights become exactly 1, and so give the unweighted ranks."""
        return None if weights is None else weights / self._top_weight

    def place(self, readings: Readings[Categories]) -> Placement:
        """Where test rows stand in the rankings."""
        codes = 0 if readings.mondrian is None else readings.mondrian.among(self._index)
        weights = np.ones(len(readings.output)) if self.by_entity else readings.weights
        return Placement(codes, self._relative(weights))

    def level(self, confidence: Fraction, codes: Codes) -> Level:
        """The level at which these categories' rankings are read for ``confidence``.

        Where a stream has moved one level, the others move with it, so that sets stay nested.
        """
        if self.adapted is None:
            return confidence
        aim, asked = self.adapted[0], float(confidence)
        reached = np.append(self.adapted[1], aim)[codes]
        if asked == aim:
            return np.asarray(reached)
        if asked < aim:
            return np.asarray(reached * asked / aim)
        return np.asarray(1 - (1 - reached) * (1 - asked) / (1 - aim))

    def extended(self, newer: Self) -> Self:
        """These rows followed by the newer ones. Categories keep their codes."""
        names, codes = self.names, newer.codes
        if names is not None:
            names = list(dict.fromkeys([*names, *(newer.names or ())]))
            refuse_above(len(names), CATEGORIES, "categories", "Pool rare ones with min_size.")
            codes = Categories(codes, newer.names or ()).among(positions(names))
        scores = {
            name: np.concatenate([self.scores[name], own]) for name, own in newer.scores.items()
        }
        return type(self)(scores, np.concatenate([self.codes, codes], dtype=np.int32), names)

    def take(self, rows: Array | slice) -> Self:
        """Some of the rows, without what a stream adapted."""
        return take_rows(replace(self, adapted=None, trackers=None, auto=False), rows)
