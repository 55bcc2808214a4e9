"""Find the header among the first rows of a table, and the wanted columns in it."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import mode
from warnings import warn

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.files.numbers import NUMBER_GAPS
from mlflow_conformal.inputs.spelling import tidied

HEAD_ROWS = 60
TEXT = pd.StringDtype("pyarrow")
Rows = Sequence[Sequence[str]]


def loosely(name: object) -> str:
    """A column name without regard to letter case, spaces and underscores."""
    return re.sub(r"[\s_\ufeff]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?\s*", cell))


def find_header(rows: Rows, wanted: Collection[str]) -> tuple[int, int]:
    """The position of the header among titles and blank rows, and how many wanted names it has."""
    filled = list(map(_filled, rows))
    if not any(filled):
        raise ConformalError("The file is empty.")
    # A number may stand in any row, so it does not tell which is the header.
    names = {loosely(name) for name in wanted if not _is_number(name)}
    hits, usual = [len(names & set(map(loosely, row))) for row in rows], mode(filter(None, filled))
    # A title has few cells. Of the other rows, the header is the first with most wanted names.
    least = 1 if usual <= 2 else 2  # So many wanted names make up for few cells.
    full = [k for k, cells in enumerate(filled) if 2 * cells > usual or hits[k] >= least]
    best = max(full, key=lambda place: (hits[place], 2 * filled[place] > usual, -place))
    return best, hits[best]


def find_table(
    rows: Rows, wanted: Collection[str], header: bool | None
) -> tuple[Sequence[str], int]:
    """The names of the columns, and the position of the first row of data."""
    place, hits = find_header(rows, wanted)
    if header is False:
        width = mode(len(row) for row in rows[place:] if row)
        place = next(k for k, row in enumerate(rows) if len(row) >= width and _filled(row))
        _skip_titles(rows[:place])
        return list(map(str, range(width))), place
    names, below = rows[place], [row for row in rows[place + 1 :] if _filled(row)]
    numeric = [
        k
        for k in range(len(names))
        if 2 * sum(_is_number("".join(r[k : k + 1])) for r in below) > len(below)
    ]

    def is_data(row: Sequence[str]) -> bool:
        return len(row) >= len(names) and all(
            _is_number(row[k]) or row[k].strip().lower() in NUMBER_GAPS for k in numeric
        )

    if stray := [row for row in rows[:place] if 2 * _filled(row) > len(names) and is_data(row)]:
        raise ConformalError(
            f"A row of data stands above the header: {listing(stray[0])}. Move or remove it."
        )
    numbers = [cell for cell in names if _is_number(cell)]
    if numbers and is_data(names) and not (header or hits or _are_numbered(numbers, below)):
        raise ConformalError(
            f"The file has no header: its first row is {listing(names)}. Pass --no-header, which "
            f"names the columns 0 to {len(names) - 1}, or --header if these are their names."
        )
    _skip_titles(rows[:place])
    return names, place + 1


def _are_numbered(names: Sequence[str], below: Rows) -> bool:
    """Whether these numbers name columns: as years, in even steps, or as positions over floats."""
    numbers = pd.to_numeric(list(names), errors="coerce")
    steps = np.diff(numbers)
    if len(names) > 1 and (steps > 0).all() and numbers[0] > 1900 and numbers[-1] < 2100:
        return True
    floats = any("." in cell for row in below[:1] for cell in row)
    even = len(names) > 4 and steps[0] > 0 and np.allclose(steps, steps[0])
    return even or (floats and list(names) == list(map(str, range(len(names)))))


def _skip_titles(rows: Rows) -> None:
    if titles := [" ".join(row).strip() for row in rows if _filled(row)]:
        warn(f"Skipped {count(len(titles))} above the table: {listing(titles, 3)}.", stacklevel=1)


def name_columns(
    header: Sequence[str], required: Sequence[str], also: Collection[str]
) -> dict[int, str]:
    """Each column's name by position, spelt as wanted. Unnamed ones hold row numbers or nothing."""
    wanted, names = {*required, *also}, {}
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
        raise ConformalError(f"It lacks {count(len(missing), 'column')}: {listing(missing)}.{hint}")
    if repeated := [name for name, times in found.items() if times > 1]:
        raise ConformalError(f"Several columns are named {listing(repeated)}. Rename or drop one.")
    return names
