"""What a column held at calibration, and how to give later input the same form."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from pandas.api import types

from mlflow_conformal.core.categories import Categories, positions, spell
from mlflow_conformal.core.checks import as_floats, refuse_rows
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, ColumnName
from mlflow_conformal.inputs.spelling import (
    GAP_WORDS,
    as_parsed,
    format_of,
    is_fixed_word,
    zero_padded,
)
from mlflow_conformal.inputs.tensors import as_elements, element_type
from mlflow_conformal.inputs.times import as_times

_EXACT_FLOATS = 2**53
_TRUTH = {"true": True, "false": False, "1": True, "0": False}
_OBJECT_KINDS = {"string": "text", "empty": "text", "boolean": "boolean", "date": "date"}


@dataclass(eq=False, repr=False)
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
        Those of a categorical dtype. The levels are None if nothing depends on them.
    fragile
        Text that a file reader would change. Of calibration rows it holds only fixed words, such
        as ``NA``; format 1 also kept values such as ``007``.
    gap
        How calibration rows marked a missing value: ``none``, ``nan``, or empty if none did.
        ``words`` says that a file's ``NA`` and the like were read as gaps, as they then always are.
    coded
        Whether some of the text could be taken for a number or a truth value.
    digits
        The width to which zeros pad text that is a number: 0 for none, None if it varies.
    padding
        The spaces before and after each text, or None if they vary.
    content
        The type of the levels, where they are not kept.
    clock
        The time zone of times that carry none, if Spark's session gave it.
    complete
        Whether no calibration row had a gap here, or None if that is not known.
    element
        If each cell of an ``other`` column is a numeric array, the dtype of those.
    """

    name: ColumnName
    kind: str
    dtype: str
    levels: list[Any] | None = None
    ordered: bool = False
    fragile: list[str] | None = None
    gap: str = ""
    coded: bool = False
    digits: int | None = 0
    padding: tuple[str, str] | None = ("", "")
    content: "ColumnType | None" = None
    clock: str = ""
    complete: bool | None = None
    element: str = ""

    @classmethod
    def of(cls, name: ColumnName, column: pd.Series, clock: str = "") -> Self:
        """Describe a calibration column."""
        kind, gaps = _kind_of(column), column[column.isna()]
        found: dict[str, Any] = {"clock": clock, "complete": gaps.empty}
        if kind not in ("float", "whole") and not gaps.empty:
            found["gap"] = "none" if gaps.iloc[0] is None else "nan"
        if kind == "category":
            levels = column.cat.categories.tolist()
            words = [level for level in levels if isinstance(level, str) and is_fixed_word(level)]
            found |= {"levels": levels, "ordered": bool(column.cat.ordered), "fragile": words}
        elif kind == "text":
            texts = column.dropna().unique().tolist()
            found |= format_of(texts) | {"coded": any(map(as_parsed, texts))}
        elif kind == "other":
            found["element"] = element_type(column)
        return cls(name, kind, str(column.dtype), **found)

    def without_levels(self) -> Self:
        """The same categorical, with only the type and the format of its levels."""
        like = ColumnType.of(self.name, pd.Series(self.levels))
        content = ColumnType(self.name, like.kind, like.dtype)
        return replace(self, levels=None, content=content, digits=like.digits, padding=like.padding)

    def disclosure(self) -> str | None:
        """The values of calibration rows that it holds, apart from fixed words such as ``NA``."""
        if self.levels:
            return f"the {count(len(self.levels), 'level')} of column {self.name!r}"
        values = sum(not is_fixed_word(text) for text in self.fragile or ())
        return f"{count(values, 'value')} of column {self.name!r}" if values else None

    @property
    def numeric(self) -> bool:
        """Whether the column holds numbers."""
        return self.kind in ("float", "whole")

    @property
    def textual(self) -> bool:
        """Whether the column holds text, as such or as levels."""
        if self.kind != "category":
            return self.kind == "text"
        return self.content.textual if self.content else isinstance((self.levels or [""])[0], str)

    @property
    def holds_instants(self) -> bool:
        """Whether its times are in a known zone."""
        return self.kind == "datetime" and bool(self.clock or self._zone is not None)

    @cached_property
    def known_texts(self) -> frozenset[str]:
        """The text whose exact spelling is known."""
        values = (*(self.fragile or ()), *(self.levels or ()))
        return frozenset(value for value in values if isinstance(value, str))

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
        if self.element:
            cells = [as_elements(cell, self.element, self.title) for cell in column]
            return pd.Series(cells, column.index, object)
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
            if any(isinstance(v, float) and abs(v) >= _EXACT_FLOATS for v in values[parsed]):
                self._refuse_number("has too many digits to arrive exactly")
            found = Categories.of(values[parsed])
            values[parsed] = Categories(found.codes, [*map(self._respell, found.names)]).labels()
        if self.gap == "words":
            values[[value in GAP_WORDS for value in values]] = None
        return values

    @cached_property
    def _origins(self) -> dict[str, list[str]]:
        origins: dict[str, list[str]] = {}
        for text in sorted(self.known_texts):
            origins.setdefault(as_parsed(text) or text, []).append(text)
        return origins

    def _respell(self, name: str) -> str:
        """Undo a reader that took text for a number."""
        known = self._origins.get(name, [])
        if len(known) > 1:
            self._refuse_number(f"could mean any of {listing(known)}")
        text = known[0] if known else zero_padded(name, self.digits)
        if text is None:
            self._refuse_number(f"could be spelt in several ways: {name}")
        return text

    def _refuse_number(self, fault: str) -> NoReturn:
        raise ConformalError(
            f"{self.title} holds text, and a number in it {fault}. Send the column as JSON strings."
        )

    def _categorical(self, column: pd.Series) -> pd.Series:
        if self.content is not None and self.content.kind not in ("text", "other"):
            codes, levels = self._of_content(column, self.content)
        else:
            codes, levels = self._among_levels(column)
        return pd.Series(pd.Categorical.from_codes(codes, levels, self.ordered), index=column.index)

    @staticmethod
    def _of_content(column: pd.Series, content: "ColumnType") -> tuple[Array, Any]:
        codes, distinct = pd.factorize(column.to_numpy())
        levels = content.conform(pd.Series(distinct)).array
        merged, levels = levels.factorize()  # Two spellings may turn out to be one value.
        return np.append(merged, -1)[codes], levels

    def _among_levels(self, column: pd.Series) -> tuple[Array, list[Any]]:
        levels = keys = list(self.levels or ())
        if (levels or self.content) and self.textual:
            values = self._texts(column)
        elif levels and isinstance(levels[0], pd.Timestamp):
            zone = levels[0].tz  # A saved level has only its own offset.
            keys = levels if zone is None else [level.tz_convert(zone) for level in levels]
            values = as_times(column, self.title, zone).to_numpy(dtype=object)
        elif isinstance(column.dtype, pd.CategoricalDtype):
            # Beside a gap, pandas would turn the interval (0, 1] into (0.0, 1.0].
            values = np.append(column.cat.categories.to_numpy(object), np.nan)[column.cat.codes]
        else:
            values = column.to_numpy(dtype=object)
        index = positions([spell(key) for key in keys])
        found, present = Categories.of(values), ~pd.isna(values)
        # A new level is added: as a gap, it would borrow the guarantee of the missing values.
        for value in pd.unique(values[present & (found.among(index) < 0)]):
            if index.setdefault(spell(value), len(levels)) == len(levels):
                levels.append(value)
        return np.where(present, found.among(index), -1), levels

    @cached_property
    def _zone(self) -> Any:
        return pd.Series([], dtype=self.dtype).dt.tz

    def _times(self, column: pd.Series) -> pd.Series:
        if self.kind == "date":
            return as_times(column, self.title, None).dt.date
        return as_times(column, self.title, self._zone, self.clock).astype(self.dtype)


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
