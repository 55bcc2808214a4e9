"""What calibration keeps of each row, in order of arrival."""

from fractions import Fraction
from functools import cached_property
from typing import Any, Self

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.calibration import Level, Ranking, Rows
from mlflow_conformal.core.categories import Categories, positions
from mlflow_conformal.core.cross import CrossCalibration
from mlflow_conformal.core.integrals import SignedCalibration
from mlflow_conformal.core.limits import CATEGORIES, refuse_above
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.sources import Columns, stack
from mlflow_conformal.core.used_rows import UsedRows


class Ledger(Part, kind="ledger"):
    """Calibration rows, and the sorted tables made from them.

    Parameters
    ----------
    scores
        The rows' scores, by the name of the score.
    rows
        Their ``code``, and where used their ``weight`` and ``judges``.
    names
        The names of the category codes; None without Mondrian categories.
    calibrated, spent
        The rows themselves, and those that the model or the signals learnt from.
    adapted
        A confidence level, and the level that a stream reached for it in each category.
    by_entity
        Whether the weights give each entity a total of 1, as much as a test row has.
    id
        The predictor's ``calibration_id``, once that has been asked for.
    """

    def __init__(
        self,
        scores: Columns,
        rows: Columns,
        names: list[str] | None,
        calibrated: UsedRows,
        spent: UsedRows,
        adapted: tuple[float, Array] | None = None,
        by_entity: bool = False,
        id: str | None = None,
    ) -> None:
        self.scores = scores
        self.rows = rows
        self.names = names
        self.calibrated = calibrated
        self.spent = spent
        self.adapted = adapted
        self.by_entity = by_entity
        self.id = id
        self.prepare()

    def __len__(self) -> int:
        return len(self.rows["code"])

    def prepare(self) -> None:
        self._index = positions(self.names or ())
        self._top_weight = self.rows["weight"].max(initial=0) if "weight" in self.rows else 1.0
        self.sizes: Array = np.bincount(self.rows["code"], minlength=len(self.names or [None]) + 1)

    @cached_property
    def tables(self) -> dict[str, Ranking]:
        """The sorted table of each score."""
        codes, n_categories = self.rows["code"], len(self.sizes) - 1
        if "judges" in self.rows:
            judges = self.rows["judges"]
            return {
                name: CrossCalibration(s, codes, n_categories, judges)
                for name, s in self.scores.items()
            }
        weights = self._relative(self.rows.get("weight"))
        return {
            name: SignedCalibration(s, codes, n_categories, weights)
            for name, s in self.scores.items()
        }

    def _relative(self, weights: Array | None) -> Array | None:
        """Equal weights become exactly 1, and so give the unweighted ranks."""
        return None if weights is None else weights / self._top_weight

    def place(self, categories: Categories | None, weights: Array | None, rows: int) -> Rows:
        """Where ``rows`` test rows stand in the tables."""
        codes = 0 if categories is None else categories.among(self._index)
        return Rows(codes, self._relative(np.ones(rows) if self.by_entity else weights))

    def level(self, confidence: Fraction, codes: Any) -> Level:
        """The level at which these categories' tables are read for ``confidence``.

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

    def effective_sizes(self) -> Array:
        """Kish's effective sample size of each category: its rows, if they are unweighted."""
        if self.by_entity:
            return np.bincount(self.rows["code"], self.rows["weight"], len(self.sizes)).round()
        if "weight" not in self.rows:
            return self.sizes.astype(np.float64)
        weights = self.rows["weight"] / self._top_weight
        sums, squares = (
            np.bincount(self.rows["code"], w, len(self.sizes)) for w in (weights, weights**2)
        )
        return np.asarray(sums**2 / np.where(squares > 0, squares, 1))

    def extended(self, newer: Self) -> Self:
        """These rows followed by the newer ones. Categories keep their codes."""
        names, codes = self.names, newer.rows["code"]
        if names is not None and newer.names is not None:
            names = list(dict.fromkeys([*names, *newer.names]))
            refuse_above(len(names), CATEGORIES, "categories", "Pool rare ones with min_size.")
            codes = Categories(codes, newer.names).among(positions(names)).astype(np.int32)
        rows = stack([self.rows, newer.rows | {"code": codes}])
        calibrated = self.calibrated.extended(newer.calibrated)
        return type(self)(stack([self.scores, newer.scores]), rows, names, calibrated, self.spent)

    def reordered(self, order: Array) -> Self:
        """The same rows, just observed, in another order."""
        scores, rows = ({k: v[order] for k, v in part.items()} for part in (self.scores, self.rows))
        calibrated = UsedRows(self.calibrated.prints[order])
        return type(self)(scores, rows, self.names, calibrated, self.spent, None, self.by_entity)

    def latest(self, window: int | None, adapted: tuple[float, Array] | None = None) -> Self:
        """The last ``window`` rows, or all."""
        kept = slice(-window if window else 0, None)
        scores, rows = ({k: v[kept] for k, v in part.items()} for part in (self.scores, self.rows))
        calibrated = self.calibrated.latest(window) if window else self.calibrated
        return type(self)(scores, rows, self.names, calibrated, self.spent, adapted)
