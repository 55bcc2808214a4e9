"""A private copy of an MLflow model. MLflow is imported only when one is used."""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any, Self

import pandas as pd

from mlflow_conformal.core.errors import blaming
from mlflow_conformal.models.names import feature_names, matching

# Flavours whose pyfunc only calls the native object, which also has classes and probabilities.
_NATIVE = ("mlflow.sklearn", "mlflow.lightgbm", "mlflow.xgboost", "mlflow.catboost")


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
