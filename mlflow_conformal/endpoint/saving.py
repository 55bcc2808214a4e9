"""Write an endpoint as an MLflow model."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlflow
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo

from mlflow_conformal.core.contracts import CONFIDENCE
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.endpoint import FLAVOR_NAME
from mlflow_conformal.endpoint.inbox import Inbox
from mlflow_conformal.endpoint.records import ADDED_FIELDS, RESERVED
from mlflow_conformal.flavor.loading import Loaded, load
from mlflow_conformal.flavor.requirement_files import read_lines
from mlflow_conformal.flavor.saving import PACKAGE, staged
from mlflow_conformal.flavor.signature import output_schema, param_schema
from mlflow_conformal.lifecycle.runs import in_run
from mlflow_conformal.lifecycle.versions import require_usable_name, require_version, uri_of
from mlflow_conformal.storage.migrations import FORMAT_VERSION
from mlflow_conformal.tasks.inference import TASKS


def save_endpoint(
    model_uri: str,
    path: str | os.PathLike[str],
    key: str | Sequence[str] | None = None,
    record: bool = True,
    *,
    pip_requirements: Sequence[str] | None = None,
    mlflow_model: Model | None = None,
) -> None:
    """Save an MLflow model that answers with whichever version holds an alias.

    Serve it with ``mlflow models serve``, with ``MLFLOW_TRACKING_URI`` set to this store.

    Parameters
    ----------
    model_uri : str
        Such as ``models:/price@champion``. The alias must exist.
    path : str or path
        A folder that is empty or does not exist.
    key : str or list of str, optional
        The columns of a request that name one outcome, such as an order's number. Labels may then
        carry these in place of the reply's ``answer_id``.
    record : bool, default=True
        Whether to record the answers for `feedback`. No features are recorded.
    pip_requirements : list of str, optional
        By default those of the present holder. Later ones run in the same environment.
    mlflow_model : mlflow.models.Model, optional
        As in MLflow's own flavours.

    Examples
    --------
    >>> import mlflow
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> _ = mc.promote("models:/price/1", X_test, y_test)
    >>> mc.save_endpoint("models:/price@champion", "endpoint", record=False)
    >>> mlflow.pyfunc.load_model("endpoint").predict({"h": [15.0]})["model_version"].tolist()
    ['1']
    """
    loaded = load(uri_of(require_version(model_uri)))
    keys = _checked_key(key, record, loaded)
    model = Model() if mlflow_model is None else mlflow_model
    model.signature = _signature(loaded)
    settings: dict[str, Any] = {"model_uri": model_uri, "key": keys, "record": bool(record)}
    settings |= {"format_version": FORMAT_VERSION}
    model.add_flavor(FLAVOR_NAME, **settings)
    settings |= {"params": [one.name for one in model.signature.params.params]}
    with staged(path) as (staging, whole):
        (file := staging / "endpoint.json").write_text(json.dumps(settings), encoding="utf-8")
        mlflow.pyfunc.save_model(
            str(whole),
            loader_module=__package__,
            data_path=str(file),
            code_paths=[str(PACKAGE)],
            pip_requirements=_requirements(loaded)
            if pip_requirements is None
            else pip_requirements,
            model_config=dict.fromkeys([CONFIDENCE.name, *CONFIDENCE.slips]),
            mlflow_model=model,
        )
        if record:
            Inbox(model_uri, create=True).declare(keys)


def _checked_key(key: str | Sequence[str] | None, record: bool, loaded: Loaded) -> list[str]:
    keys = list(key) if isinstance(key, list | tuple) else [] if key is None else [key]
    taken = {*RESERVED, *(field.name for field in loaded.served.fields)}
    if wrong := [one for one in keys if not isinstance(one, str) or one in taken or "/" in one]:
        raise ConformalError(
            f"{listing(wrong)} cannot be a key. Name a column of the request, without a slash, "
            "that the reply does not have too."
        )
    if keys and not record:
        raise ConformalError("A key is of no use unless the answers are recorded.")
    return keys  # type: ignore[return-value]


def _signature(loaded: Loaded) -> ModelSignature:
    """No inputs and no defaults, since those belong to whichever version answers."""
    predictors = [loaded.predictor, *(task.predictor(None) for task in TASKS.values())]
    params = {one.name: replace(one, default=None) for p in predictors for one in p.params()}
    outputs = output_schema([*loaded.served.fields, *ADDED_FIELDS])
    return ModelSignature(None, outputs, param_schema([*params.values()]))


def _requirements(loaded: Loaded) -> list[str]:
    """The holder's, but for files that only its own folder has."""
    folder = loaded.code.files.path.parent
    lines = read_lines(folder / "requirements.txt", folder)
    return [line for line, constrains in lines if not constrains and "./" not in line]


def log_endpoint(
    model_uri: str,
    name: str = "endpoint",
    key: str | Sequence[str] | None = None,
    record: bool = True,
    registered_model_name: str | None = None,
    **options: Any,
) -> ModelInfo:
    """Log an endpoint in the active run, or in a run of its own.

    Parameters
    ----------
    model_uri, key, record, **options
        As for `save_endpoint`.
    name : str, default="endpoint"
        The logged model's name.
    registered_model_name : str, optional
        Register it under this name, which is not that of the model that it follows.

    Returns
    -------
    mlflow.models.model.ModelInfo
        With the ``model_uri`` to serve.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> _ = mc.promote("models:/price/1", X_test, y_test)
    >>> sorted(mc.log_endpoint("models:/price@champion", key="order").flavors)
    ['conformal_endpoint', 'python_function']
    """
    require_usable_name(registered_model_name)
    if registered_model_name == (followed := require_version(model_uri).name):
        raise ConformalError(f"An endpoint cannot be a version of {followed!r}, which it follows.")
    flavor = SimpleNamespace(save_model=partial(save_endpoint, model_uri), __name__=__name__)
    with in_run(f"endpoint {followed}"):
        info: ModelInfo = Model.log(
            None, flavor, registered_model_name, name=name, key=key, record=record, **options
        )
    return info
