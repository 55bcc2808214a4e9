"""Which built-in task a name, or a model and its targets, mean."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.inputs.sources import LocalRows
from mlflow_conformal.inputs.table import Schema
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.libraries import own_classes
from mlflow_conformal.tasks.classification.predictor import ConformalClassifier
from mlflow_conformal.tasks.classification.task import CLASSIFICATION
from mlflow_conformal.tasks.probabilities.predictor import VennAbers  # noqa: F401 - its kinds
from mlflow_conformal.tasks.regression.predictor import ConformalRegressor
from mlflow_conformal.tasks.regression.task import REGRESSION
from mlflow_conformal.tasks.risk.predictor import RiskController  # noqa: F401 - its kinds
from mlflow_conformal.tasks.several.task import SEVERAL_TARGETS
from mlflow_conformal.tasks.task import Task

# More whole numbers than this are a count or a measurement, unless they are evenly used codes.
_MOST_CODES = 100
_TELLING = {"classes", "bounds"}
BuiltInPredictor: TypeAlias = ConformalRegressor | ConformalClassifier
BuiltIn: TypeAlias = Task[BuiltInPredictor]
TASKS: dict[str, BuiltIn] = {task.predictor.task: task for task in (REGRESSION, CLASSIFICATION)}


def task_named(name: str) -> BuiltIn:
    """The task of this name."""
    if name not in TASKS:
        raise ConformalError(f"task must be {' or '.join(map(repr, TASKS))}, not {name!r}.")
    return TASKS[name]


def infer_task(
    model: Model | None, rows: LocalRows, options: Iterable[str], target: str = "The target"
) -> BuiltIn:
    """The task that the ``options`` given, the model or the targets show. Otherwise it is asked."""
    fitting = [task for task in TASKS.values() if all(map(task.takes, set(options) & _TELLING))]
    if rows.outputs and REGRESSION in fitting:
        return SEVERAL_TARGETS
    if len(fitting) == 1:
        return fitting[0]
    if model is not None and model.selection_.kind is not None:
        return REGRESSION if model.selection_.kind == "values" else CLASSIFICATION
    y = pd.Series(rows.y).dropna().infer_objects()
    estimator = None if model is None else model.native()
    if hasattr(estimator, "get_params"):
        classifies = own_classes(estimator) is not None or hasattr(estimator, "predict_proba")
        return CLASSIFICATION if classifies else REGRESSION
    if y.dtype.kind not in "fiu":
        return CLASSIFICATION
    sizes = y.value_counts()
    if model is not None:
        model.bind(rows.data, ())
        table = model.sample(Schema.of(rows.data).read(rows.data))
        with as_conformal_error("The model"):
            output = np.asarray(model.predict(Batch(table, model)))
        if output.size > len(output) or output.dtype.kind not in "fiu":
            return CLASSIFICATION
        if len(sizes) > 2:  # One number a row is no probability of three classes.
            return REGRESSION
    if len(sizes) <= 2:
        return CLASSIFICATION
    codes = np.ptp(sizes.index) + 1 == len(sizes) and sizes.min() >= max(sizes.mean() / 10, 3)
    if (y % 1 != 0).any() or (len(sizes) > _MOST_CODES and not codes):
        return REGRESSION
    raise ConformalError(
        f"{target} has {len(sizes)} whole numbers, from {y.min():g} to {y.max():g}, which could be "
        "codes of classes or amounts. Pass --task classification or --task regression."
    )
