"""A table as one matrix of floats, in which numbers stand for text."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.core.types import Array, ColumnName
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.spelling import GAP_WORDS
from mlflow_conformal.inputs.table import Schema, Table

# A step maps a matrix to another, and marks the rows that only the model itself may answer.
Step: TypeAlias = Callable[[Array, Array], Any]

UNSEEN_TEXT = "a level that no model has seen"
# Wider input is mostly sparse, and made-up rows of that width would take long to compare.
WIDEST = 5_000
_UNSEEN = -1.0
_EXACT_INTEGERS = 2.0**53
# Up to so many rows, looking at each cell beats asking pandas for each column.
_FEW_ROWS = 24
_NUMBERS = {float, int, type(None)}
_NUMERIC = {"float64", "float32", "bool"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class UnrecognisedError(Exception):
    """There is no fast path for this model or this input."""


def require(condition: object) -> None:
    """Give up on a fast path unless the condition holds."""
    if not condition:
        raise UnrecognisedError


@dataclass(eq=False)
class Feature:
    """A column of the matrix.

    Attributes
    ----------
    dtype
        The dtype in which the model has it.
    keys
        The number that stands for each level which some step knows.
    """

    dtype: str = "float64"
    keys: dict[Hashable, float] = field(default_factory=dict)

    @property
    def numeric(self) -> bool:
        """Whether its values stand for themselves."""
        return self.dtype in _NUMERIC

    @property
    def textual(self) -> bool:
        """Whether its values stand for levels."""
        return self.dtype in ("object", "str", "category")

    def key(self, level: Any) -> float:
        """The number that stands for a level from now on. A gap stays NaN."""
        require(self.textual or (self.numeric and not isinstance(level, str | None)))
        if level != level:
            return np.nan
        return self.keys.setdefault(level, float(level if self.numeric else len(self.keys)))


class Lookup:
    """Finds cells among their columns' levels, in a table that has one more entry for each column.

    That last entry is for anything else.
    """

    def __init__(self, features: Sequence[Feature], levels: Sequence[Sequence[Any]]) -> None:
        keys = [
            np.append(_findable(np.array([feature.key(level) for level in own])), np.nan)
            for feature, own in zip(features, levels, strict=True)
        ]
        self.sizes = np.array([len(own) for own in keys])
        self.starts = self.sizes.cumsum() - self.sizes
        self.others = self.starts + self.sizes - 1
        self._runs = [np.sort(own) for own in keys]
        self._sorted = np.concatenate(self._runs)
        self._entries = np.concatenate([own.argsort() for own in keys])
        self._entries += self.starts.repeat(self.sizes)

    def __call__(self, X: Array, declined: Array) -> Array:
        declined |= np.isinf(X).any(axis=1)
        columns = _findable(X.T)
        found = np.array([run.searchsorted(x) for run, x in zip(self._runs, columns, strict=True)])
        found += self.starts[:, None]
        known = self._sorted.take(found) == columns
        return np.where(known, self._entries.take(found), self.others[:, None]).T


def _findable(values: Array) -> Array:
    """NaN is equal to nothing, so infinity stands for it."""
    return np.asarray(np.fmin(values, np.inf))


def _feature(column: ColumnType) -> Feature:
    plain = column.numeric or column.kind in ("text", "category") or column.dtype == "bool"
    return Feature(column.dtype if plain else "other")


class Reader:
    """Reads tables of one schema. Steps note their levels in ``features`` before it is used."""

    def __init__(self, schema: Schema, names: Sequence[ColumnName] | None) -> None:
        self.schema, self.names = schema, list(schema.names if names is None else names)
        self._types = [schema.types[name] for name in self.names]
        require(max([len(self.names), *schema.shape]) <= WIDEST)
        if schema.columns is None:
            require(len(schema.shape) == 1 and schema.dtype in _NUMERIC)
            self.features = [Feature(schema.dtype) for _ in range(schema.shape[0])]
        else:
            self.features = [_feature(column) for column in self._types]
        self._truths = self._where(lambda one: one.dtype == "bool")
        self._numbers = self._where(lambda one: one.numeric and one.dtype != "bool")
        self._singles = self._where(lambda one: one.dtype == "float32")
        self._longs = self._where(lambda one: one.dtype.endswith("int64"))
        self._texts = self._where(lambda one: one.textual).tolist()
        self._others = [self.names[i] for i in self._where(lambda f: not (f.numeric or f.textual))]

    def _where(self, test: Callable[[Feature], bool]) -> Array:
        return np.flatnonzero([test(feature) for feature in self.features])

    def read(self, table: Table) -> tuple[Array, Array]:
        """A new matrix of what ``table.data`` holds, and the rows that it cannot hold exactly."""
        if self.schema.columns is None:
            require(isinstance(table.source, np.ndarray))
            require(table.source.dtype == self.schema.dtype)
            X = table.source.astype(np.float64)
        elif len(self._numbers) == len(self.features):
            X = table.numbers(self.names).astype(np.float64)
        elif len(table) > _FEW_ROWS or (few := self._by_cell(table)) is None:
            X = self._by_column(table)
        else:
            X = few
        if len(self._singles):
            X[:, self._singles] = X[:, self._singles].astype(np.float32)
        if len(self._longs):
            return X, (np.abs(X[:, self._longs]) >= _EXACT_INTEGERS).any(axis=1)
        return X, np.zeros(len(X), bool)

    def _by_column(self, table: Table) -> Array:
        X = np.zeros((len(table), len(self.features)), order="F")
        for place, (_, column) in enumerate(table.select(self.names).items()):
            feature, kind = self.features[place], self._types[place]
            if feature.textual and feature.keys:
                X[:, place] = self._keys(place, column)
            elif feature.numeric:
                X[:, place] = kind.conform(column).to_numpy()
            else:
                kind.conform(column)  # No step reads it, but bad values are still refused.
        return X

    def _keys(self, place: int, column: pd.Series) -> Array:
        kind, loose = self._types[place], column.dtype == object
        codes, levels = (kind.conform(column) if loose else column).array.factorize()
        if not loose and not all(self._is_ready(place, level) for level in levels.tolist()):
            codes, levels = kind.conform(column).array.factorize()
        keys = [self.features[place].keys.get(level, _UNSEEN) for level in levels.tolist()]
        return np.take([*keys, self._gap(place)], np.asarray(codes))

    def _is_ready(self, place: int, cell: Any) -> bool:
        """Whether it is text that reaches the model as it is."""
        kind = self._types[place]
        if type(cell) is not str or (kind.gap == "words" and cell in GAP_WORDS):
            return False
        return kind.kind == "text" or cell in self.features[place].keys

    def _gap(self, place: int) -> float:
        """Encoders and imputers take None for a level."""
        none = self._types[place].gap == "none"
        return self.features[place].keys.get(None, _UNSEEN) if none else np.nan

    def _by_cell(self, table: Table) -> Array | None:
        """None if some cell has to be converted first."""
        cells = table.select(self.names).to_numpy(object)
        X = np.zeros(cells.shape)
        for places, allowed in ((self._numbers, _NUMBERS), (self._truths, {bool})):
            if not allowed.issuperset(map(type, cells[:, places].flat)):
                return None
            X[:, places] = cells[:, places]
        for place, column in zip(self._texts, cells.T[self._texts].tolist(), strict=True):
            for row, cell in enumerate(column):
                if cell is None or (type(cell) is float and cell != cell):
                    X[row, place] = self._gap(place)
                elif self._is_ready(place, cell):
                    X[row, place] = self.features[place].keys.get(cell, _UNSEEN)
                else:
                    return None
        if self._others:
            table.data(self._others)  # Refuses bad values.
        return X

    def probes(self, rows: int) -> Table:
        """Made-up rows with the known levels, with other levels, and with gaps."""
        rng = np.random.default_rng(0)
        levelled = self._where(lambda one: bool(one.keys)).tolist()
        turns = {place: turn for turn, place in enumerate(levelled)}
        cells = np.full((rows, len(self.features)), None)
        for place, feature in enumerate(self.features):
            if feature.dtype == "bool":
                cells[:, place] = rng.random(rows) < 0.5
            elif feature.keys:
                levels = np.fromiter(feature.keys, object)
                cells[:, place] = np.resize(rng.permutation(levels), rows)
                # These may be refused, so a row has one at most, and half the rows have none.
                row = 4 * turns[place] % rows
                cells[row, place] = None
                cells[row + 1, place] = UNSEEN_TEXT if isinstance(levels[0], str) else 113
            elif feature.numeric:
                values = rng.normal(1, 1, rows) * 10.0 ** rng.integers(-1, 5, rows)
                cells[:, place] = values.round() if "int" in feature.dtype else values
                cells[(rng.random(rows) < 0.2) & (np.arange(rows) % 4 < 3), place] = None
        if self.schema.columns is not None:
            return Table(pd.DataFrame(cells, columns=self.names, dtype=object), self.schema)
        X = cells.astype(np.float64)
        X = X if "float" in self.schema.dtype else np.nan_to_num(X)
        return Table(X.astype(self.schema.dtype), self.schema)
