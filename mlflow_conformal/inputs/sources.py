"""Labelled rows, held on this machine or in Spark, behind one interface."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mlflow_conformal.core.categories import spell
from mlflow_conformal.core.checks import as_vector, generator
from mlflow_conformal.core.errors import (
    ConformalError,
    as_conformal_error,
    count,
    listing,
    suggestion,
)
from mlflow_conformal.core.records import concatenate
from mlflow_conformal.core.types import Array, PerRow, TableLike
from mlflow_conformal.inputs.fingerprints import with_column
from mlflow_conformal.inputs.table import as_data, as_dense, column_of, take
from mlflow_conformal.inputs.times import SESSION_ZONES

R = TypeVar("R")

_PREVIEW_ROWS = 10_000
_LOCAL_ROWS = 100_000


def labelled(X: TableLike, y: TableLike) -> "LocalRows | SparkRows":
    """Rows with targets. ``y`` holds the targets, or names their column or columns in ``X``."""
    if hasattr(X, "mapInPandas"):
        return SparkRows(X, y)
    data = as_data(X)
    if isinstance(data, pd.DataFrame) and (names := _columns_named(y, data)):
        return _with_targets(data.drop(columns=names, errors="ignore"), data, names)
    if isinstance(y, Mapping) or (hasattr(y, "columns") and len(y.columns) > 1):
        frame = as_data(y)
        return _with_targets(data, frame, frame.columns.tolist())
    shape: Any = np.shape(y[:1]) if isinstance(y, list | tuple) else getattr(y, "shape", ())
    if len(shape) == 2 and shape[1] > 1:
        return LocalRows(data, _as_matrix(y, data.shape[0]))
    name = getattr(y, "name", None)
    return LocalRows(
        data, as_vector(y, "y", data.shape[0]), [name] if name and isinstance(name, str) else None
    )


def _columns_named(y: PerRow, data: pd.DataFrame) -> list[str]:
    """A list that is as long as the table holds labels, whatever they are."""
    if isinstance(y, str):
        return [y]
    if isinstance(y, list | tuple) and len(y) != len(data) and all(isinstance(n, str) for n in y):
        return list(y) if data.columns.isin(y).any() else []
    return []


def _with_targets(data: TableLike, source: pd.DataFrame, names: list[Any]) -> "LocalRows":
    if len(set(map(spell, names))) < len(names):
        raise ConformalError(f"The targets must have distinct names, not {listing(names)}.")
    columns = [column_of(source, name) for name in names]
    if len(columns) == 1:
        return LocalRows(data, as_vector(columns[0], "y", data.shape[0]), [spell(names[0])])
    # The columns 0, 1, … of a frame are positions.
    given = None if names == list(range(len(names))) else list(map(spell, names))
    return LocalRows(data, _as_matrix(np.stack(columns, axis=1), data.shape[0]), given)


def _as_matrix(y: Any, rows: int) -> Array:
    with as_conformal_error("Reading y"):
        matrix = np.asarray(as_dense(y))
    if len(matrix) != rows:
        raise ConformalError(f"y has {count(len(matrix))}, and X has {rows:,}.")
    return matrix


def refuse_several_targets(y: Array) -> None:
    """Raise if ``y`` has several columns."""
    if y.ndim > 1:
        raise ConformalError(
            f"y must have one value for each of {count(len(y))}, but its shape is {y.shape}. "
            "This predictor takes one target, so pass one column."
        )


def as_one_column(y: Array) -> Array:
    """Checked targets as one number a row: a float, or the code of a label or a set of labels."""
    if y.ndim == 1:
        return y
    if y.dtype.kind == "f":
        return np.asarray(y.sum(axis=1))
    return np.asarray(pd.factorize(with_column(np.zeros(len(y), np.uint64), y))[0])


class LocalRows:
    """Rows in memory. ``y`` has one value a row, or several columns; they may have ``names``."""

    def __init__(self, data: TableLike, y: Array, names: list[str] | None = None) -> None:
        self.data, self.y, self.names = data, y, names

    @property
    def outputs(self) -> list[str] | None:
        """The names of several targets, or else their positions; None for one target."""
        return None if self.y.ndim == 1 else self.names or list(map(str, range(self.y.shape[1])))

    @property
    def target(self) -> str | None:
        """The name of a single target, if it has one."""
        return self.names[0] if self.names and self.y.ndim == 1 else None

    def __len__(self) -> int:
        return len(self.y)

    def preview(self) -> "LocalRows":
        """Rows that show the columns' types."""
        return self

    def local(self, seed: int = 0) -> "LocalRows":
        """Rows to learn from."""
        return self

    def labels(self) -> Array:
        """Every target value, perhaps repeated."""
        return self.y

    def split(self, size: int, seed: int) -> tuple["LocalRows", "LocalRows"]:
        """About ``size`` random rows, and the rest in their order."""
        chosen = generator(seed, "split").permutation(len(self)) < size
        return self.take(np.flatnonzero(chosen)), self.take(np.flatnonzero(~chosen))

    def take(self, rows: Array) -> "LocalRows":
        """Some of the rows."""
        return LocalRows(take(self.data, rows), self.y[rows], self.names)

    def map(self, work: Callable[["LocalRows"], R]) -> R:
        """Apply ``work`` to the rows."""
        return work(self)


