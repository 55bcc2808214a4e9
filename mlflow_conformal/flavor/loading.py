"""Read a predictor back from any MLflow model URI."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
import yaml
from mlflow.models import Model

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.flavor import FLAVOR_NAME
from mlflow_conformal.flavor.connection import require_server
from mlflow_conformal.flavor.serving import ServedPredictor, ServingOptions
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.shipping.code import Code, take_off_path
from mlflow_conformal.shipping.files import Files, local_path
from mlflow_conformal.storage import archive
from mlflow_conformal.storage.judge import FILES, read_judge

_KEPT: ContextVar[dict[str, "Loaded"] | None] = ContextVar("kept", default=None)


class NotConformalError(ConformalError):
    """The URI names an MLflow model of another flavour."""


@dataclass(frozen=True)
class Loaded:
    """A saved model: what serves it, its ``MLmodel`` file, and the user's code in it."""

    served: ServedPredictor
    metadata: Model
    code: Code

    @property
    def code_paths(self) -> list[Path]:
        """The user's files. They last as long as this object."""
        return self.code.paths

    @property
    def predictor(self) -> Predictor:
        """The predictor."""
        return self.served.predictor


def load(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> Loaded:
    """Fetch, verify and load a saved model."""
    uri, kept = os.fspath(model_uri), _KEPT.get()
    if kept is None or "@" in uri or uri.endswith("latest"):
        return _load(uri, dst_path)
    if uri not in kept:
        kept[uri] = _load(uri, dst_path)
    return kept[uri]


@contextmanager
def loading_once() -> Iterator[None]:
    """In this block a model is loaded once, unless its URI may come to mean another."""
    token = _KEPT.set({})
    try:
        yield
    finally:
        _KEPT.reset(token)


def _load(uri: str, dst_path: str | None) -> Loaded:
    if uri.startswith(("models:", "runs:", "mlflow-artifacts:")):
        require_server()
    path = local_path(uri) if dst_path is None else None
    with as_conformal_error(f"Fetching the model {uri!r}"):
        files = Files.fetch(uri, dst_path) if path is None else Files(path.resolve(strict=True))
    with files.unless_failing():
        metadata = _metadata(files.path, uri)
        code = Code(Files(files.path / "code", files))
        if code.paths:
            archive.require_switches("the code of code_paths", archive.CODE_SWITCH)
        data = files.path / metadata.flavors[FLAVOR_NAME]["data"]
        return Loaded(_served(data, code), metadata, code)


def load_for_pyfunc(data: Path, config: dict[str, Any]) -> ServedPredictor:
    """Load the ``data`` folder of a model that MLflow has fetched."""
    data = data.absolute()
    code = Code(Files(data.parent.with_name("code")))
    take_off_path(code.files.path)
    return _served(data, code, configured_level(config))


def configured_level(config: dict[str, Any]) -> float | None:
    """The confidence that a ``model_config`` sets, if any."""
    for name, value in config.items():
        if name != "confidence" and value is not None:
            raise ConformalError(f"model_config has no key {name!r}. It takes only 'confidence'.")
    return None if config.get("confidence") is None else float(as_level(config["confidence"]))


def load_judge(uri: str) -> Predictor:
    """A stored predictor that can judge answers. Its model is fetched only if that takes code."""
    with tempfile.TemporaryDirectory() as local:
        data = f"{uri}/{metadata_of(uri).flavors[FLAVOR_NAME]['data']}"
        with as_conformal_error(f"Fetching the scores of {uri}"):
            files = [
                mlflow.artifacts.download_artifacts(f"{data}/{n}", dst_path=local) for n in FILES
            ]
            judge = read_judge(Path(files[0]).parent)
    return load(uri).predictor if judge is None else judge


def metadata_of(uri: str) -> Model:
    """The ``MLmodel`` file of a model in a store, without the rest."""
    with tempfile.TemporaryDirectory() as local:
        with as_conformal_error(f"Fetching the model {uri!r}"):
            file = mlflow.artifacts.download_artifacts(f"{uri}/MLmodel", dst_path=local)
        return _metadata(Path(file).parent, uri)


def _metadata(folder: Path, uri: str) -> Model:
    if not (folder / "MLmodel").is_file():
        raise ConformalError(f"{uri} is not an MLflow model: its MLmodel file is missing.")
    # Model.load would take the path for a URI.
    with as_conformal_error(f"Reading the MLmodel file of {uri}"):
        metadata = Model.from_dict(yaml.safe_load((folder / "MLmodel").read_bytes()))
    if FLAVOR_NAME not in metadata.flavors:
        raise NotConformalError(f"{uri} is not a conformal model. Calibrate it first.")
    return metadata


def _served(data: Path, code: Code, confidence: float | None = None) -> ServedPredictor:
    predictor, options = archive.read(data, code)
    if confidence is not None:
        options["confidence"] = confidence
    predictor.calibration_.confidence = options["confidence"]
    predictor.calibration_.warm_up()
    return ServedPredictor(predictor, ServingOptions(**options))


def load_model(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> Predictor:
    """Load a saved predictor. Most hold pickled objects: load only those that you trust.

    Parameters
    ----------
    model_uri : str or path
        A folder, or any MLflow model URI.
    dst_path : str, optional
        A folder to download into; by default a temporary one.

    Returns
    -------
    Predictor
        Of the class that was saved, such as `ConformalRegressor`.

    Examples
    --------
    >>> mc.save_model(predictor, "model")
    >>> mc.load_model("model").predict_interval(X_test).shape
    (1000, 2)
    """
    return load(model_uri, dst_path).predictor
