"""Bands of quantiles for conformalized quantile regression (Romano, Patterson and Candès 2019)."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.core.types import Array, ColumnName, Estimator
from mlflow_conformal.models.adapters import as_model
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.training import Training, unit_of
from mlflow_conformal.models.votes import Summary, VoteQuantiles, Votes, leaf_numbers
from mlflow_conformal.signals.base import Signal

_WHOLE = 2**30
# The share of the mean width that is added to each, so that no spread is zero.
_CUSHION = 0.1


class Band(Signal):
    """A low and a high quantile of the target for each row, ``coverage`` apart.

    Unless ``cushion_`` is None, the final values have a third column: a distribution's spread.
    """

    reads_model = True
    coverage: float
    cushion_: float | None

    def attach(self) -> None:
        """Create the adapters of any models that it calls."""

    @property
    def levels(self) -> tuple[float, float]:
        """The levels of the two quantiles."""
        tail = (1 - as_level(self.coverage, "coverage")) / 2
        return float(tail), float(1 - tail)

    def fit_unlabelled(self, measured: Array) -> None:
        self.cushion_ = _CUSHION * unit_of(np.diff(measured))

    def transform(self, measured: Array) -> Array:
        low, high = np.minimum(*measured.T), np.maximum(*measured.T)  # They may cross.
        spread = [] if self.cushion_ is None else [high - low + self.cushion_]
        return np.array([low, high, *spread]).T


class CQR(Band, kind="cqr"):
    """The user's own models of a low and a high quantile.

    Parameters
    ----------
    lower, upper : estimator, callable, str or Column
        Anything that serves as a predictor's model. With ``cv`` they are fitted on each fold.

    Examples
    --------
    >>> band = mc.CQR(lambda X: 0.9 * X["h"], lambda X: 1.1 * X["h"])
    >>> predictor = mc.ConformalRegressor(mc.Column("h"), band)
    >>> predictor.calibrate(X_cal, y_cal).predict_interval(X_test).shape
    (1000, 2)
    """

    def __init__(self, lower: Estimator, upper: Estimator) -> None:
        self.lower = lower
        self.upper = upper

    works_out_of_bag = False

    def attach(self) -> None:
        self.models_ = [as_model(self.lower), as_model(self.upper)]

    def named_columns(self) -> Sequence[ColumnName] | None:
        wanted = [model.columns_ for model in self.models_]
        return None if None in wanted else [name for names in wanted for name in names or ()]

    def measure(self, batch: Batch) -> Array:
        return np.array([Batch(batch.table, model).output for model in self.models_]).T

    def describe(self) -> str:
        return f"CQR({', '.join(model.describe() for model in self.models_)})"


class TreeQuantiles(Band, kind="tree_quantiles"):
    """Quantiles of the predictions of an ensemble's members. It needs no training rows.

    Parameters
    ----------
    coverage : float, default=0.9
        The probability between the two quantiles.

    Examples
    --------
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> X, train = h[:, None], (h[1000:, None], y[1000:])
    >>> forest = RandomForestRegressor(20, min_samples_leaf=10).fit(*train)
    >>> predictor = mc.ConformalRegressor(forest, mc.TreeQuantiles())
    >>> predictor.calibrate(X[:1000], y[:1000]).predict_interval(X[:5]).shape
    (5, 2)
    """

    def __init__(self, coverage: float = 0.9) -> None:
        self.coverage = coverage

    def summaries(self) -> Sequence[Summary]:
        return (VoteQuantiles(self.levels),)

    def measure(self, batch: Batch) -> Array:
        return batch.read(self.summaries()[0])


class LeafTable(Part, kind="leaf_table"):
    """The training labels in each leaf of a forest (Meinshausen 2006)."""

    def fit(self, batch: Batch, labels: Array) -> Self:
        """Record the leaves that labelled rows reach."""
        forest = getattr(batch.model, "forest", None)
        if forest is None:
            raise ConformalError(
                f"Quantiles of leaves need a random forest, not {batch.model.describe()}. "
                "Use nonconformity='cqr_residuals', which works with any model."
            )
        leaves, n_leaves = batch.read(leaf_numbers), len(forest.values)
        order = np.argsort(labels, kind="stable")
        self.labels_ = labels[order]
        by_leaf = _indicator(leaves[order], n_leaves).T.tocsr()
        self.starts_, self.members_ = by_leaf.indptr, by_leaf.indices
        self._prepare()
        return self

    def _prepare(self) -> None:
        self._summaries: dict[tuple[float, ...], Summary] = {}
        sizes = np.diff(self.starts_)
        # Whole-number weights add up to the same sum in any batch.
        weights = np.repeat(_WHOLE // np.maximum(sizes, 1).astype(np.int64), sizes)
        shape = (len(sizes), len(self.labels_))
        self._weights = sparse.csr_array((weights, self.members_, self.starts_), shape)

    def summary(self, levels: tuple[float, ...]) -> Summary:
        """Quantiles of the labels that share a row's leaves, each tree having equal weight."""
        return self._summaries.setdefault(levels, partial(self._quantiles, levels))

    def _quantiles(self, levels: tuple[float, ...], votes: Votes) -> Array:
        leaves = leaf_numbers(votes)

        def work(rows: slice) -> Array:
            mixed = _indicator(leaves[rows], self._weights.shape[0]) @ self._weights
            mixed = mixed.tocsc().tocsr()  # Orders each row by label, in linear time.
            sums = np.concatenate([[0], np.cumsum(mixed.data)])
            before, total = sums[mixed.indptr[:-1], None], np.diff(sums[mixed.indptr])[:, None]
            wanted = before + np.ceil(total * (np.array(levels) - 1e-7)).astype(np.int64)
            places = np.append(mixed.indices, 0)[np.searchsorted(sums, wanted) - 1]
            # A row whose leaves hold no labels gets the quantiles of them all.
            overall = (np.array(levels) * len(self.labels_)).astype(int)
            return np.asarray(self.labels_[np.where(total > 0, places, overall)])

        size = 4 * PIECE_CELLS // min(len(self.labels_), 100 * leaves.shape[1])
        return np.concatenate([work(rows) for rows in pieces(len(leaves), size)])


