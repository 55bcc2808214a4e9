"""The ``groups`` argument: ways to cut the evaluated rows, beside the predictor's own."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_vector
from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.core.types import Array, TableLike
from mlflow_conformal.inputs.sources import LocalRows, SparkRows
from mlflow_conformal.inputs.table import column_of

# Column names, one label a row, a function of the rows, or a dict of these by name.
GroupsLike: TypeAlias = Any
_RESERVED = ("all", "category", "class", "class and category")


class Grouping:
    """The groupings that were asked for."""

    def __init__(self, groups: GroupsLike, rows: LocalRows | SparkRows) -> None:
        self.ways: dict[str, GroupsLike] = {}
        for name, way in _named(groups, rows).items():
            if not callable(way) and np.ndim(way):
                if not isinstance(rows, LocalRows):
                    raise ConformalError("With a Spark DataFrame, groups must name columns.")
                way = as_vector(way, f"groups {name!r}", len(rows))
            self.ways[f"{name} (requested)" if name in _RESERVED else str(name)] = way

    def measure(self, data: TableLike) -> dict[str, Array]:
        """Each row's value in each grouping."""
        values = {}
        for name, way in self.ways.items():
            if callable(way):
                with as_conformal_error(f"groups {name!r}"):
                    values[name] = as_vector(way(data), f"groups {name!r}", data.shape[0])
            else:
                values[name] = way if np.ndim(way) else column_of(data, way)
        return values

    def finish(self, values: dict[str, Array]) -> dict[str, Categories]:
        """The groups of all rows."""
        found = {name: Categories.of(column) for name, column in values.items()}
        for name, categories in found.items():
            categories.refuse_identifier(f"groups {name!r}")
        return {name: categories.in_order() for name, categories in found.items()}


def _named(groups: GroupsLike, rows: LocalRows | SparkRows) -> dict[Hashable, GroupsLike]:
    if groups is None:
        return {}
    if isinstance(groups, Mapping | pd.DataFrame):
        return dict(groups.items())
    if isinstance(groups, str | int):
        return {groups: groups}
    if isinstance(groups, list | tuple):
        columns = list(
            getattr(rows.data if isinstance(rows, LocalRows) else rows.frame, "columns", ())
        )
        distinct = len(set(groups)) == len(groups)
        if distinct and (len(groups) < len(rows) or set(groups) <= set(columns)):
            return {name: name for name in groups}
    return {getattr(groups, "name", None) or "group": groups}
