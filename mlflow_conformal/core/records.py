"""Join and cut records: dataclasses, dicts and tuples, each of whose arrays has an entry a row."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np

from mlflow_conformal.core.categories import Categories, positions
from mlflow_conformal.core.types import Array

R = TypeVar("R")


def concatenate(parts: Sequence[R]) -> R:
    """The records of consecutive pieces of rows, as one. Other values are those of the first."""
    joined: R = parts[0] if len(parts) == 1 else _combine(np.concatenate, parts)
    return joined


def take_rows(record: R, rows: Array | slice) -> R:
    """Some rows of a record."""
    taken: R = _combine(lambda arrays: arrays[0][rows], [record])
    return taken


def _combine(function: Callable[[Sequence[Array]], Array], parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, np.ndarray):
        return function(parts)
    if isinstance(first, Categories):
        index = positions(list(dict.fromkeys(name for part in parts for name in part.names)))
        return Categories(function([part.among(index) for part in parts]), list(index))
    if isinstance(first, dict):
        return {key: _combine(function, [part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(_combine(function, items) for items in zip(*parts, strict=True))
    if is_dataclass(first) and not isinstance(first, type):
        values = [{one.name: getattr(part, one.name) for one in fields(first)} for part in parts]
        return replace(first, **_combine(function, values))
    return first
