"""ONNX models, through the session that MLflow opens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.types import Array, ColumnName, Estimator
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.inputs.tensors import as_elements
from mlflow_conformal.models.names import matching, texts_in
from mlflow_conformal.models.runners.base import Columns, NetworkRunner

_DTYPES = {"float": "float32", "double": "float64"}


class OnnxRunner(NetworkRunner):
    """Feeds each input in the type and the rank that the graph declares."""

    flavor = "onnx"

    @staticmethod
    def takes(model: Estimator) -> bool:
        return type(model).__module__.partition(".")[0] in ("onnxruntime", "onnx")

    @property
    def picklable(self) -> bool:
        return False

    @property
    def fixed_rows(self) -> int | None:
        rows = next(iter(self.model.get_inputs()[0].shape), None)
        return rows if isinstance(rows, int) and rows > 0 else None

    def choices(self, data: pd.DataFrame, spare: Sequence[ColumnName]) -> Sequence[Columns]:
        first, *others = self.model.get_inputs()
        if others:
            return [self._sources(data.columns.tolist())]
        if first.type == "tensor(string)":
            return [[first.name] if first.name in data else texts_in(data, spare)]
        return self.one_input(data, spare)

    def _sources(self, present: Sequence[ColumnName]) -> list[ColumnName]:
        """The column of each input. Converters write other characters as underscores."""
        wanted = [one.name for one in self.model.get_inputs()]
        sources = matching(wanted, present, underscored=r"\W")
        if absent := [name for name in sources if name not in present]:
            raise ConformalError(
                f"The ONNX model takes {listing(wanted)}, and X lacks {listing(absent)}. Pass a "
                "DataFrame or a dict with those names."
            )
        return sources

    def answer(self, table: Table, columns: Columns) -> dict[str, Any]:
        inputs = self.model.get_inputs()
        if len(inputs) > 1:
            arrays = [self.column(table, name) for name in self._sources(table.schema.names)]
        elif inputs[0].type == "tensor(string)":
            arrays = [np.asarray(table.data(columns), object)]
        else:
            arrays = [self.matrix(table, columns)]
        feed = {one.name: _as_input(array, one) for one, array in zip(inputs, arrays, strict=True)}
        names = [one.name for one in self.model.get_outputs()]
        return dict(zip(names, self.model.run(names, feed), strict=True))


def _as_input(values: Array, declared: Any) -> Array:
    if values.size == len(values) and len(declared.shape) in (1, 2):
        values = values.reshape((-1, 1)[: len(declared.shape)])
    element = declared.type.removeprefix("tensor(").removesuffix(")")
    if element == "string":  # skl2onnx's imputers know a missing text as the empty one.
        return np.where(pd.isna(values), "", values.astype(object))
    return as_elements(values, _DTYPES.get(element, element), f"The input {declared.name!r}")
