"""Write answers as flat columns: to a file, whole or not at all, or to standard output."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute, csv, parquet

from mlflow_conformal.core.categories import spell
from mlflow_conformal.core.contracts import Field, Request
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array
from mlflow_conformal.files.sources import format_of

_FORMATS = ("csv", "tsv", "parquet", "jsonl")
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER = r"^[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?$"


def flatten(
    fields: Sequence[Field], request: Request, reply: dict[str, Array], kept: pd.DataFrame
) -> pa.Table:
    """The kept columns, then the reply with a column for each entry of its lists."""
    columns: dict[str, pa.Array] = {}
    for field in fields:
        values = reply[field.name]
        if field.labels is not None and field.dtype is bool:
            labels = np.array([spell(label) for label in field.entries(request)], object)
            ends = np.append(0, values.sum(axis=1).cumsum())
            members = labels[values.nonzero()[1]]
            lists = pa.ListArray.from_arrays(ends, _text(members))
            columns[field.name] = compute.binary_join(lists, "|")
        parts = (
            zip(field.headings(request), values.T, strict=True)
            if field.per
            else [(field.name, values)]
        )
        for heading, part in parts:
            gaps = ~np.isfinite(part) if part.dtype.kind == "f" else None
            columns[heading] = pa.array(part, _type_of_blanks(field), mask=gaps)
    clashes = columns.keys() & set(kept.columns)
    own = {
        f"input_{name}" if name in clashes else name: pa.array(kept[name], from_pandas=True)
        for name in kept
    }
    return pa.table(own | columns)


def _type_of_blanks(field: Field) -> pa.DataType | None:
    """The type of a column of which a whole piece may be blank."""
    if field.choices is not None:
        return pa.array(field.choices).type
    return pa.string() if field.dtype is str and field.nullable else None


def _text(values: Any) -> Any:
    return pa.array(values, pa.string())


def _defused(text: Any) -> Any:
    """Text that a spreadsheet would run gets a leading apostrophe."""
    if pa.types.is_nested(text.type):
        text = _text([json.dumps(cell, default=str) for cell in text.to_pylist()])
    text = text.cast(pa.string())
    risky = compute.and_not(
        compute.match_substring_regex(text, _FORMULA),
        compute.match_substring_regex(text, _SIGNED_NUMBER),
    )
    return compute.if_else(risky, compute.binary_join_element_wise("'", text, ""), text)


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    textual = (
        pa.types.is_string,
        pa.types.is_large_string,
        pa.types.is_dictionary,
        pa.types.is_null,
        pa.types.is_nested,
    )
    columns = [_defused(c) if any(test(c.type) for test in textual) else c for c in table.columns]
    return pa.table(columns, _defused(_text(table.column_names)).to_pylist())


def write_to(sink: BinaryIO, tables: Iterator[pa.Table], kind: str = "csv") -> None:
    """Write consecutive tables to an open file."""
    if kind == "parquet":
        first = next(tables)
        with parquet.ParquetWriter(sink, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(first.schema))
        return
    for number, table in enumerate(tables):
        if kind == "jsonl":
            lines = (json.dumps(row, default=str) + "\n" for row in table.to_pylist())
            sink.write("".join(lines).encode())
        else:
            options = csv.WriteOptions(
                include_header=number == 0, delimiter="\t" if kind == "tsv" else ","
            )
            csv.write_csv(_for_spreadsheets(table), sink, options)


def write(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write tables in the format that the name says. A failure leaves ``path`` as it was."""
    kind, compression = format_of(path)
    if kind not in _FORMATS or (kind == "parquet" and compression):
        raise ConformalError(
            f"Cannot write {path.name}. End its name with .{', .'.join(_FORMATS)}."
        )
    if not path.parent.is_dir():
        raise ConformalError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        draft = Path(folder, path.name)
        with pa.output_stream(draft, compression) as sink:
            write_to(sink, iter(tables), kind)
        draft.replace(path)
