"""Turn columns of text into numbers, truth values and dates, without guessing silently."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress

import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from mlflow_conformal.core.columns import GAP_WORDS, ColumnType
from mlflow_conformal.core.errors import ConformalError, count, listing

_NUMBER_GAPS = {word.lower() for word in GAP_WORDS} | {"?", "-", "–", "—", ".", "n.a."}
_TRUTH = {"true": True, "false": False}
_NUMBER = {
    ".": r"[+-]?((([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?|[iI]nf)",
    ",": r"[+-]?((([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?|[iI]nf)",
}
# Currency signs, and the spaces or apostrophes between thousands.
_ORNAMENTS = "[$€£¥][ \u00a0]?|[ \u00a0]?[$€£¥]$"
_THOUSANDS = "[+-]?\\d{1,3}([ \u00a0\u202f'’]\\d{3})+([.,]\\d*)?"
_DATE = (
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}"
    r"|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d{1,2},? \d{4})([ T].*)?"
)
_MOSTLY = 0.9


class Typist:
    """Types the chunks of one file. What one column shows of its decimal mark helps the others.

    Parameters
    ----------
    known
        The model's types, by column. Other columns are inferred.
    decimal, date_format
        What the user said of the file.
    usual_decimal
        The decimal mark to assume for ``1.234`` when nothing in the file shows it.
    infer_dates
        Whether unknown columns that look like dates become dates.
    """

    def __init__(
        self,
        known: Mapping[str, ColumnType],
        decimal: str | None,
        date_format: str | None,
        usual_decimal: str | None,
        infer_dates: bool,
    ) -> None:
        self.known = known
        self.stated, self.usual = decimal, usual_decimal
        self.marks: set[str] = set()
        self.date_format, self.infer_dates = date_format, infer_dates
        self._formats: dict[str, str] = {}

    def type(self, raw: pd.DataFrame) -> pd.DataFrame:
        """Type every column of text."""
        columns, undecided = {}, []
        for name in raw.columns:
            try:
                columns[name] = self._column(name, raw[name], last_try=False)
            except _UndecidedError:
                undecided.append(name)
        columns |= {name: self._column(name, raw[name], last_try=True) for name in undecided}
        return pd.DataFrame({name: columns[name] for name in raw.columns})

    def _column(self, name: str, raw: pd.Series, last_try: bool) -> pd.Series:
        known = self.known.get(name)
        kind = "" if known is None else known.kind
        if known is not None and kind == "category":
            kind = "text" if isinstance((known.levels or [""])[0], str) else ""
        if kind == "verbatim":
            return raw
        cells = raw.str.strip()
        if kind == "text":
            return _known_text(cells, getattr(known, "fragile", None) or ())
        if kind == "label":
            cells = cells.mask(cells == "")
        wanted = kind in ("float", "whole")
        if kind not in ("datetime", "date"):
            numbers = self._numbers(name, cells, wanted, last_try)
            if numbers is not None and not (kind == "label" and cells.str.match(r"0\d").any()):
                return numbers
        cells = cells if kind == "label" else cells.mask(cells.isin(GAP_WORDS))
        present = cells.dropna()
        if (
            len(present)
            and present.head(100).str.lower().isin(_TRUTH).all()
            and present.str.lower().isin(_TRUTH).all()
        ):
            return cells.str.lower().astype(object).map(_TRUTH)
        if self._holds_dates(name, present):
            return self._dates(name, cells)
        return _plain(cells if kind == "label" else _usual_spelling(raw, cells))

    def _numbers(
        self, name: str, cells: pd.Series, wanted: bool, last_try: bool
    ) -> pd.Series | None:
        """The column as numbers; None if it is text."""
        head = cells.head(200)
        if (
            self.stated != ","
            and not head.str.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}|[+-]?\d*").all()
        ):
            with suppress(pa.ArrowInvalid):  # The usual case, without any pattern matching.
                numbers = _cast(cells.mask(cells.isin(GAP_WORDS)))
                self.marks |= {"."} if head.str.contains(".", regex=False).any() else set()
                return numbers
        if not cells.str.contains(r"[^\d]").any():
            return _cast(cells.mask(cells == ""))
        cells = cells.mask(cells.str.lower().isin(_NUMBER_GAPS))
        if (
            not wanted
            and cells.notna().any()
            and not cells.dropna().head(200).str.contains(r"\d").any()
        ):
            return None
        tidy = cells.str.replace("−", "-").str.replace(_ORNAMENTS, "", regex=True)
        spaced = tidy.str.fullmatch(_THOUSANDS).fillna(False)
        tidy = tidy.mask(spaced, tidy.str.replace("[ \u00a0\u202f'’]", "", regex=True))
        fits = {mark: tidy.str.fullmatch(pattern).fillna(True) for mark, pattern in _NUMBER.items()}
        marks = [mark for mark in self.stated or ".," if fits[mark].all()]
        if not marks:
            self._refuse_strays(name, cells, max(fits.values(), key=lambda fit: fit.sum()), wanted)
            return None
        marked = tidy[tidy.str.contains("[.,]").fillna(False)]
        if len(marks) == 1:
            self.marks.add(marks[0])
        elif len(marked):
            marks = [self._decide(name, marked.iloc[0], last_try)]
        thousands = "," if marks[0] == "." else "."
        return _cast(tidy.str.replace(thousands, "").str.replace(",", ".").str.removeprefix("+"))

    def _decide(self, name: str, example: str, last_try: bool) -> str:
        if not last_try:
            raise _UndecidedError
        if len(self.marks) == 1:
            return next(iter(self.marks))
        if self.usual is not None and self.usual in example:
            return self.usual
        raise ConformalError(
            f"Column {name!r} has numbers such as {example!r}, where the mark could be decimal or "
            "separate thousands. Say which is the decimal mark with --decimal . or --decimal ,"
        )

    @staticmethod
    def _refuse_strays(name: str, cells: pd.Series, fits: pd.Series, wanted: bool) -> None:
        strays, present = cells[~fits], cells.notna().sum()
        decorated = strays.str.fullmatch(r"[+-]?[\d.,]+ ?%|\([\d.,]+\)|[+-]?\d*[.,]\d+").sum()
        if wanted or len(strays) - decorated <= (1 - _MOSTLY) * present:
            remedy = "" if wanted else f", or pass --text {name!r} if the column holds codes"
            raise ConformalError(
                f"Column {name!r} holds numbers, but {count(len(strays), 'cell')} cannot be read "
                f"so: {listing(strays.unique(), 3)}, first in data row {strays.index[0] + 1}. "
                f"Correct or empty them{remedy}."
            )

    def dated(self, name: str, column: pd.Series) -> pd.Series:
        """A column of a typed file, with its dates read if they are text."""
        text = pd.api.types.infer_dtype(column, skipna=True) == "string"
        return (
            self._dates(name, column)
            if text and self._holds_dates(name, column.dropna())
            else column
        )

    def _holds_dates(self, name: str, present: pd.Series) -> bool:
        if name in self.known:
            return self.known[name].kind in ("datetime", "date")
        return self.infer_dates and bool(present.str.fullmatch(_DATE).all())

    def _dates(self, name: str, cells: pd.Series) -> pd.Series:
        """The column as dates. It is an error if days and months could be swapped."""
        present = cells.dropna()
        if present.empty:
            return pd.to_datetime(cells)
        stated = self.date_format or self._formats.get(name)
        zoned = bool(present.str.contains(r":\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)$").any())
        readings = {}
        for spelling in ["ISO8601", *([stated] if stated else _guesses(present.iloc[0]))]:
            with suppress(ValueError):
                readings[spelling] = pd.to_datetime(cells, format=spelling, utc=zoned)
                if spelling == "ISO8601":
                    break
        first, *others = readings.values() or [None]
        if first is None or not all(first.equals(other) for other in others):
            fault = "could be day first or month first" if others else "follow no one format"
            raise ConformalError(
                f"The dates in column {name!r}, such as {present.iloc[0]!r}, {fault}. Pass "
                f"--date-format, as in %d/%m/%Y, or write them as 2024-05-31."
            )
        if not others and "ISO8601" not in readings:
            self._formats[name] = next(iter(readings))
        return first


class _UndecidedError(Exception):
    """The column's decimal mark depends on what the other columns show."""


