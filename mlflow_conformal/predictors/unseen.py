"""Refuse rows that a predictor's model, signals or scores have already met."""

import numpy as np

from mlflow_conformal.core.assumptions import UNSEEN, Assumption
from mlflow_conformal.core.errors import SeenRowsError
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Model
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.premises.seen import training_evidence

_MOST_ROWS = 10_000


def refuse_trained_rows(model: Model, table: Table, y: Array, rows: str, remedy: str) -> bool:
    """Raise if the model shows that it was trained on the ``rows``. Tells whether it could show."""
    estimator = model.native()
    if estimator is None:
        return False
    if len(table) > _MOST_ROWS:
        some = np.linspace(0, len(table) - 1, _MOST_ROWS, dtype=int)
        table, y = table.take(some), y[some]
    if model.classes_ is not None and hasattr(estimator, "classes_"):
        y = model.classes_[y]
    evidence = training_evidence(estimator, model.input(table), y)
    if evidence.seen:
        raise SeenRowsError(
            f"The {model.describe()} was trained on the {rows} rows, or on most of them: "
            f"{evidence.reason}. That would overstate coverage. {remedy} If they are new rows "
            "of a fixed grid or panel that it was trained on, pass unseen=True (--unseen)."
        )
    return evidence.checked


def unseen_assumption(
    sample: Sample, by_model: bool, by_train: bool, by_entities: bool = False
) -> Assumption:
    """The state of the premise, after no check has found seen rows."""
    if sample.unseen:
        return Assumption(UNSEEN, "declared", "The rows were declared new to the model.")
    if sample.entity is not None and not by_entities:
        detail = (
            "The model must have been trained on other entities than these, and cannot show that. "
            "Pass train (--train) with their column to check."
        )
        return Assumption(UNSEEN, "assumed", detail)
    if by_model:
        return Assumption(UNSEEN, "checked", "The model shows no sign of training on these rows.")
    if by_train:
        return Assumption(UNSEEN, "checked", "These rows are not among the training rows given.")
    detail = "This model cannot show whether it was trained on these rows. Pass train to check."
    return Assumption(UNSEEN, "assumed", detail)
