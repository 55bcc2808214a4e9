"""Read dates in any one spelling. It is an error if days and months could be swapped."""

import warnings
from contextlib import suppress

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.inputs.times import has_zones

_DATE = (
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}"
    r"|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d{1,2},? \d{4})([ T].*)?"
)
# pandas guesses nothing for two-digit years.
_SHORT = [order.replace("/", mark) for order in ("%d/%m/%y", "%m/%d/%y") for mark in "/.-"]


def look_like_dates(present: pd.Series) -> bool:
    """Whether nearly all of the cells are shaped like dates."""
    return len(present) > 0 and bool(present.str.fullmatch(_DATE).mean() >= 0.9)


class DateReader:
    """Reads the columns of one file. A format that one chunk settles holds for the next."""

    def __init__(self, stated: str | None) -> None:
        self.stated = stated
        self._settled: dict[str, str] = {}

    def read(self, name: str, cells: pd.Series) -> pd.Series:
        """The column as dates."""
        present = cells.dropna()
        zoned = has_zones(present)
        with suppress(ValueError):
            return pd.to_datetime(cells, format="ISO8601", utc=zoned)
        stated, readings = self.stated or self._settled.get(name), {}
        for spelling in [stated] if stated else _guesses(present.iloc[0]):
            with suppress(ValueError):
                readings[spelling] = pd.to_datetime(cells, format=spelling, utc=zoned)
        first, *others = readings.values() or [None]
        if first is None or not all(first.equals(other) for other in others):
            example = [*present[~present.str.fullmatch(_DATE)], present.iloc[0]][0]
            fault = "could be day first or month first" if others else "follow no one format"
            raise ConformalError(
                f"The dates in column {name!r}, such as {example!r}, {fault}. Write them as "
                "2024-05-31, or pass --date-format, as in %d/%m/%Y."
            )
        if not others:
            self._settled[name] = next(iter(readings))
        return first


def _guesses(example: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(example, dayfirst=first) for first in (False, True)}
    # Nobody writes the year, then the day, then the month.
    plausible = [one for one in guesses if one and (one[:2], one[3:5]) != ("%Y", "%d")]
    return plausible or [*_SHORT, "%d-%b-%y"]