def _guesses(example: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(example, dayfirst=first) for first in (False, True)}
    # pandas guesses nothing for two-digit years.
    short = [order.replace("/", mark) for order in ("%d/%m/%y", "%m/%d/%y") for mark in "/.-"]
    return [one for one in guesses if one and not one.startswith("%Y" + one[2] + "%d")] or [
        *short,
        "%d-%b-%y",
    ]


def _cast(cells: pd.Series) -> pd.Series:
    """Whole numbers without gaps as int64, others as float64, correctly rounded."""
    text = pa.array(cells, pa.string(), from_pandas=True)
    kind = pa.float64()
    with suppress(pa.ArrowInvalid):
        if not text.null_count and text.slice(0, 100).cast(pa.int64()) is not None:
            text, kind = text.cast(pa.int64()), pa.int64()
    return pd.Series(text.cast(kind).to_numpy(zero_copy_only=False), cells.index)


def _plain(cells: pd.Series) -> pd.Series:
    """Text in pandas' default dtype, with NaN for gaps."""
    return pd.Series(cells.to_numpy(object, na_value=float("nan")), cells.index)


def _known_text(cells: pd.Series, fragile: Sequence[str]) -> pd.Series:
    """Text as calibration spelt it: ``NA`` is a gap unless it was a value there."""
    cells = cells.mask(cells.isin(GAP_WORDS - set(fragile)))
    padded = {text.strip(): text for text in fragile if text.strip() not in fragile}
    return _plain(cells.replace(padded) if padded else cells)


def _usual_spelling(raw: pd.Series, cells: pd.Series) -> pd.Series:
    """Spell each value with the spaces that it mostly has, unless every value has some."""
    padded = (raw != cells)[cells.notna()]
    if padded.all() or not padded.any():
        return cells
    usual = {text.strip(): text for text in raw[cells.notna()].value_counts(ascending=True).index}
    return cells.map(usual)
