"""Decide what each column of text holds: numbers, truth values, dates or text."""

from collections.abc import Mapping

import pandas as pd

from mlflow_conformal.core.categories import spell
from mlflow_conformal.files.dates import DateReader, look_like_dates
from mlflow_conformal.files.numbers import NumberReader, UndecidedError, normalised
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.spelling import GAP_WORDS, tidied

_TRUTH = {"true": True, "false": False}
# Databases write \N for NULL.
_GAPS = GAP_WORDS | {r"\N"}
_DATED = ("datetime", "date")


class ColumnParser:
    """Types the chunks of one file: ``known`` columns as the model has them, others by content."""

    def __init__(
        self,
        known: Mapping[str, ColumnType],
        numbers: NumberReader,
        dates: DateReader,
        infer_dates: bool,
    ) -> None:
        self.known = known
        self.numbers, self.dates = numbers, dates
        self.infer_dates = infer_dates

    def type(self, raw: pd.DataFrame) -> pd.DataFrame:
        """Type every column of text."""
        columns, undecided = {}, []
        for name in raw.columns:
            try:
                columns[name] = self._column(name, raw[name], last_try=False)
            except UndecidedError:
                undecided.append(name)
        columns |= {name: self._column(name, raw[name], last_try=True) for name in undecided}
        return pd.DataFrame({name: columns[name] for name in raw.columns})

    def touch_up(self, typed: pd.DataFrame) -> pd.DataFrame:
        """Of a file with types of its own: read dates that are text, and make asked-for text."""
        changed = {}
        for name, column in typed.items():
            content = pd.api.types.infer_dtype(column, skipna=True)
            if content == "decimal":
                changed[name] = column.astype(float)
            elif content == "string" and self._holds_dates(name, column):
                changed[name] = self.dates.read(name, column)
            elif content != "string" and self._kind(name) == "text" and not self.known[name].dtype:
                changed[name] = column.map(spell, na_action="ignore")
        return typed.assign(**changed)

    def _kind(self, name: str) -> str:
        known = self.known.get(name)
        if known is not None and known.kind == "category":
            return "text" if known.textual else "other"
        return "" if known is None else known.kind

    def _holds_dates(self, name: str, cells: pd.Series) -> bool:
        kind = self._kind(name)
        return kind in _DATED if kind else self.infer_dates and look_like_dates(cells.dropna())

    def _column(self, name: str, raw: pd.Series, last_try: bool) -> pd.Series:
        kind = self._kind(name)
        if kind == "verbatim":
            return raw
        if kind == "text":
            return _known_text(raw, self.known[name])
        raw = normalised(raw, "NFC")
        cells = raw.str.strip()
        if kind not in _DATED and not _are_codes(cells, kind):
            numbers = self.numbers.read(name, cells, kind in ("float", "whole"), last_try)
            if numbers is not None:
                return numbers
        present = cells.mask(cells.isin(_GAPS))
        if self._holds_dates(name, present):
            return self.dates.read(name, present)
        if (lowered := present.str.lower()).dropna().isin(_TRUTH).all():
            return lowered.astype(object).map(_TRUTH)
        if kind == "label":  # It may well be "None" or "NA".
            return _plain(cells.mask(cells.isin(["", r"\N"])))
        return _plain(_usual_spelling(raw, present))


def _are_codes(cells: pd.Series, kind: str) -> bool:
    """Whether leading zeros matter: in a label, or where they tell two values apart."""
    if (
        kind not in ("", "label")
        or not cells.str.match("0[0-9]").any()
        or not cells.str.fullmatch("[0-9]*").all()
    ):
        return False
    return bool(
        kind == "label"
        or cells.str.lstrip("0")[cells != ""].nunique() < cells[cells != ""].nunique()
    )


def _plain(cells: pd.Series) -> pd.Series:
    """Text in pandas' default dtype, with NaN for gaps."""
    return pd.Series(cells.to_numpy(object, na_value=float("nan")), cells.index)


def _known_text(raw: pd.Series, known: ColumnType) -> pd.Series:
    """Text as calibration spelt it: ``NA`` is a gap unless it was a value there."""
    cells, texts = normalised(raw, "NFC").str.strip(), known.known_texts
    gaps = cells.isin((_GAPS if known.gap else GAP_WORDS) - texts)
    if known.padding is None:
        return _plain(raw.mask(gaps))
    before, after = known.padding
    if before or after:
        return _plain((before + cells + after).mask(gaps))
    padded = {tidied(text): text for text in texts if tidied(text) not in texts}
    return _plain((cells.replace(padded) if padded else cells).mask(gaps))


def _usual_spelling(raw: pd.Series, cells: pd.Series) -> pd.Series:
    """Spell each value with the spaces that it mostly has, unless every value has some."""
    padded = (raw != cells)[cells.notna()]
    # A cell that holds a separator was quoted, and may lack the space that follows separators.
    if not padded.any() or (padded | cells.dropna().str.contains("[,;|]")).all():
        return cells
    usual = {text.strip(): text for text in raw[cells.notna()].value_counts(ascending=True).index}
    return cells.map(usual)