def _from_spark(batch: pd.DataFrame, target: Sequence[str], zones: dict[str, str]) -> LocalRows:
    if zones:
        batch.attrs[SESSION_ZONES] = zones
    return _with_targets(batch.drop(columns=list(target)), batch, list(target))


class SparkRows:
    """Rows of a Spark DataFrame. Work runs on the executors, and only its result comes back."""

    def __init__(self, frame: Any, target: Any) -> None:
        names = list(target) if isinstance(target, list | tuple) and target else [target]
        if not all(isinstance(name, str) for name in names):
            raise ConformalError("With a Spark DataFrame, y must be the name of the target column.")
        for name in set(names) - set(frame.columns):
            raise ConformalError(f"There is no column {name!r}. {suggestion(name, frame.columns)}")
        self.frame, self.target = frame, names
        self._rows: int | None = None

    def __len__(self) -> int:
        if self._rows is None:
            self._rows = int(self.frame.count())
        return self._rows

    def _zones(self) -> dict[str, str]:
        zone = self.frame.sparkSession.conf.get("spark.sql.session.timeZone")
        return {name: zone for name, dtype in self.frame.dtypes if dtype == "timestamp"}

    def _fetch(self, frame: Any) -> LocalRows:
        return _from_spark(frame.toPandas(), self.target, self._zones())

    def preview(self) -> LocalRows:
        """Rows that show the columns' types."""
        return self._fetch(self.frame.limit(_PREVIEW_ROWS))

    def local(self, seed: int = 0) -> LocalRows:
        """A bounded random sample to learn from."""
        return self._fetch(self.frame.sample(min(1.0, _LOCAL_ROWS / max(len(self), 1)), seed))

    def labels(self) -> Array:
        """The distinct target values."""
        return self._fetch(self.frame.select([f"`{name}`" for name in self.target]).distinct()).y

    def split(self, size: int, seed: int) -> tuple[LocalRows, "SparkRows"]:
        """About ``size`` random rows, and the rest."""
        part, rest = self.frame.randomSplit([float(size), float(len(self) - size)], seed)
        return self._fetch(part), SparkRows(rest, self.target)

    def map(self, work: Callable[[LocalRows], R]) -> R:
        """Apply ``work`` to each batch, on the executors, and join the records that it gives."""
        target, zones = self.target, self._zones()

        def on_executor(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
            for batch in batches:
                try:
                    result: R | ConformalError = _from_spark(batch, target, zones).map(work)
                except ConformalError as error:  # Spark would bury it in a Java trace.
                    result = error
                yield pd.DataFrame({"result": [pickle.dumps(result)]})

        replies = self.frame.mapInPandas(on_executor, "result binary").collect()
        results: list[R] = [pickle.loads(reply.result) for reply in replies]
        for result in results:
            if isinstance(result, ConformalError):
                raise result
        return concatenate(results)
