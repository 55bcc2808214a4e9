"""Whether a model was trained on the rows that are about to calibrate or judge it."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multioutput import (
    ClassifierChain,
    MultiOutputClassifier,
    MultiOutputRegressor,
    RegressorChain,
)
from sklearn.pipeline import Pipeline

from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.types import Array, Estimator, TableLike
from mlflow_conformal.inputs.table import take
from mlflow_conformal.premises.leaves import Leaves, read_leaves, trees_of
from mlflow_conformal.premises.occupancy import occupancy
from mlflow_conformal.premises.recall import recalled_rows, stored_rows
from mlflow_conformal.premises.sign import UNCHECKED, Sign
from mlflow_conformal.premises.thresholds import thresholds

__all__ = ["Sign", "training_evidence"]

# The second is drawn only if the first is too small a part of the training set.
_SAMPLES = (2000, 10_000)
_MEMBERS = 5


def training_evidence(estimator: Estimator, X: TableLike, y: Array) -> Sign:
    """Ask a fitted model whether it was trained on most of these rows.

    Parameters
    ----------
    estimator
        A model of trees or of neighbours, bare or inside scikit-learn's wrappers. Any other
        gives no evidence.
    X
        Rows as its ``predict`` takes them, in any order.
    y
        Their targets as it was fitted on them; class codes for a bare ``Booster``. Several
        targets of a regression are columns, as are the truth values of several labels.

    Returns
    -------
    Sign
        Fresh rows are taken for seen ones less than once in a thousand times, unless they are
        near copies of training rows, such as one more row of each patient.
    """
    answers: list[Sign] = []
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), suppress(Exception):
        for size in _SAMPLES:
            rows = generator(0, "seen rows").choice(len(y), min(len(y), size), replace=False)
            targets = _as_numbers(estimator, np.asarray(y)[rows])
            for evidence in _ask(estimator, _take(X, rows), targets):
                if evidence.seen:
                    return evidence
                answers.append(evidence)
            if not answers or len(y) <= size or any(answer.checked for answer in answers):
                break
    return Sign(any(answer.checked for answer in answers), False, "")


def _ask(model: Estimator, X: TableLike, y: Array) -> Iterator[Sign]:
    """What the model and those inside it show, the surest test first."""
    with suppress(Exception):  # Any model may come, and one that cannot be read is merely opaque.
        if members := _inside(model, X, y):
            # A target encoder gave the training rows other features than it gives them now.
            hidden = isinstance(model, Pipeline) and any(
                type(part).__name__ == "TargetEncoder" for part in model.get_params().values()
            )
            for member in members[:_MEMBERS]:
                yield from (one for one in _ask(*member) if one.seen or not hidden)
            return
        y = y.reshape(len(y), -1)
        if hasattr(model, "_fit_X"):
            yield stored_rows(model, X, y)
        if getattr(model, "n_outputs_", 1) != y.shape[1]:  # Its targets cannot be read apart.
            return
        if trees_of(model):
            yield from recalled_rows(model, X, y)
        if leaves := read_leaves(model, X):
            yield from _by_features(model, leaves, y[:, 0])


def _by_features(model: Estimator, leaves: Leaves, y: Array) -> Iterator[Sign]:
    """Tests that do not read the labels, which may therefore overrule them."""
    n_training = getattr(model, "_n_samples", leaves.n_training)  # A bag holds only some.
    found = thresholds(leaves, min(len(y) / n_training, 1))
    if found is None:
        yield Sign(True, False, "")
        return
    for evidence in [found] if found.seen else [found, occupancy(leaves)]:
        yield UNCHECKED if evidence.seen and _overshoots(leaves, y) else evidence


def _overshoots(leaves: Leaves, y: Array) -> bool:
    """Whether the model's finest steps go too far, as they do on old features with new labels."""
    before, after = (np.reshape(output, (len(y), -1)) for output in leaves.outputs())
    targets = y[:, None] if after.shape[1] == 1 else y[:, None] == np.arange(after.shape[1])
    left = ((targets - after) * (after - before)).sum(axis=1)
    return bool(left.sum() < -2 * np.linalg.norm(left))


def _take(X: TableLike, rows: Array) -> TableLike:
    if isinstance(X, list | tuple):
        return [X[row] for row in rows]
    if isinstance(X, pd.Series):
        return X.iloc[rows]
    return take(X.tocsr() if sparse.issparse(X) else X, rows)


def _as_numbers(model: Estimator, y: Array) -> Array:
    """Floats, or positions among the classes, where −1 is a class that the model lacks."""
    classes = getattr(model, "classes_", ())
    y = y.reshape(len(y)) if y.size == len(y) else y
    if y.ndim == 2 and len(classes):  # A truth value is a position, unless it was always true.
        always = [np.shape(own) == (1,) and bool(own[0]) for own in classes]
        return np.asarray(y.astype(int) - (always if isinstance(classes, list) else 0))
    return np.asarray(pd.Index(classes).get_indexer(y) if len(classes) else y.astype(float))


def _inside(model: Estimator, X: TableLike, y: Array) -> list[tuple[Any, Any, Array]]:
    """The models that a wrapper holds, each with the rows as they reach it."""
    if isinstance(model, Pipeline):
        for _, step in model.steps[:-1]:  # A slice of it would refuse steps that learn nothing.
            X = step.transform(X) if hasattr(step, "transform") else X
        return [(model[-1], X, y)]
    state = getattr(model, "__dict__", {})
    if "regressor_" in state:
        targets = np.asarray(model.transformer_.transform(y.reshape(len(y), -1)))
        return [(model.regressor_, X, targets.reshape(y.shape))]
    if isinstance(model, MultiOutputRegressor | MultiOutputClassifier) or (
        "label_binarizer_" in state and y.ndim == 2
    ):
        return [(member, X, y[:, k]) for k, member in enumerate(model.estimators_)]
    if isinstance(model, RegressorChain | ClassifierChain):  # Later members read earlier targets.
        return [(model.estimators_[0], X, y[:, model.order_[0]])]
    if "calibrated_classifiers_" in state:
        return [(fold.estimator, X, y) for fold in model.calibrated_classifiers_]
    if "label_binarizer_" in state and "estimators_" in state:  # One against the rest.
        first = len(model.classes_) - len(model.estimators_)
        return [(one, X, (y == k).astype(int)) for k, one in enumerate(model.estimators_, first)]
    if "named_estimators_" in state:
        return [(member, X, y) for member in model.estimators_]
    if isinstance(model, FrozenEstimator | FixedThresholdClassifier | TunedThresholdClassifierCV):
        return [(state.get("estimator_", model.estimator), X, y)]
    return [(model.best_estimator_, X, y)] if "best_estimator_" in state else []
