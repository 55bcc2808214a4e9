"""What a column held at calibration, and how to give later input the same form."""

import unicodedata
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api import types

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import Categories, positions, spell
from mlflow_conformal.core.checks import as_floats, refuse_rows
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.parts import Part

# Text that pandas' CSV reader, and so MLflow's server, takes for a missing value.
GAP_WORDS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "NaN", "nan", "None"}
)
_MOST_FRAGILE = 10_000
_TRUTH = {"true": True, "false": False, "1": True, "0": False}
_OBJECT_KINDS = {"string": "text", "empty": "text", "boolean": "boolean", "date": "date"}


class ColumnType(Part, kind="column_type"):
    """The type of one input column.

    Parameters
    ----------
    name
        The column's label.
    kind
        ``float``, ``whole`` (numbers without fractions), ``boolean``, ``text``, ``category``,
        ``datetime``, ``date``, or ``other``, which is passed on untouched.
    dtype
        The pandas dtype that the model gets.
    levels, ordered
        Those of a categorical dtype.
    fragile
        Text seen at calibration that a file reader would change, such as ``007`` or ``NA``.
    gap
        How calibration rows marked a missing value: ``none``, ``nan``, or empty if none did.
        ``words`` says that a file's ``NA`` and the like were read as gaps, as they then always are.
    coded
        Whether some of the text could be taken for a number or a truth value.
    """

    def __init__(
        self,
        name: Any,
        kind: str,
        dtype: str,
        levels: list[Any] | None = None,
        ordered: bool = False,
        fragile: list[str] | None = None,
        gap: str = "",
        coded: bool = False,
    ) -> None:
        self.name = name
        self.kind = kind
        self.dtype = dtype
        self.levels = levels
        self.ordered = ordered
        self.fragile = fragile
        self.gap = gap
        self.coded = coded

    @classmethod
    def of(cls, name: Any, column: pd.Series) -> Self:
        """Describe a calibration column."""
        kind, dtype = _kind_of(column), str(column.dtype)
        if kind in ("float", "whole"):
            return cls(name, kind, dtype)
        gaps = column[column.isna()]
        gap = "" if gaps.empty else "none" if gaps.iloc[0] is None else "nan"
        if kind == "category":
            levels = column.cat.categories.tolist()
            return cls(name, kind, dtype, levels, bool(column.cat.ordered), _fragile(levels), gap)
        if kind != "text":
            return cls(name, kind, dtype, gap=gap)
        texts = column.dropna().unique()
        return cls(
            name, kind, dtype, fragile=_fragile(texts), gap=gap, coded=any(map(_as_parsed, texts))
        )

    @property
    def numeric(self) -> bool:
        """Whether the column holds numbers."""
        return self.kind in ("float", "whole")

    @property
    def title(self) -> str:
        """The column, as a message names it."""
        return f"Column {self.name!r}"

    def accepts(self, dtype: str) -> bool:
        """Whether a column of this dtype needs no conversion."""
        return dtype == self.dtype and dtype not in ("object", "category") and self.gap != "words"

    def conform(self, column: pd.Series) -> pd.Series:
        """The same values in the calibration dtype. No value changes its meaning."""
        if self.kind == "category":
            return self._categorical(column)
        if self.kind == "other" or self.accepts(str(column.dtype)):
            return column
        if self.numeric:
            return self._numbers(column)
        if self.kind == "boolean":
            return self._booleans(column)
        if self.kind == "text":
            if str(column.dtype) == self.dtype != "object" and GAP_WORDS.isdisjoint(
                column.tolist()
            ):
                return column
            return self._filled(column, self._texts(column))
        return self._times(column)

    def _numbers(self, column: pd.Series) -> pd.Series:
        values = as_floats(column, self.title)
        dtype = types.pandas_dtype(self.dtype)
        if types.is_integer_dtype(dtype):
            nullable = not isinstance(dtype, np.dtype)
            known = values[~np.isnan(values)] if nullable else values
            limit = np.iinfo(dtype.numpy_dtype if nullable else dtype)
            if not np.all((known == np.rint(known)) & (known >= limit.min) & (known <= limit.max)):
                dtype = np.dtype(np.float64)
            elif types.is_integer_dtype(column.dtype):
                return column.astype(dtype)  # Floats would round integers above 2**53.
        return pd.Series(values, index=column.index).astype(dtype)

    def _booleans(self, column: pd.Series) -> pd.Series:
        gaps = column.isna().to_numpy()
        found = Categories.of(column.to_numpy(dtype=object))
        truth = np.array([_TRUTH.get(name.strip().lower()) for name in found.names], object)
        values = truth[found.codes]
        bad = pd.isna(values) & (~gaps | (self.dtype == "bool"))
        refuse_rows(bad, f"{self.title} is neither true nor false", "Send true or false.")
        return self._filled(column, values)

    def _filled(self, column: pd.Series, values: Array) -> pd.Series:
        # Encoders and imputers tell None from NaN, so every gap is marked as at calibration.
        values[pd.isna(values)] = None if self.gap == "none" else np.nan
        return pd.Series(values, index=column.index, dtype=self.dtype)

    def _texts(self, column: pd.Series) -> Array:
        values: Array = column.to_numpy(dtype=object, copy=True)
        if types.infer_dtype(values, skipna=True) not in ("string", "empty"):
            parsed = ~pd.isna(values) & np.array([not isinstance(v, str) for v in values], bool)
            found = Categories.of(values[parsed])
            values[parsed] = Categories(found.codes, self._respell(found.names)).labels()
        if self.gap == "words":
            values[[value in GAP_WORDS for value in values]] = None
        return values

    def _respell(self, names: Iterable[str]) -> list[str]:
        """Undo a reader that took text for numbers."""
        origins: dict[str, list[str]] = {}
        for text in self.fragile or ():
            origins.setdefault(_as_parsed(text) or text, []).append(text)
        spellings = [origins.get(name, [name]) for name in names]
        for candidates in spellings:
            if len(candidates) > 1:
                raise ConformalError(
                    f"{self.title} holds text, and a number in it could mean any of "
                    f"{listing(candidates)}. Send the column as JSON strings."
                )
        return [candidates[0] for candidates in spellings]

    def _categorical(self, column: pd.Series) -> pd.Series:
        levels = list(self.levels or ())
        if levels and isinstance(levels[0], str):
            values = self._texts(column)
        elif levels and isinstance(levels[0], pd.Timestamp):
            values = self._parse_times(column).to_numpy(dtype=object)
        else:
            values = column.to_numpy(dtype=object)
        index = positions([spell(level) for level in levels])
        found, present = Categories.of(values), ~pd.isna(values)
        # A new level is added: as a gap, it would borrow the guarantee of the missing values.
        for value in pd.unique(values[present & (found.among(index) < 0)]):
            if index.setdefault(spell(value), len(levels)) == len(levels):
                levels.append(value)
        codes = np.where(present, found.among(index), -1)
        return pd.Series(pd.Categorical.from_codes(codes, levels, self.ordered), index=column.index)

    def _times(self, column: pd.Series) -> pd.Series:
        times = self._parse_times(column)
        if self.kind == "date":
            return times.dt.date
        zone = getattr(types.pandas_dtype(self.dtype), "tz", None)
        if zone is not None and times.dt.tz is None and times.notna().any():
            raise ConformalError(f"{self.title} needs a time zone, as in 2024-05-01T09:00+02:00.")
        if times.dt.tz is None:
            return times.dt.tz_localize(zone).astype(self.dtype)
        return times.dt.tz_convert(zone).astype(self.dtype)

    def _parse_times(self, column: pd.Series) -> pd.Series:
        if types.is_datetime64_any_dtype(column.dtype):
            return column
        texts = column.astype("string")
        times = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=has_zones(texts))
        bad = column[column.notna() & (times.isna() | types.is_numeric_dtype(column.dtype))]
        if len(bad):
            raise ConformalError(
                f"{self.title} holds dates, but has something else in {count(len(bad))}: "
                f"{listing(bad.tolist(), 3)}. Write dates as 2024-05-01 or 2024-05-01T09:00:00."
            )
        return times


