"""Numbers and dates as people spell them. A column that has two readings is an error."""

import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial, reduce
from itertools import product

import pandas as pd
import pyarrow as pa

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.files.header import NUMBER_GAPS
from mlflow_conformal.files.text import where
from mlflow_conformal.inputs.spelling import GAP_WORDS
from mlflow_conformal.inputs.times import has_zones, refuse_mixed_zones

_NUMBER = {
    ".": r"[+-]?((([1-9]\d{0,2}([, '’]\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?|[iI]nf)",
    ",": r"[+-]?((([1-9]\d{0,2}([. '’]\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?|[iI]nf)",
}
_CURRENCY = r"[A-Z]{0,2}[$¢£¥฿円元₠-⃀]|\b(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr|zł)\b"
# Numbers with a unit or in brackets, and numbers with the other decimal mark.
_DECORATED = (
    r"([+-]?[\d.,]*\d( ?%|°.?| [^\s\d]{1,4})|\([\d.,]+\)"
    r"|([A-Z]{3} ?|[^\s\d]{1,3} |[$£¥฿₠-⃀])?[+-]?\d*[.,]\d+([a-zµ²³/]{2,4}|[gms])?)"
)
# Any one number with a sign, a bound or a unit, in a column too varied for those to be levels.
_AMOUNT = (
    rf"[(<>≤≥~+-]? ?({_CURRENCY})?((0|[1-9]\d*)(,\d\d\d?)*(\.\d+)?|[\d.]*\d,\d+)"
    r"(\W?|[KM]|\D{2,7}| ?\w?m[23])"  # Another single letter makes a code, such as 12A.
)
_MOST_LEVELS = 20
_ZERO_OF_EXCEL = rf"^ (({_CURRENCY}) *)?-   $"  # Its accounting format writes 0 as a padded dash.
_LEVEL = r"([<>≤≥]=? ?\d+|\d+ ?(\+|-\d+|(or )?more)|[\d.]+ ?[AaPp][Mm])"  # Such as 4+ and 9 am.
DATE = (
    r"(\d{1,4}[-/.](0?[1-9]|[1-3]\d)[-/.]\d{2,4}|\d{4}[-/.]\d{1,2}[-/.]\d"
    r"|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d{1,2},? \d{4})(,?[ T].*)?"
)
_ORDERS = ("dmY", "mdY", "dmy", "mdy", "Ymd", "ymd", "dbY", "dby", "dBY", "bdY", "BdY")
_DAYS = [mark.join("%" + part for part in order) for order in _ORDERS for mark in "/.- "]
_PLAIN_DAYS = [day for day in _DAYS if re.search("^%Y|%[bB]", day)]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_CLOCKS += ["T%H:%M", "T%H:%M:%S"]


class NumberReader:
    """Reads the columns of one file. It has one decimal mark, which its first rows show."""

    def __init__(self, first: pd.DataFrame, stated: str | None) -> None:
        self._first, self._stated = first.head(1000), stated

    def read(self, cells: pd.Series, raw: pd.Series, wanted: bool) -> pd.Series | None:
        """Stripped cells as numbers. None if they are text: an error, if numbers are wanted."""
        with suppress(pa.ArrowInvalid):  # The usual case needs no pattern for every cell.
            plain = _cast(cells.mask(cells.isin(GAP_WORDS)))
            pointed = cells[cells.str.contains(".", regex=False)][:100].tolist()
            if not (pointed and all(re.fullmatch(_NUMBER[","], cell) for cell in pointed)):
                return plain
        if not wanted and _bare(cells.head(1000)).str.fullmatch(r"\D+").sum() > 500:
            return None
        bare = _bare(cells.mask(raw.str.fullmatch(_ZERO_OF_EXCEL), "0"))
        fits = {mark: bare.str.fullmatch(_NUMBER[mark]) for mark in self._stated or ".,"}
        mark = max(fits, key=lambda one: fits[one].sum())
        if not fits[mark].all():
            _refuse_strays(cells.loc[bare.index], fits[mark], wanted)
            return None
        if not self._stated and len(marked := bare[bare.str.contains("[.,]")]):
            mark = self._decimal_mark(marked)
        bare = bare.str.replace(f"[^\\w{mark}-]", "", regex=True).str.replace(",", ".")
        return _cast(bare.reindex(cells.index))

    @cached_property
    def _marks(self) -> set[str]:
        """Those of the first rows, and then also those that later rows were read with."""
        return {m for _, cells in self._first.items() for m in _only_mark(_bare(cells.str.strip()))}

    def _decimal_mark(self, marked: pd.Series) -> str:
        marks = self._marks
        marks.update(_only_mark(marked))
        # Between semicolons, tabs or bars, 1.234 may be a thousand.
        if not marks and "." in marked.iloc[0] and self._first.attrs.get("separator", ",") in ", ":
            marks.add(".")
        if len(marks) != 1:
            raise ConformalError(
                f"Column {marked.name!r} has numbers such as {marked.iloc[0]!r}, and the file does "
                "not show one decimal mark. Pass --decimal . or --decimal , or, for codes, --text."
            )
        return min(marks)


