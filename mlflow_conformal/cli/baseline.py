"""The model that ``calibrate`` trains when it is given none."""

import numpy as np
import pandas as pd
from pandas.api import types
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder

from mlflow_conformal.core.types import Estimator
from mlflow_conformal.premises.columns import is_row_number
from mlflow_conformal.tasks.inference import BuiltIn

# Leaves grow with the table, so that the saved forest stays small.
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
    X: pd.DataFrame,
    y: pd.Series | pd.DataFrame,
    task: BuiltIn,
    seed: int,
    trees: int = 100,
    least_leaf: int = 1,
) -> Estimator:
    """An unfitted random forest, behind an encoder if the table has text or dates."""
    leaf = max(least_leaf, len(X) // _LEAVES_A_TREE)
    options = {"n_estimators": trees, "min_samples_leaf": leaf, "n_jobs": -1, "random_state": seed}
    forest = task.forest(X, pd.DataFrame(y).iloc[:, 0], options)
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
