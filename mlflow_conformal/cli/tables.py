"""Read a file for a model that already exists, with that model's own column types."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from mlflow_conformal.core.columns import ColumnType
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.files.reading import Reader
from mlflow_conformal.flavor.loading import Loaded
from mlflow_conformal.predictors.base import ConformalPredictor

FILE_OPTIONS = ("encoding", "decimal", "date_format", "sheet")


def pop_file_options(options: dict[str, Any]) -> dict[str, Any]:
    """Take the reader's flags out of a command's."""
    return {name: options.pop(name) for name in FILE_OPTIONS}


def kinds(names: Iterable[str], kind: str) -> dict[str, ColumnType]:
    """Columns that are all read in one way."""
    return {name: ColumnType(name, kind, "") for name in names}


def target_type(predictor: ConformalPredictor[Any], target: str) -> dict[str, ColumnType]:
    """Labels are text if the model's classes are."""
    classes = getattr(predictor, "classes_", None)
    if classes is None:
        return kinds([target], "float")
    if isinstance(classes.tolist()[0], str):
        return {target: ColumnType(target, "text", "", fragile=classes.tolist())}
    return kinds([target], "label")


def reader_for(
    predictors: Iterable[ConformalPredictor[Any]], extra: dict[str, ColumnType], **options: Any
) -> Reader:
    """A reader of the predictors' columns and the ``extra`` ones."""
    schemas = [predictor.schema for predictor in predictors]
    types = extra | {str(name): kind for schema in schemas for name, kind in schema.types.items()}
    named = all(schema.columns is not None for schema in schemas)
    return Reader(list(types), types, only_required=named, **options)


def features(
    predictor: ConformalPredictor[Any], table: pd.DataFrame, others: Iterable[str]
) -> pd.DataFrame:
    """For a model calibrated on an array, the columns that serve no other purpose."""
    return table if predictor.schema.columns is not None else table.drop(columns=list(others))


def read_labelled(
    loaded: Loaded, others: list[ConformalPredictor[Any]], data: Path, options: dict[str, Any]
) -> tuple[pd.DataFrame, pd.Series]:
    """The rows and labels of a file. ``options`` loses the reader's flags, and gets groups."""
    target = options.pop("target") or (loaded.metadata.metadata or {}).get("target")
    if target is None:
        raise ConformalError("Name the label column with --target.")
    groups, predictor = options.get("groups", ()), loaded.predictor
    extra = kinds(groups, "label") | target_type(predictor, target)
    table = reader_for([*others, predictor], extra, **pop_file_options(options)).read(data)
    if "groups" in options:
        options["groups"] = {name: table[name] for name in groups}
    return features(predictor, table.drop(columns=target), set(groups) - {target}), table[target]
