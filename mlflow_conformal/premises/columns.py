"""Which columns of a table could tell a row's time or entity, by their form and name."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.api import types

from mlflow_conformal.core.types import Array, ColumnName
from mlflow_conformal.premises.sample import PERIOD, as_instants

_ID_WORD = re.compile(
    "u?u?id|pid|patient|subject|participant|person|user|customer|client|account|member|student"
    "|employee|household|speaker|session|device|sensor|machine|store|shop|site"
    "|hospital|clinic|doctor|physician|school|teacher|farm|cent(er|re)|lab|batch|team|vehicle|animal"
)
_TIME_WORDS = frozenset({"time", "timestamp", "ts", "date", "datetime"})
# These count time if they go on past one cycle.
_CYCLES = {"year": 0, "quarter": 4, "month": 12, "week": 53, "day": 31}
# Such a date describes the row, and does not say when it was drawn.
_ATTRIBUTE_WORDS = frozenset({"birth", "birthdate", "birthday", "born", "dob", "built"})
# With fewer values, a column is a category that new rows will share, unless its name says not.
FEWEST_ENTITIES, _FEWEST_NAMED_ENTITIES = 50, 5


def _words(name: ColumnName) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))]


def is_named_as_id(name: ColumnName) -> bool:
    """Whether a name is like ``patient``, ``store_id`` or ``CustomerNo``."""
    words = [word for word in _words(name) if word not in ("no", "nr", "nbr", "number", "code")]
    return bool(words) and _ID_WORD.fullmatch(words[-1]) is not None


def _tells_time(name: ColumnName, values: pd.Series) -> bool:
    """Whether these are dates, or numbers that are named like ``order_date`` or ``week``."""
    words, first = _words(name) or [""], values.iloc[0]
    if not _ATTRIBUTE_WORDS.isdisjoint(words):
        return False
    if values.dtype.kind in "fiu":
        return words[-1] in _TIME_WORDS or bool(values.max() > _CYCLES.get("".join(words), np.inf))
    spelt = isinstance(first, str) and re.match(rf"\d{{4}}-\d\d-\d\d|{PERIOD}$", first)
    return bool(spelt) or hasattr(first, "year")


def time_columns(frame: pd.DataFrame, varying: bool = True) -> dict[str, Array]:
    """The instants in each column that tells the time. Gaps count as the earliest."""
    found = {}
    for name, column in frame.items():
        known = column.notna().to_numpy()
        if 2 * known.sum() > len(known) and _tells_time(name, values := column[known]):
            with suppress(ValueError):
                instants = as_instants(values.to_numpy())
                if np.ptp(instants) > 0 or not varying:
                    found[name] = np.full(len(known), instants.min())
                    found[name][known] = instants
    return found


def entity_columns(frame: pd.DataFrame, rows: Array) -> dict[str, tuple[Array, Array]]:
    """For each column that could name recurring entities: rows to test, and their codes.

    They are the given ``rows``, unless too few of an entity's rows are among those. Codes are in
    the order of the values.
    """
    found = {}
    for name, column in frame.items():
        named, numeric = is_named_as_id(name), types.is_numeric_dtype(column)
        if column.dtype.kind in "Mmb" or (column.dtype.kind == "f" and not named):
            continue
        with suppress(TypeError):  # Cells that are lists.
            tested, (codes, values) = rows, pd.factorize(column.iloc[rows], sort=numeric)
            # Measurements leave gaps in their range, and serial numbers do not.
            span = int(values[-1]) - int(values[0]) if numeric and not named and len(values) else 0
            recurs = named or len(values) < len(rows)
            if len(rows) < min(2 * len(values), len(frame)) and recurs and span < len(frame):
                codes, values = pd.factorize(column, sort=numeric)
                tested = np.flatnonzero(codes % -(-len(frame) // len(rows)) == 0)[: 2 * len(rows)]
            fewest = _FEWEST_NAMED_ENTITIES if named else FEWEST_ENTITIES
            if fewest <= len(values) <= 0.9 * len(codes) and span < 3 * len(values):
                found[name] = tested, codes if tested is rows else codes[tested]
    return found


def is_row_number(name: ColumnName, column: pd.Series) -> bool:
    """Whether whole numbers only count or identify the rows."""
    if column.dtype.kind not in "iu" or column.nunique() <= max(0.9 * len(column), 20):
        return False
    dense = int(column.max()) - int(column.min()) < 1.5 * len(column)
    return dense or is_named_as_id(name) or is_sorted(column.to_numpy())


def is_sorted(values: Array, runs: int = 1) -> bool:
    """Whether numbers that are not all equal ascend or descend, in at most so many ``runs``."""
    falls = (values[1:] < values[:-1]).sum()
    rises = (values[1:] > values[:-1]).sum()
    return bool(min(falls, rises) < runs and max(falls, rises) > 0 and not np.isnan(values).any())
