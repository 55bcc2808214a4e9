"""Read dates in any one spelling. It is an error if days and months could be swapped."""

import re
from contextlib import suppress

import pandas as pd

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.files.rows import where
from mlflow_conformal.inputs.times import has_zones, refuse_mixed_zones

_DATE = (
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{4}[-/.]\d{1,2}[-/.]\d"
    r"|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d{1,2},? \d{4})(,?[ T].*)?"
)
_CLOCK = r"[ T]\d\d?:.*"
_PLAIN = ["%Y %m %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%a %d %b %Y", "%a %b %d %Y", "%b %Y"]
_SWAPPABLE = ["%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y"]


def look_like_dates(present: pd.Series) -> bool:
    """Whether nearly all of the cells are shaped like dates."""
    return len(present) > 0 and bool(present.str.fullmatch(_DATE).mean() >= 0.9)


class DateReader:
    """Reads the columns of one file. A format that one chunk settles holds for the next."""

    def __init__(self, stated: str | None) -> None:
        self.stated = stated
        self._settled: dict[str, list[str]] = {}

    def read(self, name: str, cells: pd.Series) -> pd.Series:
        """The column as dates."""
        texts = cells.str.replace(" ?(UTC|GMT)$", "Z", regex=True)
        refuse_mixed_zones(texts, f"Column {name!r}")
        zoned = has_zones(texts)
        for column, spelling in [(texts, "ISO8601"), (cells, self.stated or "ISO8601")]:
            with suppress(ValueError):
                return pd.to_datetime(column, format=spelling, utc=zoned)
        days = texts.str.replace(_CLOCK, "", regex=True)
        clocks = texts.str.replace(r"^.*?([ T]\d\d?:.*)?$", r"\1", regex=True).str.upper()
        iso = self._days(name, days) + clocks.str.replace(" ?[AP]M", "", regex=True)
        times = pd.to_datetime(iso, format="ISO8601", utc=zoned, errors="coerce")
        _refuse_unread(name, cells[times.isna() & cells.notna()])
        late = clocks.str.match(r" (0?[1-9]|1[01]):.*PM", na=False).astype(int)
        early = clocks.str.match(" 12:.*AM", na=False).astype(int)
        return times + (12 * (late - early)).to_numpy().astype("m8[h]")

    def _days(self, name: str, days: pd.Series) -> pd.Series:
        """The days as in 2024-05-31, by the format that reads most of them."""
        distinct = days.dropna().unique().tolist()
        spellings = self._settled.get(name) or [*_PLAIN, *_SWAPPABLE]
        if self.stated:
            spellings = [_bare(re.sub("[ T]%[HI].*", "", self.stated)), *_PLAIN]
        bare = pd.Index(map(_bare, distinct))
        readings = {one: pd.to_datetime(bare, format=one, errors="coerce") for one in spellings}
        most = max(read.notna().sum() for read in readings.values())
        best = [one for one, read in readings.items() if read.notna().sum() == most]
        differ = not all(readings[best[0]].equals(readings[one]) for one in best)
        if differ and most == len(distinct) and not self.stated:
            raise ConformalError(
                f"The dates in column {name!r}, such as {distinct[0]!r}, could be day first or "
                "month first. Pass --date-format, as in %d/%m/%Y or %m/%d/%y."
            )
        self._settled[name] = best
        iso = pd.Series(readings[best[0]].strftime("%Y-%m-%d"), distinct)
        return days.map(iso).astype(days.dtype)


def _bare(day: str) -> str:
    """A day, or its format, with spaces between the parts and three letters for a name."""
    return re.sub("[-/., ]+", " ", re.sub("([A-Za-z]{3})[A-Za-z]+", r"\1", day)).strip()


def _refuse_unread(name: str, unread: pd.Series) -> None:
    if len(unread):
        raise ConformalError(
            f"Column {name!r} holds dates, but not in {where(unread.index)}: {unread.iloc[0]!r}. "
            "Write them all as 2024-05-31, or pass --date-format, as in '%d/%m/%Y %H.%M'."
        )
