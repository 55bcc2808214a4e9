"""Decide what each column holds: numbers, truth values, dates or text."""

import re
from collections import defaultdict
from unicodedata import normalize

import pandas as pd

from mlflow_conformal.core.categories import spell
from mlflow_conformal.files.header import Options
from mlflow_conformal.files.values import DATE, NumberReader, read_dates
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.spelling import GAP_WORDS, tidied

_TRUTH, _DATED = {"true": True, "false": False}, ("datetime", "date")
_KNOWN_TRUTH = _TRUTH | {"t": True, "f": False}  # As PostgreSQL writes them.
_GAPS = GAP_WORDS | {r"\N"}  # Databases write \N for NULL.
_SCALARS = {str, int, float}


class ColumnParser:
    """Types the blocks of one file: known columns as the model has them, others by content."""

    def __init__(self, first: pd.DataFrame, options: Options, typed: bool) -> None:
        self._options, self._column = options, self._from_values if typed else self._from_text
        known = {name: "text" if of.textual else of.kind for name, of in options.types.items()}
        self._kinds = defaultdict(str, known)
        self._formats = defaultdict[str, list[str]](list)
        texts = [name for name in first if self._kinds[name] in ("text", "verbatim")]
        self._numbers = NumberReader(first.drop(columns=texts), options.decimal)

    def parse(self, raw: pd.DataFrame) -> pd.DataFrame:
        """The block with a type for each column."""
        return pd.DataFrame({n: self._column(raw[n], self._kinds[n]) for n in raw}, raw.index)

    def _from_values(self, column: pd.Series, kind: str) -> pd.Series:
        """JSON and Parquet have types of their own, but dates may be text, and text numbers."""
        if column.dtype == object and len(column):
            column = pd.Series(column.tolist(), column.index, name=column.name)
        if (content := pd.api.types.infer_dtype(column, skipna=True)) == "string":
            return self._dates(column) if self._holds_dates(column, kind) else column
        if kind == "text" and not self._options.types[column.name].dtype:
            return column.map(spell, na_action="ignore")
        if content in ("mixed", "mixed-integer") and {*map(type, column.dropna())} <= _SCALARS:
            return self._from_text(column.map(str, na_action="ignore").fillna(""), kind)
        return column.astype(float) if content == "decimal" else column

    def _from_text(self, raw: pd.Series, kind: str) -> pd.Series:
        if kind in ("text", "verbatim"):
            return _known_text(raw, self._options.types[raw.name]) if kind == "text" else raw
        cells, wanted = raw.str.strip(), kind in ("float", "whole")
        numbers = None if kind in _DATED else self._numbers.read(cells, raw, wanted)
        if numbers is not None and not _are_codes(cells, numbers, kind):
            return numbers
        present = cells.mask(cells.isin(_GAPS))
        if self._holds_dates(present, kind):
            return self._dates(present)
        truth = _KNOWN_TRUTH if kind == "boolean" else _TRUTH
        if (lowered := present.str.lower()).dropna().isin(truth).all():
            return lowered.astype(object).map(truth)
        if kind == "label":  # It may well be "None" or "NA".
            return raw.map({c: tidied(c) for c in raw.unique() if c.strip() not in ("", r"\N")})
        return _usual_spelling(raw)

    def _holds_dates(self, cells: pd.Series, kind: str) -> bool:
        if kind or not self._options.infer_dates:
            return kind in _DATED
        dated = cells.str.fullmatch(DATE, na=False)
        if stated := self._options.date_format:
            dated |= pd.to_datetime(cells, format=stated, errors="coerce", utc=True).notna()
        return bool(dated.sum() > 0.9 * cells.count())

    def _dates(self, cells: pd.Series) -> pd.Series:
        return read_dates(cells, self._options.date_format, self._formats[cells.name])


def _are_codes(cells: pd.Series, numbers: pd.Series, kind: str) -> bool:
    """Whether numbers would respell a label such as 007, or make two values one, as 07 and 7."""
    if kind not in ("", "label") or (numbers.head(100) % 1 > 0).any():
        return False
    if not cells.str.match(r"0\d|\d+[eE]\d|\d{16}").any():
        return False
    cells = cells[numbers.notna()]
    lost = numbers.nunique() < cells.nunique() or (kind and cells.str.match(r"0\d|\d+[eE]").any())
    return bool(lost and cells.str.fullmatch(r"\d+([eE]\d+)?").all())


def _known_text(raw: pd.Series, known: ColumnType) -> pd.Series:
    """Text as calibration spelt it: ``NA`` is missing unless it was a value there."""
    texts, padding = known.known_texts, known.padding
    gaps = (_GAPS if known.gap else GAP_WORDS) - texts
    tidy = {cell: tidied(cell) for cell in raw.unique() if cell.strip() not in gaps}
    if padding is None:
        return raw.map(dict(zip(tidy, tidy, strict=True)))
    padded = {tidied(text): text for text in texts if tidied(text) not in texts}
    return raw.map({cell: padded.get(text, text.join(padding)) for cell, text in tidy.items()})


def _usual_spelling(raw: pd.Series) -> pd.Series:
    """Spell each value with the spaces that it mostly has, unless every value has some."""
    cells = [cell for cell in raw.value_counts(ascending=True).index if cell.strip() not in _GAPS]
    # A cell that holds a separator was quoted, and has lost the spaces around it.
    aligned = all(re.search(r"^\s|\s$|[,;|]", cell) for cell in cells)
    usual = {tidied(cell): tidied(cell) if aligned else normalize("NFC", cell) for cell in cells}
    return raw.map({cell: usual[tidied(cell)] for cell in cells})
