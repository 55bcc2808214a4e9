"""The leaves that rows reach in a model's trees, read into one form from each library."""

import copy
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from sklearn.utils import check_array

from mlflow_conformal.core.types import Array, Estimator, TableLike
from mlflow_conformal.inputs.table import column_of

LEAVES = 6000
_TREES = 100


class Leaves(NamedTuple):
    """Some of a model's trees, and where some rows fall in them.

    Attributes
    ----------
    X
        The rows, as the trees read them.
    reached
        Each row's leaf, of shape (trees, rows).
    sizes
        For each tree, the training rows in each leaf; zero at a split.
    splits
        The column, threshold and node's share of the rows, of shape (3, splits).
    outputs
        The predictions without and with the model's finest steps.
    hessians
        Each row's hessian, like ``reached``, where ``sizes`` are sums of those. In the first
        tree all are equal.
    class_weighted
        Whether those sums weigh one class more.
    """

    X: TableLike
    reached: Array
    sizes: list[Array]
    splits: Array
    outputs: Callable[[], list[Array]]
    hessians: Array | None = None
    class_weighted: bool = False

    @property
    def n_training(self) -> float:
        """The rows that a tree was grown on, or their weight."""
        return float(self.sizes[0].sum() / self._unit)

    @property
    def weighted(self) -> bool:
        """Whether ``sizes`` add up sample weights, and so hide the number of rows."""
        rows = self.sizes[0] / self._unit
        return self.class_weighted or not np.allclose(rows, rows.round(), rtol=1e-5, atol=0.01)

    @property
    def _unit(self) -> float:
        return 1 if self.hessians is None else self.hessians[0, 0]

    @property
    def fraction(self) -> float:
        """The number of rows over the number of training rows."""
        return float(self.reached.shape[1] / self.n_training)

    def column(self, position: int) -> Array:
        """One feature as floats; text and categories as their codes."""
        name = self.X.columns[position] if isinstance(self.X, pd.DataFrame) else int(position)
        values = column_of(self.X, name)
        return np.asarray(values if values.dtype.kind in "fiu" else pd.factorize(values)[0], float)


