"""Looks at conditional coverage: where a predictor that is valid overall still falls short."""

import numpy as np
from numpy.typing import ArrayLike

from mlflow_conformal.core.checks import as_count, as_finite_vector, as_level, generator
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.threads import across_cores
from mlflow_conformal.core.types import Array, Seed, TableLike
from mlflow_conformal.inputs.table import as_data, take
from mlflow_conformal.models.encoding import Encoder

_STRATA = 5
_SEARCH_ROWS = 5_000
_STEPS = 100


def size_stratified_coverage(covered: Array, sizes: Array, n_strata: int = _STRATA) -> float:
    """The lowest coverage among equally full strata of set size or width (Angelopoulos 2021).

    Empty sets never cover, so they join the smallest sets that could.
    """
    ordered = np.sort(sizes)
    if ordered[-1] <= ordered[0] * (1 + 1e-9):
        return float(covered.mean())
    edges = np.unique(ordered[np.arange(1, n_strata) * len(sizes) // n_strata])
    # Widths that differ only by rounding share a stratum.
    strata = np.searchsorted(edges[edges > 0] * (1 + 1e-9), sizes)
    rows, hits = np.bincount(strata), np.bincount(strata, covered)
    return float((hits[rows > 0] / rows[rows > 0]).min())


def worst_slab_coverage(
    X: TableLike,
    covered: ArrayLike,
    share: float = 0.1,
    n_directions: int = 500,
    random_state: Seed = 0,
) -> float:
    """Coverage in the worst slab ``a ≤ v·x ≤ b`` that holds ``share`` of the rows.

    The slab is sought on one half of the rows and measured on the other, so the search does not
    bias the result (Cauchois, Gupta and Duchi 2021; Romano, Sesia and Candès 2020).

    Parameters
    ----------
    X : table of shape (n, n_features)
        At least 200 rows.
    covered : array-like of bool, of shape (n,)
        Whether each row's answer held its target.
    share : float, default=0.1
        The least share of the rows in a slab.
    n_directions : int, default=500
        The random directions ``v`` to try.
    random_state : int or Generator, default=0
        Their seed.

    Returns
    -------
    float
        NaN if no row of the second half falls in the slab.

    Examples
    --------
    >>> x = np.linspace(0, 1, 2000)[:, None]
    >>> mc.worst_slab_coverage(x, x[:, 0] < 0.8)
    0.0
    """
    data, rng = as_data(X), generator(random_state, "slabs")
    hits = as_finite_vector(covered, "covered", data.shape[0])
    least = int(np.ceil(float(as_level(share, "share")) * _STEPS))
    if len(hits) < 2 * _STEPS:
        raise ConformalError(f"Worst-slab coverage needs at least {2 * _STEPS} rows.")
    search, check = np.split(rng.permutation(len(hits)), [min(len(hits) // 2, _SEARCH_ROWS)])
    encoder = Encoder().fit(take(data, search))
    points = encoder.transform(take(data, search))
    directions = rng.normal(size=(as_count(n_directions, "n_directions"), points.shape[1]))
    directions = (directions / np.maximum(points.std(axis=0), 1e-6)).astype(np.float32)
    cuts = np.arange(_STEPS + 1) * len(search) // _STEPS
    starts, stops = np.triu_indices(_STEPS + 1, least)

    def worst(piece: slice) -> Array:
        order = np.argsort(directions[piece] @ points.T, axis=1)
        sums = np.pad(hits[search][order].cumsum(axis=1), ((0, 0), (1, 0)))[:, cuts]
        rates = (sums[:, stops] - sums[:, starts]) / (cuts[stops] - cuts[starts])
        return np.stack([rates.min(axis=1), rates.argmin(axis=1)], axis=1)

    found = np.concatenate(across_cores(worst, len(directions), 50, PIECE_CELLS // _SEARCH_ROWS))
    best = found[:, 0].argmin()
    slab, places = int(found[best, 1]), np.sort(points @ directions[best])
    along = encoder.transform(take(data, check)) @ directions[best]
    inside = (places[cuts[starts[slab]]] <= along) & (along <= places[cuts[stops[slab]] - 1])
    return float(hits[check][inside].mean()) if inside.any() else float("nan")
