"""Which columns of a table could tell a row's time or entity, by their form and name."""

import re

import numpy as np
import pandas as pd
from pandas.api import types

from mlflow_conformal.core.types import Array, ColumnName
from mlflow_conformal.premises.sample import as_instants

_ID_WORD = re.compile(
    "u?u?id|pid|patient|subject|participant|person|user|customer|client|account|member|student"
    "|employee|household|speaker|session|device|sensor|machine|store|shop|site"
)
_TIME_WORDS = frozenset({"time", "timestamp", "ts", "date", "datetime", "year"})
# With fewer values, a column is a category that new rows will share, unless its name says not.
_FEWEST_ENTITIES, _FEWEST_NAMED_ENTITIES = 50, 10


def _words(name: ColumnName) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))]


def is_named_as_id(name: ColumnName) -> bool:
    """Whether a name is like ``patient``, ``store_id`` or ``CustomerNo``."""
    words = [word for word in _words(name) if word not in ("no", "nr", "nbr", "number", "code")]
    return bool(words) and _ID_WORD.fullmatch(words[-1]) is not None


def is_named_as_time(name: ColumnName) -> bool:
    """Whether a name is like ``timestamp`` or ``order_date``."""
    words = _words(name)
    return bool(words) and words[-1] in _TIME_WORDS and (len(words) == 1 or words[-1] != "year")


def time_columns(frame: pd.DataFrame) -> dict[str, Array]:
    """The instants in each complete column of dates, or of numbers that are named as a time."""
    found = {}
    for name, column in frame.items():
        first = column.iloc[0]
        dated = hasattr(first, "isoformat") and hasattr(first, "year")
        dated |= isinstance(first, str) and re.match(r"\d{4}-\d\d-\d\d", first) is not None
        if dated or (column.dtype.kind in "fiu" and is_named_as_time(name)):
            try:
                instants = as_instants(column.to_numpy())
            except ValueError:
                continue
            if not np.isnan(instants).any() and np.ptp(instants) > 0:
                found[name] = instants
    return found


def entity_columns(frame: pd.DataFrame) -> dict[str, Array]:
    """Codes, in the order of the values, of each column that could name recurring entities."""
    found = {}
    for name, column in frame.items():
        named, numeric = is_named_as_id(name), types.is_numeric_dtype(column)
        if column.dtype.kind in "Mmb" or (column.dtype.kind == "f" and not named):
            continue
        try:
            codes, values = pd.factorize(column, sort=numeric)
        except TypeError:  # Cells that are lists.
            continue
        fewest = _FEWEST_NAMED_ENTITIES if named else _FEWEST_ENTITIES
        if not fewest <= len(values) <= 0.9 * len(codes):
            continue
        # Measurements leave gaps in their range, and serial numbers do not.
        if named or not numeric or int(values[-1]) - int(values[0]) < 3 * len(values):
            found[name] = codes
    return found


def is_row_number(name: ColumnName, column: pd.Series) -> bool:
    """Whether whole numbers only count or identify the rows."""
    if column.dtype.kind not in "iu" or column.nunique() <= max(0.9 * len(column), 20):
        return False
    dense = int(column.max()) - int(column.min()) < 1.5 * len(column)
    return dense or is_named_as_id(name) or is_sorted(column.to_numpy())


def is_sorted(values: Array, runs: int = 1) -> bool:
    """Whether numbers that are not all equal ascend or descend, in at most so many ``runs``."""
    falls, rises = (values[1:] < values[:-1]).sum(), (values[1:] > values[:-1]).sum()
    return bool(min(falls, rises) < runs and max(falls, rises) > 0 and not np.isnan(values).any())
