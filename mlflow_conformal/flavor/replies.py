"""A reply as arrays, and as the cells of a frame. Its columns are the predictor's fields."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from mlflow_conformal.core import limits
from mlflow_conformal.core.contracts import Field, Request
from mlflow_conformal.core.records import concatenate
from mlflow_conformal.core.types import Array, TableLike
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.predictors.base import Predictor


def cells_a_row(fields: Sequence[Field], request: Request) -> int:
    """The most entries that any list or map in a row of the reply has, at least 1."""
    return max([1, *(len(field.entries(request)) for field in fields if field.per)])


def reply_arrays(
    predictor: Predictor,
    fields: Sequence[Field],
    table: Table,
    request: Request,
    recorded: bool = False,
) -> dict[str, Array]:
    """What is a list or a map in each row is a matrix here."""
    cells = len(table) * cells_a_row(fields, request)
    limits.refuse_above(cells, limits.REPLY_CELLS, "cells in the reply", "Send fewer rows at once.")
    parts = []
    for piece in predictor.calibration_.pieces(len(table)):
        answers = predictor.answer(table.take(piece), request)
        part = {field.name: np.asarray(getattr(answers, field.name)) for field in fields}
        parts.append(answers._record() | part if recorded else part)
    return concatenate(parts)


def as_frame(fields: Sequence[Field], reply: Mapping[str, Array], X: TableLike) -> pd.DataFrame:
    """The reply, with the index of the rows ``X``."""
    columns = {one.name: as_cells(one, reply[one.name]) for one in fields}
    index = X.index if isinstance(X, pd.DataFrame | pd.Series) else None
    for one in fields:  # Left to pandas, None among text would become NaN.
        if one.nullable and one.dtype is str and one.per is None:
            columns[one.name] = pd.Series(columns[one.name], index, object, copy=False)
    frame = pd.DataFrame(columns, index, copy=False)
    # Objects are quicker to encode than pandas' own text.
    frame.columns = pd.Index(list(columns), dtype=object)
    return frame


def as_cells(field: Field, values: Array) -> Array | pd.arrays.FloatingArray:
    """A column with one cell a row, and nulls for infinities, which strict JSON lacks."""
    finite = np.isfinite(values) if values.dtype.kind == "f" else np.True_
    if field.per is None:
        return values if finite.all() else pd.arrays.FloatingArray(values.copy(), ~finite)
    cells: Iterable[object]
    if field.labels is not None and field.dtype is bool:
        kept = field.labels[values.nonzero()[1]].tolist()
        ends = values.sum(axis=1).cumsum().tolist()
        cells = (kept[start:end] for start, end in pairwise([0, *ends]))
    else:
        cells = rows = (
            values if finite.all() else np.where(finite, values, np.array(None))
        ).tolist()
        if field.labels is not None:
            keys = [str(label) for label in field.labels.tolist()]
            cells = (dict(zip(keys, row, strict=True)) for row in rows)
    return np.fromiter(cells, object, len(values))