def _kind_of(column: pd.Series) -> str:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return "category"
    if types.is_bool_dtype(dtype):
        return "boolean"
    if types.is_integer_dtype(dtype):
        return "whole"
    if types.is_float_dtype(dtype):
        values = column.to_numpy(np.float64, na_value=np.nan)
        return "float" if (values > np.floor(values)).any() else "whole"
    if types.is_datetime64_any_dtype(dtype):
        return "datetime"
    return _OBJECT_KINDS.get(types.infer_dtype(column, skipna=True), "other")


def has_zones(texts: pd.Series) -> bool:
    """Whether any of these times states its offset from UTC."""
    return bool(texts.str.contains(r":\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)$").any())


def tidied(text: str) -> str:
    """Text as our own file reader spells it."""
    return unicodedata.normalize("NFC", text).strip()


def _as_parsed(text: str) -> str | None:
    """How ``text`` is spelt if a CSV reader can take it for a number or a truth value."""
    if text.lower() in ("true", "false"):
        return text.capitalize()
    try:
        return spell(float(text)) if text not in GAP_WORDS else None
    except ValueError:
        return None


def _fragile(values: Iterable[Any]) -> list[str]:
    texts = {value for value in values if isinstance(value, str)}
    changed = {text for text in texts if _as_parsed(text) not in (None, text)}
    rivals = texts & {_as_parsed(text) for text in changed}
    padded = {text for text in texts if text != tidied(text) and len(text) < 40}
    rivals |= texts & set(map(tidied, padded))
    return (
        sorted(texts & GAP_WORDS) + sorted((changed | rivals | padded) - GAP_WORDS)[:_MOST_FRAGILE]
    )
