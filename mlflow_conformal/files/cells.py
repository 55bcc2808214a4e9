"""Decide what each column holds: numbers, truth values, dates or text."""

from collections import defaultdict

import pandas as pd

from mlflow_conformal.core.categories import spell
from mlflow_conformal.files.dates import DATE, read_dates
from mlflow_conformal.files.numbers import NumberReader, normalised
from mlflow_conformal.files.options import Options
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.spelling import GAP_WORDS, tidied

_TRUTH = {"true": True, "false": False}
_GAPS = GAP_WORDS | {r"\N"}  # Databases write \N for NULL.
_DATED = ("datetime", "date")


class ColumnParser:
    """Types the blocks of one file: known columns as the model has them, others by content."""

    def __init__(self, first: pd.DataFrame, options: Options, typed: bool) -> None:
        self._options, self._column = options, self._from_values if typed else self._from_text
        texts = [name for name in first if self._kind(name) in ("text", "verbatim")]
        self._numbers = NumberReader(first.drop(columns=texts), options.decimal)
        self._date_formats: dict[str, list[str]] = defaultdict(list)

    def parse(self, raw: pd.DataFrame) -> pd.DataFrame:
        """The block with a type for each column."""
        columns = {name: self._column(cells, self._kind(name)) for name, cells in raw.items()}
        return pd.DataFrame(columns, raw.index)

    def _kind(self, name: str) -> str:
        known = self._options.types.get(name)
        return "" if known is None else "text" if known.textual else known.kind

    def _from_values(self, column: pd.Series, kind: str) -> pd.Series:
        """JSON and Parquet have types of their own, but dates may be text, and text numbers."""
        if column.dtype == object and len(column):
            column = pd.Series(column.tolist(), column.index, name=column.name)
        content = pd.api.types.infer_dtype(column, skipna=True)
        if content == "string":
            return self._dates(column) if self._holds_dates(column, kind) else column
        if kind == "text" and not self._options.types[column.name].dtype:
            return column.map(spell, na_action="ignore")
        return column.astype(float) if content == "decimal" else column

    def _from_text(self, raw: pd.Series, kind: str) -> pd.Series:
        if kind == "verbatim":
            return raw
        cells = (composed := normalised(raw, "NFC")).str.strip()
        if kind == "text":
            return _plain(_known_text(raw, cells, self._options.types[raw.name]))
        if kind not in _DATED and not _are_codes(cells, kind):
            numbers = self._numbers.read(cells, wanted=kind in ("float", "whole"))
            if numbers is not None:
                return numbers
        present = cells.mask(cells.isin(_GAPS))
        if self._holds_dates(present, kind):
            return self._dates(present)
        if (lowered := present.str.lower()).dropna().isin(_TRUTH).all():
            return lowered.astype(object).map(_TRUTH)
        if kind == "label":  # It may well be "None" or "NA".
            return _plain(cells.mask(cells.isin(["", r"\N"])))
        return _plain(_usual_spelling(composed, present))

    def _holds_dates(self, cells: pd.Series, kind: str) -> bool:
        if kind or not self._options.infer_dates:
            return kind in _DATED
        return bool(cells.str.fullmatch(DATE, na=False).sum() > 0.9 * cells.count())

    def _dates(self, cells: pd.Series) -> pd.Series:
        return read_dates(cells, self._options.date_format, self._date_formats[cells.name])


def _are_codes(cells: pd.Series, kind: str) -> bool:
    """Whether leading zeros matter: in a label, or where they tell two values apart."""
    if kind not in ("", "label") or not cells.str.match("0[0-9]").any():
        return False
    codes = cells[~cells.isin(_GAPS)]
    matter = kind == "label" or codes.str.lstrip("0").nunique() < codes.nunique()
    return bool(matter and codes.str.fullmatch("[0-9]+").all())


def _plain(cells: pd.Series) -> pd.Series:
    """Text in pandas' default dtype, with NaN for gaps."""
    return pd.Series(cells.to_numpy(object, na_value=float("nan")), cells.index)


def _known_text(raw: pd.Series, cells: pd.Series, known: ColumnType) -> pd.Series:
    """Text as calibration spelt it: ``NA`` is a gap unless it was a value there."""
    texts = known.known_texts
    gaps = cells.isin((_GAPS if known.gap else GAP_WORDS) - texts)
    if known.padding is None:
        return raw.mask(gaps)
    before, after = known.padding
    if before or after:
        return (before + cells + after).mask(gaps)
    padded = {tidied(text): text for text in texts if tidied(text) not in texts}
    return (cells.replace(padded) if padded else cells).mask(gaps)


def _usual_spelling(raw: pd.Series, cells: pd.Series) -> pd.Series:
    """Spell each value with the spaces that it mostly has, unless every value has some."""
    padded = (raw != cells)[cells.notna()]
    # A cell that holds a separator was quoted, and may lack the space that follows separators.
    if not padded.any() or (padded | cells.dropna().str.contains("[,;|]")).all():
        return cells
    usual = {text.strip(): text for text in raw[cells.notna()].value_counts(ascending=True).index}
    return cells.map(usual)
