"""Tell a row of totals from a row of data."""

import re
from contextlib import suppress

_TOTAL = r"\s*(\S.* Total|(Grand |GRAND )?(Totals?|TOTALS?)|Grand total):?\s*"
_LIKE_TOTAL = r"(?i)^\s*$|\b(tota+l[es]?|sum(a|me)?|gesamt\w*)\b"
# So many terms do not add up to another by chance: beside a word like Total, and beside any.
_FEW, _MANY = 3, 20


def row_of_totals(cells: list[str], width: int) -> int | None:
    """The place of a last row that says Total or adds a column up, or of another that does both."""
    end = len(cells)
    while width > 1 and end > width and not any(cells[end - width + 1 : end]):  # Notes below it.
        end -= width
    columns = [cells[k:end:width] for k in range(width)]
    if _ends_in_totals(columns):
        return len(columns[0]) - 1
    if columns[0].count("Total") != 1:
        return None
    place = columns[0].index("Total")
    summed = (one[: place + 1] if place else one[::-1] for one in columns)
    return place if any(_adds_up(one, _FEW) for one in summed) else None


def _ends_in_totals(columns: list[list[str]]) -> bool:
    *above, title = next(column for column in columns if column[-1].strip())
    if title not in above and re.fullmatch(_TOTAL, title):
        return True
    if title not in above and re.search(_LIKE_TOTAL, columns[0][-1]):
        return any(_adds_up(one, _FEW) for one in columns)
    large = (one for one in columns if 0 < sum(map(_amount, one[-_MANY:-1])) <= _amount(one[-1]))
    return any(_adds_up(one, _MANY) for one in large)  # Most columns need not be read.


def _adds_up(column: list[str], terms: int) -> bool:
    amounts, total = list(filter(None, map(_amount, column[:-1]))), _amount(column[-1])
    return len(amounts) >= terms and abs(sum(amounts) - total) < 1e-3 * abs(total)


def _amount(cell: str) -> float:
    """A number under either decimal mark, without its currency and thousands marks, or else 0."""
    with suppress(ValueError):
        return float(re.sub(r"[^\w.,-]|,(?=\d{3}\b)|\.(?=\d{3}[.,])", "", cell).replace(",", "."))
    return 0.0
