"""What a command wants of a table, and where the table's first rows have it."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import mode
from warnings import warn

from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.spelling import GAP_WORDS, tidied

HEAD_ROWS = 60
Rows = Iterator[tuple[int, list[str]]]  # Where the file has each row, and its cells.
NUMBER_GAPS = {word.lower() for word in GAP_WORDS} | {"?", "-", "–", "—", ".", "n.a.", r"\n"}
is_number = re.compile(r"\s*[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?\s*").fullmatch


@dataclass(frozen=True)
class Options:
    """How to read a table. From ``encoding`` on, the fields are the flags of the same names."""

    required: Sequence[str] = ()  # Columns that must exist, in any letter case and spacing.
    types: Mapping[str, ColumnType] = field(default_factory=dict)  # Also of kind label or verbatim.
    also: Sequence[str] = ()  # Further names to spell as given, if they are there.
    targets: Sequence[str] = ()  # Columns that no row may leave empty.
    only_required: bool = False  # Leave the other columns out, so that their faults do not matter.
    infer_dates: bool = False  # Whether unknown columns that look like dates become dates.
    encoding: str | None = None
    separator: str | None = None
    quotes: bool | None = None
    header: bool | None = None
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    skip_unlabelled: bool = False


def loosely(name: object) -> str:
    """A column name without regard to letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def count_wanted(rows: list[list[str]], options: Options) -> list[int]:
    """How many required names each row has. A number may stand in any row, so it does not count."""
    names = {loosely(name) for name in options.required if not is_number(name)}
    return [len(names.intersection(map(loosely, row))) for row in rows]


def find_header(table: Rows, options: Options) -> tuple[list[str], Rows]:
    """The names of the columns, and the rows below them."""
    head = list(islice(table, HEAD_ROWS))
    rows = [row for _, row in head]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(filled):
        raise ConformalError("The file is empty.")
    # The header is the first row with most wanted names. A title has few cells.
    usual, hits = mode(filter(None, filled)), count_wanted(rows, options)
    place = max(range(len(rows)), key=lambda k: (hits[k], 2 * filled[k] > usual, -k))
    header, start = rows[place], place + 1
    below = [k for k in range(start, len(rows)) if filled[k] and rows[k] != header]
    numbers = Counter(j for k in below for j, cell in enumerate(rows[k]) if is_number(cell))

    def is_data(k: int) -> bool:
        """Whether a row is full, and has no words in the columns that mostly hold numbers."""
        cells = [cell for j, cell in enumerate(rows[k]) if 2 * numbers[j] > len(below)]
        full = len(rows[k]) >= len(header) and 2 * filled[k] > len(header)
        return full and all(is_number(cell) or loosely(cell) in NUMBER_GAPS for cell in cells)

    sure = options.header or hits[place] > max((hits[k] for k in below), default=0)
    if (names := list(filter(None, header))) == list(map(str, range(len(names)))):
        sure = sure or len(names) > 4 or "." in repr(rows)  # As pandas names an array's columns.
    if options.header is False:
        header = list(map(str, range(mode(len(rows[k]) for k in [place, *below]))))
        start = place = next(k for k, row in enumerate(rows) if len(row) >= len(header))
    elif not sure and any(map(is_number, header)) and is_data(place):
        raise ConformalError(
            f"The file has no header, only rows such as {listing(header)}. Pass --no-header, which "
            f"names the columns 0 to {len(header) - 1}, or --header if these are their names."
        )
    elif strays := list(filter(is_data, range(place))):
        raise ConformalError(f"A row of data stands above the header: {listing(rows[strays[0]])}.")
    if titles := [" ".join(rows[k]).strip() for k in range(place) if filled[k]]:
        warn(f"Skipped {count(len(titles))} above the table: {listing(titles, 3)}.", stacklevel=1)
    return header, chain(head[start:], table)


def name_columns(header: Sequence[str], options: Options) -> dict[int, str]:
    """The columns to read, by position and spelt as wanted. Unnamed ones hold row numbers."""
    required, names = options.required, {}
    wanted = {*required, *options.types, *options.also}
    spellings = {loosely(name): name for name in wanted.difference(header)}
    for place, raw in enumerate(header):
        name = raw if raw in wanted else spellings.get(loosely(raw), tidied(raw))
        if name in wanted or not re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__", name):
            names[place] = name
    found = Counter(names.values())
    if missing := [name for name in dict.fromkeys(required) if name not in found]:
        nearest = difflib.get_close_matches(missing[0], found.keys() - wanted, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        if missing[0].isdecimal() or len(header) == 1:
            hint = " --no-header counts from 0. If spaces separate columns, pass --separator ' '."
        raise ConformalError(f"It lacks {count(len(missing), 'column')}: {listing(missing)}.{hint}")
    if repeated := [name for name, times in found.items() if times > 1]:
        raise ConformalError(f"Several columns are named {listing(repeated)}. Rename or drop one.")
    return {k: name for k, name in names.items() if name in required or not options.only_required}
