"""The model that ``calibrate`` trains when it is given none."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder

from mlflow_conformal.core.errors import ConformalError

# Leaves grow with the table and the classes, so that the saved forest stays small.
_CELLS_A_TREE = 200_000
_LEAVES_A_TREE = 20_000


def usable_columns(X: pd.DataFrame) -> list[str]:
    """All columns but nested ones, and text that is different in nearly every row."""
    usable = [
        name
        for name, column in X.items()
        if types.is_numeric_dtype(column)
        or types.is_datetime64_any_dtype(column)
        or (column.map(types.is_scalar).all() and column.nunique() <= max(0.9 * len(X), 20))
    ]
    if not usable:
        raise ConformalError("No column can serve as a feature. Train a model and pass --model.")
    return usable


def baseline(X: pd.DataFrame, y: pd.Series, task: str, seed: int) -> Any:
    """An unfitted random forest, behind an encoder if the table has text or dates."""
    classes = y.nunique() if task == "classification" else 1
    leaf = max(1, len(X) // _LEAVES_A_TREE, len(X) * classes // _CELLS_A_TREE)
    options = {"min_samples_leaf": leaf, "n_jobs": -1, "random_state": seed}
    if task == "classification":
        forest = RandomForestClassifier(**options)
    else:
        forest = RandomForestRegressor(max_features=1.0 if X.shape[1] <= 12 else 0.33, **options)
    dates = [name for name in X if types.is_datetime64_any_dtype(X[name])]
    numbers = [name for name in X if types.is_numeric_dtype(X[name])]
    texts = [name for name in X if name not in {*dates, *numbers}]
    if not dates and not texts:
        return forest
    # Lambdas are pickled by value, so the saved model does not name this module.
    calendar = FunctionTransformer(
        lambda frame: np.column_stack(
            [
                part.to_numpy(float, na_value=np.nan)
                for _, days in frame.items()
                for part in (
                    days.dt.year + days.dt.day_of_year / 367,
                    days.dt.month,
                    days.dt.day_of_week,
                    days.dt.hour,
                )
            ]
        )
    )
    spelt = FunctionTransformer(lambda frame: frame.to_numpy(object, na_value="").astype(str))
    codes = make_pipeline(
        spelt, OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    )
    steps = [
        ("numbers", "passthrough", numbers),
        ("texts", codes, texts),
        ("dates", calendar, dates),
    ]
    return make_pipeline(ColumnTransformer([step for step in steps if step[2]]), forest)
