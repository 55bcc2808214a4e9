"""What an MLflow model's signature says about its input."""

from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.types import TableLike

_CASTS = {
    "double": "float64",
    "float": "float32",
    "long": "int64",
    "integer": "int32",
    "string": "object",
}


def as_declared(data: TableLike, inputs: Any) -> TableLike:
    """Make the harmless casts that MLflow's enforcement refuses to make."""
    if not inputs:
        return data
    if inputs.is_tensor_spec():
        dtype = inputs.inputs[0].type
        floats = len(inputs.inputs) == 1 and dtype.kind == "f"
        return np.asarray(data, dtype) if floats else data
    if not inputs.has_input_names() or not isinstance(data, pd.DataFrame):
        return data
    declared = {spec.name: _CASTS.get(getattr(spec.type, "name", "")) for spec in inputs.inputs}
    casts = {name: dtype for name, dtype in declared.items() if dtype and name in data}
    for name in [name for name, dtype in casts.items() if dtype.startswith("int")]:
        if not (data[name].fillna(0).astype(casts[name]) == data[name]).all():
            del casts[name]  # MLflow will say that it does not fit.
    return data.astype(casts)


def declared_integers(inputs: Any) -> list[str] | None:
    """The columns of type ``long``; None unless all others take any number as it is."""
    if not inputs:
        return []
    if inputs.is_tensor_spec():
        return [] if inputs.numpy_types() == [np.float64] else None
    kinds = {spec.name: getattr(spec.type, "name", "") for spec in inputs.inputs}
    if not inputs.has_input_names() or not {"double", "long"}.issuperset(kinds.values()):
        return None
    return [name for name, kind in kinds.items() if kind == "long"]
