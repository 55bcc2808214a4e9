"""The column names that a fitted model remembers."""

import re
from collections.abc import Sequence
from typing import Any


def feature_names(model: Any) -> list[str] | None:
    """Those of an estimator or a booster, in its order; None if it was fitted on an array."""
    names = getattr(model, "feature_names_in_", None)
    if names is None and type(model).__name__ == "Booster":
        names = model.feature_name() if hasattr(model, "feature_name") else model.feature_names
    # LightGBM invents names for an array's columns.
    if names is None or list(names) == [f"Column_{place}" for place in range(len(names))]:
        return None
    return [str(name) for name in names]


def matching(names: Sequence[str], present: Sequence[Any]) -> list[Any]:
    """The input's own label for each name. LightGBM writes spaces as underscores."""
    known = {re.sub(r"\s", "_", str(label)): label for label in present}
    known |= {str(label): label for label in present}
    return [known.get(name, name) for name in names]
