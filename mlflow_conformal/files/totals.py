"""Tell a last row of totals from a row of data."""

import re
from contextlib import suppress

_TOTAL = r"\s*(Grand |GRAND )?(Totals?|TOTALS?|(?<=d )total):?\s*"
_LIKE_TOTAL = r"(?i)^\s*$|\b(tota+l[es]?|sum(a|me)?|gesamt\w*)\b"
# So many terms do not add up to the last one by chance: under a word like Total, and under any.
_FEW, _MANY = 3, 20


def row_of_totals(cells: list[str], width: int) -> int | None:
    """The place of the last row, notes below it aside, if it says Total or adds a column up."""
    end = len(cells)
    while width > 1 and end > width and not any(cells[end - width + 1 : end]):
        end -= width
    columns = [cells[k:end:width] for k in range(width)]
    *above, title = next(column for column in columns if column[-1].strip())
    terms = _FEW if re.search(_LIKE_TOTAL, columns[0][-1]) and title not in above else _MANY
    named = re.fullmatch(_TOTAL, title) and title not in above
    return end // width - 1 if named or any(_adds_up(one, terms) for one in columns) else None


def _adds_up(column: list[str], terms: int) -> bool:
    total = _amount(column[-1])
    if not 0 < sum(map(_amount, column[-_MANY:-1])) <= total:  # This spares reading most columns.
        return False
    amounts = list(filter(None, map(_amount, column[:-1])))
    return len(amounts) >= terms and abs(sum(amounts) / total - 1) < 1e-3


def _amount(cell: str) -> float:
    """A number under either decimal mark, without its currency and thousands marks, or else 0."""
    with suppress(ValueError):
        return float(re.sub(r"[^\w.,-]|,(?=\d{3}\b)|\.(?=\d{3}[.,])", "", cell).replace(",", "."))
    return 0.0
