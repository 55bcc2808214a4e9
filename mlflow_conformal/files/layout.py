"""Find the header among the first rows of a table, and the wanted columns in it."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from statistics import mode
from warnings import warn

from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.files.options import Options
from mlflow_conformal.inputs.spelling import GAP_WORDS, tidied

HEAD_ROWS = 60
NUMBER_GAPS = {word.lower() for word in GAP_WORDS} | {"?", "-", "–", "—", ".", "n.a.", r"\n"}
Row = tuple[int, list[str]]  # Where the file has it, and its cells.
_is_number = re.compile(r"\s*[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?\s*").fullmatch


def loosely(name: object) -> str:
    """A column name without regard to letter case, spaces and underscores."""
    return re.sub(r"[\s_\ufeff]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def find_header(rows: list[list[str]], wanted: Collection[str]) -> tuple[int, int]:
    """The position of the header among titles and blank rows, and how many wanted names it has."""
    filled = list(map(_filled, rows))
    if not any(filled):
        raise ConformalError("The file is empty.")
    # A number may stand in any row, so it does not tell which is the header.
    names = {loosely(name) for name in wanted if not _is_number(name)}
    hits, usual = [len(names & set(map(loosely, row))) for row in rows], mode(filter(None, filled))
    # A title has few cells. Of the other rows, the header is the first with most wanted names.
    full = [k for k, cells in enumerate(filled) if 2 * cells > usual or hits[k] > (usual > 2)]
    best = max(full, key=lambda place: (hits[place], 2 * filled[place] > usual, -place))
    return best, hits[best]


def find_table(
    rows: Iterator[Row], options: Options, row_names: bool = False
) -> tuple[list[str], Iterator[Row]]:
    """The header, and the rows below it. With ``row_names``, rows may start with an extra cell."""
    head = list(islice(rows, HEAD_ROWS))
    cells = [row for _, row in head]
    place, hits = find_header(cells, options.required)
    header, start = cells[place], place + 1
    below = list(filter(_filled, cells[start:]))
    if options.header is False:
        header = list(map(str, range(mode(map(len, [header, *below])))))
        start = place = next(k for k, row in enumerate(cells) if len(row) >= len(header))
    elif stray := [row for row in cells[:place] if _is_data(row, header, below)]:
        raise ConformalError(
            f"A row of data stands above the header: {listing(stray[0])}. Move or remove it."
        )
    elif not (options.header or hits) and _is_no_header(header, below):
        raise ConformalError(
            f"The file has no header: its first row is {listing(header)}. Pass --no-header, which "
            f"names the columns 0 to {len(header) - 1}, or --header if these are their names."
        )
    elif row_names and below and all(len(row) == len(header) + 1 and row[-1] for row in below):
        header = ["", *header]
    if titles := [" ".join(row).strip() for row in cells[:place] if _filled(row)]:
        warn(f"Skipped {count(len(titles))} above the table: {listing(titles, 3)}.", stacklevel=1)
    return header, chain(head[start:], rows)


def _is_data(row: list[str], header: list[str], below: list[list[str]]) -> bool:
    """Whether a row is full, and has no words in the columns that mostly hold numbers."""
    numbers = Counter(k for other in below for k, cell in enumerate(other) if _is_number(cell))
    words = [k for k, c in enumerate(row) if not (_is_number(c) or loosely(c) in NUMBER_GAPS)]
    full = len(row) >= len(header) and 2 * _filled(row) > len(header)
    return full and all(2 * numbers[k] <= len(below) for k in words)


def _is_no_header(first: list[str], below: list[list[str]]) -> bool:
    names = list(filter(None, first))
    if names == list(map(str, range(len(names)))):  # As pandas names the columns of an array.
        return len(names) < 5 and "." not in "".join(chain(*below))
    return any(map(_is_number, first)) and _is_data(first, first, below)


def name_columns(header: Sequence[str], options: Options) -> dict[int, str]:
    """The columns to read, by position and spelt as wanted. Unnamed ones hold row numbers."""
    required, names = options.required, {}
    wanted = {*required, *options.types, *options.also}
    spellings = {loosely(name): name for name in wanted.difference(header)}
    for place, raw in enumerate(header):
        name = raw if raw in wanted else spellings.get(loosely(raw), tidied(raw))
        if name in wanted or not re.fullmatch(r"|Unnamed: \d+", name):
            names[place] = name
    found = Counter(names.values())
    if missing := [name for name in dict.fromkeys(required) if name not in found]:
        spare = {loosely(name): name for name in found if name not in wanted}
        nearest = difflib.get_close_matches(loosely(missing[0]), spare, n=1)
        hint = f" Did you mean {spare[nearest[0]]!r}?" if nearest else ""
        if missing[0].isdecimal():
            hint = " With --no-header, the columns are numbered from 0."
        if missing[0].isdecimal() or len(header) == 1:
            hint += " If spaces separate the columns, pass --separator ' '."
        raise ConformalError(f"It lacks {count(len(missing), 'column')}: {listing(missing)}.{hint}")
    if repeated := [name for name, times in found.items() if times > 1]:
        raise ConformalError(f"Several columns are named {listing(repeated)}. Rename or drop one.")
    return {k: name for k, name in names.items() if name in required or not options.only_required}
