"""What calibration keeps of each row, in order of arrival."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from typing import Self

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.calibration import Level, Rows
from mlflow_conformal.core.categories import Categories, positions
from mlflow_conformal.core.checks import as_level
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
        codes, n_categories = self.rows["code"], len(self.names or [None])
        weights = self.rows.get("weight")
        self._top_weight = 1.0 if weights is None else weights.max(initial=0)
        self.tables: dict[str, SignedCalibration | CrossCalibration] = {
            name: CrossCalibration(scores, codes, n_categories, self.rows["judges"])
            if "judges" in self.rows
            else SignedCalibration(scores, codes, n_categories, self._relative(weights))
            for name, scores in self.scores.items()
        }
        self.sizes = next(iter(self.tables.values())).sizes
        digest = hashlib.sha256(repr(self.names).encode())
        for values in (*self.scores.values(), *self.rows.values(), *(self.adapted or ())):
            digest.update(np.ascontiguousarray(values).data)
        self.id = digest.hexdigest()[:8]

    def _relative(self, weights: Array | None) -> Array | None:
        """Equal weights become exactly 1, and so give the unweighted ranks."""
        return None if weights is None else weights / self._top_weight

    def place(self, categories: Categories | None, weights: Array | None) -> Rows:
        """Where test rows stand in the tables."""
        codes = 0 if categories is None else categories.among(self._index)
        return Rows(codes, self._relative(weights))

    def level(self, confidence: Fraction) -> Level:
        """The level at which the tables are read for ``confidence``."""
        if self.adapted is None or as_level(self.adapted[0]) != confidence:
            return confidence
        return np.append(self.adapted[1], float(confidence))

    def effective_sizes(self) -> Array:
        """Kish's effective sample size of each category: its rows, if they are unweighted."""
        if "weight" not in self.rows:
            return self.sizes.astype(np.float64)
        weights = self.rows["weight"] / self._top_weight
        sums, squares = (
            np.bincount(self.rows["code"], w, len(self.sizes)) for w in (weights, weights**2)
        )
        return np.asarray(sums**2 / np.where(squares > 0, squares, 1))

    def under(self, names: list[str] | None) -> Self:
        """The same rows, coded by a list of categories that begins with ``names``."""
        if names is None or self.names is None or self.names[: len(names)] == names:
            return self
        names = list(dict.fromkeys([*names, *self.names]))
        refuse_above(len(names), CATEGORIES, "categories", "Pool rare ones with min_size.")
        codes = Categories(self.rows["code"], self.names).among(positions(names))
        return type(self)(
            self.scores, self.rows | {"code": codes.astype(np.int32)}, names, self.spent
        )

    def extended(self, newer: Sequence[Self], window: int | None) -> Self:
        """These rows followed by the newer ones, of which the last ``window`` are kept."""
        ledgers = [self]
        for ledger in newer:
            ledgers.append(ledger.under(ledgers[-1].names))
        kept = slice(-window if window else 0, None)
        scores, rows = stack(one.scores for one in ledgers), stack(one.rows for one in ledgers)
        return type(self)(
            {name: values[kept] for name, values in scores.items()},
            {name: values[kept] for name, values in rows.items()},
            ledgers[-1].names,
            self.spent,
        )
