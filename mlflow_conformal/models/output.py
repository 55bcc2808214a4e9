"""The user's word on what a model's output means."""

from typing import get_args

from mlflow_conformal.core.checks import as_count
from mlflow_conformal.core.errors import ConformalError, suggestion
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import ColumnName, Estimator
from mlflow_conformal.models.selection import Kind, Selection


class Output(Part, kind="output"):
    """A model, with what its output means where that cannot be read off it.

    It stands wherever a model does.

    Parameters
    ----------
    model : estimator, function, module, pipeline or str
        The model, or its MLflow URI.
    kind : {"probabilities", "logits", "values"}, optional
        What the numbers are. By default their name or their range tells. A classifier's logits go
        through a softmax, and other logits through a sigmoid.
    column : str, int or list, optional
        The part of the answer to read: a column of a table or an array, a key of a dict, or a
        position in a tuple. A list names one for each class or target.
    batch_size : int, optional
        The most rows that the model gets at once.

    Examples
    --------
    >>> def forecast(rows):
    ...     return {"mean": rows["h"], "spread": rows["h"] / 10}
    >>> predictor = mc.ConformalRegressor(mc.Output(forecast, column="mean"))
    >>> predictor.calibrate({"h": range(9)}, range(9)).predict({"h": [2.5]})
    array([2.5])
    """

    def __init__(
        self,
        model: Estimator,
        kind: Kind | None = None,
        column: ColumnName | list[ColumnName] | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.model = model
        self.kind = kind
        self.column = column
        self.batch_size = batch_size

    def _selection(self) -> Selection:
        if isinstance(self.model, Output):
            raise ConformalError("An Output cannot hold another. Give one all the arguments.")
        if self.kind is not None and self.kind not in (kinds := get_args(Kind)):
            raise ConformalError(f"There is no kind {self.kind!r}. {suggestion(self.kind, kinds)}")
        column = list(self.column) if isinstance(self.column, list | tuple) else self.column
        names = column if isinstance(column, list) else [column]
        named = all(isinstance(name, str | int) for name in names)
        if column is not None and not (named and 0 < len(names) == len(set(names))):
            raise ConformalError(
                f"column must be a name, a position or a list of distinct ones, not {column!r}."
            )
        size = None if self.batch_size is None else as_count(self.batch_size, "batch_size")
        return Selection(self.kind, column, size)
