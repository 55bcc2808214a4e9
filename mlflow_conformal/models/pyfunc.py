"""MLflow models of any flavour. MLflow is imported only when one is used."""

import shutil
import tempfile
import weakref
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, blaming
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.names import feature_names, matching

# Flavours whose pyfunc only calls the native object, which also has classes and probabilities.
_NATIVE = ("mlflow.sklearn", "mlflow.lightgbm", "mlflow.xgboost", "mlflow.catboost")

_CASTS = {
    "double": "float64",
    "float": "float32",
    "long": "int64",
    "integer": "int32",
    "string": "object",
}


class ModelFolder:
    """A private copy of an MLflow model, so that a moved alias cannot change it."""

    def __init__(self, path: Path) -> None:
        import mlflow

        self.path = path
        self.pyfunc = mlflow.pyfunc.load_model(str(path))

    @classmethod
    def fetch(cls, uri: str) -> Self:
        """Copy and load the model at ``uri``."""
        import mlflow

        home = tempfile.mkdtemp(prefix="mlflow-conformal-")
        with blaming(f"Loading the model {uri!r}"):
            folder = cls(Path(mlflow.artifacts.download_artifacts(uri, dst_path=home)))
        weakref.finalize(folder, shutil.rmtree, home, ignore_errors=True)
        return folder

    def native(self) -> Any:
        """The estimator or booster inside, if the pyfunc only calls that."""
        return self.pyfunc.get_raw_model() if self.pyfunc.loader_module in _NATIVE else None

    def columns(self, data: Any) -> list[Any] | None:
        """The columns of a frame that the signature names, or else the model, in their order."""
        inputs, own = self.inputs(), feature_names(self.native())
        if not isinstance(data, pd.DataFrame):
            return None
        if inputs and inputs.has_input_names() and not inputs.is_tensor_spec():
            absent = set(inputs.optional_input_names()) - set(data.columns)
            return [name for name in inputs.input_names() if name not in absent]
        return None if own is None else matching(own, data.columns.tolist())

    def inputs(self) -> Any:
        """The signature's inputs, if any."""
        return self.pyfunc.metadata.get_input_schema()


class PyfuncModel(Model, kind="mlflow_model"):
    """An MLflow model that is called through its pyfunc flavour."""

    def __init__(self, folder: ModelFolder, uri: str) -> None:
        self.folder = folder
        self.uri = uri

    def bind(self, data: Any, spare: Sequence[Any]) -> None:
        self.columns_ = self.folder.columns(data)

    def predict(self, batch: Batch) -> Any:
        return self.folder.pyfunc.predict(self._as_declared(batch.table.data(self.columns_)))

    def _as_declared(self, data: Any) -> Any:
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
    def estimator(self) -> Any:
        """The estimator inside."""
        return self.folder.pyfunc.get_raw_model()

    def bind(self, data: Any, spare: Sequence[Any]) -> None:
        super().bind(data, spare)
        if self.names_ is None:  # It was fitted on an array, whose columns the signature may name.
            self.columns_ = self.folder.columns(data) or self.columns_

    identity = PyfuncModel.identity


def mlflow_model(uri: str) -> Model:
    """The adapter for the MLflow model at ``uri``."""
    folder = ModelFolder.fetch(uri)
    if "conformal" in folder.pyfunc.metadata.flavors:
        raise ConformalError(f"{uri} is a conformal model already. Use recalibrate to renew it.")
    return (NativeModel if hasattr(folder.native(), "get_params") else PyfuncModel)(folder, uri)
