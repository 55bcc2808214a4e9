"""Read a predictor back from any MLflow model URI."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from mlflow.models import Model

from mlflow_conformal.core.errors import ConformalError, blaming
from mlflow_conformal.flavor import FLAVOR_NAME
from mlflow_conformal.flavor.connection import require_server
from mlflow_conformal.flavor.saving import PACKAGE
from mlflow_conformal.flavor.serving import ServedPredictor
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.storage.archive import CODE_SWITCH, require_switches


class NotConformalError(ConformalError):
    """The URI names an MLflow model of another flavour."""


@dataclass(frozen=True)
class Loaded:
    """A saved model: what serves it, its ``MLmodel`` file, and the user's code in it."""

    served: ServedPredictor
    metadata: Model
    code_paths: list[Path]

    @property
    def predictor(self) -> ConformalPredictor[Any]:
        """The predictor."""
        return self.served.predictor


def load(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> Loaded:
    """Fetch, verify and load a saved model."""
    uri = os.fspath(model_uri)
    if uri.startswith(("models:", "runs:", "mlflow-artifacts:")):
        require_server()
    with blaming(f"Fetching the model {uri!r}"):
        folder = Path(mlflow.artifacts.download_artifacts(uri, dst_path=dst_path))
    if not (folder / "MLmodel").is_file():
        raise ConformalError(f"{uri} is not an MLflow model: its MLmodel file is missing.")
    with blaming(f"Reading the MLmodel file of {uri}"):
        metadata = Model.load(folder / "MLmodel")
    if FLAVOR_NAME not in metadata.flavors:
        raise NotConformalError(f"{uri} is not a conformal model. Calibrate it first.")
    code = [
        path for path in folder.glob("code/*") if path.name not in (PACKAGE.name, "__pycache__")
    ]
    if code:
        require_switches("the code of code_paths", CODE_SWITCH)
        sys.path.insert(0, str(folder / "code"))
    return Loaded(
        ServedPredictor.load(folder / metadata.flavors[FLAVOR_NAME]["data"]), metadata, code
    )


def load_model(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> Any:
    """The `ConformalRegressor` or `ConformalClassifier` saved at a path or MLflow URI.

    Like other MLflow models, most hold pickled objects: load only those that you trust.
    """
    return load(model_uri, dst_path).predictor
