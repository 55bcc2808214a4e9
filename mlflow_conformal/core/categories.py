"""One spelling for each category or label, however it travelled."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from mlflow_conformal.core import limits
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.types import Array

MISSING = "(missing)"
OTHER = "(other)"


def spell(value: Any) -> str:
    """The text that identifies a value.

    >>> spell(1), spell(1.0), spell("north"), spell(None), spell(float("nan"))
    ('1', '1', 'north', '(missing)', '(missing)')
    """
    if isinstance(value, str):
        return str(value)
    if pd.isna(value) is True or pd.isna(value) is np.True_:
        return MISSING
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(pd.Timestamp(value) if isinstance(value, np.datetime64) else value)


def joined(*names: str) -> str:
    """The name of a combination. Quotes keep different ones apart.

    >>> joined("north", "7"), joined("Rome, Italy", "7")
    ('north, 7', '"Rome, Italy", 7')
    """
    return ", ".join(
        json.dumps(name, ensure_ascii=False) if "," in name or '"' in name else name
        for name in names
    )


@dataclass(frozen=True)
class Categories:
    """A category for each row, as an index into distinct names."""

    codes: Array
    names: Sequence[str]

    @classmethod
    def of(cls, values: Array) -> Self:
        """Group equal values, in order of first appearance."""
        try:
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
        except TypeError as error:
            raise ConformalError(f"A category must be one number or text: {error}.") from None
        return cls(codes, [spell(value) for value in distinct]).merged()

    @classmethod
    def crossed(cls, parts: Sequence["Categories"]) -> Self:
        """One category for each combination that occurs."""
        codes, combinations = np.zeros(len(parts[0].codes), np.intp), [list[str]()]
        for part in parts:
            width = max(len(part.names), 1)
            codes, pairs = pd.factorize(codes * width + part.codes)
            combinations = [
                [*combinations[pair // width], part.names[pair % width]] for pair in pairs.tolist()
            ]
        return cls(codes, [joined(*names) for names in combinations])

    def merged(self) -> Self:
        """Join categories that have the same name."""
        index = positions(list(dict.fromkeys(self.names)))
        return self if len(index) == len(self.names) else type(self)(self.among(index), list(index))

    def in_order(self) -> Self:
        """The same categories with names in reading order: ``bin 2`` before ``bin 10``."""

        def key(name: str) -> tuple[bool, list[str]]:
            return name in (MISSING, OTHER), [
                run.zfill(20) if run.isdigit() else run for run in re.split(r"(\d+)", name)
            ]

        names = sorted(self.names, key=key)
        return type(self)(self.among(positions(names)), names)

    def among(self, index: Mapping[str, int]) -> Array:
        """Each row's code in another list of names; -1 where it is not listed."""
        codes: Array = np.array([index.get(name, -1) for name in self.names], np.intp)[self.codes]
        return codes

    def labels(self) -> Array:
        """Each row's name."""
        labels: Array = np.array(self.names, dtype=object)[self.codes]
        return labels

    def sizes(self) -> Array:
        """The rows in each category."""
        return np.bincount(self.codes, minlength=len(self.names))

    def refuse_identifier(self, what: str) -> None:
        """Raise if there are too many categories to say anything about each."""
        rows, distinct = len(self.codes), len(self.names)
        remedy = "Choose a column with few values, or cut a numeric one into bins."
        if rows >= 20 and distinct >= 0.9 * rows:
            raise ConformalError(
                f"{what} has {distinct:,} distinct values in {count(rows)}, so it looks like an "
                f"identifier or a measurement, not a group. {remedy}"
            )
        limits.refuse_above(distinct, limits.CATEGORIES, f"categories in {what}", remedy)


def positions(names: Sequence[str]) -> dict[str, int]:
    """Map each name to its position."""
    return {name: position for position, name in enumerate(names)}


def rows_by_code(codes: Array) -> list[tuple[int, Array]]:
    """The positions of the rows of each code that occurs."""
    order = np.argsort(codes, kind="stable")
    present, starts = np.unique(codes[order], return_index=True)
    return list(zip(present.tolist(), np.split(order, starts[1:]), strict=False))
