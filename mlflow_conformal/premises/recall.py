"""Whether a model recalls single rows, labels included, more often than duplicates explain."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from mlflow_conformal.core.types import Array, Estimator, TableLike
from mlflow_conformal.inputs.fingerprints import fingerprints
from mlflow_conformal.inputs.sources import as_one_column
from mlflow_conformal.inputs.table import Schema, Table, take
from mlflow_conformal.premises.leaves import Leaves, read_forest, trees_of
from mlflow_conformal.premises.sign import LEVEL, UNCHECKED, Sign

_MARGIN = 0.15
_ROWS = 400
_BAG_CELLS = 20_000_000
_BAG_ROWS = 150


def _verdict(hits: Array, misses: Array, chance: float, reason: str) -> Sign:
    """A binomial test of the rows that are recalled against those that certainly are not."""
    n_hits, trials = int(hits.sum()), int((hits | misses).sum())
    chance = _MARGIN + (1 - _MARGIN) * chance
    if n_hits and special.bdtrc(n_hits - 1, trials, chance) < LEVEL / 10:
        return Sign(True, True, reason)
    return Sign(chance**trials < LEVEL / 10, False, "")


def _by_chance(counts: Array) -> float:
    """A fresh row joins a lone training row as often as one has a single twin (Good–Turing)."""
    alone, paired = int((counts == 1).sum()), 2 * int((counts == 2).sum())
    return (paired + 1) / (alone + paired + 1)


def stored_rows(model: Estimator, X: TableLike, y: Array) -> Sign:
    """Look the rows up among those that a neighbours model stores."""

    def hashed(rows: Any, labels: Array) -> Array:
        rows = sparse.csr_array(rows) if sparse.issparse(rows) else np.asarray(rows, float)
        return fingerprints(Table(rows, Schema.of(rows)), labels.reshape(len(labels), -1)[:, 0])

    counts = pd.Series(hashed(model._fit_X, model._y)).value_counts()
    prints = pd.Index(hashed(X, y))
    copies = counts.reindex(prints, fill_value=0).to_numpy()
    hits = (copies == 1) & ~prints.duplicated()
    reason = f"{(copies > 0).mean():.0%} of them are among the neighbours that it stores"
    return _verdict(hits, copies == 0, _by_chance(counts.to_numpy()), reason)


def recalled_rows(model: Estimator, X: TableLike, y: Array) -> Iterator[Sign]:
    """Ask which trees of a scikit-learn tree or forest can have been grown on each row.

    ``y`` has a column for each target. All count, since a rare label alone fits most fresh rows.
    """
    trees = [member.tree_ for member in trees_of(model)]
    leaves, y = read_forest(model, take(X, slice(_ROWS))), y[:_ROWS]
    reached = leaves.reached
    classifies = hasattr(model, "classes_")
    sizes = np.array([own[at] for own, at in zip(leaves.sizes, reached, strict=True)])
    rounding = np.array([_rounding(target) for target in y.T])
    barred = np.array(
        [_barred(t, at, y, classifies, rounding) for t, at in zip(trees, reached, strict=True)]
    )
    alone, y = (sizes == 1) & ~barred, as_one_column(y) if y.shape[1] > 1 else y[:, 0]
    chance = _by_chance(leaves.sizes[0])
    reason = "its trees return their exact labels more often than duplicates would explain"
    once = ~pd.DataFrame({"leaf": reached[0], "y": y}).duplicated().to_numpy()
    yield _verdict(alone[0] & once, barred[0], chance, reason)
    if len(trees) < 10:
        return
    # Many trees rarely agree on a class by luck, whereas ties in numbers point to duplicates.
    chance = chance**2 if classifies else min(1.5 * chance, 1)
    if getattr(model, "bootstrap", False):
        hits, misses, chance = *_in_bags(model, barred), max(chance, 0.2)
        reason = "its trees single them out just as they do the rows that they were grown on"
    else:
        told = (sizes == 1).mean(axis=0) >= 0.1
        hits, misses = told & ~barred.any(axis=0), told & barred.any(axis=0)
    found = _verdict(hits, misses, chance, reason)
    twins = found.seen and (
        _have_twins(leaves, y, hits | misses, 0.8)
        or _have_twins(leaves, y, sizes.min(axis=0) <= 3, 0.99)
    )
    yield UNCHECKED if twins else found


def _rounding(y: Array) -> float:
    """How far a file may have rounded these targets, if that is little beside their spread."""
    unit = next((10.0**-digits for digits in range(12) if (y.round(digits) == y).all()), 0.0)
    return unit / 2 if unit < 2e-3 * y.std() else 0.0


def _barred(tree: Estimator, leaves: Array, y: Array, classifies: bool, rounding: Array) -> Array:
    """The rows with a label that cannot be among those of their leaf."""
    if classifies:
        shares = tree.value[leaves[:, None], np.arange(y.shape[1]), y]
        return np.asarray(((shares == 0) | (y < 0)).any(axis=1))
    # No value is further from the mean than this (Samuelson's inequality).
    variance = np.abs(tree.impurity[leaves]) * tree.n_outputs  # The impurity is the targets' mean.
    radius = np.sqrt(variance * (tree.weighted_n_node_samples[leaves] - 1))
    radius[tree.n_node_samples[leaves] == 1] = 0
    reach = (radius[:, None] + rounding) * (1 + 1e-6) + 1e-12 * np.abs(y)
    return np.asarray((np.abs(y - tree.value[leaves, :, 0]) > reach).any(axis=1))


def _in_bags(model: Estimator, barred: Array) -> tuple[Array, Array]:
    """Rows barred only from trees that left out one training row, and rows that match none."""
    n_trees = min(len(barred), max(_BAG_CELLS // model._n_samples, 1))
    first = copy.copy(model)  # The bags are drawn anew when asked for, so ask for few.
    first.estimators_ = model.estimators_[:n_trees]
    first._seeds = getattr(model, "_seeds", [])[:n_trees]
    drawn = np.zeros((n_trees, model._n_samples), np.float32)
    for tree, bag in enumerate(first.estimators_samples_):
        drawn[tree, bag] = 1
    left_out, times = 1 - drawn.mean(), barred[:n_trees].sum(axis=0)
    enough = np.log(20 * model._n_samples) / -np.log(left_out)  # Then matches are rarely luck.
    told = np.flatnonzero(times >= enough)[: min(_BAG_ROWS, _BAG_CELLS // model._n_samples)]
    fits = barred[:n_trees, told].T.astype(np.float32) @ drawn == 0
    matches = np.full(len(times), -1)
    matches[told] = fits.sum(axis=1)
    hits = matches == 1
    hits[told] &= ~pd.Index(fits.argmax(axis=1)).duplicated()
    # Every tree left a fresh row out, so it is barred more often than a seen row like it.
    return hits, (matches == 0) & (times >= min(enough / left_out, 0.9 * n_trees))


def _have_twins(leaves: Leaves, y: Array, among: Array, share_of_trees: float) -> bool:
    """Whether near copies within these rows show that fresh ones would have some in training."""
    rows, reached = np.flatnonzero(among)[:_BAG_ROWS], leaves.reached[:32]
    together = (reached[:, rows, None] == reached[:, None]).mean(axis=0) > share_of_trees
    twinned = (together & (y[rows, None] == y)).sum(axis=1) > 1
    return bool(twinned.mean() > 0.2 * min(leaves.fraction, 1))
