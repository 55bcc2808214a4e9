"""Blocks of cells from text. A row that is no data is refused, or skipped with a warning."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from statistics import mode
from sys import getsizeof
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.files.header import (
    HEAD_ROWS,
    Options,
    Rows,
    count_wanted,
    find_header,
    is_number,
    name_columns,
)
from mlflow_conformal.files.totals import row_of_totals

_BLOCK_BYTES, _LONGEST_CELL, _LINES_OF_PROSE = 40_000_000, 2**24, 5
# A quoted cell with spaces around it, its own quotes doubled or, as R writes them, escaped.
_QUOTED = r'(?<![^{0}]) *?(?:("(?:[^"]|"")*+")|("(?:[^"\\]|\\.)*+")) *?(?![^{0}\r\n])'
# Empty cells, and what database clients print: a rule under the header, and "(150 rows)".
_is_idle = re.compile(r"[\s\x1a]*(\+?--[-+]*|\(\d+ rows?( \w+)?\))?\s*").fullmatch


def where(labels: pd.Index) -> str:
    """How many rows these are, and where the file has the first."""
    return f"{count(len(labels))}, first in {labels.name} {labels[0]}"


def delimited(lines: Iterator[str], options: Options) -> Iterator[pd.DataFrame]:
    """The cells of CSV and its like."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    head = list(islice(lines, HEAD_ROWS))
    separator = options.separator or _find_separator(head, options)
    rows = _split(chain(head, lines), separator, options)
    # R gives its row names no heading. Between commas, the extra cell may be half of a number.
    row_names = separator != "," or "".join(head[-1:]).startswith('"')
    for block in text_blocks(*find_header(rows, options), options, "line", row_names):
        block.attrs["separator"] = separator
        yield block


def _find_separator(head: list[str], options: Options) -> str:
    """The one that shows most wanted names, and then the evenest rows."""
    merits = {one: _merit(head, one, options) for one in ",;\t| "}
    best = [one for one, merit in merits.items() if merit == max(merits.values())]
    if len(best) > 1 and merits[best[0]][1]:
        raise ConformalError(f"{listing(best)} all split its rows evenly. Pass --separator.")
    return best[0]


def _merit(head: list[str], separator: str, options: Options) -> tuple[int, bool, int]:
    rows = [row for _, row in _split(head, separator, options, strict=False) if row] or [[]]
    hits, width = max(zip(count_wanted(rows, options), widths := [*map(len, rows)], strict=True))
    if separator == " ":  # It also separates words, so only wanted names over columns count.
        return hits * (mode(widths) >= width), False, 0
    width = width if hits else mode(widths)
    return hits, width > 1, widths.count(width)


def _split(lines: Iterable[str], separator: str, options: Options, strict: bool = True) -> Rows:
    """Each row, with the line on which it starts."""
    quoted, done = re.compile(_QUOTED.format(re.escape(separator))), 0
    quote = None if options.quotes is False else '"'

    def standard(line: str) -> str:
        line = line.expandtabs(1).strip() + "\n" if separator == " " else line
        starts_row = quote and quote in line and reader.line_num == done
        if starts_row and (' "' in line or '" ' in line or '\\"' in line):
            return quoted.sub(lambda cell: cell[1] or cell[2].replace('\\"', '""'), line)
        return line

    dialect: Any = {"quotechar": quote, "skipinitialspace": separator == " "}
    reader = csv.reader(map(standard, lines), delimiter=separator, strict=strict, **dialect)
    with suppress(csv.Error):
        for row in reader:
            spans_lines = strict and reader.line_num > done + 1
            if spans_lines and not options.quotes and _holds_rows(row, separator):
                raise ConformalError(
                    f"A quote in line {done + 1} opens a cell that seems to hold whole rows. Pass "
                    "--no-quotes if the file does not quote its cells, or --quotes if it does."
                )
            yield done + 1, row
            done = reader.line_num
    if reader.line_num > done:
        raise ConformalError(
            f"A quote in line {done + 1} is not closed where its cell ends. Correct it, or pass "
            "--no-quotes if the file does not quote its cells."
        )


def _holds_rows(row: list[str], separator: str) -> bool:
    """Whether two stray quotes, such as ditto marks, have made one cell of whole rows."""
    cell = max(row, key=lambda one: len(one.splitlines()) + one.endswith(("\r", "\n")))
    text = separator.join(one if one is cell else one.replace(separator, "") for one in row)
    lines = [line.split(separator) for line in text.splitlines() if line]
    whole = [line for line in lines if len(line) == len(row)]
    if min(len(row), len(lines)) == 1 or len(whole) <= 0.8 * len(lines):
        return False
    # Prose may hold as many separators by chance, but hardly so often, or between numbers.
    numbers = any(all(map(is_number, column)) for column in zip(*whole, strict=True))
    return numbers or len(lines) > _LINES_OF_PROSE or cell[0] in f"{separator}\r\n"


def _has_row_names(rows: list[list[str]], width: int) -> bool:
    """Whether each row has one cell too many, and begins with its own name or whole number."""
    names = {row[0] for row in rows if row[0].isdecimal() or not is_number(row[0])}
    return len(names) == len(rows) > 0 and all(len(r) == width + 1 and r[-1].strip() for r in rows)


def text_blocks(
    header: list[str], rows: Rows, options: Options, unit: str, row_names: bool = False
) -> Iterator[pd.DataFrame]:
    """The wanted columns, in at least one block. ``unit`` is what the rows' numbers count."""
    head = list(islice(rows, HEAD_ROWS))
    if row_names and _has_row_names([row for _, row in head if row], len(header)):
        header = ["", *header]
    names, width = name_columns(header, options), len(header)
    most = 1 + _BLOCK_BYTES // max([800, *(sum(map(getsizeof, row)) for _, row in head)])
    repeat = header if width > 1 and not "".join(header).isdecimal() else None
    cells, numbers, skipped = list[str](), list[int](), list[int]()

    def block() -> pd.DataFrame:
        flat = pd.array(pa.array(cells, pa.large_string()), "string[pyarrow]")
        columns = {name: flat[k::width] for k, name in names.items()}
        return pd.DataFrame(columns, pd.Index(np.array(numbers, int), name=unit))

    for number, row in chain(head, rows):
        if len(row) != width or not row[0][-1:].isalnum() or row == repeat:  # Few need a look.
            if all(map(_is_idle, row)) or row == repeat:
                skipped.append(number)
                continue
            if len(row) < width or "".join(row[width:]).strip():
                raise ConformalError(
                    f"Line {number} has {count(len(row), 'cell')} where the header has {width}: "
                    f"{listing(row)}. Correct or remove it, or pass the right --separator."
                )
            del row[width:]
        if len(numbers) == most:
            yield block()
            cells, numbers = [], []
        cells += row
        numbers.append(number)
    if cells and (place := row_of_totals(cells, width)) is not None:
        raise ConformalError(
            f"It has a row of totals, in {unit} {numbers[place]}. Remove it and any subtotals, or "
            "move it up if it is data."
        )
    if skipped:
        labels = pd.Index(skipped, name=unit)
        warn(f"Skipped {where(labels)}: empty, a rule or a repeated header.", stacklevel=1)
    yield block()
