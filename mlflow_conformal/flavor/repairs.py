"""Undo what MLflow and Spark do to a request before we see it, or refuse it if that is a guess."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array, TableLike
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.spelling import GAP_WORDS
from mlflow_conformal.inputs.table import Schema, Table
from mlflow_conformal.inputs.times import SESSION_ZONES

# How MLflow spells Arrow's gaps. No CSV request can hold it, so it is a gap beyond doubt.
SPELT_GAP = "<NA>"


def _spark_task() -> Any:
    spark = sys.modules.get("pyspark")
    return spark and spark.TaskContext.get()


def _lost_words(column: ColumnType) -> list[str]:
    """The column's values that MLflow's CSV reader takes for gaps."""
    # Where there are gaps, an empty cell is how CSV spells one.
    return sorted(GAP_WORDS.intersection(column.fragile or ()) - ({""} if column.gap else set()))


class Repairs:
    """Reads the requests of one schema."""

    def __init__(self, schema: Schema) -> None:
        self.schema, columns = schema, schema.columns or []
        self._lost = {column.name: words for column in columns if (words := _lost_words(column))}
        self._spelt = [
            column.name
            for column in columns
            if (column.coded or column.name in self._lost)
            and SPELT_GAP not in (column.fragile or ())
        ]
        self._zoned = [column.name for column in columns if column.holds_instants]
        flat = bool(columns) and all(column.kind != "other" for column in columns)
        self._may_be_nested = flat and (len(columns) == 1 or not schema.numeric)

    def rows(self, X: TableLike) -> TableLike:
        """The request with one row for each that was sent."""
        if not isinstance(X, pd.DataFrame):
            return X
        if not _has_default_index(X) and X.size and _is_shifted(X, self.schema):
            raise ConformalError(
                "The columns seem to be shifted by one, as when the rows of a CSV request end in "
                "a comma that the header lacks. Remove those commas. If the index is your own, "
                "name it or reset it."
            )
        if self._may_be_nested and 0 not in X.shape and isinstance(X.iat[0, 0], list):
            return _unnested(X)
        return X

    def table(self, X: TableLike) -> Table:
        """The checked rows, with Spark's times as instants and spelt-out gaps as gaps."""
        if self._zoned and isinstance(X, pd.DataFrame) and (task := _spark_task()):
            # Spark passes the setting on only if it was made. Its default is the machine's zone.
            zone = task.getLocalProperty("spark.sql.session.timeZone") or "tzlocal()"
            X = X.copy(deep=False)
            X.attrs[SESSION_ZONES] = dict.fromkeys(self._zoned, zone)
        table = self.schema.read(X)
        for name in self._spelt:
            if (cells := table.source[name]).astype(object).isin([SPELT_GAP]).any():
                table = table.with_column(name, cells.astype(object).replace(SPELT_GAP, None))
        return table

    def doubts(self, X: TableLike) -> Iterator[tuple[Any, list[str], Array]]:
        """Each column whose gaps may be words that a CSV request lost, the words, and the rows."""
        if not self._lost or not isinstance(X, pd.DataFrame):
            return
        frame = self.schema.read(X).source
        cells = {name: frame[name].to_numpy(object) for name in self._lost}
        gaps = {name: rows for name in cells if (rows := pd.isna(cells[name])).any()}
        if gaps and not _spark_task() and _may_be_csv(frame):
            yield from ((name, self._lost[name], rows) for name, rows in gaps.items())


def _may_be_csv(frame: pd.DataFrame) -> bool:
    """Whether each cell is one that pandas' CSV reader can give."""
    return _index_may_be_csv(frame.index) and all(
        isinstance(cell, int | float) or (isinstance(cell, str) and cell not in GAP_WORDS)
        for _, column in frame.items()
        for cell in column.tolist()
    )


def _index_may_be_csv(index: pd.Index) -> bool:
    """Whether pandas' CSV reader can give this index. It makes no range of one row's label."""
    sliced = isinstance(index, pd.RangeIndex) and len(index) == 1 and index.start != 0
    named = any(name is not None for name in index.names)
    return not (sliced or named or index.dtype.kind in "mM")


def _unnested(frame: pd.DataFrame) -> pd.DataFrame:
    """MLflow takes lists of text for the cells of one row, and rows of one value for cells."""
    cells = frame.to_numpy().ravel().tolist()
    sizes = {len(cell) if isinstance(cell, list) else -1 for cell in cells}
    if len(sizes) > 1 or (len(frame) > 1 and sizes != {1}):
        raise ConformalError(
            "The input's lists do not make a table. Send one value a row for each column."
        )
    columns = {name: [v for cell in column for v in cell] for name, column in frame.items()}
    return pd.DataFrame(columns, frame.index if sizes == {1} else None)


def _has_default_index(frame: pd.DataFrame) -> bool:
    index = frame.index
    return isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)


def _is_shifted(frame: pd.DataFrame, schema: Schema) -> bool:
    """Whether the index is the first column of a CSV request whose rows have a cell too many.

    The request's last column is then blank. MLflow may have dropped it, or moved it.
    """
    if not _index_may_be_csv(frame.index):
        return False
    if frame.index.dtype.kind == "f":
        return True
    blank = [
        place
        for place in np.flatnonzero(frame.iloc[0].isna().to_numpy())
        if all(isinstance(cell, float) and np.isnan(cell) for cell in frame.iloc[:, place].tolist())
    ]
    if not blank:
        return False
    # Any slice of a table has an index, and may have gaps. So something else must be amiss.
    whole = (c.name for c in schema.columns or () if c.kind == "whole" and c.name in frame)
    if any(_has_fractions(frame[name]) for name in whole):
        return True
    return bool(blank[-1] == frame.shape[1] - 1) and _last_is_odd(frame, schema)


def _last_is_odd(frame: pd.DataFrame, schema: Schema) -> bool:
    """Whether a shift explains a blank last column better than missing values do."""
    first, last = (schema.types.get(frame.columns[place]) for place in (0, -1))
    if schema.columns is None or (last is not None and last.complete):
        return True
    if first is None:
        return False
    if frame.index.dtype.kind not in "iu":
        return not first.numeric
    return first.kind == "whole" and (last is None or (last.complete is None and not last.gap))


def _has_fractions(column: pd.Series) -> bool:
    return types.is_float_dtype(column) and bool((column % 1 > 0).any())
