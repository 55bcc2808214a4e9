"""A new version with fresh scores."""

from typing import Any

from mlflow.models.model import ModelInfo

from mlflow_conformal.flavor.loading import load
from mlflow_conformal.lifecycle.runs import as_params, in_run
from mlflow_conformal.lifecycle.tracking import log_model
from mlflow_conformal.lifecycle.versions import find_version, uri_of
from mlflow_conformal.online.stream import Stream


def recalibrate(
    model_uri: str,
    X: Any,
    y: Any,
    window: int | None = None,
    adapt: float = 0.0,
    registered_model_name: str | None = None,
) -> ModelInfo:
    """Log a copy of a model with scores from new rows. Nothing is retrained, and no alias moves.

    Parameters
    ----------
    model_uri
        The parent. Its serving options and requirements carry over.
    X, y
        Recent labelled rows.
    window
        Add the new scores to the old and keep this many of the latest, instead of replacing them.
    adapt
        Go through the rows in their order as a `Stream` with this step, and log its final state.
    registered_model_name
        By default the parent's name, if it is a registered version.
    """
    version = find_version(model_uri)
    uri = str(model_uri) if version is None else uri_of(version)
    parent = load(uri)
    if adapt:
        stream = Stream(parent.predictor, parent.served.confidence, window, adapt)
        stream.run(X, y)
        predictor = stream.predictor
    else:
        predictor = parent.predictor.recalibrated(X, y, window)
    name = registered_model_name or (None if version is None else version.name)
    lineage = {"parent": uri, "parent_calibration_id": parent.predictor.calibration_id}
    with in_run(f"recalibrate {name or 'model'}"):
        return log_model(
            predictor,
            registered_model_name=name,
            tags=as_params(lineage),
            code_paths=parent.code_paths,
            metadata=parent.metadata.metadata,
            **parent.served.options,
        )