def read_leaves(model: Estimator, X: TableLike) -> Leaves | None:
    """The leaves of a model that is made of trees."""
    readers = {
        "lightgbm": _lightgbm,
        "xgboost": _xgboost,
        "catboost": _catboost,
        "sklearn.ensemble._gb": _gradient_boosting,
        "sklearn.ensemble._hist_gradient_boosting": _hist_gradient_boosting,
    }
    for kind in type(model).__mro__:
        for module, reader in readers.items():
            if kind.__module__.startswith(module):
                return reader(model, X)
    if trees := trees_of(model):  # A few deep trees have leaves enough.
        return read_forest(model, X, max(2 * LEAVES // trees[0].tree_.n_leaves, 8))
    return None


def trees_of(model: Estimator) -> list[Any]:
    """The first trees of a scikit-learn tree or forest; none for another model."""
    members = getattr(model, "estimators_", [model])[:_TREES]
    return [member for member in members if hasattr(member, "tree_")]


def _scikit_learn(members: Any, X: TableLike, subsets: Any, outputs: Any) -> Leaves:
    X = check_array(X, accept_sparse="csr", dtype=np.float32, ensure_all_finite=False)
    reached, sizes, splits = [], [], []
    for number, member in enumerate(members):
        tree, subset = member.tree_, subsets[number] if subsets else None
        rows, is_leaf = tree.n_node_samples.copy(), tree.children_left < 0
        reached.append(tree.apply(X if subset is None else X[:, subset]))
        sizes.append(rows * is_leaf)
        large = np.flatnonzero((rows >= rows[0] / 10) & ~is_leaf & (member.splitter == "best"))
        columns = tree.feature[large] if subset is None else subset[tree.feature[large]]
        splits.append([columns, tree.threshold[large], rows[large] / rows[0]])
    return Leaves(X, np.array(reached), sizes, np.hstack(splits), outputs)


def _binned(columns: Any, thresholds: Any) -> Array:
    """Splits at the edges of bins, which all the rows helped to place."""
    cuts = np.concatenate(thresholds)
    return np.array([np.concatenate(columns), cuts, np.ones(len(cuts))])


def read_forest(model: Estimator, X: TableLike, n_trees: int = _TREES) -> Leaves:
    """The leaves of a scikit-learn tree, or of a forest's first trees."""

    def outputs() -> list[Array]:
        pairs = []
        for member, reached in zip(trees_of(model)[:32], leaves.reached, strict=False):
            tree = member.tree_
            parents = np.zeros(tree.node_count + 1, int)
            parents[tree.children_left] = parents[tree.children_right] = np.arange(tree.node_count)
            pairs.append(tree.value[[parents[reached], reached], 0])
        return list(np.mean(pairs, axis=0))

    subsets = getattr(model, "estimators_features_", None)
    leaves = _scikit_learn(trees_of(model)[:n_trees], X, subsets, outputs)
    return leaves


def _middle(rounds: int, trees_a_round: int = 1) -> slice:
    """The rounds to read. The first repeat each other, and the last may be bare roots."""
    wanted = min(rounds, -(-_TREES // trees_a_round))
    return slice((rounds - wanted) // 2, (rounds + wanted) // 2)


def _staged(model: Estimator, X: TableLike, rounds: int) -> list[Array]:
    stages = (getattr(model, "staged_predict_proba", None) or model.staged_predict)(X)
    kept = [stage for done, stage in enumerate(stages, 1) if done in (rounds // 2, rounds)]
    return [kept[0], kept[-1]]


def _gradient_boosting(model: Estimator, X: TableLike) -> Leaves:
    members = model.estimators_[_middle(*model.estimators_.shape)].ravel()
    return _scikit_learn(members, X, None, lambda: _staged(model, X, len(model.estimators_)))


def _hist_gradient_boosting(model: Estimator, X: TableLike) -> Leaves:
    stages = model._predictors[_middle(model.n_iter_, model.n_trees_per_iteration_)]
    trees = [copy.copy(tree) for stage in stages for tree in stage]
    for tree in trees:  # There is no apply, so copies predict their leaves' numbers.
        tree.nodes = tree.nodes.copy()
        tree.nodes["value"] = np.arange(len(tree.nodes))
    rows = model._preprocess_X(X, reset=False)
    categories = model._bin_mapper.make_known_categories_bitsets()
    inner = [tree.nodes[tree.nodes["is_leaf"] == 0] for tree in trees]
    return Leaves(
        rows,
        np.array([tree.predict(rows, *categories, n_threads=1) for tree in trees], int),
        [tree.nodes["count"] * tree.nodes["is_leaf"] for tree in trees],
        _binned(
            [nodes["feature_idx"] for nodes in inner], [nodes["num_threshold"] for nodes in inner]
        ),
        lambda: _staged(model, X, model.n_iter_),
    )


def _numbers(pattern: str, text: str, separator: str) -> list[Array]:
    return [np.fromstring(found, sep=separator) for found in re.findall(pattern, text)]


def _lightgbm(model: Estimator, X: TableLike) -> Leaves:
    booster: Estimator = getattr(model, "booster_", model)
    rounds = booster.current_iteration()
    read = _middle(rounds, booster.num_model_per_iteration())
    span = {"start_iteration": read.start, "num_iteration": read.stop - read.start}
    text = booster.model_to_string(**span)
    sizes, columns, thresholds = (
        _numbers(rf"\n{name}=(.*)", text, " ")
        for name in ("leaf_count", "split_feature", "threshold")
    )
    return Leaves(
        X,
        booster.predict(X, pred_leaf=True, **span).T,
        sizes,
        _binned(columns, thresholds),
        lambda: [booster.predict(X, num_iteration=end) for end in (rounds // 2, rounds)],
    )


def _xgboost(model: Estimator, X: TableLike) -> Leaves:
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    missing = getattr(model, "missing", np.nan)
    rows = sys.modules["xgboost"].DMatrix(X, missing=missing, enable_categorical=True)
    learner = json.loads(booster.save_config())["learner"]
    objective, rounds = learner["objective"]["name"], booster.num_boosted_rounds()
    width = max(int(learner["learner_model_param"]["num_class"]), 1)
    logistic = objective.endswith((":logistic", ":softprob", ":softmax"))
    read = _middle(rounds, width)
    # In the first tree all rows have one hessian, so its sum tells their number.
    part = booster[: read.stop - read.start] if logistic else booster[read]
    text = part.save_raw("json").decode()
    sums, lefts, columns, values = (
        _numbers(rf'"{name}":\[([^\]]*)', text, ",")
        for name in ("sum_hessian", "left_children", "split_indices", "split_conditions")
    )
    reached = part.predict(rows, pred_leaf=True).reshape(X.shape[0], -1).T.astype(int)
    sizes = [total * (left < 0) for total, left in zip(sums, lefts, strict=True)]

    def link(margins: Array) -> Array:
        return np.asarray(special.expit(margins) if width == 1 else special.softmax(margins, 1))

    def outputs() -> list[Array]:
        ends = (rounds + 1) // 2, rounds
        found = [booster.predict(rows, logistic, iteration_range=(0, end)) for end in ends]
        return list(map(link, found)) if logistic else found

    splits = _binned(columns, values)[:, np.concatenate(lefts) > 0]
    leaves = Leaves(X, reached, sizes, splits, outputs)
    if not logistic:
        return leaves
    steps = np.array([value[at] for value, at in zip(values, reached, strict=True)], np.float32)
    steps = steps.reshape(-1, width, X.shape[0])
    p = link(part.predict(rows, output_margin=True).T - steps[::-1].cumsum(axis=0)[::-1])
    hessians = (min(width, 2) * p * (1 - p)).reshape(reached.shape)
    weight = learner["objective"].get("reg_loss_param", {}).get("scale_pos_weight", 1)
    return leaves._replace(hessians=hessians, class_weighted=float(weight) != 1)


def _catboost(model: Estimator, X: TableLike) -> Leaves:
    read, classifies = _middle(model.tree_count_), len(model.classes_) > 0
    if len(model.classes_) > 2:  # get_leaf_weights fails where a leaf holds several values.
        part = model.copy()
        part.shrink(read.stop, read.start)
        with TemporaryDirectory() as folder:
            part.save_model(f"{folder}/model", format="json")
            text = Path(folder, "model").read_text("utf-8")
        sizes = _numbers(r'"leaf_weights":\s*\[([^\]]*)', text, ",")
    else:
        sizes = np.split(model.get_leaf_weights(), model.get_tree_leaf_counts().cumsum())[read]
    kind = {"prediction_type": "Probability"} if classifies else {}
    borders = model.get_borders() or {0: []}
    return Leaves(
        X,
        model.calc_leaf_indexes(X, read.start, read.stop).T,
        sizes,
        _binned([[column] * len(cuts) for column, cuts in borders.items()], list(borders.values())),
        lambda: [model.predict(X, ntree_end=end, **kind) for end in (model.tree_count_ // 2, 0)],
    )
