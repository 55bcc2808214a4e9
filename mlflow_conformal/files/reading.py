"""One reader for delimited text, Parquet, JSON and Excel files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import parquet

from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.files.cells import ColumnParser
from mlflow_conformal.files.dates import DateReader
from mlflow_conformal.files.delimited import Delimited
from mlflow_conformal.files.layout import HEAD_ROWS, find_table, name_columns
from mlflow_conformal.files.numbers import NumberReader
from mlflow_conformal.files.objects import json_objects, json_text
from mlflow_conformal.files.rows import data_rows, unlabelled
from mlflow_conformal.files.text import opened
from mlflow_conformal.files.workbooks import Sheet
from mlflow_conformal.inputs.columns import ColumnType

_CHUNK_ROWS = 50_000
# Prefixes the name of an untouched copy of a column.
COPY = "\0"
TYPED_FORMATS = ("parquet", "jsonl")


def format_of(path: Path) -> tuple[str, str | None]:
    """A file's format and compression, by its name."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    known = {".pq": "parquet", ".ndjson": "jsonl", ".json": "jsonl"}
    known |= dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "excel")
    return known.get(suffix, suffix[1:]), "gzip" if name.endswith(".gz") else None


@dataclass(frozen=True)
class Reader:
    """How to read tables.

    Attributes
    ----------
    required
        Columns that must exist. They are found whatever their letter case and spacing.
    types
        The types of known columns; besides a model's kinds, ``label`` and ``verbatim``.
    encoding, separator, quotes, header, decimal, date_format, sheet
        What the user said, where a file is ambiguous.
    infer_dates
        Whether unknown columns that look like dates become dates.
    also
        Further names to spell as given, if they are there.
    copied
        Columns to give a second time as the file has them, under ``COPY + name``.
    only_required
        Leave the other columns out, so that a fault in them does not matter.
    targets, skip_unlabelled
        The label columns, and whether to skip the rows that lack a label or to refuse them.
    """

    required: Sequence[str] = ()
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    encoding: str | None = None
    separator: str | None = None
    quotes: bool = True
    header: bool | None = None
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    infer_dates: bool = False
    also: Sequence[str] = ()
    copied: Sequence[str] = ()
    only_required: bool = False
    targets: Sequence[str] = ()
    skip_unlabelled: bool = False

    def read(self, path: Path) -> pd.DataFrame:
        """The whole table."""
        with self._reading(path) as (chunks, parse):
            raw = pd.concat(chunks)
            if raw.empty:
                raise ConformalError("It has a header but no rows.")
            table = parse(raw)
            labels = table[list(self.targets)]
            if (skipped := unlabelled(labels, self.types, self.skip_unlabelled)).any():
                table = parse(raw[~skipped]).infer_objects()  # Whole labels are whole again.
        return table.reset_index(drop=True)

    def chunks(self, path: Path) -> Iterator[pd.DataFrame]:
        """The table in pieces of rows, at least one. Only Excel and JSON arrays are read whole."""
        with self._reading(path) as (chunks, parse):
            yield from (parse(chunk).reset_index(drop=True) for chunk in chunks)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[tuple[Iterator[pd.DataFrame], Any]]:
        """The file's raw chunks, and the function that types them."""
        kind, _ = format_of(path)
        numbers = NumberReader(self.decimal)
        parser = ColumnParser(self.types, numbers, DateReader(self.date_format), self.infer_dates)

        def parse(chunk: pd.DataFrame) -> pd.DataFrame:
            copies = {COPY + name: chunk[name] for name in self.copied}
            if kind == "jsonl":  # Its cells are Python's, until now.
                copies = {name: json_text(column) for name, column in copies.items()}
                chunk = pd.DataFrame(chunk.to_dict("list"), chunk.index)
            typed = parser.touch_up(chunk) if kind in TYPED_FORMATS else parser.type(chunk)
            return typed.assign(**copies)

        sources = {"parquet": self._parquet, "jsonl": self._json, "excel": self._excel}
        chunks = sources[kind](path) if kind in sources else self._delimited(path, numbers)
        try:
            with as_conformal_error("Reading it"):
                yield _numbered(chunks) if kind in TYPED_FORMATS else chunks, parse
        except ConformalError as error:
            raise ConformalError(f"{path}: {error}") from error

    def _names(self, header: Sequence[str]) -> dict[int, str]:
        names = name_columns(header, self.required, {*self.types, *self.also})
        return {
            k: name for k, name in names.items() if name in self.required or not self.only_required
        }

    def _named(
        self, blocks: Iterable[pd.DataFrame], header: Sequence[str]
    ) -> Iterator[pd.DataFrame]:
        names = self._names(header)
        for cells in data_rows(blocks, [] if self.header is False else header):
            yield cells.iloc[:, list(names)].set_axis(list(names.values()), axis=1)

    def _delimited(self, path: Path, numbers: NumberReader) -> Iterator[pd.DataFrame]:
        with opened(path, self.encoding) as text:
            table = Delimited(text, self.required, self.separator, self.quotes)
            if table.separator == ";":  # Where commas are decimal, 1.234 may be a thousand.
                numbers.usual = None
            header, blocks = table.read(self.header)
            yield from self._named(blocks, header)

    def _excel(self, path: Path) -> Iterator[pd.DataFrame]:
        sheet = Sheet(path, self.sheet)
        head = sheet.cells.head(HEAD_ROWS).to_numpy().tolist()
        header, start = find_table(head, self.required, self.header)
        copied = {name for name, known in self.types.items() if known.kind == "verbatim"}
        used = [place for place, name in self._names(header).items() if name not in copied]
        sheet.refuse_faults(start + 1, sheet.cells.columns[used])
        yield from self._named([sheet.cells.iloc[start:]], header)

    def _parquet(self, path: Path) -> Iterator[pd.DataFrame]:
        with parquet.ParquetFile(path) as file:
            header = [
                name for name in file.schema_arrow.names if not name.startswith("__index_level_")
            ]
            names = {header[place]: name for place, name in self._names(header).items()}
            rows = max(min(_CHUNK_ROWS, 100 * _CHUNK_ROWS // max(len(names), 1)), 1)
            batches = (
                file.iter_batches(rows, columns=list(names))
                if file.metadata.num_rows
                else [file.read(list(names))]
            )
            for batch in batches:
                frame = batch.to_pandas()
                named_index = any(name in names for name in frame.index.names)
                yield (frame.reset_index() if named_index else frame).rename(columns=names)

    def _json(self, path: Path) -> Iterator[pd.DataFrame]:
        names: dict[str, str] = {}
        with opened(path, self.encoding) as text:
            objects = json_objects(text)
            while records := list(islice(objects, _CHUNK_ROWS)):
                chunk = pd.DataFrame(records, dtype=object)
                header = list(dict.fromkeys([*names, *chunk.columns]))
                names = {header[place]: name for place, name in self._names(header).items()}
                yield chunk.reindex(columns=list(names)).rename(columns=names)
        if not names:
            raise ConformalError("The file is empty.")


def _numbered(chunks: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    start = 1
    for chunk in chunks:
        yield chunk.set_axis(pd.RangeIndex(start, start + len(chunk), name="row"))
        start += len(chunk)
