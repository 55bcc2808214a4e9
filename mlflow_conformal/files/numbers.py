"""Read numbers with decimal commas, thousands marks and currency signs, without guessing."""

import re
from contextlib import suppress

import pandas as pd
import pyarrow as pa
from pyarrow import compute

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.files.rows import where
from mlflow_conformal.inputs.spelling import GAP_WORDS

NUMBER_GAPS = {word.lower() for word in GAP_WORDS} | {"?", "-", "–", "—", ".", "n.a.", r"\n"}
_NUMBER = {
    ".": r"[+-]?((([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?|[iI]nf)",
    ",": r"[+-]?((([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?|[iI]nf)",
}
_WHOLE_OR_THOUSANDS = r"[+-]?([1-9]\d{0,2}\.\d{3}|\d+)"
_CURRENCY = (
    r"[A-Z]{0,2}[$¢£¥฿円元₠-⃀]|\b(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|[SND][EOK]K|kr|zł)\b"
)
_SPACED = r"[+-]?\d{1,3}([ '’]\d{3})+([.,]\d*)?"
# Numbers with a unit or in brackets, and numbers with the other decimal mark.
_DECORATED = (
    r"([+-]?[\d.,]*\d( ?%|°.?| [^\s\d]{1,4})|\([\d.,]+\)"
    r"|([A-Z]{3} ?|[^\s\d]{1,3} |[$£¥฿₠-⃀])?[+-]?\d*[.,]\d+([a-zµ²³/]{2,4}|[gms])?)"
)
_BAND = r"([<>≤≥]=? ?\d+|\d+ ?(\+|-\d+|(or )?more))"
_HOUR = r"[\d.]+ ?[AaPp][Mm]"
_GLANCE = 200


class UndecidedError(Exception):
    """The column's decimal mark depends on what the other columns show."""


def normalised(cells: pd.Series, form: str) -> pd.Series:
    """One spelling for accented letters, which macOS decomposes; with NFKC, for digits too."""
    if compute.all(compute.string_is_ascii(pa.array(cells, from_pandas=True))).as_py() is False:
        return cells.astype(object).str.normalize(form).astype(cells.dtype)
    return cells


class NumberReader:
    """Reads the columns of one file. What one shows of the decimal mark helps the others.

    ``stated`` is the mark that the user named, and ``usual`` the one to assume in ``1.234``.
    """

    def __init__(self, stated: str | None) -> None:
        self.stated = stated
        self.usual: str | None = "."
        self._shown: set[str] = set()

    def read(self, name: str, cells: pd.Series, wanted: bool, last_try: bool) -> pd.Series | None:
        """The column as numbers. None if it is text: an error, if numbers are ``wanted``."""
        plain = self._plain(cells.mask(cells.isin(GAP_WORDS)))
        if plain is not None:
            return plain
        cells = cells.mask(cells.str.lower().isin(NUMBER_GAPS))
        glance = cells.dropna().head(_GLANCE)
        if not wanted and len(glance) and not glance.str.contains(r"\d").any():
            return None
        tidy = normalised(cells, "NFKC").str.replace("−", "-")
        priced = tidy[tidy.str.contains(_CURRENCY, na=False)]
        if len(priced) and (sign := re.search(_CURRENCY, priced.iloc[0])):  # One sign a column.
            mark = re.escape(sign[0])
            tidy = tidy.str.replace(f"^([+-]?){mark} ?| ?{mark}$", r"\1", regex=True)
        spaced = tidy.str.fullmatch(_SPACED).fillna(False)
        tidy = tidy.mask(spaced, tidy.str.replace("[ '’]", "", regex=True))
        fits = {
            mark: tidy.str.fullmatch(_NUMBER[mark]).fillna(True) for mark in self.stated or ".,"
        }
        marks = [mark for mark, fit in fits.items() if fit.all()]
        if not marks:
            _refuse_strays(name, cells, max(fits.values(), key=lambda fit: fit.sum()), wanted)
            return None
        marked = tidy[tidy.str.contains("[.,]").fillna(False)]
        if len(marks) == 1:
            self._shown.add(marks[0])
        elif len(marked):
            marks = [self._decide(name, marked.iloc[0], last_try)]
        thousands = "," if marks[0] == "." else "."
        return _cast(tidy.str.replace(thousands, "").str.replace(",", ".").str.removeprefix("+"))

    def _plain(self, cells: pd.Series) -> pd.Series | None:
        """The usual case, without matching a pattern against every cell."""
        try:
            numbers = _cast(cells)
        except pa.ArrowInvalid:
            return None
        pointed = cells[cells.str.contains(".", regex=False).fillna(False)].head(_GLANCE)
        if len(pointed):
            if self.stated == "," or pointed.str.fullmatch(_WHOLE_OR_THOUSANDS).all():
                return None
            self._shown.add(".")
        return numbers

    def _decide(self, name: str, example: str, last_try: bool) -> str:
        if not last_try:
            raise UndecidedError
        if len(self._shown) == 1:
            return next(iter(self._shown))
        if self.usual is not None and self.usual in example:
            return self.usual
        raise ConformalError(
            f"Column {name!r} has numbers such as {example!r}, where the mark could be decimal or "
            "separate thousands. Say which is the decimal mark with --decimal . or --decimal ,"
        )


def _refuse_strays(name: str, cells: pd.Series, fits: pd.Series, wanted: bool) -> None:
    """Raise if the column is plainly meant for numbers, which as text it would no longer be."""
    strays, numbers = cells[~fits], cells[fits].dropna()
    words = strays[~strays.str.fullmatch(_DECORATED) | strays.str.fullmatch(_HOUR)]
    few_words = words.nunique() <= 3 and len(words) < len(numbers) and numbers.nunique() > 10
    if not wanted and numbers.nunique() <= 10 and strays.str.fullmatch(_BAND).all():
        return  # Levels, such as 1, 2, 3 and 4+.
    if wanted or few_words or len(words) <= 0.1 * (len(strays) + len(numbers)):
        remedy = "" if wanted else f", or pass --text {name!r} to read the column as text"
        raise ConformalError(
            f"Column {name!r} holds numbers, but not in {where(strays.index)}: "
            f"{listing(strays.unique(), 3)}. Write plain numbers or nothing there{remedy}."
        )


def _cast(cells: pd.Series) -> pd.Series:
    """Whole numbers without gaps as int64, others as float64, correctly rounded."""
    text = pa.array(cells, pa.string(), from_pandas=True)
    numbers = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if (numbers == numbers.round()).all():
        with suppress(pa.ArrowInvalid):
            numbers = text.cast(pa.int64()).to_numpy()
    return pd.Series(numbers, cells.index)
