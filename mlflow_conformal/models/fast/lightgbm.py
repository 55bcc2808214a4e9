"""LightGBM's trees, read from its text format."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.models.fast.booster import Booster, exp, identity, sigmoid, softmax
from mlflow_conformal.models.fast.cells import Feature, require
from mlflow_conformal.models.fast.trees import Tree, Trees

_LINKS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("regression", "regression_l1", "huber", "fair", "quantile", "mape"), identity),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), exp),
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), sigmoid),
    "multiclass": softmax,
}
# It reads values up to this size as 0.
_ZERO = float(np.float32(1e-35))
# The bits of a node's decision type.
_BY_SET, _GAPS_LEFT, _ZEROS_ARE_GAPS, _SAW_GAPS = 1, 2, 4, 8


class LightGBM(Booster):
    """A ``Booster``, or the estimator around one, up to its best iteration."""

    absent = 0.0

    def __init__(self, estimator: Estimator) -> None:
        super().__init__(estimator)
        booster: Estimator = getattr(estimator, "booster_", estimator)
        # Settings such as pred_early_stop reach every prediction.
        require(booster is estimator or not any("pred" in key for key in estimator.get_params()))
        text = booster.model_to_string().partition("\nend of trees")[0]
        header, *trees = map(_fields, text.split("\nTree="))
        name, *words = header.get("objective", "custom").split()
        require(name in _LINKS and "sqrt" not in words)
        options = dict(word.split(":") for word in words)
        link = _LINKS[name]
        if "sigmoid" in options:
            link = partial(link, slope=float(options["sigmoid"]))
        outputs = int(header["num_tree_per_iteration"])
        rounds = len(trees) // outputs
        self.link = (lambda sums: link(sums / rounds)) if "average_output" in header else link
        self.width = int(header["max_feature_idx"]) + 1
        self.trees = Trees([_tree(t, i % outputs) for i, t in enumerate(trees)], np.zeros(outputs))
        self._levels = booster.pandas_categorical or []

    def levels(self, features: Sequence[Feature]) -> Mapping[int, Sequence[Any]]:
        places = [place for place, one in enumerate(features) if one.dtype == "category"]
        require(len(places) == len(self._levels))
        return dict(zip(places, self._levels, strict=True))


def _fields(text: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in text.split("\n"))}


def _tree(fields: dict[str, str], output: int) -> Tree:
    def read(key: str, dtype: type = np.int64) -> Array:
        return np.array(fields[key].split(), dtype)

    kind, limit = read("decision_type"), read("threshold", float)
    by_set = kind & _BY_SET > 0
    require(fields.get("is_linear", "0") == "0" and not (kind[~by_set] & _ZEROS_ARE_GAPS).any())
    sets = {}
    if by_set.any():
        ends, words = read("cat_boundaries"), read("cat_threshold").astype("<u4")
        for node in np.flatnonzero(by_set).tolist():
            own = words[ends[int(limit[node])] : ends[int(limit[node]) + 1]]
            sets[node] = np.flatnonzero(np.unpackbits(own.view(np.uint8), bitorder="little"))
    # Where training had no gaps, a gap is read as 0.
    gaps_left = ~by_set & np.where(kind & _SAW_GAPS, kind & _GAPS_LEFT > 0, limit >= 0)
    around_zero = np.where(limit < 0, np.nextafter(-_ZERO, -1), _ZERO)
    limit = np.where(np.abs(limit) <= _ZERO, around_zero, limit)
    left, right = (
        np.where(child < 0, len(kind) + ~child, child)
        for child in (read("left_child"), read("right_child"))
    )
    values = read("leaf_value", float)
    leaves = np.full(len(values), -1)
    return Tree(
        np.append(read("split_feature"), leaves),
        np.append(limit, leaves),
        np.append(gaps_left, leaves > 0),
        np.append(left, leaves),
        np.append(right, leaves),
        np.append(np.zeros(len(kind)), values),
        sets,
        output,
    )
