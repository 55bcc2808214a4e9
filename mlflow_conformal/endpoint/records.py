"""Recorded answers: arrays with one entry a row, and the same as a table for Parquet."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_conformal.core.categories import spell
from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.contracts import Field
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array

Record: TypeAlias = dict[str, Array]
VERSION, ANSWER_ID, SERVED_AT = "model_version", "answer_id", "served_at"
CALIBRATION, LEVEL, PARAMS = "calibration_id", "confidence", "params"
ADDED_FIELDS = (Field(VERSION, str), Field(ANSWER_ID, str, nullable=True))
RESERVED = (VERSION, ANSWER_ID, SERVED_AT, CALIBRATION, LEVEL, PARAMS)
_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d|$)"


def to_table(record: Mapping[str, Array]) -> pa.Table:
    """What has several values a row becomes a column of lists."""
    return pa.table({name: _to_column(values) for name, values in record.items()})


def _to_column(values: Array) -> pa.Array:
    if values.ndim > 1:
        inner = values.reshape(len(values) * values.shape[1], *values.shape[2:])
        offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
        return pa.ListArray.from_arrays(offsets, _to_column(inner))
    try:
        return pa.array(values, from_pandas=values.dtype == object)
    except (pa.ArrowException, UnicodeError):  # One odd cell must not block all later answers.
        return pa.array(map(_as_text, values))


def _as_text(cell: object) -> str:
    return spell(cell).encode(errors="backslashreplace").decode()


def to_record(table: pa.Table) -> Record:
    """The inverse of `to_table`, without the lists whose lengths vary."""
    arrays = {name: _to_array(table[name].combine_chunks()) for name in table.column_names}
    return {name: values for name, values in arrays.items() if values is not None}


def _to_array(column: pa.Array) -> Array | None:
    if not pa.types.is_list(column.type):
        if column.null_count and not pa.types.is_string(column.type):
            return np.array(column.to_pylist(), object)
        return np.asarray(column.to_numpy(zero_copy_only=False, writable=True))
    lengths = pc.unique(column.value_lengths()).to_pylist()
    inner = _to_array(column.flatten())
    if len(lengths) != 1 or inner is None or column.null_count:
        return None
    return inner.reshape(len(column), lengths[0], *inner.shape[1:])


def in_order_by(record: Record, time: str) -> Record:
    """Sorted by a time. Rows that share it had no order, whatever their file's, so they mix."""
    draws = generator(0, time).random(len(record[time]))
    return take_rows(record, np.lexsort((draws, record[time])))


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """One table, with nulls where some lack a column."""
    return pa.concat_tables(tables, promote_options="permissive")


def key_text(values: Array, name: str) -> Array:
    """A key column as text, without the spaces that aligned files put around it."""
    cells = values.tolist() if values.dtype.kind != "M" else list(values)
    for cell in cells:
        if not isinstance(cell, str | int) and not _is_exact(cell):
            raise ConformalError(
                f"The key {name!r} holds {cell!r}, which names no row. Give each row a text, a "
                "date or a whole number, and send other numbers, or those of over 15 digits, as "
                "text in JSON."
            )
    return np.array([_as_text(cell).strip() for cell in cells], object)


def _is_exact(cell: Any) -> bool:
    """Whether it is the value that was meant. As floats, the keys 1.1 and 1.10 are one."""
    if isinstance(cell, float):
        return cell.is_integer() and abs(cell) < 2**53
    return np.ndim(cell) == 0 and not pd.isna(cell)


def key_hashes(columns: Mapping[str, Array]) -> Array:
    """A hash of each row's key. A number or a date has one, however it was spelt."""
    hashes = pd.util.hash_array(np.array([json.dumps(sorted(columns))], object))
    for name in sorted(columns):
        text = columns[name] if name == ANSWER_ID else _canonical(columns[name])
        hashes = hashes * np.uint64(1_000_003) + pd.util.hash_array(text, categorize=False)
    return np.asarray(hashes)


def _canonical(text: Array) -> Array:
    cells = pc.replace_substring_regex(pa.array(text, pa.string()), r"^(-?\d+)\.0$", r"\1")
    found, dated = (
        one.to_numpy(zero_copy_only=False)
        for one in (cells, pc.match_substring_regex(cells, _DATE))
    )
    if dated.any():
        times = pd.to_datetime(found[dated], format="ISO8601", utc=True, errors="coerce")
        instants = np.char.add("@", times.as_unit("us").asi8.astype(str))
        found[dated] = np.where(times.isna(), found[dated], instants)
    return np.asarray(found)
