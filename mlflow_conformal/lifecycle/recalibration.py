"""A new version with fresh scores."""

from typing import Any, Literal

from mlflow.models.model import ModelInfo

from mlflow_conformal.flavor.loading import load
from mlflow_conformal.lifecycle.runs import as_params, in_run
from mlflow_conformal.lifecycle.tracking import log_model
from mlflow_conformal.lifecycle.versions import find_version, uri_of
from mlflow_conformal.online.stream import Stream
from mlflow_conformal.premises.sample import Sample


def recalibrate(
    model_uri: str,
    X: Any,
    y: Any,
    window: int | None = None,
    adapt: float = 0.0,
    registered_model_name: str | None = None,
    time: Any = None,
    entity: Any = None,
    independent: bool = False,
    unseen: bool = False,
    population: Literal["source", "target"] | None = None,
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
    time, entity, independent, unseen, population
        As for the predictor's ``recalibrated``.
    """
    version = find_version(model_uri)
    uri = str(model_uri) if version is None else uri_of(version)
    parent = load(uri)
    if adapt:
        stream = Stream(parent.predictor, parent.served.confidence, window, adapt)
        sample = Sample.of(X, y, time, entity, independent, unseen)
        sample = sample.or_as_before(parent.predictor.sample_columns_ or {})
        parent.predictor.require_extensible("A stream", sample)
        rows = sample.in_order_of_time()
        stream.run(rows.data, rows.y, unseen)
        predictor = stream.predictor
    else:
        predictor = parent.predictor.recalibrated(
            X, y, window, time, entity, independent, unseen, population
        )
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
