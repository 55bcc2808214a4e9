"""One reader for every format. A source gives blocks of named cells, which are then typed."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import pandas as pd

from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.files.cells import ColumnParser
from mlflow_conformal.files.options import Options
from mlflow_conformal.files.rows import unlabelled
from mlflow_conformal.files.sources import as_text, delimited, json_objects, parquet_batches
from mlflow_conformal.files.workbooks import worksheet

COPY = "\0"  # Prefixes the name of an untouched copy of a column.
TYPED_FORMATS = ("parquet", "jsonl")
_SOURCES = {"parquet": parquet_batches, "jsonl": json_objects, "excel": worksheet}


def format_of(path: Path) -> tuple[str, str | None]:
    """A file's format and compression, by its name."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    known = {".pq": "parquet", ".ndjson": "jsonl", ".json": "jsonl"}
    known |= dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "excel")
    return known.get(suffix, suffix[1:]), "gzip" if name.endswith(".gz") else None


class Reader(Options):
    """Reads files with these options."""

    def read(self, path: Path, allow_empty: bool = False) -> pd.DataFrame:
        """The whole table."""
        with self._reading(path) as (blocks, parser):
            raw = pd.concat(blocks)
            if raw.empty and not allow_empty:
                raise ConformalError("It has a header but no rows.")
            table = parser.parse(raw)
            if (skipped := unlabelled(table, self)).any():
                table = parser.parse(raw[~skipped]).infer_objects()  # Whole labels are whole again.
        return table.reset_index(drop=True)

    def chunks(self, path: Path) -> Iterator[pd.DataFrame]:
        """The table in pieces of rows, at least one. Only Excel and JSON arrays are read whole."""
        with self._reading(path) as (blocks, parser):
            for raw in blocks:
                copies = {COPY + name: raw[name] for name in self.copied}
                if format_of(path)[0] == "jsonl":  # A column may mix types.
                    copies = {name: as_text(column) for name, column in copies.items()}
                yield parser.parse(raw).assign(**copies).reset_index(drop=True)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[tuple[Iterator[pd.DataFrame], ColumnParser]]:
        kind, _ = format_of(path)
        try:
            with as_conformal_error("Reading it"):
                if not path.stat().st_size:
                    raise ConformalError("The file is empty.")
                blocks = _SOURCES.get(kind, delimited)(path, self)
                first = next(blocks)
                yield chain([first], blocks), ColumnParser(first, self, kind in TYPED_FORMATS)
        except ConformalError as error:
            raise ConformalError(f"{path}: {error}") from error
