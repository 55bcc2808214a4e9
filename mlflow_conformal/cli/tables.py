"""Read a file for a model that already exists, with that model's own column types."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from mlflow.models import Model

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array
from mlflow_conformal.files.header import loosely
from mlflow_conformal.files.reading import Reader
from mlflow_conformal.flavor.loading import Loaded
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.predictors.base import Predictor

# What Click parsed, by the name of the flag.
Flags: TypeAlias = dict[str, Any]
_FILE_OPTIONS = (
    "encoding",
    "separator",
    "quotes",
    "header",
    "decimal",
    "date_format",
    "sheet",
    "skip_unlabelled",
)


def pop_file_options(options: Flags) -> Flags:
    """Take the reader's flags out of a command's."""
    return {name: options.pop(name) for name in _FILE_OPTIONS if name in options}


def one_or_list(names: Sequence[str]) -> str | list[str]:
    """The value of a flag that may be repeated, as Python takes it."""
    return names[0] if len(names) == 1 else list(names)


def kinds(names: Iterable[str], kind: str) -> dict[str, ColumnType]:
    """Columns that are all read in one way."""
    return {name: ColumnType(name, kind, "") for name in names}


def label_type(target: str, classes: Array | None, kind: str = "float") -> dict[str, ColumnType]:
    """Targets are text if the classes are, and of ``kind`` if there are no classes."""
    if classes is not None and isinstance(classes.tolist()[0], str):
        return {target: ColumnType(target, "text", "", fragile=classes.tolist(), gap="nan")}
    if classes is not None:
        kind = "boolean" if classes.dtype == bool else "label"
    return kinds([target], kind)


def sample_types(named: dict[str, str]) -> dict[str, ColumnType]:
    """An entity is read as a label, and a time as whatever it holds."""
    return {
        name: ColumnType(name, "label" if role == "entity" else "", "")
        for role, name in named.items()
    }


def as_spelt(names: Iterable[str], predictor: Predictor) -> list[str]:
    """Column names from flags, in the model's spelling where it has one."""
    known = [str(name) for name in predictor.schema.names]
    spellings = {loosely(name): name for name in known}
    return [name if name in known else spellings.get(loosely(name), name) for name in names]


def reader_for(
    predictors: Iterable[Predictor], extra: dict[str, ColumnType], **options: Any
) -> Reader:
    """A reader of the predictors' columns and the ``extra`` ones."""
    schemas = [predictor.schema for predictor in predictors]
    types = extra | {str(name): kind for schema in schemas for name, kind in schema.types.items()}
    named = all(schema.columns is not None for schema in schemas)
    return Reader(list(types), types, only_required=named, **options)


def features(predictor: Predictor, table: pd.DataFrame, others: Iterable[str]) -> pd.DataFrame:
    """For a model calibrated on an array, the columns that serve no other purpose."""
    return table if predictor.schema.columns is not None else table.drop(columns=list(others))


def targets_of(flags: Sequence[str], metadata: Model, predictor: Predictor) -> list[str]:
    """The label columns that were named, or else those of calibration."""
    own = predictor.calibration_
    target = flags or (metadata.metadata or {}).get("target") or own.target or own.outputs
    if target is None:
        raise ConformalError("Name the label column with --target.")
    return [target] if isinstance(target, str) else list(target)


def read_labelled(
    loaded: Loaded, others: list[Predictor], data: Path, options: Flags
) -> tuple[pd.DataFrame, pd.Series | pd.DataFrame]:
    """The rows and labels of a file. ``options`` loses the reader's flags, and gets groups."""
    predictor = loaded.predictor
    targets = targets_of(options.pop("target"), loaded.metadata, predictor)
    groups = as_spelt(options.get("groups", ()), predictor)
    extra = kinds(groups, "label")
    for name in targets:
        extra |= label_type(
            name, predictor.calibration_.classes, predictor.calibration_.target_kind
        )
    flagged = {role: options[role] for role in ("time", "entity") if options.get(role)}
    declared = flagged or options.get("independent")
    before = predictor.calibration_.sample_columns or {}
    named = {} if declared else {role: str(name) for role, name in before.items()}
    named = dict(zip(flagged, as_spelt(flagged.values(), predictor), strict=True)) or named
    extra |= sample_types(named)
    reader = reader_for([*others, predictor], extra, **pop_file_options(options))
    table = replace(reader, infer_dates="time" in named, targets=targets).read(data)
    by_name = predictor.schema.columns is not None  # Otherwise these columns are dropped.
    options |= {role: name if by_name else table[name] for role, name in named.items()}
    if "groups" in options:
        options["groups"] = {name: table[name] for name in groups}
    X = features(predictor, table.drop(columns=targets), {*groups, *named.values()} - {*targets})
    return X, table[one_or_list(targets)]
