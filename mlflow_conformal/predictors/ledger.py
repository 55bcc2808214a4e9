"""What calibration keeps of each row, in order of arrival."""

import hashlib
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


class Ledger(Part, kind="ledger"):
    """Calibration rows, and the sorted tables made from them.

    Parameters
    ----------
    scores
        The rows' scores, by the name of the score.
    rows
        Their ``code`` and ``fingerprint``, and where used their ``weight`` and ``judges``.
    names
        The names of the category codes; None without Mondrian categories.
    spent
        Fingerprints of the rows that the model or the signals learnt from.
    adapted
        A confidence level, and the level that a stream reached for it in each category.
    """

    def __init__(
        self,
        scores: Columns,
        rows: Columns,
        names: list[str] | None,
        spent: Array,
        adapted: tuple[float, Array] | None = None,
    ) -> None:
        self.scores = scores
        self.rows = rows
        self.names = names
        self.spent = spent
        self.adapted = adapted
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

    @cached_property
    def id(self) -> str:
        """A short hash of everything that decides the answers."""
        digest = hashlib.sha256(repr(self.names).encode())
        for values in (*self.scores.values(), *self.rows.values(), *(self.adapted or ())):
            digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()[:8]

    def _relative(self, weights: Array | None) -> Array | None:
        """Equal weights become exactly 1, and so give the unweighted ranks."""
        return None if weights is None else weights / self._top_weight

    def place(self, categories: Categories | None, weights: Array | None) -> Rows:
        """Where test rows stand in the tables."""
        codes = 0 if categories is None else categories.among(self._index)
        return Rows(codes, self._relative(weights))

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
        return type(self)(stack([self.scores, newer.scores]), rows, names, self.spent)

    def latest(self, window: int | None, adapted: tuple[float, Array] | None = None) -> Self:
        """The last ``window`` rows, or all."""
        kept = slice(-window if window else 0, None)
        scores, rows = ({k: v[kept] for k, v in part.items()} for part in (self.scores, self.rows))
        return type(self)(scores, rows, self.names, self.spent, adapted)