def _indicator(leaves: Array, n_leaves: int) -> Any:
    rows, trees = leaves.shape
    cells = (np.ones(leaves.size, np.int64), leaves.ravel(), np.arange(rows + 1) * trees)
    return sparse.csr_array(cells, (rows, n_leaves))


class LeafQuantiles(Band, kind="leaf_quantiles"):
    """Quantiles of the training labels in the model's own leaves: a quantile regression forest.

    The saved model holds those labels.

    Parameters
    ----------
    coverage : float, default=0.9
        The probability between the two quantiles.

    Examples
    --------
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> X, train = h[:, None], (h[1000:, None], y[1000:])
    >>> forest = RandomForestRegressor(20, min_samples_leaf=10).fit(*train)
    >>> predictor = mc.ConformalRegressor(forest, mc.LeafQuantiles())
    >>> predictor.calibrate(X[:1000], y[:1000], train).predict_interval(X[:5]).shape
    (5, 2)
    """

    needs_labels, works_out_of_bag = True, False

    def __init__(self, coverage: float = 0.9) -> None:
        self.coverage = coverage

    def summaries(self) -> Sequence[Summary]:
        return (self.table_.summary(self.levels),) if hasattr(self, "table_") else ()

    def disclosures(self) -> list[str]:
        return [f"the labels of {count(len(self.table_.labels_), 'training row')}"]

    def learn(self, training: Training) -> None:
        self.table_ = LeafTable().fit(Batch(training.batch.table, training.batch.model), training.y)

    def measure(self, batch: Batch) -> Array:
        return batch.read(self.summaries()[0])
