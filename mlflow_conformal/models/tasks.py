"""Whether a model and its target are for classification or regression."""

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, blaming
from mlflow_conformal.core.sources import LocalRows
from mlflow_conformal.core.table import Schema
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.libraries import own_classes
from mlflow_conformal.models.sampling import SAMPLE_ROWS, evenly_spaced

# More whole numbers than this are a count or a measurement, unless they are evenly used codes.
_MOST_CODES = 100


def infer_task(model: Model | None, rows: LocalRows, target: str = "The target") -> str:
    """The task that the model shows, or else the targets. If neither does, the user is asked."""
    y = pd.Series(rows.y).dropna().infer_objects()
    estimator = None if model is None else model.native()
    if hasattr(estimator, "get_params"):
        classifies = own_classes(estimator) is not None or hasattr(estimator, "predict_proba")
        return "classification" if classifies else "regression"
    if y.dtype.kind not in "fiu":
        return "classification"
    sizes = y.value_counts()
    if model is not None:
        model.bind(rows.data, ())
        table = evenly_spaced(Schema.of(rows.data).read(rows.data), SAMPLE_ROWS)
        with blaming("The model"):
            output = np.asarray(model.predict(Batch(table, model)))
        if output.size > len(output) or output.dtype.kind not in "fiu":
            return "classification"
        if len(sizes) > 2:  # One number a row is no probability of three classes.
            return "regression"
    if len(sizes) <= 2:
        return "classification"
    codes = np.ptp(sizes.index) + 1 == len(sizes) and sizes.min() >= max(sizes.mean() / 10, 3)
    if (y % 1 != 0).any() or (len(sizes) > _MOST_CODES and not codes):
        return "regression"
    raise ConformalError(
        f"{target} has {len(sizes)} whole numbers, from {y.min():g} to {y.max():g}, which could be "
        "codes of classes or amounts. Pass --task classification or --task regression."
    )
