"""The column names that a fitted model remembers, and the columns that it reads."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.types import ColumnName, Estimator


def feature_names(model: Estimator) -> list[str] | None:
    """Those of an estimator or a booster, in its order; None if it was fitted on an array."""
    names = getattr(model, "feature_names_in_", None)
    if names is None and type(model).__name__ == "Booster":
        names = model.feature_name() if hasattr(model, "feature_name") else model.feature_names
    if names is None:
        names = getattr(model, "feature_names_", None)  # CatBoost's.
    if names is None:
        inner = _first_reader(model)
        return None if inner is None else feature_names(inner)
    # LightGBM and CatBoost invent names for an array's columns.
    invented = ([f"{start}{place}" for place in range(len(names))] for start in ("Column_", ""))
    from_frame = hasattr(model, "feature_names_in_") and list(names[:1]) == ["0"]
    return [str(name) for name in names] if from_frame or list(names) not in invented else None


def _first_reader(model: Estimator) -> Estimator:
    """The fitted estimator to which one of scikit-learn's wrappers hands its input unchanged."""
    if not type(model).__module__.startswith("sklearn.") or hasattr(model, "estimators_features_"):
        return None
    state = vars(model)
    inner = [
        *(step for _, step in state.get("steps", ())),
        *(state.get(name) for name in ("best_estimator_", "estimator_", "regressor_")),
        *(one.estimator for one in state.get("calibrated_classifiers_", ())),
        *state.get("estimators_", ())[:1],
        state.get("estimator"),
    ]
    return next((one for one in inner if hasattr(one, "fit")), None)


def texts_in(data: pd.DataFrame, spare: Sequence[ColumnName]) -> list[ColumnName]:
    """The columns of text that serve no other purpose."""
    return [name for name in data if name not in spare and data[name].dtype.kind in "OU"]


def text_column(data: pd.DataFrame, spare: Sequence[ColumnName], model: str) -> list[ColumnName]:
    """The one such column that a ``model`` of text reads."""
    if len(texts := texts_in(data, spare)) != 1:
        raise ConformalError(
            f"The {model} reads one column of text, and the input has {listing(texts) or 'none'}. "
            "Leave out all but the one that it reads (--drop)."
        )
    return texts


def matching(
    names: Sequence[str], present: Sequence[ColumnName], underscored: str = r"\s"
) -> list[Any]:
    """The input's own label for each name. LightGBM and others write some signs as underscores."""
    known = {re.sub(underscored, "_", str(label)): label for label in present}
    known |= {str(label): label for label in present}
    return [known.get(name, name) for name in names]
