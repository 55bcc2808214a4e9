"""scikit-learn's forests, laid out for one fast pass that gives every tree's vote."""

import warnings
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from scipy import sparse

from mlflow_conformal.core.checks import refuse_rows
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.types import Estimator, TableLike
from mlflow_conformal.inputs.table import as_dense
from mlflow_conformal.models.libraries import plain_name
from mlflow_conformal.models.votes import Votes

_FORESTS = (
    "RandomForestRegressor",
    "RandomForestClassifier",
    "ExtraTreesRegressor",
    "ExtraTreesClassifier",
)
_PROBES = 64
_built: "WeakKeyDictionary[Any, tuple[list[Any], Forest | None]]" = WeakKeyDictionary()


def fast_forest(estimator: Estimator) -> "Forest | None":
    """The fast form of a plain fitted forest, if it gives the forest's own answers."""
    if plain_name(estimator, "sklearn") not in _FORESTS or estimator.n_outputs_ != 1:
        return None
    trees, forest = _built.get(estimator, ([], None))
    if trees != estimator.estimators_:
        forest = Forest(estimator)
        forest = forest if forest.agrees_with(estimator) else None
        _built[estimator] = list(estimator.estimators_), forest
    return forest


def _allows_gaps(tree: Estimator) -> bool:
    """Its tags do not tell: some releases refuse missing values under ``monotonic_cst``."""
    try:
        tree.apply(np.full((1, tree.n_features_in_), np.nan, np.float32))
    except ValueError:
        return False
    return True


class Forest:
    """The split nodes of all trees in one array, and their leaves' values in another."""

    def __init__(self, estimator: Estimator) -> None:
        trees = [member.tree_ for member in estimator.estimators_]
        self.width: int = estimator.n_features_in_
        self.allows_gaps = _allows_gaps(estimator.estimators_[0])
        n_leaves = sum(tree.n_leaves for tree in trees)
        self.nodes = np.empty((n_leaves - len(trees), 4), np.int32)
        self.values = np.empty((n_leaves, trees[0].value.shape[2]))
        self.roots = np.empty(len(trees), np.int32)
        leaves_before = 0
        for number, tree in enumerate(trees):
            self.roots[number] = self._add(tree, leaves_before - number, leaves_before)
            leaves_before += tree.n_leaves

    def _add(self, tree: Estimator, splits_before: int, leaves_before: int) -> int:
        is_leaf = tree.children_left < 0
        leaves, splits = np.flatnonzero(is_leaf), np.flatnonzero(~is_leaf)
        codes = np.empty(tree.node_count, np.int32)
        codes[leaves] = ~np.arange(leaves_before, leaves_before + len(leaves))
        codes[splits] = np.arange(splits_before, splits_before + len(splits))
        self.values[leaves_before : leaves_before + len(leaves)] = tree.value[leaves, 0]
        # Trees compare float32 input with a float64 limit. Rounding the limit down is the same.
        exact = tree.threshold[splits]
        limits = exact.astype(np.float32)
        limits = np.where(limits > exact, np.nextafter(limits, np.float32(-np.inf)), limits)
        nodes = self.nodes[splits_before : splits_before + len(splits)]
        nodes[:, 0] = limits.view(np.int32)
        nodes[:, 1] = 2 * tree.feature[splits] + (tree.missing_go_to_left[splits] != 0)
        nodes[:, 2] = codes[tree.children_left[splits]]
        nodes[:, 3] = codes[tree.children_right[splits]]
        return int(codes[0])

    def matrix(self, X: TableLike) -> Any:
        """The input as the forest reads it, refusing what the forest refuses."""
        with np.errstate(over="ignore"):
            if isinstance(X, pd.DataFrame):
                X = X.to_numpy(np.float32, na_value=np.nan)
            X = X.tocsr().astype(np.float32) if sparse.issparse(X) else np.asarray(X, np.float32)
        if X.shape[1:] != (self.width,):
            raise ConformalError(
                f"The forest reads {count(self.width, 'column')}, but X has shape {X.shape}."
            )
        if sparse.issparse(X):
            if not np.isfinite(X.data).all():
                raise ConformalError("The forest's sparse input has missing or infinite values.")
        elif not np.isfinite(X).all():
            bad = np.isinf(X) if self.allows_gaps else ~np.isfinite(X)
            fault = "infinite or too large" if self.allows_gaps else "missing or infinite"
            refuse_rows(bad, f"The forest's input is {fault}", "Correct those rows.")
        return X

    def votes(self, X: TableLike) -> Votes:
        """Every tree's vote on rows of ``matrix``."""
        from mlflow_conformal.models import kernels

        X = as_dense(X)
        gaps = np.isnan(X)
        complete = not gaps.any()
        if not complete:
            # NaN goes right. Nodes that send gaps left read a second copy, where they are −∞.
            X = np.stack([X, np.where(gaps, np.float32(-np.inf), X)], axis=2).reshape(len(X), -1)
        leaves = np.empty((len(self.roots), len(X)), np.int32)
        words = self.nodes.ravel()
        cells = np.require(X, requirements=["C", "W"])
        kernels.walk(words, words.view(np.float32), self.roots, cells, complete, leaves)
        return Votes(self.values, leaves)

    def agrees_with(self, estimator: Estimator) -> bool:
        """Compare with the forest on rows that sit on its limits, just past them, and on gaps."""
        rng = np.random.default_rng(0)
        X = np.zeros((_PROBES, self.width), np.float32)
        if len(self.nodes):
            picked = self.nodes[rng.integers(len(self.nodes), size=(_PROBES, 256))]
            limits = np.nan_to_num(picked[..., 0].view(np.float32), posinf=0)
            X[np.arange(_PROBES)[:, None], picked[..., 1] // 2] = limits
        X = np.where(rng.random(X.shape) < 0.5, np.nextafter(X, np.float32(np.inf)), X)
        if self.allows_gaps:
            X[::2][rng.random(X[::2].shape) < 0.2] = np.nan
        with warnings.catch_warnings(action="ignore"):  # The probes have no column names.
            expected = getattr(estimator, "predict_proba", estimator.predict)(X)
        tolerance = 1e-12 * np.abs(self.values).max()
        return bool(np.allclose(self.votes(X).mean, expected.reshape(_PROBES, -1), 0, tolerance))
