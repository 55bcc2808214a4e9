"""Resamples, as a scikit-learn splitter."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_count, generator
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, PerRow, TableLike


@dataclass(eq=False, repr=False)
class Bootstrap(Part, kind="bootstrap"):
    """Resamples drawn with replacement, as a value for ``cv``.

    Parameters
    ----------
    n_resamples : int, default=30
        The number of members.
    block_size : int, default=1
        Draw blocks of this many consecutive rows, for a time series.
    plus : bool, default=True
        True gives jackknife+-after-bootstrap (Kim, Xu and Barber 2020). False centres answers on
        the members' mean, as EnbPI does (Xu and Xie 2021); such a predictor can feed a `Stream`.
    random_state : int, default=0
        The seed of the draws.

    Examples
    --------
    >>> [len(drawn) for drawn, missed in Bootstrap(3).split(np.zeros((10, 1)))]
    [10, 10, 10]
    """

    n_resamples: int = 30
    block_size: int = 1
    plus: bool = True
    random_state: int = 0

    def get_n_splits(self, X: TableLike = None, y: PerRow = None, groups: PerRow = None) -> int:
        """Count the resamples.

        Parameters
        ----------
        X, y, groups
            Ignored.

        Returns
        -------
        int
            ``n_resamples``.
        """
        return as_count(self.n_resamples, "n_resamples", least=2)

    def split(
        self, X: TableLike, y: PerRow = None, groups: PerRow = None
    ) -> Iterator[tuple[Array, Array]]:
        """Draw the resamples.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.
        y : array-like of shape (n,), optional
            Ignored.
        groups : array-like of shape (n,), optional
            Groups of rows that are drawn whole.

        Returns
        -------
        iterator of (ndarray, ndarray)
            The positions of the rows in each resample, and of those that it missed.
        """
        rows = np.arange(np.shape(X)[0])
        rng = generator(self.random_state, "bootstrap")
        blocks = rows // as_count(self.block_size, "block_size")
        if groups is not None:
            blocks = Categories.of(np.asarray(groups)).codes
        n_blocks = blocks.max() + 1
        for _ in range(self.get_n_splits()):
            copies = np.bincount(rng.integers(n_blocks, size=n_blocks), minlength=n_blocks)[blocks]
            yield np.repeat(rows, copies), rows[copies == 0]
