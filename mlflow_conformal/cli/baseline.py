"""The model that ``calibrate`` trains when it is given none."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder

from mlflow_conformal.premises.columns import is_row_number

# Leaves grow with the table and the classes, so that the saved forest stays small.
_CELLS_A_TREE = 200_000
_LEAVES_A_TREE = 20_000


def usable_columns(X: pd.DataFrame) -> list[str]:
    """All columns but nested ones, row numbers, and text that differs in nearly every row."""
    return [
        name
        for name, column in X.items()
        if (types.is_numeric_dtype(column) and not is_row_number(name, column))
        or types.is_datetime64_any_dtype(column)
        or (
            not types.is_numeric_dtype(column)
            and column.map(types.is_scalar).all()
            and column.nunique() <= max(0.9 * len(X), 20)
        )
    ]


def baseline(
    X: pd.DataFrame, y: pd.Series, task: str, seed: int, trees: int = 100, least_leaf: int = 1
) -> Any:
    """An unfitted random forest, behind an encoder if the table has text or dates."""
    classes = y.nunique() if task == "classification" else 1
    leaf = max(least_leaf, len(X) // _LEAVES_A_TREE, len(X) * classes // _CELLS_A_TREE)
    options = {"n_estimators": trees, "min_samples_leaf": leaf, "n_jobs": -1, "random_state": seed}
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
