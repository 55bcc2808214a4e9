"""Labelled rows, with what the user says about how they were drawn."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_vector, generator, refuse_rows
from mlflow_conformal.core.errors import ConformalError, SeenRowsError, listing
from mlflow_conformal.core.sources import Columns, LocalRows, SparkRows, Work, labelled
from mlflow_conformal.core.table import column_of, take


@dataclass(frozen=True)
class Sample:
    """Rows, and their ``time`` and ``entity``: each a column's name, one value a row, or None."""

    rows: LocalRows | SparkRows
    time: Any = None
    entity: Any = None
    independent: bool = False
    unseen: bool = False

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        time: Any = None,
        entity: Any = None,
        independent: bool = False,
        unseen: bool = False,
    ) -> Self:
        """Check the arguments."""
        rows, given = labelled(X, y), {"time": time, "entity": entity}
        if independent and (time is not None or entity is not None):
            raise ConformalError(
                "Rows with a time or an entity are not independent. Give one only."
            )
        for name, value in given.items():
            if np.ndim(value):
                if not isinstance(rows, LocalRows):
                    raise ConformalError(f"With a Spark DataFrame, {name} must name a column.")
                given[name] = as_vector(value, name, len(rows))
        return cls(rows, given["time"], given["entity"], bool(independent), bool(unseen))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def _given(self) -> dict[str, Any]:
        both = {"time": self.time, "entity": self.entity}
        return {role: value for role, value in both.items() if value is not None}

    @property
    def declared(self) -> bool:
        """Whether the user said anything."""
        return self.independent or bool(self._given)

    @property
    def named(self) -> dict[str, Any]:
        """The columns that were named, by their role."""
        return {role: value for role, value in self._given.items() if not np.ndim(value)}

    def or_as_before(self, named: dict[str, Any]) -> Self:
        """Unless something is declared, take the columns that calibration named, where present."""
        if self.declared or not named:
            return self
        present = getattr(self.rows.preview().data, "columns", ())
        return replace(self, **{role: name for role, name in named.items() if name in present})

    def measure(self, data: Any) -> Columns:
        """Each row's ``time`` as a number and its ``entity``, where they are declared."""
        found = {
            role: value if np.ndim(value) else column_of(data, value)
            for role, value in self._given.items()
        }
        for role, values in found.items():
            refuse_rows(pd.isna(values), f"The {role} is missing", "Fill in or remove those rows.")
        return found | ({"time": as_instants(found["time"])} if "time" in found else {})

    def map(self, work: Work) -> Columns:
        """Apply ``work(data, y)`` to the rows, and add what ``measure`` gives."""
        measure = replace(self, rows=LocalRows(None, np.zeros(0))).measure  # Spark pickles it.
        return self.rows.map(lambda data, y: measure(data) | work(data, y))

    def take(self, rows: Array) -> Self:
        """Some of the rows, which must be in memory."""
        local = self.rows.local()
        vectors = {role: value[rows] for role, value in self._given.items() if np.ndim(value)}
        return replace(self, rows=LocalRows(take(local.data, rows), local.y[rows]), **vectors)

    def in_order_of_time(self) -> LocalRows:
        """The rows in memory, sorted by their time if they have one."""
        local = replace(self, rows=self.rows.local())
        times = local.measure(local.rows.local().data).get("time")
        return (
            local if times is None else local.take(np.argsort(times, kind="stable"))
        ).rows.local()

    def split(self, size: int, seed: int) -> tuple[LocalRows, Self]:
        """About ``size`` rows to learn from, and the rest: other entities, or else later rows."""
        if not self._given:
            part, rest = self.rows.split(size, seed)
            return part, replace(self, rows=rest)
        if not isinstance(self.rows, LocalRows):
            raise ConformalError("With time or entity on Spark, this method needs train.")
        ranks = unit_ranks(self.measure(self.rows.data), seed)
        first = ranks < np.partition(ranks, size)[size]
        return self.take(np.flatnonzero(first)).rows.local(), self.take(np.flatnonzero(~first))


def refuse_shared_entities(sample: Sample, train: Any) -> None:
    """Raise if the model was trained on the sample's entities, whose rows it predicts too well."""
    name = sample.named.get("entity")
    if name is None or name not in getattr(train, "columns", ()):
        return
    known, new = (
        Categories.of(column_of(d, name)).names for d in (train, sample.rows.preview().data)
    )
    if shared := sorted(set(known) & set(new)):
        raise SeenRowsError(
            f"{len(shared):,} of the {len(new):,} values of {name!r} are in the training rows too "
            f"({listing(shared, 3)}), so new ones would not be covered. Split the table by it."
        )


def unit_ranks(measured: Columns, seed: int) -> Array:
    """An order in which to cut rows into parts: by entity at random, or else by time."""
    if "entity" not in measured:
        return measured["time"]
    entities = Categories.of(measured["entity"])
    return generator(seed, "entities").permutation(len(entities.names))[entities.codes]


def as_instants(values: Array) -> Array:
    """Numbers that ascend with time, from numbers, dates or ISO 8601 text."""
    column = pd.Series(values).infer_objects()
    if column.dtype.kind in "fiu":
        return np.asarray(column)
    if column.dtype.kind != "m":
        column = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    remedy = "Give numbers, dates, or text such as 2024-05-31."
    refuse_rows(column.isna().to_numpy(), "The time is not understood", remedy)
    return np.asarray(column.dt.as_unit("us").astype(np.int64))


def entity_weights(entities: Array, categories: Array) -> Array:
    """Weights under which each entity counts once in each category (Lee, Barber, Willett 2023)."""
    cells = Categories.of(entities).codes * (int(categories.max()) + 1) + categories
    _, places, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    return np.asarray(1 / sizes[places])
