"""What a model that the user brings says about how its table should be read."""

from collections.abc import Iterator, Sequence

import pandas as pd

from mlflow_conformal.cli.tables import label_type
from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.models.base import Model
from mlflow_conformal.models.names import feature_names

_SIGNATURE_KINDS = {"string": "text", "datetime": "datetime", "boolean": "boolean"}
_SIGNATURE_KINDS |= dict.fromkeys(["double", "float", "long", "integer"], "float")


def _native(model: Model | None) -> Estimator:
    return model.folder.native() if model is not None and hasattr(model, "folder") else None


def column_names(model: Model | None) -> list[str]:
    """The names that the model was fitted with, if it remembers them."""
    return feature_names(_native(model)) or []


def column_types(model: Model | None, target: str | list[str]) -> dict[str, ColumnType]:
    """Types from the signature, then text as the encoders know it, then the labels' type."""
    inputs = model.folder.inputs() if model is not None and hasattr(model, "folder") else None
    types = {
        spec.name: ColumnType(spec.name, _SIGNATURE_KINDS[spec.type.name], "")
        for spec in (inputs.inputs if inputs and inputs.has_input_names() else [])
        if getattr(spec.type, "name", "") in _SIGNATURE_KINDS
    }
    for name, levels in _levels(_native(model), column_names(model)):
        if (seen := ColumnType.of(name, pd.Series(levels))).kind == "text":
            texts = [level for level in levels if isinstance(level, str)]
            types[name] = ColumnType(name, "text", seen.dtype, fragile=texts)
    classes = getattr(_native(model), "classes_", None)
    one_label = classes is not None and isinstance(target, str)
    return types | label_type(str(target), classes) if one_label else types


def _levels(step: Estimator, columns: Sequence[str]) -> Iterator[tuple[str, Array]]:
    """The values that each column had when an encoder inside ``step`` was fitted."""
    if len(getattr(step, "categories_", ())) == len(columns) > 0:
        yield from zip(columns, step.categories_, strict=True)
    for _, inner in getattr(step, "steps", ()):
        yield from _levels(inner, columns)
    for _, inner, chosen in getattr(step, "transformers_", ()):
        if pd.api.types.is_list_like(chosen) and set(chosen) <= set(columns):
            yield from _levels(inner, list(chosen))


def wants_categories(model: Model | None) -> bool:
    """Whether it is a bare boosted model, which reads text only as pandas categories."""
    return type(_native(model)).__module__.startswith(("lightgbm", "xgboost"))
