"""Blocks of cells from delimited text, JSON and Parquet, indexed by their place in the file."""

import codecs
import csv
import gzip
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import parquet

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.files.layout import HEAD_ROWS, Row, find_header, find_table, name_columns
from mlflow_conformal.files.options import Options
from mlflow_conformal.files.rows import TEXT, block_rows, text_blocks

_LONGEST_CELL = 2**24
_SPACES_AFTER_QUOTES = re.compile(r'("[^"]*")( +(?=[,;|\t\r\n]))?')


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Bytes do not say their code page, so it is the stated one, UTF-8, or UTF-16 with its mark."""
    opened: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opened(path, "rb") as start:
        marked = start.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    name = codecs.lookup(encoding or ("utf-16" if marked else "utf-8")).name
    codec = "utf-8-sig" if name == "utf-8" else name
    try:
        with opened(path, "rt", encoding=codec, newline="") as text:
            yield from text
    except UnicodeDecodeError:
        with opened(path, "rt", encoding=codec, errors="replace") as text:
            number, line = next(pair for pair in enumerate(text, 1) if "\ufffd" in pair[1])
        shown = line[max(line.index("\ufffd") - 60, 0) :][:80].strip()
        raise ConformalError(
            f"Line {number} is not {name.upper()} text: {shown!r}. Name the file's encoding, as in "
            "--encoding cp1252, which is Excel's usual choice."
        ) from None


def delimited(path: Path, options: Options) -> Iterator[pd.DataFrame]:
    """Cells as text. Quotes must be as in RFC 4180, apart from spaces around them."""
    head = list(islice(_lines(path, options.encoding), HEAD_ROWS))
    if "\0" in "".join(head[:1]):
        raise ConformalError("It is not text, or it needs --encoding, such as utf-16-le.")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    separator = options.separator or max(",;\t| ", key=lambda one: _merit(head, one, options))
    spaced_quote = re.compile(f'{re.escape(separator)} +"(?!"\\w)').search
    padded = any(spaced_quote(line) for line in _lines(path, options.encoding) if ' "' in line)
    reader = _split(_lines(path, options.encoding), separator, options, padded, strict=True)
    # R's write.table gives its quoted row names no heading.
    header, body = find_table(_rows(reader), options, row_names="".join(head[-1:])[:1] == '"')
    for block in text_blocks(header, body, options, "line"):
        block.attrs["separator"] = separator
        yield block


def _split(lines: Iterable[str], mark: str, options: Options, padded: bool, strict: bool) -> Any:
    if mark == " ":
        lines, padded = (line.expandtabs(1).strip() + "\n" for line in lines), True
    elif padded:
        lines = (_SPACES_AFTER_QUOTES.sub(r"\1", line) for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=mark, quoting=quoting, skipinitialspace=padded, strict=strict
    )


def _merit(head: list[str], separator: str, options: Options) -> tuple[int, bool, int, int]:
    """The best separator shows most wanted names, and then the evenest rows."""
    rows = list(_split(head, separator, options, padded=True, strict=False))
    place, hits = find_header(rows, options.required)
    width, *below = [len(row) for row in rows[place:] if row]
    if separator == " ":  # It also separates words, so only wanted names over columns count.
        return hits * (min(below, default=width) >= width), False, 0, 0
    return hits, width > 1, below.count(width), width


def _rows(reader: Any) -> Iterator[Row]:
    """Each row of a CSV reader, with the line on which it starts."""
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and any(_holds_rows(c, cells, reader.dialect) for c in cells):
                raise csv.Error
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise ConformalError(
            f"A quote in line {line} is not closed where its cell ends. Correct it, or pass "
            "--no-quotes if the file does not quote its cells."
        ) from None


def _holds_rows(cell: str, row: list[str], dialect: Any) -> bool:
    """Whether two stray quotes, such as ditto marks, have made one cell of whole rows."""
    expected = len(re.findall("[\r\n]+", cell)) * (len(row) - 1)
    prose = dialect.delimiter == "," and 2 * len(re.findall(r"\w,\s", cell)) >= expected
    return 0 < expected == cell.count(dialect.delimiter) and (dialect.skipinitialspace or not prose)


def json_objects(path: Path, options: Options) -> Iterator[pd.DataFrame]:
    """A row for each object. The cells are Python's values."""
    objects, header, start = _objects(_lines(path, options.encoding)), list[str](), 1
    while batch := list(islice(objects, block_rows(8 * len(header)))):
        block = pd.DataFrame(batch, _numbered(start, len(batch)), dtype=object)
        header, start = list(dict.fromkeys([*header, *block.columns])), start + len(batch)
        names = {header[place]: name for place, name in name_columns(header, options).items()}
        yield block.reindex(columns=list(names)).rename(columns=names)
    if not header:
        raise ConformalError("The file is empty.")


def _objects(lines: Iterator[str]) -> Iterator[dict[str, Any]]:
    remedy = "Write one JSON object for each row: a line each, or all in one array."
    for number, line in enumerate(lines, 1):
        array = line.lstrip().startswith("[")
        try:
            items = json.loads(line + "".join(lines) if array else f"[{line.strip()}]")
        except json.JSONDecodeError as error:
            place = number + error.lineno - 1
            raise ConformalError(f"Line {place} is not valid: {error.msg}. {remedy}") from None
        if not all(isinstance(item, dict) for item in items):
            raise ConformalError(f"It holds something other than objects. {remedy}")
        if number == 1 and items and {*map(type, items[0].values())} == {dict}:
            raise ConformalError(f"It is one object that holds the whole table. {remedy}")
        yield from items


def as_text(values: pd.Series) -> pd.Series:
    """JSON values as text."""
    texts = values.map(lambda v: v if isinstance(v, str) else json.dumps(v), na_action="ignore")
    return texts.astype(TEXT)


def parquet_batches(path: Path, options: Options) -> Iterator[pd.DataFrame]:
    """Only the wanted columns are read. A named index is one of them."""
    with parquet.ParquetFile(path) as file:
        header = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        names = {header[place]: name for place, name in name_columns(header, options).items()}
        batches, start = file.iter_batches(block_rows(8 * len(names)), columns=list(names)), 1
        for batch in batches if file.metadata.num_rows else [file.read(list(names))]:
            block = batch.to_pandas()
            block = block.reset_index(drop=names.keys().isdisjoint(block.index.names))
            yield block.rename(columns=names).set_axis(_numbered(start, len(block)))
            start += len(block)


def _numbered(start: int, rows: int) -> pd.Index:
    return pd.RangeIndex(start, start + rows, name="row")
