"""Input rows in any form, read lazily through the columns seen at calibration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse

from mlflow_conformal.core.checks import as_floats
from mlflow_conformal.core.errors import ConformalError, count, listing, suggestion
from mlflow_conformal.core.parts import Part, changed
from mlflow_conformal.core.types import Array, ColumnName, TableLike
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.tensors import as_column, from_tensor
from mlflow_conformal.inputs.times import SESSION_ZONES, from_session


def as_data(X: TableLike) -> TableLike:
    """A pandas frame, a NumPy array or a sparse matrix."""
    if isinstance(X, pd.DataFrame):
        return X
    if sparse.issparse(X):
        return X.tocsr()
    if hasattr(X, "to_pandas"):
        return as_data(X.to_pandas())
    try:
        if isinstance(X, Mapping):
            return pd.DataFrame({name: _unboxed(as_column(values)) for name, values in X.items()})
        if isinstance(X, list) and X and isinstance(X[0], Mapping):
            return pd.DataFrame([{k: np.asarray(v)[()] for k, v in row.items()} for row in X])
        array = np.asarray(from_tensor(X))
    except ValueError as error:
        raise ConformalError(f"X is not a table with rows of equal length: {error}") from None
    if array.ndim == 0:
        raise ConformalError(f"X must be a table or an array of rows, not {type(X).__name__}.")
    return np.asarray(X, dtype=object) if array.dtype.kind == "U" else array


def _unboxed(column: TableLike) -> TableLike:
    """Beside a null, MLflow leaves each cell of ``instances`` in an array without axes."""
    if isinstance(column, np.ndarray) and column.dtype == object:
        cells = (c.item() if isinstance(c, np.ndarray) and not c.ndim else c for c in column)
        return np.fromiter(cells, object, len(column))
    return column


def as_dense(data: TableLike) -> TableLike:
    """A sparse matrix as an array. Anything else stays as it is."""
    return data.toarray() if sparse.issparse(data) else data


def take(data: TableLike, rows: Array | slice) -> TableLike:
    """Some rows of a frame, array or sparse matrix, by position."""
    return data.iloc[rows] if isinstance(data, pd.DataFrame) else data[rows]


def column_of(data: TableLike, name: ColumnName) -> Array:
    """A column of a frame by name, or of an array by position."""
    if isinstance(data, pd.DataFrame):
        _require(data.columns, [name])
        return np.asarray(data[name])
    width = data.shape[1] if data.ndim == 2 else 1
    if not isinstance(name, int | np.integer) or not -width <= name < width:
        raise ConformalError(
            f"X is an array of {count(width, 'column')}, so it has no column {name!r}. "
            "Pass a DataFrame, or give the column's position."
        )
    if sparse.issparse(data):
        return np.asarray(data[:, [name]].toarray()[:, 0])
    return np.asarray(data[:, name] if data.ndim == 2 else data)


def _require(present: Any, names: Sequence[ColumnName]) -> None:
    missing = [name for name in names if name not in present]
    if missing:
        spare = [name for name in present if name not in set(names)]
        raise ConformalError(
            f"The input lacks {count(len(missing), 'column')}: {listing(missing)}. "
            + (suggestion(missing[0], spare) if spare else "Add what is missing.")
        )


@dataclass(eq=False, repr=False)
class Schema(Part, kind="schema"):
    """The form of the calibration input: typed columns, or an array's row shape and dtype.

    ``ordered`` is false if the model has the columns in another order than calibration had.
    """

    columns: list[ColumnType] | None
    shape: tuple[int, ...] = ()
    dtype: str = ""
    ordered: bool = True

    def _prepare(self) -> None:
        self.types = {column.name: column for column in self.columns or ()}
        self.names = list(self.types)
        self.index = pd.Index(self.names, dtype=object)
        self.numeric = frozenset(name for name, column in self.types.items() if column.numeric)
        # Equal for schemas whose tables hold the same dtypes. Text keeps its hash.
        kinds = [(one.name, one.kind, one.dtype, one.gap) for one in self.types.values()]
        self.form = repr((self.shape, self.dtype, kinds))

    @classmethod
    def of(
        cls,
        data: TableLike,
        needed: Sequence[ColumnName] | None = None,
        order: Sequence[ColumnName] | None = None,
    ) -> Self:
        """Describe ``data``; of a frame, only the ``needed`` columns, if they are known."""
        if not isinstance(data, pd.DataFrame):
            return cls(None, tuple(data.shape[1:]), str(data.dtype))
        _refuse_repeats(data.columns)
        _require(data.columns, needed or ())
        wanted = set(data.columns if needed is None else needed)
        clocks = data.attrs.get(SESSION_ZONES, {})
        columns = [
            ColumnType.of(name, data[name], clocks.get(name, ""))
            for name in data.columns
            if name in wanted
        ]
        return cls(
            columns, ordered=bool(np.all(np.diff(data.columns.get_indexer(order or ())) > 0))
        )

    def with_columns(self, others: Sequence[ColumnType]) -> Self:
        """A copy with other types for some of its columns."""
        return changed(self, columns=list((self.types | {c.name: c for c in others}).values()))

    def disclosures(self) -> list[str]:
        """The values of calibration rows that it stores, apart from fixed words such as ``NA``."""
        return [said for column in self.columns or () if (said := column.disclosure())]

    def read(self, X: TableLike) -> "Table":
        """Check that ``X`` has what calibration had."""
        if isinstance(X, Table):
            return X
        data = as_data(X)
        if self.columns is None:
            return Table(self._array(data), self)
        if not isinstance(data, pd.DataFrame):
            return Table(self._rows(as_dense(data)), self)
        table = Table(self._frame(data), self)
        for name, zone in data.attrs.get(SESSION_ZONES, {}).items():
            kind = self.types.get(name)
            elsewhere = kind is not None and kind.holds_instants and kind.clock != zone
            if elsewhere and types.is_datetime64_dtype(times := table.source[name]):
                table = table.with_column(name, from_session(times, f"Column {name!r}", zone))
        return table

    def _frame(self, frame: pd.DataFrame) -> TableLike:
        labels = frame.columns.tolist()
        if labels == self.names:
            return frame
        if frame.shape == (0, 0):
            return pd.DataFrame(columns=self.index)
        _refuse_repeats(frame.columns)
        if not self.types.keys() <= set(labels):
            by_text = {str(name): name for name in self.names}
            spelt = [str(label) for label in labels]
            if by_text.keys() <= set(spelt):
                return frame.set_axis([by_text.get(text, text) for text in spelt], axis=1)
            # Spark, and requests without column names, number the columns.
            if spelt == [str(position) for position in range(len(self.names))]:
                return frame.set_axis(self._positions(), axis=1)
            _require(frame.columns, self.names)
        return frame

    def _positions(self) -> pd.Index:
        if not self.ordered:
            raise ConformalError(
                "The input has no column names, and their order is in doubt: calibration had "
                "another order than the model. Send named columns."
            )
        return self.index

    def _rows(self, array: Array) -> TableLike:
        array = _shaped(array, (len(self._positions()),))
        plain = array.dtype.kind in "fiu" and len(self.numeric) == len(self.names)
        return array if plain else pd.DataFrame(array, columns=self.index)

    def _array(self, data: TableLike) -> TableLike:
        array = _shaped(data.to_numpy() if isinstance(data, pd.DataFrame) else data, self.shape)
        if self.dtype == "object":
            return array.astype(object, copy=False)
        if array.dtype.kind in "OU":
            array = as_floats(array, "X")
        return array.astype(self.dtype, copy=False) if self.dtype.startswith("float") else array


def _shaped(array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape[1:] == shape:
        return array
    if array.shape[0] == 0 or {array.shape[1:], shape} == {(), (1,)}:
        return array.reshape(array.shape[0], *shape)
    raise ConformalError(
        f"X has shape {array.shape}, but calibration rows had shape {shape}. "
        "Send a list of rows, each with the same columns in the same order."
    )


def _refuse_repeats(labels: pd.Index) -> None:
    if not labels.is_unique:
        repeated = labels[labels.duplicated()].tolist()
        raise ConformalError(f"Columns share a name: {listing(repeated)}. Rename or drop one.")


class Table:
    """Checked input. A column is converted only when something reads it."""

    def __init__(self, source: TableLike, schema: Schema) -> None:
        self.source = source
        self.schema = schema
        # What was worked out about these rows, if several questions are to share it.
        self.memo: dict[object, Any] | None = None

    def __len__(self) -> int:
        return int(self.source.shape[0])

    def take(self, rows: Array | slice) -> "Table":
        """Some rows, by position."""
        whole = isinstance(rows, slice) and rows == slice(0, len(self))
        return self if whole else Table(take(self.source, rows), self.schema)

    def with_column(self, name: ColumnName, values: Any) -> "Table":
        """The same rows with other values in one column."""
        frame = self._frame().copy(deep=False)
        frame.isetitem(frame.columns.get_loc(name), values)
        return Table(frame, self.schema)

    def column(self, name: ColumnName) -> Array:
        """One column's values. It may be one that the predictor does not need."""
        kind = self.schema.types.get(name)
        if kind is None:
            return column_of(self.source if self.schema.columns is None else self._frame(), name)
        column = self._frame()[name]
        # For NumPy's own dtypes, comparing is many times faster than naming.
        if not (kind.dtype == "float64" and column.dtype == np.float64):
            column = kind.conform(column)
        return np.asarray(column.to_numpy())

    def data(self, names: Sequence[ColumnName] | None = None) -> TableLike:
        """What the user's code gets: a frame in the calibration dtypes, or an array."""
        if self.schema.columns is None:
            return self.source
        frame = self.select(names)
        result = frame.copy(deep=False)
        spelt: dict[Any, str] = {}
        for place, (name, dtype) in enumerate(
            zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True)
        ):
            kind = self.schema.types[name]
            if not kind.accepts(spelt.get(dtype) or spelt.setdefault(dtype, str(dtype))):
                column = frame[name]
                if (conformed := kind.conform(column)) is not column:
                    result.isetitem(place, conformed)
        return result

    def numbers(self, names: Sequence[ColumnName] | None = None) -> TableLike:
        """Like ``data``, but a plain matrix if the columns are all numeric, which is faster."""
        if self.schema.columns is None or not self.schema.numeric.issuperset(
            self.schema.names if names is None else names
        ):
            return self.data(names)
        if isinstance(self.source, np.ndarray) and names in (None, self.schema.names):
            return self.source
        values = self.select(names).to_numpy()
        if values.dtype.kind in "fiu":
            return values
        return self.data(names).to_numpy(np.float64, na_value=np.nan)

    def _frame(self) -> pd.DataFrame:
        if isinstance(self.source, pd.DataFrame):
            return self.source
        return pd.DataFrame(self.source, columns=self.schema.index, copy=False)

    def select(self, names: Sequence[ColumnName] | None) -> pd.DataFrame:
        """Some columns as they were given, in whatever dtypes."""
        frame = self._frame()
        wanted = self.schema.names if names is None else list(names)
        return frame if frame.columns.tolist() == wanted else frame[wanted]
