"""Labelled rows, held on this machine or in Spark, behind one interface."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mlflow_conformal.core.checks import as_vector, generator
from mlflow_conformal.core.errors import ConformalError, suggestion
from mlflow_conformal.core.records import concatenate
from mlflow_conformal.core.types import Array, PerRow, TableLike
from mlflow_conformal.inputs.table import as_data, column_of, take
from mlflow_conformal.inputs.times import SESSION_ZONES

R = TypeVar("R")

_PREVIEW_ROWS = 10_000
_LOCAL_ROWS = 100_000


def labelled(X: TableLike, y: PerRow) -> "LocalRows | SparkRows":
    """Rows with targets. ``y`` holds the targets, or names their column in ``X``."""
    if hasattr(X, "mapInPandas"):
        return SparkRows(X, y)
    data = as_data(X)
    if isinstance(y, str) and isinstance(data, pd.DataFrame):
        return LocalRows(data.drop(columns=y, errors="ignore"), column_of(data, y))
    return LocalRows(data, as_vector(y, "y", data.shape[0]))


class LocalRows:
    """Rows in memory."""

    def __init__(self, data: TableLike, y: Array) -> None:
        self.data, self.y = data, y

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
        return LocalRows(take(self.data, rows), self.y[rows])

    def map(self, work: Callable[["LocalRows"], R]) -> R:
        """Apply ``work`` to the rows."""
        return work(self)


def _from_spark(batch: pd.DataFrame, target: str, zones: dict[str, str]) -> LocalRows:
    if zones:
        batch.attrs[SESSION_ZONES] = zones
    return labelled(batch, target).local()


class SparkRows:
    """Rows of a Spark DataFrame. Work runs on the executors, and only its result comes back."""

    def __init__(self, frame: Any, target: Any) -> None:
        if not isinstance(target, str):
            raise ConformalError("With a Spark DataFrame, y must be the name of the target column.")
        if target not in frame.columns:
            raise ConformalError(
                f"There is no column {target!r}. {suggestion(target, frame.columns)}"
            )
        self.frame, self.target = frame, target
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
        return self._fetch(self.frame.select(f"`{self.target}`").distinct()).y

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
