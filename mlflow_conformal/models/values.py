"""A regression model's answer as checked numbers."""

from collections.abc import Sequence

import pandas as pd

from mlflow_conformal.core.checks import as_finite, as_finite_vector
from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.types import Array, ColumnName, TableLike

_NAME = "The model's prediction"


def as_values(
    output: TableLike, rows: int, width: int | None, names: Sequence[ColumnName] | None
) -> Array:
    """Finite numbers of shape ``(rows,)``, or with a ``width`` of shape ``(rows, width)``.

    A table whose columns are the ``names`` is put in their order.
    """
    is_table = isinstance(output, pd.DataFrame)
    if is_table and names and sorted(map(str, output.columns)) == sorted(map(str, names)):
        output = output.rename(columns=str)[list(map(str, names))]
    if is_table and output.shape[1] != (width or 1):
        raise ConformalError(
            f"The model answers with the columns {listing(output.columns, 12)}, and y has "
            f"{count(width or 1, 'column')}. Choose with Output(model, column=…) (--output-column)."
        )
    if width is None:
        return as_finite_vector(output, _NAME, rows)
    values = as_finite(output, _NAME)
    if values.shape != (rows, width) and (values.shape, width) != ((rows,), 1):
        raise ConformalError(
            f"{_NAME} has shape {values.shape}, but y has {count(width, 'column')}, so it must "
            f"have shape {(rows, width)}. Give a model that predicts each column of y, in order."
        )
    return values.reshape(rows, width)
