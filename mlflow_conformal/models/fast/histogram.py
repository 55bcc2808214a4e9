"""scikit-learn's histogram boosting. It has no public view of its trees, so this may give up."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.types import Array, Estimator, TableLike
from mlflow_conformal.models.fast.booster import Booster
from mlflow_conformal.models.fast.cells import Feature, require
from mlflow_conformal.models.fast.trees import Tree, Trees


class HistogramBoosting(Booster):
    """A ``HistGradientBoostingRegressor`` or ``HistGradientBoostingClassifier``."""

    def __init__(self, estimator: Estimator) -> None:
        super().__init__(estimator)
        require(isinstance(estimator.loss, str))
        self.width, loss = estimator.n_features_in_, estimator._loss
        self.link = loss.predict_proba if self.classifies else loss.link.inverse
        self._levels: dict[int, Sequence[Any]] = {}
        columns = np.arange(self.width)
        if estimator.is_categorical_ is not None:  # Its trees have those columns first.
            columns = np.argsort(~estimator.is_categorical_, kind="stable")
            known = estimator._preprocessor.named_transformers_["encoder"].categories_
            for place, own in zip(columns.tolist(), known, strict=False):
                self._levels[place] = [level for level in own.tolist() if level == level]
        trees = [
            _tree(predictor, columns, output)
            for predictors in estimator._predictors
            for output, predictor in enumerate(predictors)
        ]
        self.trees = Trees(trees, np.array(estimator._baseline_prediction, float).ravel())
        numbers = all(isinstance(one, int | float) for own in self._levels.values() for one in own)
        self._steps = self.steps([Feature() for _ in columns]) if numbers else []

    def levels(self, features: Sequence[Feature]) -> Mapping[int, Sequence[Any]]:
        return self._levels

    def matrix(self, X: TableLike) -> Any:
        X = super().matrix(X)
        if not self._levels:
            return X
        require(self._steps)  # Unlike the other libraries, it also numbers an array's levels.
        declined = np.zeros(len(X), bool)
        X = self._steps[0](X.astype(np.float64), declined)
        require(not declined.any())
        return X

    def probes(self) -> tuple[TableLike, Array]:
        _, X = super().probes()
        frame = pd.DataFrame(X.copy())
        for place, levels in self._levels.items():
            codes = np.nan_to_num(X[:, place], nan=-1).clip(-1, len(levels) - 1).astype(int)
            frame[place] = pd.Series(levels).reindex(codes).to_numpy()
            X[:, place] = np.where(codes < 0, np.nan, codes)
        return frame.set_axis(self._names or frame.columns, axis=1), X


def _tree(predictor: Any, columns: Array, output: int) -> Tree:
    nodes = predictor.nodes
    words = predictor.raw_left_cat_bitsets.astype("<u4")
    bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
    by_set = np.flatnonzero(nodes["is_categorical"] & ~nodes["is_leaf"]).tolist()
    return Tree(
        columns[nodes["feature_idx"]],
        nodes["num_threshold"],
        nodes["missing_go_to_left"] > 0,
        np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
        nodes["right"].astype(np.int64),
        nodes["value"],
        {node: np.flatnonzero(bits[nodes["bitset_idx"][node]]) for node in by_set},
        output,
    )
