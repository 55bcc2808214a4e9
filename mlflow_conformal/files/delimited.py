"""Split delimited text into cells, under the number of the line on which each row starts."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, tee
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.files.layout import HEAD_ROWS, TEXT, find_header, find_table
from mlflow_conformal.files.rows import DECORATION

_BLOCK = 2**22
_LONGEST_CELL = 2**24
# A line with a digit and no other separator. It may have a tab if spaces align its numbers.
_SPACED = re.compile(r"(?!.*[,;|])((?!.*\t).*\d|.*\d  +\d)")


class Delimited:
    """An open file. Its separator is the one that shows most wanted names and the evenest rows."""

    def __init__(
        self, text: TextIO, wanted: Collection[str], separator: str | None, quotes: bool
    ) -> None:
        self._text, self._wanted, self._quotes = text, wanted, quotes
        self._head, self._line = list(islice(text, HEAD_ROWS)), 1
        if "\0" in "".join(self._head[:1]):
            raise ConformalError("It is not text, or it needs --encoding, such as utf-16-le.")
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        self.separator = separator or max(",;\t| ", key=self._merit)

    def _merit(self, separator: str) -> tuple[int, bool, int, int]:
        rows = list(self._split(self._head, separator, padded=separator != "\t"))
        place, hits = find_header(rows, self._wanted)
        widths = [len(row) for row in rows[place:] if row]
        # Spaces also separate words, so they need more evidence.
        even = set(widths[1:]) in ({widths[0]}, {widths[0] + 1})
        last = "".join(self._head).strip().splitlines()[-1]
        if separator == " " and not (even and _SPACED.match(last)):
            return hits, False, 0, 0
        return hits, widths[0] > 1, widths.count(widths[0]), widths[0]

    def read(self, has_header: bool | None) -> tuple[Sequence[str], Iterator[pd.DataFrame]]:
        """The names of the columns, and at least one block of rows."""
        rows, lines = zip(*self._records(self._head), strict=True)
        header, start = find_table(rows, self._wanted, has_header)
        # R's write.table gives its quoted row names no heading.
        body = list(zip(rows, lines, strict=True))[start:]
        if body and all(
            len(row) == len(header) + 1 and row[-1] and raw[0][0] == '"' for row, raw in body
        ):
            header = ["", *header]
        self._line += sum(map(len, lines[:start]))
        return header, self._blocks(list(chain(*lines[start:])), len(header))

    def _blocks(self, lines: list[str], width: int) -> Iterator[pd.DataFrame]:
        names = list(map(str, range(width)))
        while True:
            lines += self._text.readlines(_BLOCK)
            table, spans = self._quickly(lines, names) or self._carefully(lines, names)
            starts = self._line + np.cumsum([0, *spans])
            cells = table.to_pandas(types_mapper={pa.string(): TEXT}.get)
            yield cells.set_axis(pd.Index(starts[:-1], name="line"))
            self._line, lines = starts[-1], self._text.readlines(1)
            if not lines:
                return

    def _quickly(self, lines: list[str], names: list[str]) -> tuple[pa.Table, list[int]] | None:
        """The rows and the lines that each spans, unless the block is in any way irregular."""
        text = "".join(lines)
        if self._is_padded(text):
            return None
        # Arrow accepts a quote that is left open. It then swallows this added row, and so shows.
        text += "\n" * (not text.endswith("\n")) + self.separator.join(names)
        with suppress(pa.ArrowInvalid, csv.Error):
            table = read_csv(
                pa.py_buffer(text.encode()),
                ReadOptions(use_threads=False, column_names=names),
                ParseOptions(
                    delimiter=self.separator,
                    quote_char=self._quotes and '"',
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                ),
                ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )[:-1]
            spans = np.ones(len(table), int)
            for column in table.columns if len(table) < len(lines) else ():
                spans += compute.count_substring(column, "\n").to_numpy()
            for end, span in zip(spans.cumsum()[spans > 1], spans[spans > 1], strict=True):
                self._refuse_stray_quotes(lines[end - span : end], padded=False)
            return (table, spans.tolist()) if spans.sum() == len(lines) else None
        return None

    def _carefully(self, lines: list[str], names: list[str]) -> tuple[pa.Table, list[int]]:
        rows, spans, width = list[str](), list[int](), len(names)
        for cells, raw in self._records(lines):
            spare = len(cells) > width and not "".join(cells[width:]).strip()
            if len(cells) != width and not spare and not all(map(DECORATION.fullmatch, cells)):
                raise ConformalError(
                    f"Line {self._line + sum(spans)} has {count(len(cells), 'cell')} where the "
                    f"header has {width}: {raw[0].strip()[:80]!r}. Correct or remove it, or pass "
                    f"--separator if that is not {self.separator!r}."
                )
            rows += cells[:width] + [""] * (width - len(cells))
            spans.append(len(raw))
        return pa.table([pa.array(rows[k::width], pa.string()) for k in range(width)], names), spans

    def _records(self, block: list[str]) -> Iterator[tuple[list[str], list[str]]]:
        """The cells and lines of each row that starts in the block. The last may end after it."""
        (lines, copies), padded = tee(chain(block, self._text)), self._is_padded("".join(block))
        rows, taken = self._split(lines, self.separator, padded), 0
        while taken < len(block):
            try:
                cells, raw = next(rows), list(islice(copies, rows.line_num - taken))
                if len(raw) > 1 or (taken + 1 == len(block) and raw[0].count('"') % 2):
                    self._refuse_stray_quotes(raw, padded)
            except csv.Error:
                raise ConformalError(
                    f"A quote in line {self._line + taken} is not closed where its cell ends. "
                    "Remove it, or pass --no-quotes if the file does not quote its cells."
                ) from None
            taken += len(raw)
            yield cells, raw

    def _refuse_stray_quotes(self, raw: list[str], padded: bool) -> None:
        """Raise for quotes that do not pair up, or that pair up around rows, as ditto marks do."""
        tight = [re.sub(r'" +(?=[,;|\t\r\n])', '"', line) for line in raw]
        cells = next(self._split(tight, self.separator, padded, strict=True))
        for cell in cells:
            expected = len(re.findall("[\r\n]+", cell)) * (len(cells) - 1)
            prose = self.separator == "," and 2 * len(re.findall(r"\w,\s", cell)) >= expected
            if 0 < expected == cell.count(self.separator) and (padded or not prose):
                raise csv.Error

    def _is_padded(self, text: str) -> bool:
        """Whether spaces before a cell must be skipped, to find its quote or its start."""
        quote = re.escape(self.separator) + ' +"'
        return self.separator == " " or (' "' in text and bool(re.search(quote, text)))

    def _split(
        self, lines: Iterable[str], separator: str, padded: bool, strict: bool = False
    ) -> Any:
        if separator == " ":
            lines = (line.expandtabs(1).strip() + "\n" for line in lines)
        quoting: Any = csv.QUOTE_MINIMAL if self._quotes else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=separator, quoting=quoting, skipinitialspace=padded, strict=strict
        )
