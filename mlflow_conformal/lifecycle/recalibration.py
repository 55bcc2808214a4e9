"""A new version with fresh scores."""

from dataclasses import asdict
from typing import Literal

from mlflow.models.model import ModelInfo

from mlflow_conformal.core.types import PerRow, TableLike
from mlflow_conformal.flavor.loading import Loaded, load
from mlflow_conformal.lifecycle.runs import as_params, in_run
from mlflow_conformal.lifecycle.tracking import log_model
from mlflow_conformal.lifecycle.versions import find_version, uri_of
from mlflow_conformal.online.course import Adaptation
from mlflow_conformal.online.stream import Stream
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.premises.sample import Sample


def recalibrate(
    model_uri: str,
    X: TableLike,
    y: PerRow,
    window: int | None = None,
    adapt: Adaptation = 0.0,
    registered_model_name: str | None = None,
    time: PerRow = None,
    entity: PerRow = None,
    independent: bool = False,
    unseen: bool = False,
    population: Literal["source", "target"] | None = None,
) -> ModelInfo:
    """Log a copy of a model with scores from new rows. Nothing is retrained, and no alias moves.

    Parameters
    ----------
    model_uri : str
        The parent. Its serving options and requirements carry over.
    X, y
        As for `evaluate`: recent labelled rows.
    window : int, optional
        Add the new scores to the old and keep this many of the latest, instead of replacing them.
    adapt : "auto" or float, default=0
        Go through the rows in their order as a `Stream` that adapts so, and log its final state.
    registered_model_name : str, optional
        By default the parent's name, if it is a registered version.
    time, entity, independent, unseen, population
        As for the predictor's ``recalibrated``.

    Returns
    -------
    mlflow.models.model.ModelInfo
        That of the new model.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> int(mc.recalibrate("models:/price/1", X_test, y_test).registered_model_version)
    2
    """
    version = find_version(model_uri)
    uri = str(model_uri) if version is None else uri_of(version)
    parent = load(uri)
    if adapt:
        stream = Stream(parent.predictor, parent.served.options.confidence, window, adapt)
        sample = Sample.of(X, y, time, entity, independent, unseen)
        sample = sample.or_as_before(parent.predictor.calibration_.sample_columns)
        stream.predictor.calibration_.require_extensible("A stream", sample)
        rows = sample.in_order_of_time()
        stream.run(rows.data, rows.y, unseen=unseen)
        predictor: Predictor = stream.predictor
    else:
        predictor = parent.predictor.recalibrated(
            X, y, window, time, entity, independent, unseen, population
        )
    name = registered_model_name or (None if version is None else version.name)
    with in_run(f"recalibrate {name or 'model'}"):
        return log_child(predictor, parent, uri, name)


def log_child(
    predictor: Predictor, parent: Loaded, uri: str, name: str | None, **tags: str
) -> ModelInfo:
    """Log a predictor with the serving options and code of its ``parent`` at ``uri``."""
    lineage = {"parent": uri, "parent_calibration_id": parent.predictor.calibration_id}
    return log_model(
        predictor,
        registered_model_name=name,
        tags=as_params(lineage | tags),
        code_paths=parent.code_paths,
        metadata=parent.metadata.metadata,
        **asdict(parent.served.options),
    )
