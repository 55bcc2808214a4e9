"""Read dates in any one spelling. It is an error if days and months could be swapped."""

import re
import warnings
from contextlib import suppress

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.files.rows import where
from mlflow_conformal.inputs.times import has_zones, refuse_mixed_zones

DATE = (
    r"(\d{1,4}[-/.](0?[1-9]|[1-3]\d)[-/.]\d{2,4}|\d{4}[-/.]\d{1,2}[-/.]\d"
    r"|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d{1,2},? \d{4})(,?[ T].*)?"
)
# pandas guesses neither two-digit years nor most times with AM or PM.
_SHORT = [mark.join(["%" + a, "%" + b, "%y"]) for a, b in ("dm", "md", "db") for mark in "/.- "]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]


def read_dates(cells: pd.Series, stated: str | None, formats: list[str]) -> pd.Series:
    """The column as dates. ``formats`` keeps those that fit, for the column's next block."""
    texts, title = cells.str.replace(" ?(UTC|GMT)$", "Z", regex=True), f"Column {cells.name!r}"
    refuse_mixed_zones(texts, title)
    with suppress(ValueError):
        return pd.to_datetime(texts, format="ISO8601", utc=has_zones(texts))
    example = cells.dropna().iloc[0]
    tried = formats or _fitting(example, [stated] if stated else []) or _guesses(example)
    readings = {one: _parsed(cells, one) for one in tried}
    best = max(readings.values(), key=pd.Series.count)
    if len(unread := cells[best.isna() & cells.notna()]):
        raise ConformalError(
            f"{title} holds dates, but not in {where(unread.index)}: {unread.iloc[0]!r}. "
            "Write them all as 2024-05-31, or pass --date-format, as in '%d/%m/%Y %H.%M'."
        )
    formats[:] = [one for one in tried if readings[one].count() == best.count()]
    if not all(readings[one].equals(best) for one in formats):
        raise ConformalError(
            f"The dates in column {cells.name!r}, such as {example!r}, could be day first or "
            "month first. Pass --date-format, as in %d/%m/%Y or %m/%d/%y."
        )
    return best


def _parsed(cells: pd.Series, spelling: str) -> pd.Series:
    return pd.to_datetime(cells, format=spelling, errors="coerce", utc="%z" in spelling.lower())


def _fitting(example: str, days: list[str]) -> list[str]:
    """Those of the formats that read the example, if need be with a time of day added."""
    formats = [d + clock for d in days for clock in ([""] if re.search("%[HIM]", d) else _CLOCKS)]
    return [one for one in formats if _parsed(pd.Series([example]), one).count()]


def _guesses(example: str) -> list[str]:
    def guess(text: str) -> list[str]:
        with warnings.catch_warnings(action="ignore"):
            found = {guess_datetime_format(text, dayfirst=first) for first in (False, True)}
        # Nobody writes the year, the day and then the month. May is both a short and a long name.
        plausible = [one for one in found if one and not re.match("%Y.?%d", one)]
        return sorted({*plausible, *(one.replace("%B", "%b") for one in plausible)})

    day = re.sub(r" \d\d?:.*", "", example)
    return _fitting(example, [*_SHORT, *guess(day.title())]) or guess(example) or ["ISO8601"]
