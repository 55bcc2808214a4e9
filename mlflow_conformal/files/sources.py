"""Blocks of cells from a file of any format, indexed by their place in the file."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.files.header import Options, name_columns
from mlflow_conformal.files.text import delimited
from mlflow_conformal.files.workbooks import worksheet

TYPED_FORMATS = ("parquet", "jsonl")
_FORMATS = {"pq": "parquet", "ndjson": "jsonl", "json": "jsonl"}
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
_NOT_TEXT, _OBJECTS_A_BLOCK = "[\0\udc80-\udcff]", 20_000


def format_of(path: Path) -> tuple[str, str | None]:
    """A file's format and compression, by its name."""
    *_, inner, outer = f".{path.name.lower()}".split(".")
    suffix = inner if outer in _COMPRESSIONS else outer
    return _FORMATS.get(suffix, suffix), _COMPRESSIONS.get(outer)


def blocks_of(path: Path, options: Options) -> Iterator[pd.DataFrame]:
    """The wanted columns, in at least one block."""
    kind, lines = format_of(path)[0], _lines(path, options.encoding)
    if not path.stat().st_size:
        raise ConformalError("The file is empty.")
    if kind in ("xlsx", "xlsm", "xlsb", "xls", "ods"):
        return worksheet(path, options)
    if kind == "parquet":
        return _parquet_batches(path, options)
    return _json_objects(lines, options) if kind == "jsonl" else delimited(lines, options)


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Bytes do not say their code page, so it is the stated one, UTF-8, or UTF-16 with its mark."""
    with io.BufferedReader(pa.input_stream(path, format_of(path)[1])) as file:
        marked = file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        codec = encoding or ("UTF-16" if marked else "UTF-8")
        for number, line in enumerate(io.TextIOWrapper(file, codec, "surrogateescape", ""), 1):
            if (number == 1 or not line.isascii()) and (bad := re.search(_NOT_TEXT, line)):
                shown = re.sub(_NOT_TEXT, "\ufffd", line[max(bad.start() - 60, 0) :][:80].strip())
                raise ConformalError(
                    f"Line {number} is not {codec} text: {shown!r}. Name the file's encoding, as "
                    "in --encoding cp1252, which is Excel's usual choice, or unpack an archive."
                )
            yield line.removeprefix("\ufeff")


def _json_objects(lines: Iterator[str], options: Options) -> Iterator[pd.DataFrame]:
    objects, header, done = _objects(lines), list[str](), 0
    while (batch := list(islice(objects, _OBJECTS_A_BLOCK))) or not done:
        block = pd.DataFrame(batch, _numbered(done, len(batch)), dtype=object)
        header = list(dict.fromkeys([*header, *block])) or list(options.types)
        done = done + max(len(batch), 1)
        names = {header[place]: name for place, name in name_columns(header, options).items()}
        yield block.reindex(columns=list(names)).rename(columns=names)


def _objects(lines: Iterator[str]) -> Iterator[dict[str, Any]]:
    remedy = "Write one JSON object for each row: a line each, or all in one array."
    for number, line in enumerate(lines, 1):
        try:
            array = line.lstrip().startswith("[")
            items = json.loads(line + "".join(lines) if array else f"[{line.strip()}]")
        except json.JSONDecodeError as error:
            place = number + error.lineno - 1
            raise ConformalError(f"Line {place} is not valid: {error.msg}. {remedy}") from None
        if any(not isinstance(one, dict) or {*map(type, one.values())} == {dict} for one in items):
            raise ConformalError(f"Line {number} holds something other than rows. {remedy}")
        yield from items


def _parquet_batches(path: Path, options: Options) -> Iterator[pd.DataFrame]:
    """Only the wanted columns are read. A named index is one of them."""
    with parquet.ParquetFile(path) as file:
        header, done = file.schema_arrow.names, 0
        names = {header[place]: name for place, name in name_columns(header, options).items()}
        batches = file.iter_batches(1 + PIECE_CELLS // max(len(names), 20), columns=list(names))
        for batch in batches if file.metadata.num_rows else [file.read(list(names))]:
            block = batch.to_pandas()
            block = block.reset_index(drop=names.keys().isdisjoint(block.index.names))
            yield block.rename(columns=names).set_axis(_numbered(done, len(block)))
            done += len(block)


def _numbered(done: int, rows: int) -> pd.Index:
    return pd.RangeIndex(done + 1, done + rows + 1, name="row")
