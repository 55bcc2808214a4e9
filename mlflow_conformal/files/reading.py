"""One reader for CSV, TSV, Parquet, JSON Lines and Excel files."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

from mlflow_conformal.core.errors import (
    ConformalError,
    as_conformal_error,
    count,
    listing,
    suggestion,
)
from mlflow_conformal.core.types import ColumnName
from mlflow_conformal.files.cells import ColumnParser
from mlflow_conformal.files.dates import DateReader
from mlflow_conformal.files.layout import find_header, find_layout, name_columns
from mlflow_conformal.files.numbers import NumberReader
from mlflow_conformal.inputs.columns import ColumnType

_SAMPLE_BYTES = 2**20
_BLOCK_BYTES = 2**22
_CHUNK_ROWS = 50_000
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Prefixes the name of an untouched copy of a column.
COPY = "\0"
TYPED_FORMATS = ("parquet", "jsonl")
_TEXT = pd.StringDtype("pyarrow")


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
    encoding, decimal, date_format, sheet
        What the user said, where a file is ambiguous.
    infer_dates
        Whether unknown columns that look like dates become dates.
    also
        Further names to spell as given, if they are there.
    copied
        Columns to give a second time as the file has them, under ``COPY + name``.
    only_required
        Leave the other columns out, so that a fault in them does not matter.
    """

    required: Sequence[str] = ()
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    infer_dates: bool = False
    also: Sequence[str] = ()
    copied: Sequence[str] = ()
    only_required: bool = False

    def read(self, path: Path) -> pd.DataFrame:
        """The whole table."""
        [table] = self._tables(path, whole=True)
        if table.empty:
            raise ConformalError(f"{path} has a header but no rows.")
        first = table.iloc[:, 0].astype(str)
        if (
            re.fullmatch(r"(?i)(grand )?(totals?|sum):?", str(first.iloc[-1]))
            and (first == first.iloc[-1]).sum() == 1
        ):
            raise ConformalError(f"{path} ends in a row of totals, {first.iloc[-1]!r}. Remove it.")
        return table

    def chunks(self, path: Path) -> Iterator[pd.DataFrame]:
        """The table in pieces of rows, at least one, in bounded memory. Excel is read whole."""
        return self._tables(path, whole=False)

    def _tables(self, path: Path, whole: bool) -> Iterator[pd.DataFrame]:
        kind, _ = format_of(path)
        parser = ColumnParser(
            self.types, NumberReader(self.decimal), DateReader(self.date_format), self.infer_dates
        )
        sources = {"parquet": self._parquet, "jsonl": self._json_lines, "excel": self._excel}
        try:
            with as_conformal_error("Reading it"):
                raw = sources[kind](path) if kind in sources else self._delimited(path, parser)
                for chunk in [pd.concat(raw, ignore_index=kind in TYPED_FORMATS)] if whole else raw:
                    copies = {COPY + name: chunk[name] for name in self.copied}
                    if kind == "jsonl":  # Its cells are Python's, until now.
                        copies = {name: _json_text(column) for name, column in copies.items()}
                        chunk = pd.DataFrame(chunk.to_dict("list"), chunk.index)
                    typed = parser.touch_up(chunk) if kind in TYPED_FORMATS else parser.type(chunk)
                    yield typed.assign(**copies).reset_index(drop=True)
        except ConformalError as error:
            raise ConformalError(f"{path}: {error}") from error

    def _names(self, header: Sequence[ColumnName]) -> dict[int, str]:
        names = name_columns(
            [str(name) for name in header], {*self.required, *self.types, *self.also}
        )
        missing = [name for name in self.required if name not in names.values()]
        if missing:
            spare = [name for name in names.values() if name not in self.required]
            raise ConformalError(
                f"It lacks {count(len(missing), 'column')}: {listing(missing)}. "
                + suggestion(missing[0], spare or names.values())
            )
        return {
            k: name for k, name in names.items() if name in self.required or not self.only_required
        }

    def _delimited(self, path: Path, parser: ColumnParser) -> Iterator[pd.DataFrame]:
        compression = format_of(path)[1]
        with pa.input_stream(path, compression) as stream:
            sample = stream.read(_SAMPLE_BYTES)
        encoding = self.encoding or _encoding_of(sample)
        layout = find_layout(sample.decode(encoding, "ignore").lstrip("\ufeff"), self.required)
        names, width = self._names(layout.header), len(layout.header)
        if layout.separator == ";":  # Where commas are decimal, 1.234 may be a thousand.
            parser.numbers.usual = None
        ragged = []

        def skip_if_blank(row: Any) -> str:
            ragged.append(row)
            return "error" if row.text.strip(f'{layout.separator}" \t\x1a') else "skip"

        columns = [str(place) for place in range(width)]
        options = (
            csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=layout.lines,
                column_names=columns,
                encoding=encoding,
            ),
            csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                invalid_row_handler=skip_if_blank,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
        )
        rows = 0
        try:
            with pa.input_stream(path, compression) as stream:
                for batch in csv.open_csv(stream, *options):
                    cells = batch.to_pandas(types_mapper={pa.string(): _TEXT}.get)
                    yield _named(cells.set_axis(range(rows, rows + len(cells))), names)
                    rows += len(cells)
        except (pa.ArrowInvalid, UnicodeError) as error:
            if "columns, got" in str(error):
                row = ragged[-1]
                raise ConformalError(
                    f"A row has {count(row.actual_columns, 'cell')} where the header has {width}: "
                    f"{row.text[:80]!r}. Remove it, or quote cells with {layout.separator!r}."
                ) from None
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise ConformalError(
                    f"It is not all {encoding} text. Pass --encoding, such as cp1252."
                ) from None
            if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
                raise
        if not rows:
            yield pd.DataFrame(columns=list(names.values()), dtype=_TEXT)

    def _excel(self, path: Path) -> Iterator[pd.DataFrame]:
        sheets = pd.read_excel(
            path, None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
        sheets = {name: sheet for name, sheet in sheets.items() if sheet.size}
        if self.sheet not in sheets and (self.sheet is not None or len(sheets) != 1):
            raise ConformalError(
                f"Its sheets with cells are {listing(sheets, 12) or 'none'}. Name one with --sheet."
            )
        cells = sheets[self.sheet or next(iter(sheets))].map(_as_text).astype(_TEXT)
        place, _ = find_header(cells.head(100).to_numpy().tolist(), self.required)
        yield _named(cells.iloc[place + 1 :].reset_index(drop=True), self._names(cells.iloc[place]))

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

    def _json_lines(self, path: Path) -> Iterator[pd.DataFrame]:
        names: dict[str, str] = {}
        with io.TextIOWrapper(
            pa.input_stream(path, format_of(path)[1], 2**16), self.encoding or "utf-8-sig"
        ) as text:
            lines = (json.loads(line) for line in text if line.strip())
            while records := list(islice(lines, _CHUNK_ROWS)):
                if not all(isinstance(record, dict) for record in records):
                    raise ConformalError(
                        "It must be JSON Lines: one object on each line, in no list."
                    )
                chunk = pd.DataFrame(records, dtype=object)
                header = list(dict.fromkeys([*names, *chunk.columns]))
                names = {header[place]: name for place, name in self._names(header).items()}
                yield chunk.reindex(columns=list(names)).rename(columns=names)
        if not names:
            raise ConformalError("The file is empty.")


def _encoding_of(sample: bytes) -> str:
    # A cut in the middle of a character must not count against UTF-8 or UTF-16.
    whole = (
        sample
        if len(sample) < _SAMPLE_BYTES
        else sample[: sample.rfind(b"\n") // 2 * 2].rstrip(bytes(range(128, 256)))
    )
    match = charset_normalizer.from_bytes(whole, threshold=1.0, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise ConformalError("It is not text in UTF-8, UTF-16 or Windows-1252. Pass --encoding.")
    return match.encoding


def _named(cells: pd.DataFrame, names: dict[int, str]) -> pd.DataFrame:
    """The named columns of the rows that are not blank."""
    blank = cells
    for place in range(cells.shape[1]):
        blank = blank[blank.iloc[:, place].str.strip() == ""]
        if blank.empty:
            break
    return cells.drop(index=blank.index).iloc[:, list(names)].set_axis(list(names.values()), axis=1)


def _json_text(column: pd.Series) -> pd.Series:
    """JSON values as text, since a column may mix their types."""
    return column.map(
        lambda v: v if isinstance(v, str) else json.dumps(v), na_action="ignore"
    ).astype(_TEXT)


def _as_text(cell: object) -> str:
    """A spreadsheet cell as text. Four decimals or more leave no doubt about the decimal mark."""
    text = str(cell)
    return (
        text + "0"
        if isinstance(cell, float) and len(text.partition(".")[2]) == 3 and "e" not in text
        else text
    )
