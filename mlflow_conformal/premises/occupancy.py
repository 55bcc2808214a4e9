"""Whether rows fill a model's leaves too much like its training rows to be fresh.

Let f be the number of rows over the number of training rows. Against the stored counts, χ²/df is
1 − f for training rows, 1 + f for fresh rows of the same population, and more for any other.
"""

import numpy as np
from scipy import special

from mlflow_conformal.core.types import Array
from mlflow_conformal.premises.leaves import LEAVES, Leaves
from mlflow_conformal.premises.sign import LEVEL, UNCHECKED, Sign

_GROUPS = 200
_COLUMNS = 100
_LEAST_SIZE = 3  # Smaller leaves are drawn around their rows, which bends the law of their counts.
_MARGIN = 0.9


def occupancy(leaves: Leaves) -> Sign:
    """Compare the rows in each leaf with the training rows that it held."""
    if leaves.weighted:
        return UNCHECKED
    n_rows, fraction = leaves.reached.shape[1], min(leaves.fraction, 1)
    excess, shares = _excess(leaves)
    fresh = 1 + _MARGIN * fraction
    # Large leaves recur from tree to tree, so small ones carry the independent evidence.
    ratio, df = _dispersion(excess / np.sqrt(shares * (shares * n_rows + 5)))
    if_seen = _chance((1 - fraction) / fresh, df)
    if not (_chance(ratio / fresh, df) < LEVEL and if_seen < 0.003):
        return Sign(if_seen < LEVEL / 100, False, "")
    too_even = fraction < 0.9 and any(
        _chance(found / (1 - fraction), worth) < 0.01
        for found, worth in [(ratio, df), _dispersion(excess)]
    )
    # Fresh rows that come one from each patient, or one each hour, are even by design.
    if too_even or (ratio > 0.02 and _has_even_column(leaves)):
        return UNCHECKED
    return Sign(True, True, "they fill its trees' leaves just as its training rows did")


def _has_even_column(leaves: Leaves) -> bool:
    """Whether some column's values come more evenly than in any subsample."""
    least = max(1 - leaves.fraction, 0.1)
    for column in range(min(leaves.X.shape[1], _COLUMNS)):
        counts = np.unique(leaves.column(column), return_counts=True)[1]
        ratio = (counts.var(ddof=1) + 0.1) / counts.mean()
        if (
            len(counts) >= 5
            and counts.mean() > 1.5
            and _chance(ratio / least, len(counts) - 1) < LEVEL
        ):
            return True
    return False


def _excess(leaves: Leaves) -> tuple[Array, Array]:
    """Counts less their expectations, of shape (groups of rows, leaves), and the leaves' shares."""
    n_groups, n_rows = min(_GROUPS, leaves.reached.shape[1]), leaves.reached.shape[1]
    group = np.arange(n_rows) % n_groups
    counts, shares, room = [], [], LEAVES
    for tree, sizes in enumerate(leaves.sizes):
        hessians = None if leaves.hessians is None else leaves.hessians[tree]
        total = sizes.sum() if hessians is None else leaves.n_training
        kept = np.flatnonzero(sizes >= _LEAST_SIZE if hessians is None else sizes)[:room]
        column = np.full(len(sizes), len(kept))
        column[kept] = np.arange(len(kept))
        cells = column[leaves.reached[tree]] * n_groups + group
        found = np.bincount(cells, hessians, (len(kept) + 1) * n_groups)
        counts.append(found.reshape(-1, n_groups)[:-1].astype(np.float32))
        shares.append(sizes[kept] / total)
        if not (room := room - len(kept)):
            break
    share = np.concatenate(shares, dtype=np.float32)
    return np.concatenate(counts).T - np.bincount(group).astype(np.float32)[:, None] * share, share


def _dispersion(excess: Array) -> tuple[float, float]:
    """χ²/df, and the degrees of freedom that overlapping leaves are worth (Satterthwaite)."""
    products = (excess @ excess.T).astype(float)
    own = products.diagonal()
    across = np.square(products).sum() - own @ own
    pairs = own.sum() ** 2 - own @ own
    # Where a few rows carry it all, counts are too lumpy for a narrow χ² law.
    most = (pairs / (own @ own)) ** 2 / 4
    return max(products.sum(), 0) / own.sum(), min(pairs / across, most)


def _chance(ratio: float, df: float) -> float:
    return float(special.chdtr(df, ratio * df))
