"""Labelled rows, with what the user says about how they were drawn."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_vector, generator, refuse_rows
from mlflow_conformal.core.errors import ConformalError, SeenRowsError, listing
from mlflow_conformal.core.parts import State
from mlflow_conformal.core.types import Array, ColumnName, PerRow, TableLike
from mlflow_conformal.inputs.sources import LocalRows, R, SparkRows, labelled
from mlflow_conformal.inputs.table import column_of

# A month, quarter or week, such as 2018-01, 2018Q1 or 2018-W05.
PERIOD = r"((?:19|20)\d\d)(?:[-/]|[- ]?[MQW])(\d\d?)"


@dataclass(frozen=True)
class Origins:
    """Each row's time, as a number, and its entity, where they are declared.

    ``dates`` are the first and the last, if the times are dates.
    """

    time: Array | None = None
    entity: Array | None = None
    dates: list[str] | None = None

    def ranks(self, seed: int) -> Array:
        """An order in which to cut rows into parts: by entity at random, or else by time."""
        if self.entity is None:
            return np.asarray(self.time)
        entities = Categories.of(self.entity)
        return generator(seed, "entities").permutation(len(entities.names))[entities.codes]


@dataclass(frozen=True)
class Sample:
    """Rows, and their ``time`` and ``entity``: each a column's name, one value a row, or None."""

    rows: LocalRows | SparkRows
    time: PerRow = None
    entity: PerRow = None
    independent: bool = False
    unseen: bool = False

    @classmethod
    def of(
        cls,
        X: TableLike,
        y: PerRow,
        time: PerRow = None,
        entity: PerRow = None,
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
            if value is not None and np.ndim(value):
                if not isinstance(rows, LocalRows):
                    raise ConformalError(f"With a Spark DataFrame, {name} must name a column.")
                given[name] = as_vector(value, name, len(rows))
        return cls(rows, given["time"], given["entity"], bool(independent), bool(unseen))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def given(self) -> dict[str, Any]:
        """The time and the entity, where they are declared."""
        both = {"time": self.time, "entity": self.entity}
        return {role: value for role, value in both.items() if value is not None}

    @property
    def declared(self) -> bool:
        """Whether the user said anything."""
        return self.independent or bool(self.given)

    @property
    def named(self) -> dict[str, Any]:
        """The columns that were named, by their role."""
        return {role: value for role, value in self.given.items() if not np.ndim(value)}

    def or_as_before(self, named: dict[str, ColumnName] | None) -> Self:
        """Unless something is declared, take the columns that calibration named, where present."""
        if self.declared or not named:
            return self
        present = getattr(self.rows.preview().data, "columns", ())
        found: State = {role: name for role, name in named.items() if name in present}
        return replace(self, **found)

    def values(self, role: str, data: TableLike) -> Array:
        """The time or the entity of each row of ``data``, as it was given."""
        given = self.given[role]
        return np.asarray(given) if np.ndim(given) else column_of(data, given)

    def origins(self, data: TableLike) -> Origins:
        """The time and the entity of each row of ``data``."""
        found = {role: self.values(role, data) for role in self.given}
        for role, values in found.items():
            refuse_rows(pd.isna(values), f"The {role} is missing", "Fill in or remove those rows.")
        return Origins(as_instants(found["time"]) if "time" in found else None, found.get("entity"))

    def map(self, work: Callable[[LocalRows], R]) -> tuple[R, Origins]:
        """Apply ``work`` to the rows, wherever they are."""
        origins = replace(self, rows=LocalRows(None, np.zeros(0))).origins  # Spark pickles it.
        return self.rows.map(lambda rows: (work(rows), origins(rows.data)))

    def take(self, rows: Array) -> Self:
        """Some of the rows, which must be in memory."""
        vectors = {role: value[rows] for role, value in self.given.items() if np.ndim(value)}
        return replace(self, rows=self.rows.local().take(rows), **vectors)

    def in_order_of_time(self) -> LocalRows:
        """The rows in memory, sorted by their time if they have one."""
        rows = self.rows.local()
        times = self.origins(rows.data).time
        return rows if times is None else rows.take(np.argsort(times, kind="stable"))

    def split(self, size: int, seed: int) -> tuple[LocalRows, Self]:
        """About ``size`` rows to learn from, and the rest: other entities, or else later rows."""
        if not self.given:
            part, rest = self.rows.split(size, seed)
            return part, replace(self, rows=rest)
        if not isinstance(self.rows, LocalRows):
            raise ConformalError("With time or entity on Spark, this method needs train.")
        ranks = self.origins(self.rows.data).ranks(seed)
        first = ranks < np.partition(ranks, size)[size]
        return self.rows.take(np.flatnonzero(first)), self.take(np.flatnonzero(~first))


def refuse_shared_entities(sample: Sample, train: TableLike) -> bool:
    """Raise if the model was trained on the sample's entities. Tells whether that could show."""
    name = sample.named.get("entity")
    if name is None or name not in getattr(train, "columns", ()):
        return False
    known, new = (
        Categories.of(column_of(d, name)).names for d in (train, sample.rows.preview().data)
    )
    if shared := sorted(set(known) & set(new)):
        raise SeenRowsError(
            f"{len(shared):,} of the {len(new):,} values of {name!r} are in the training rows too "
            f"({listing(shared, 3)}), so new ones would not be covered. Split the table by it."
        )
    return True


def as_instants(values: Array) -> Array:
    """Numbers that ascend with time, from numbers, dates, periods or ISO 8601 text."""
    column = pd.Series(values).infer_objects()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    elif len(column) and isinstance(values[0], str) and re.fullmatch(PERIOD, values[0]):
        parts = column.str.extract(f"^{PERIOD}$").astype(float)
        column = column if parts[0].hasnans else 100 * parts[0] + parts[1]
    if column.dtype.kind in "fiu":
        return np.asarray(column)
    if column.dtype.kind != "m":
        column = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    remedy = "Give numbers, dates, or text such as 2024-05-31."
    refuse_rows(column.isna().to_numpy(), "The time is not understood", remedy)
    return np.asarray(column.dt.as_unit("us").astype(np.int64))


def date_range(values: Array) -> list[str] | None:
    """The first and the last of some times as text, if they are dates."""
    if pd.Series(values).infer_objects().dtype.kind in "fium":
        return None
    instants = as_instants(values[pd.notna(values)])
    ends = pd.to_datetime([instants.min(), instants.max()], unit="us")
    return [end.isoformat() for end in ends] if instants.dtype.kind == "i" else None


def entity_weights(
    entities: Array, categories: Array, rng: np.random.Generator | None = None
) -> Array:
    """Weights under which each entity counts once in each category (Lee, Barber, Willett 2023).

    With ``rng``, one random row of each gets all its weight (Dunn, Wasserman and Ramdas 2023).
    """
    cells = Categories.of(entities).codes * (int(categories.max()) + 1) + categories
    if rng is not None:
        order, weights = rng.permutation(len(cells)), np.zeros(len(cells))
        weights[order] = ~pd.Index(cells[order]).duplicated()
        return weights
    _, places, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    return np.asarray(1 / sizes[places])
