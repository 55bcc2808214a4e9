"""XGBoost's trees, read from its JSON format. It calculates in float32."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.models.fast.booster import Booster, exp, identity, sigmoid, softmax
from mlflow_conformal.models.fast.cells import Feature, require
from mlflow_conformal.models.fast.trees import Tree, Trees


def _log(values: Array) -> Array:
    return np.asarray(np.log(values, dtype=np.float64), np.float32)


def _logit(values: Array) -> Array:
    return -_log(1 / values - 1)


_PLAIN = ("squarederror", "squaredlogerror", "absoluteerror", "pseudohubererror", "quantileerror")
# Each objective's link, and what makes a margin of its base score.
_LINKS: dict[str, tuple[Any, Any]] = {
    **{f"reg:{name}": (identity, identity) for name in _PLAIN},
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), (exp, _log)),
    **dict.fromkeys(("binary:logistic", "reg:logistic"), (sigmoid, _logit)),
    "multi:softprob": (softmax, identity),
    "multi:softmax": (partial(special.softmax, axis=1), identity),
}
_LARGEST = np.finfo(np.float32).max
# For more rows and large trees, its own call on a plain matrix is faster than the walker.
_MOST_WALKED = 128


class XGBoost(Booster):
    """A ``Booster``, or the estimator around one, which stops at its best iteration."""

    absent, refuses_unseen = np.nan, True

    def __init__(self, estimator: Estimator) -> None:
        super().__init__(estimator)
        booster = estimator
        if hasattr(estimator, "get_booster"):
            require(np.isnan(estimator.missing))
            booster = estimator.get_booster()
        learner = json.loads(booster.save_raw("json"))["learner"]
        sizes, name = learner["learner_model_param"], learner["objective"]["name"]
        require(learner["gradient_booster"]["name"] == "gbtree" and name in _LINKS)
        require(sizes["num_target"] == "1")
        require(name != "multi:softmax" or booster is estimator or self.classifies)
        model = learner["gradient_booster"]["model"]
        require("weight_drop" not in model)  # Newer releases keep DART's weights in a gbtree.
        trees = list(map(_tree, model["trees"], model["tree_info"]))
        rounds = booster.num_boosted_rounds()
        if booster is not estimator and hasattr(estimator, "best_iteration"):
            rounds = estimator.best_iteration + 1
            trees = trees[: model["iteration_indptr"][rounds]]
        self._own_margins = partial(
            booster.inplace_predict, iteration_range=(0, rounds), predict_type="margin"
        )
        self.link, margin = _LINKS[name]
        base = margin(np.array(json.loads(sizes["base_score"]), np.float32, ndmin=1))
        self.trees = Trees(trees, np.resize(base, max(int(sizes["num_class"]), 1)), -5e-324)
        self.width = int(sizes["num_feature"])
        self._by_set = {i for i, kind in enumerate(booster.feature_types or ()) if kind == "c"}
        self._levels: dict[int, Sequence[Any]] = {}
        if self._by_set and model.get("cats", {}).get("enc"):  # Releases before 3.1 keep none.
            known = booster.get_categories(export_to_arrow=True).to_arrow()
            self._levels = {place: known[place][1].to_pylist() for place in sorted(self._by_set)}

    def levels(self, features: Sequence[Feature]) -> Mapping[int, Sequence[Any]]:
        places = {place for place, one in enumerate(features) if one.dtype == "category"}
        require(places == self._by_set == self._levels.keys())
        return self._levels

    def _margins(self, X: Any) -> Array:
        require(not (np.abs(X if isinstance(X, np.ndarray) else X.data) > _LARGEST).any())
        X = X.astype(np.float32)
        if X.shape[0] <= _MOST_WALKED or self.trees.swept:
            return super()._margins(X)
        return np.reshape(self._own_margins(X), (X.shape[0], -1))


def _tree(tree: dict[str, Any], output: int) -> Tree:
    require(int(tree["tree_param"]["size_leaf_vector"]) <= 1)
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    values = np.array(tree["split_conditions"], np.float32)
    by_set = np.array(tree["split_type"]) > 0
    spans = tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"]
    sets = {
        node: np.array(tree["categories"][start : start + size], np.int64)
        for node, start, size in zip(*spans, strict=True)
        if left[node] >= 0
    }
    # A value goes left if it is below the limit, but right if it is in the set.
    return Tree(
        np.array(tree["split_indices"]),
        np.nextafter(values, np.float32(-np.inf)).astype(np.float64),
        np.array(tree["default_left"], bool) ^ by_set,
        np.where(by_set, right, left),
        np.where(by_set, left, right),
        values,
        sets,
        output,
    )
