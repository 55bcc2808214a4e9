"""Adapters for MLflow models of any flavour."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import ColumnName, Estimator, TableLike
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.folder import ModelFolder
from mlflow_conformal.models.libraries import settings_lost

_CASTS = {
    "double": "float64",
    "float": "float32",
    "long": "int64",
    "integer": "int32",
    "string": "object",
}


class PyfuncModel(Model, kind="mlflow_model"):
    """An MLflow model that is called through its pyfunc flavour."""

    def __init__(self, folder: ModelFolder, uri: str) -> None:
        self.folder = folder
        self.uri = uri

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        self.columns_ = self.folder.columns(data)

    def predict(self, batch: Batch) -> TableLike:
        return self.folder.pyfunc.predict(self._as_declared(batch.table.data(self.columns_)))

    def _as_declared(self, data: TableLike) -> TableLike:
        """Make the harmless casts that MLflow's enforcement refuses to make."""
        inputs = self.folder.inputs()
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

    def native(self) -> Estimator:
        return self.folder.native()

    def describe(self) -> str:
        return f"MLflow model {self.uri}"

    def identity(self) -> Hashable:
        return self.folder.pyfunc.metadata.model_uuid or id(self)


class NativeModel(EstimatorModel, kind="mlflow_estimator"):
    """An MLflow model that holds an estimator, which is called directly."""

    def __init__(self, folder: ModelFolder, uri: str) -> None:
        self.folder = folder
        self.uri = uri

    @property
    def estimator(self) -> Estimator:
        """The estimator inside."""
        return self.folder.pyfunc.get_raw_model()

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        super().bind(data, spare)
        if self.names_ is None:  # It was fitted on an array, whose columns the signature may name.
            self.columns_ = self.folder.columns(data) or self.columns_

    def unfitted(self) -> Estimator:
        if self.folder.pyfunc.loader_module in ("mlflow.xgboost", "mlflow.catboost"):
            raise settings_lost(f"The model {self.uri}")
        return super().unfitted()

    identity = PyfuncModel.identity


def mlflow_model(uri: str) -> Model:
    """The adapter for the MLflow model at ``uri``."""
    folder = ModelFolder.fetch(uri)
    if "conformal" in folder.pyfunc.metadata.flavors:
        raise ConformalError(f"{uri} is a conformal model already. Use recalibrate to renew it.")
    return (NativeModel if hasattr(folder.native(), "get_params") else PyfuncModel)(folder, uri)
