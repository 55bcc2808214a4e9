"""Whether a model of several targets was trained on the rows about to calibrate or judge it."""

import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline

from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.types import Array, Estimator, TableLike
from mlflow_conformal.inputs.sources import as_one_column
from mlflow_conformal.models.libraries import split_pipeline
from mlflow_conformal.premises.leaves import read_forest, trees_of
from mlflow_conformal.premises.recall import _ROWS, _by_chance, _verdict
from mlflow_conformal.premises.seen import _take, training_evidence
from mlflow_conformal.premises.sign import UNCHECKED, Sign


def evidence_of_several(estimator: Estimator, X: TableLike, y: Array) -> Sign:
    """Like `training_evidence`, for a ``y`` with a column for each target or label."""
    head, final = split_pipeline(estimator)
    if not hasattr(final, "classes_"):
        return training_evidence(estimator, X, y)
    with warnings.catch_warnings(action="ignore"), suppress(Exception):  # It is merely opaque.
        if getattr(final, "n_outputs_", 1) == 1:
            first = make_pipeline(*head, final.estimators_[0])  # It has a member for each target.
            return training_evidence(first, X, y[:, getattr(final, "order_", [0])[0]])
        rows = generator(0, "seen rows").permutation(len(y))[:_ROWS]
        X = _take(X, rows)
        for step in head:
            X = step.transform(X)
        return _recalled(final, X, y[rows])
    return UNCHECKED


def _recalled(forest: Estimator, X: TableLike, y: Array) -> Sign:
    """Whether a tree's leaves of one row hold all of these rows' targets too often."""
    leaves = read_forest(forest, X, 1)
    reached = leaves.reached[0]
    values, alone = trees_of(forest)[0].tree_.value[reached], leaves.sizes[0][reached] == 1
    barred = (np.take_along_axis(values, y[..., None], axis=2) == 0).any(axis=(1, 2))
    once = ~pd.DataFrame({"leaf": reached, "y": as_one_column(y)}).duplicated().to_numpy()
    reason = "its trees return their exact targets more often than duplicates would explain"
    return _verdict(alone & ~barred & once, barred, _by_chance(leaves.sizes[0]), reason)
