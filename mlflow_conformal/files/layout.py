"""Find the separator, the header and the columns in the first rows of a table."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.inputs.spelling import tidied

_SEPARATORS = ",;\t|"
_ROWS = 60


def loosely(name: object) -> str:
    """A column name without regard to letter case, spaces and underscores."""
    return re.sub(r"[\s_\ufeff]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def find_header(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> tuple[int, int]:
    """The position of the header among titles and blank rows, and how many wanted names it has."""
    names, rows = {loosely(name) for name in wanted}, rows[:_ROWS]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(filled):
        raise ConformalError("The file is empty.")
    usual = Counter(count for count in filled if count).most_common(1)[0][0]
    hits = [len(names.intersection(map(loosely, row))) for row in rows]
    # A title has few cells. Of the other rows, the header is the first with most wanted names.
    full = [place for place, count in enumerate(filled) if 2 * count > usual or hits[place] > 1]
    best = max(full, key=lambda place: (hits[place], -place))
    return best, hits[best]


class Layout(NamedTuple):
    """A delimited file's separator, its header, and the lines up to and with the header."""

    separator: str
    header: list[str]
    lines: int


def find_layout(sample: str, wanted: Collection[str]) -> Layout:
    """The separator under which the header has most wanted names, and rows most often fit it."""
    ranked = []
    for separator in _SEPARATORS:
        reader = csv.reader(
            io.StringIO(sample, newline=""), delimiter=separator, skipinitialspace=separator != "\t"
        )
        try:
            rows, lines = zip(
                *((row, reader.line_num) for row in islice(reader, _ROWS)), strict=True
            )
        except (csv.Error, ValueError):
            continue
        place, hits = find_header(rows, wanted)
        header = rows[place]
        fitting = sum(len(row) == len(header) for row in rows[place:])
        ranked.append(
            ((hits, len(header) > 1, fitting, len(header)), Layout(separator, header, lines[place]))
        )
    if not ranked:
        raise ConformalError("The file is empty, or is not a table of text.")
    return max(ranked, key=lambda pair: pair[0])[1]


def name_columns(header: Sequence[str], wanted: Collection[str]) -> dict[int, str]:
    """Each column's name by position, spelt as wanted. Unnamed ones hold row numbers or nothing."""
    spellings = {loosely(name): name for name in wanted if name not in header}
    names = {}
    for place, raw in enumerate(header):
        name = raw if raw in wanted else spellings.get(loosely(raw), tidied(raw))
        if name in wanted or not re.fullmatch(r"|Unnamed: \d+", name):
            names[place] = name
    repeated = [name for name, times in Counter(names.values()).items() if times > 1]
    if repeated:
        raise ConformalError(f"Several columns are named {listing(repeated)}. Rename or drop one.")
    return names
