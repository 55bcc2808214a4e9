"""Read numbers with decimal commas, thousands marks and currency signs, without guessing."""

import re
from contextlib import suppress
from functools import cached_property

import pandas as pd
import pyarrow as pa
from pyarrow import compute

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.files.layout import NUMBER_GAPS
from mlflow_conformal.files.rows import where
from mlflow_conformal.inputs.spelling import GAP_WORDS

_NUMBER = {
    ".": r"[+-]?((([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?|[iI]nf)",
    ",": r"[+-]?((([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?|[iI]nf)",
}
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
_GLANCE = 1000


def normalised(cells: pd.Series, form: str) -> pd.Series:
    """One spelling for accented letters, which macOS decomposes; with NFKC, for digits too."""
    if compute.all(compute.string_is_ascii(pa.array(cells))).as_py() is False:
        return cells.astype(object).str.normalize(form).astype(cells.dtype)
    return cells


class NumberReader:
    """Reads the columns of one file. Its first rows settle what a column leaves open."""

    def __init__(self, first: pd.DataFrame, stated: str | None) -> None:
        self._first, self._stated = first.head(_GLANCE), stated

    def read(self, cells: pd.Series, wanted: bool) -> pd.Series | None:
        """The column as numbers. None if it is text: an error, if numbers are ``wanted``."""
        with suppress(pa.ArrowInvalid):  # The usual case needs no pattern for every cell.
            plain = _cast(cells.mask(cells.isin(GAP_WORDS)))
            pointed = cells[cells.str.contains(".", regex=False)].head(_GLANCE)
            if pointed.empty or (self._stated != "," and not _fits(pointed, ",").all()):
                return plain
        if not wanted and not cells.str.contains(r"\d").any() and len(_bare(cells.head(_GLANCE))):
            return None
        bare = _bare(cells)
        fits = {mark: _fits(bare, mark) for mark in self._stated or ".,"}
        marks = [mark for mark, fit in fits.items() if fit.all()]
        if not marks:
            _refuse_strays(cells.loc[bare.index], max(fits.values(), key=pd.Series.sum), wanted)
            return None
        if len(marks) > 1 and len(marked := bare[bare.str.contains("[.,]")]):
            marks = [self._decide(marked)]
        bare = bare.str.replace("," if marks[0] == "." else ".", "").str.replace(",", ".")
        return _cast(bare.str.removeprefix("+").reindex(cells.index))

    @cached_property
    def _shown(self) -> set[str]:
        """The decimal marks of the columns that leave no doubt."""
        columns = (_bare(cells.str.strip()) for _, cells in self._first.items())
        fitting = ([mark for mark in ".," if _fits(bare, mark).all()] for bare in columns)
        return {marks[0] for marks in fitting if len(marks) == 1}

    def _decide(self, marked: pd.Series) -> str:
        if len(self._shown) == 1:
            return next(iter(self._shown))
        # Semicolons separate cells where commas are decimal, and there 1.234 may be a thousand.
        if "." in marked.iloc[0] and self._first.attrs.get("separator") != ";":
            return "."
        raise ConformalError(
            f"Column {marked.name!r} has numbers such as {marked.iloc[0]!r}, where the mark could "
            "be decimal or separate thousands. Name the decimal mark: --decimal . or --decimal ,"
        )


def _fits(cells: pd.Series, mark: str) -> pd.Series:
    return cells.str.fullmatch(_NUMBER[mark])


def _bare(cells: pd.Series) -> pd.Series:
    """The cells that are no gaps, without their one currency sign and spaces between thousands."""
    bare = normalised(cells[~cells.str.lower().isin(NUMBER_GAPS)], "NFKC").str.replace("−", "-")
    if sign := re.search(_CURRENCY, "".join(bare[bare.str.contains(_CURRENCY)].head(1))):
        mark = re.escape(sign[0])
        bare = bare.str.replace(f"^([+-]?){mark} ?| ?{mark}$", r"\1", regex=True)
    return bare.mask(bare.str.fullmatch(_SPACED), bare.str.replace("[ '’]", "", regex=True))


def _refuse_strays(cells: pd.Series, fits: pd.Series, wanted: bool) -> None:
    """Raise if the column is plainly meant for numbers, which as text it would no longer be."""
    strays, numbers, name = cells[~fits], cells[fits], cells.name
    if not wanted and numbers.nunique() <= 10 and strays.str.fullmatch(_BAND).all():
        return  # Levels, such as 1, 2, 3 and 4+.
    words = strays[~strays.str.fullmatch(_DECORATED) | strays.str.fullmatch(_HOUR)]
    few_words = words.nunique() <= 3 and len(words) < len(numbers) and numbers.nunique() > 10
    if wanted or few_words or len(words) <= 0.1 * len(cells):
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