def _only_mark(cells: pd.Series) -> str:
    """The decimal mark under which all cells are numbers, if there is just one."""
    marks = [mark for mark, number in _NUMBER.items() if cells.str.fullmatch(number).all()]
    return marks[0] if len(marks) == 1 else ""


def _bare(cells: pd.Series) -> pd.Series:
    """The cells that are not missing, without their one currency."""
    bare = cells[~cells.str.lower().isin(NUMBER_GAPS)].str.normalize("NFKC")
    bare = bare.str.replace("−|^–", "-", regex=True)
    if found := re.search(_CURRENCY, "".join(bare[bare.str.contains(_CURRENCY)].head(1))):
        sign = re.escape(found[0])
        bare = bare.str.replace(f"^([+(-]?){sign} *| ?{sign}$", r"\1", regex=True)
        bare = bare.str.replace(r"^\((.*)\)$", r"-\1", regex=True)  # As accountants write a loss.
    return bare


def _refuse_strays(cells: pd.Series, fits: pd.Series, wanted: bool) -> None:
    """Raise if the column is plainly meant for numbers, which as text it would no longer be."""
    strays, varied = cells[~fits], cells[fits].nunique() > 10
    amounts = f"{_DECORATED}|{_AMOUNT}" if cells.nunique() > _MOST_LEVELS else _DECORATED
    words = strays[~strays.str.fullmatch(f"({amounts})")]
    few = len(words) <= 0.1 * len(cells) or (varied and words.nunique() <= 6 and fits.mean() > 0.5)
    if wanted or (few and (varied or not strays.str.fullmatch(_LEVEL).all())):
        remedy = "" if wanted else f", or pass --text {cells.name!r} to read the column as text"
        raise ConformalError(
            f"Column {cells.name!r} holds numbers, but not in {where(strays.index)}: "
            f"{listing(strays.unique(), 3)}. Write plain numbers or nothing there{remedy}."
        )


def _cast(cells: pd.Series) -> pd.Series:
    """int64 if all are whole and none is missing, or else float64, correctly rounded."""
    text = pa.array(cells, pa.string(), from_pandas=True)
    numbers = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    with suppress(pa.ArrowInvalid):
        numbers = (
            text.cast(pa.int64()).to_numpy() if (numbers.round() == numbers).all() else numbers
        )
    return pd.Series(numbers, cells.index)


def read_dates(cells: pd.Series, stated: str | None, days: list[str]) -> pd.Series:
    """The column as dates. ``days`` keeps the formats that fit, for the column's next block."""
    texts = cells.str.replace(", ", " ").str.replace(" ?(UTC|GMT)$", "Z", regex=True)
    refuse_mixed_zones(texts, title := f"Column {cells.name!r}")
    examples = texts[~texts.str.count(":").duplicated()].dropna()  # Midnight may have no time.
    own = _fitting(examples, [stated.replace(", ", " ")] if stated else [])
    as_times = partial(pd.to_datetime, texts, utc=has_zones(texts))
    with suppress(ValueError):
        return as_times(format=own[0] if own else "ISO8601")

    def reading(day: str) -> pd.Series:
        spellings = _spellings(examples, day) or [day]
        parts = (as_times(format=one, errors="coerce") for one in spellings)
        return reduce(pd.Series.fillna, parts)

    # Another column's format may have been stated, but then this one's order is not guessed.
    tried = days or own or _fitting(examples, _PLAIN_DAYS if stated else _DAYS) or ["ISO8601"]
    readings = {day: reading(day) for day in tried}
    best = max(readings.values(), key=pd.Series.count)
    days[:] = [day for day in tried if readings[day].count() == best.count()]
    if len(unread := cells[best.isna() & cells.notna()]):
        raise ConformalError(
            f"{title} holds dates, but not in {where(unread.index)}: {unread.iloc[0]!r}. Write "
            "them as 2024-05-31, or pass --date-format, as in %d/%m/%Y or %m/%d/%y."
        )
    if not all(readings[day].equals(best) for day in days):
        raise ConformalError(
            f"{title} has {examples.iloc[0]!r}, and does not show which number is the day. Pass "
            f"--date-format {' or '.join(map(repr, days))}."
        )
    return best


def _fitting(examples: pd.Series, days: list[str]) -> list[str]:
    return [day for day in days if _spellings(examples.head(1), day)]


def _spellings(examples: pd.Series, day: str) -> list[str]:
    """The formats that read any example: ``day``, and then any time of day and zone."""
    found = []
    for example, clock, zone in product(examples, _CLOCKS, ("", "%z", " %z")):
        with suppress(ValueError, re.error):
            datetime.strptime(example, day + clock + zone)
            found.append(day + clock + zone)
    return found
