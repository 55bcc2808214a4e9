"""What the fast forms of all boosters share: their input, their links and their check."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy import sparse

from mlflow_conformal.core.threads import across_cores
from mlflow_conformal.core.types import Array, Estimator, TableLike
from mlflow_conformal.models.fast.cells import WIDEST, Feature, Lookup, Step, require
from mlflow_conformal.models.fast.trees import Trees
from mlflow_conformal.models.names import feature_names

_PROBES = 256
# A piece's leaves should stay in the processor's cache.
_WALKS_A_PIECE, _WALKS_A_THREAD, _CELLS_A_PIECE = 512_000, 200_000, 500_000
_LEAST_ROWS = 512
# Past this width, the libraries' own reading of sparse rows is faster than filling them in.
_WIDEST_SPARSE = 2_000
# LightGBM rounds an array of integers to float32.
_EXACT_IN_FLOAT32 = 2**24


class Booster:
    """A library's trees and link function. A subclass reads them from the fitted estimator.

    Attributes
    ----------
    absent
        The value of what a sparse matrix leaves out, or None if the library takes none.
    refuses_unseen
        Whether an unseen level is an error, and not a gap.
    """

    absent: ClassVar[float | None] = None
    refuses_unseen: ClassVar[bool] = False
    trees: Trees
    width: int
    link: Callable[[Array], Array]

    def __init__(self, estimator: Estimator) -> None:
        self._names = feature_names(estimator)
        self.classifies = hasattr(estimator, "predict_proba")

    def levels(self, features: Sequence[Feature]) -> Mapping[int, Sequence[Any]]:
        """The levels of each column that the library replaces by their positions."""
        raise NotImplementedError

    def steps(self, features: Sequence[Feature]) -> list[Step]:
        """The step that makes those replacements in place, if there are any."""
        levels = self.levels(features)
        require(len(features) == self.width)
        require(all(one.numeric or place in levels for place, one in enumerate(features)))
        if not levels:
            return []
        places = list(levels)
        lookup = Lookup([features[place] for place in places], list(levels.values()))
        codes = np.concatenate([np.append(np.arange(len(own)), np.nan) for own in levels.values()])

        def run(X: Array, declined: Array) -> Array:
            entries = lookup(X[:, places], declined)
            if self.refuses_unseen:
                declined |= ((entries == lookup.others) & ~np.isnan(X[:, places])).any(axis=1)
            X[:, places] = codes[entries]
            return X

        return [run]

    def matrix(self, X: TableLike) -> Any:
        """Numbers as `predict` takes them, if the library would take them as they are."""
        if isinstance(X, pd.DataFrame):
            require(X.columns.tolist() == self._names and set(X.dtypes) == {np.dtype(float)})
            require(not self.levels([Feature()] * self.width))
            X = X.to_numpy()
        elif sparse.issparse(X):
            require(self.absent is not None and self.width <= _WIDEST_SPARSE)
            require(X.format == "csr" and X.has_canonical_format and X.dtype.kind == "f")
        else:
            require(type(X) is np.ndarray)
        require(X.shape[1:] == (self.width,) and X.dtype.kind in "fiub" and X.dtype.itemsize <= 8)
        if X.dtype.kind != "f":
            require(max(-int(X.min()), int(X.max())) <= _EXACT_IN_FLOAT32)
        return X

    def predict(self, X: Any) -> Array:
        """What ``predict_proba`` gives, or for a regressor ``predict``."""
        output = self.link(self._margins(X))
        if output.ndim == 1 or output.shape[1] > 1:
            return output
        return np.hstack([1 - output, output]) if self.classifies else output[:, 0]

    def _margins(self, X: Any) -> Array:
        rows, trees = X.shape[0], len(self.trees)
        size = min(max(_WALKS_A_PIECE // trees, _LEAST_ROWS), _CELLS_A_PIECE // self.width)
        if rows <= size:
            return self._walk(X)
        least = _WALKS_A_THREAD // trees
        return np.vstack(across_cores(lambda some: self._walk(X[some]), rows, least, size))

    def _walk(self, X: Any) -> Array:
        if not isinstance(X, np.ndarray):
            given, X = X, np.full(X.shape, self.absent)
            X[np.arange(len(X)).repeat(np.diff(given.indptr)), given.indices] = given.data
        return self.trees.sums(X)

    def probes(self) -> tuple[TableLike, Array]:
        """Rows at the splits, as the estimator takes them and as `predict` does."""
        require(self.width <= WIDEST)
        X = self.trees.probes(_PROBES, self.width)
        return X, X


def identity(margins: Array) -> Array:
    """The link of plain regression."""
    return margins


def exp(margins: Array) -> Array:
    """The link of counts and other positive targets."""
    from mlflow_conformal.models.fast import kernels

    return np.asarray(kernels.exp[margins.dtype](margins))


def sigmoid(margins: Array, slope: float = 1.0) -> Array:
    """The link of two classes."""
    return np.asarray(1 / (1 + exp(-slope * margins)))


def softmax(margins: Array) -> Array:
    """The link of several classes. The libraries add their shares in order, as float64."""
    shares = exp(margins - margins.max(axis=1, keepdims=True))
    return np.asarray(shares / shares.cumsum(axis=1, dtype=float)[:, -1:].astype(shares.dtype))
