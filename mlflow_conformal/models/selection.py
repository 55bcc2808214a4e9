"""The part of a model's answer that is its prediction: of a table, a dict, a tuple or a tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, listing, suggestion
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import ColumnName, TableLike
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.inputs.tensors import from_tensor, stacked
from mlflow_conformal.models.row_order import in_order_of

Kind: TypeAlias = Literal["probabilities", "logits", "values"]
Outputs: TypeAlias = dict[Any, Any]

# What ONNX, Spark ML and transformers call the output that has a number for each class.
_CLASS_SCORES = ("probabilities", "output_probability", "probability", "logits")


class Selected(NamedTuple):
    """An array, a column or a table, and what is known of its numbers."""

    values: TableLike
    kind: Kind | None

    @classmethod
    def joined(cls, parts: Sequence["Selected"]) -> "Selected":
        """The rows of all the parts."""
        values = [part.values for part in parts]
        if isinstance(values[0], pd.DataFrame | pd.Series):
            return cls(pd.concat(values, ignore_index=True), parts[0].kind)
        return cls(np.concatenate([np.atleast_1d(one) for one in values]), parts[0].kind)


@dataclass(eq=False, repr=False)
class Selection(Part, kind="selection"):
    """The checked arguments of an `Output`."""

    kind: Kind | None = None
    column: ColumnName | list[ColumnName] | None = None
    batch_size: int | None = None

    @property
    def columns(self) -> list[ColumnName]:
        """The ``column`` as a list."""
        if isinstance(self.column, list):
            return self.column
        return [] if self.column is None else [self.column]

    def read(self, answer: Any, table: Table) -> Selected:
        """The wanted part of the model's answer to these rows, in their order."""
        answer = _plain(answer, len(table))
        if isinstance(answer, np.ndarray) and self.column is None:
            return Selected(answer, self.kind)
        if isinstance(answer, pd.DataFrame):
            answer = in_order_of(table, answer, self.columns)
        column = _usual_column(answer) if self.column is None else self.column
        if column is None:
            whole = _as_table(answer) if isinstance(answer, dict) else answer
            return Selected(whole, self.kind)
        outputs = _outputs(answer)
        if isinstance(column, list):
            keys = [_key(outputs, name) for name in column]
            values = _as_table({key: outputs[key] for key in keys})
            return Selected(values.to_numpy() if _numbered(outputs) else values, self.kind)
        key = _key(outputs, column)
        values = _plain(outputs[key], len(table))
        if np.shape(values) in ((len(table),), (len(table), 1)) and not _numbered(outputs):
            values = pd.Series(np.ravel(values), name=key)  # Its name may tell its class.
        return Selected(values, self.kind or ("logits" if key == "logits" else None))


def _plain(answer: Any, rows: int) -> Any:
    """An array, a column, a table, or a dict of several outputs."""
    answer = from_tensor(answer)
    if isinstance(answer, np.ndarray | np.number) and answer.dtype != object:
        squeezed = rows == 1 and answer.shape[:1] != (1,)  # As by the usual output.squeeze().
        return np.expand_dims(answer, 0) if squeezed else answer
    if isinstance(answer, tuple) and (hasattr(answer, "_asdict") or _are_outputs(answer, rows)):
        answer = answer._asdict() if hasattr(answer, "_asdict") else dict(enumerate(answer))
    if isinstance(answer, Mapping):
        return {name: from_tensor(values) for name, values in answer.items()}
    if hasattr(answer, "to_pandas"):
        return answer.to_pandas()
    first = _first_cell(answer)
    if isinstance(first, Mapping):
        return pd.DataFrame(list(answer))
    if isinstance(first, list | np.ndarray) and not isinstance(answer, list):
        return stacked(np.asarray(answer), "The model's output")
    return answer


def _are_outputs(answer: tuple[Any, ...], rows: int) -> bool:
    """Whether a tuple holds several outputs, and not one item for each row."""
    return any(getattr(item, "shape", ())[:1] == (rows,) for item in answer)


def _first_cell(values: Any) -> Any:
    flat = isinstance(values, list) or getattr(values, "ndim", 0) == 1
    return next(iter(values), None) if flat else None


def _has_several_a_row(values: Any) -> bool:
    return getattr(values, "ndim", 0) > 1 or isinstance(
        _first_cell(values), Mapping | list | np.ndarray
    )


def _usual_column(answer: Any) -> Any:
    """The output that is meant by its name, or by being the only one. None stands for all."""
    if not isinstance(answer, dict | pd.DataFrame):
        return None
    if "ds" in answer and "yhat" in answer:  # Prophet's table.
        return "yhat"
    names = list(answer)
    if len(names) == 1 and (isinstance(answer, dict) or _has_several_a_row(answer[names[0]])):
        return names[0]
    return next((n for n in _CLASS_SCORES if n in answer and _has_several_a_row(answer[n])), None)


def _outputs(answer: Any) -> Outputs:
    if isinstance(answer, dict | pd.DataFrame):
        return dict(answer.items())
    if getattr(answer, "name", None) is not None:
        return {answer.name: answer}
    array = np.atleast_1d(answer)
    return dict(enumerate(np.moveaxis(array, 1, 0) if array.ndim > 1 else [array]))


def _numbered(outputs: Outputs) -> bool:
    return list(outputs) == list(range(len(outputs)))


def _key(outputs: Outputs, column: ColumnName) -> Any:
    """A name, or else a position. A command line spells both as text."""
    names = {str(name): name for name in outputs}
    if str(column) in names:
        return names[str(column)]
    if isinstance(column, int) and -len(outputs) <= column < len(outputs):
        return list(outputs)[column]
    raise ConformalError(f"The model has no output {column!r}. {suggestion(column, outputs)}")


def _as_table(outputs: Outputs) -> pd.DataFrame:
    """Outputs side by side, if each has one value a row."""
    shapes = {np.shape(values) if _is_array(values) else () for values in outputs.values()}
    if len({shape[:1] for shape in shapes}) != 1 or any(
        not shape or shape[1:] not in ((), (1,)) for shape in shapes
    ):
        raise ConformalError(
            f"The model gives the outputs {listing(outputs, 12)}. Choose the one to read with "
            "Output(model, column=…) (--output-column)."
        )
    return pd.DataFrame({name: np.ravel(values) for name, values in outputs.items()})


def _is_array(values: Any) -> bool:
    return hasattr(values, "shape") or (isinstance(values, list) and not _has_several_a_row(values))
