"""Gradient boosting (Friedman 2001) of trees whose leaves hold a vector, averaged over folds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array
from mlflow_conformal.models.votes import Votes

_EDGES, _TRIES, _BAG = 255, 16, 0.7
# Few rows get more folds, so that each fit misses fewer of them.
_ROWS_BY_FOLDS = 10_000


class Loss(NamedTuple):
    """Functions of outputs of shape ``(n, width)``: each row's loss, and a step that lowers it."""

    of: Callable[[Array], Array]
    step: Callable[[Array], Array]


class Growth(NamedTuple):
    """The trees' depth and least rows a leaf, the learning rate, and the most rounds."""

    depth: int
    least: int
    rate: float
    rounds: int
    patience: int = 20


@dataclass(eq=False, repr=False)
class Boosted(Part, kind="boosted"):
    """Trees in the layout of the forest walker. Their mean vote is what they add to a start."""

    nodes: Array
    values: Array
    roots: Array

    @classmethod
    def fit(
        cls, X: Array, start: Array, loss: Loss, growth: Growth, seed: int
    ) -> tuple[Self, Array]:
        """Boost without each fold in turn, for as long as that helps on the folds left out.

        Also gives each row's output from the trees that never saw it. The seed fixes the folds.
        """
        from mlflow_conformal.learners.kernels import grow

        rng, everyone = np.random.default_rng(seed), np.arange(len(X))
        n_folds = int(np.clip(_ROWS_BY_FOLDS // len(X), 3, 8))
        folds, (edges, bins) = rng.permutation(len(X)) % n_folds, _binned(X)
        tries = min(-(-X.shape[1] // 2), max(_TRIES, int(np.sqrt(X.shape[1]))))
        outputs, trees = np.array([start] * n_folds), []
        best, lowest, kept = start, loss.of(start).sum(), 0
        for done in range(1, growth.rounds + 1):
            for fold, output in enumerate(outputs):
                bag = (folds != fold) & (rng.random(len(X)) < _BAG)
                rows = np.append(everyone[bag], everyone[~bag])
                mass = bag.astype(float)
                pulls = loss.step(output) * mass[:, None]
                nodes = np.zeros((2**growth.depth, 4), np.int32)
                leaves = np.empty_like(rows)
                settings = growth.depth, growth.least, tries, int(rng.integers(2**30))
                n = grow(bins, pulls, mass, rows, *settings, nodes, leaves)
                sums = np.column_stack([np.bincount(leaves, one) for one in pulls.T])
                values = growth.rate * sums / (np.bincount(leaves, mass)[:, None] + growth.least)
                output += values.take(leaves, axis=0)
                trees.append((nodes[:n], values))
            held_out = outputs[folds, everyone]
            if (cost := loss.of(held_out).sum()) < lowest:
                best, lowest, kept = held_out, cost, done
            elif done - kept >= growth.patience:
                break
        nothing = [(nodes[:0], np.zeros((1, start.shape[1])))]
        return cls._packed(trees[: kept * n_folds] or nothing, edges, kept), best

    @classmethod
    def _packed(cls, trees: list[tuple[Array, Array]], edges: Array, rounds: int) -> Self:
        nodes, values = (np.concatenate(parts) for parts in zip(*trees, strict=True))
        sizes = np.array([len(splits) for splits, _ in trees])
        splits_before = sizes.cumsum() - sizes
        leaves_before = splits_before + np.arange(len(trees))
        ahead, behind = (np.repeat(one, sizes)[:, None] for one in (splits_before, leaves_before))
        nodes[:, 0] = edges[nodes[:, 1], nodes[:, 0]].view(np.int32)
        nodes[:, 2:] += np.where(nodes[:, 2:] < 0, -behind, ahead)
        roots = np.where(sizes > 0, splits_before, ~leaves_before).astype(np.int32)
        return cls(nodes, values * rounds, roots)

    def predict(self, X: Array) -> Array:
        """What the trees add, of shape ``(n, width)``."""
        from mlflow_conformal.models.kernels import walk

        leaves = np.empty((len(self.roots), len(X)), np.int32)
        words = self.nodes.ravel()
        with np.errstate(over="ignore"):
            cells = np.array(X, np.float32, order="C")
        walk(words, words.view(np.float32), self.roots, cells, 0, leaves)
        return Votes(self.values, leaves).mean


def _binned(X: Array) -> tuple[Array, Array]:
    """Each feature's edges, which lie between its values, and the bin of each value."""
    columns = np.array(X.T, np.float32, order="C")
    ordered = np.sort(columns)
    places = np.arange(1, _EDGES + 1) * (len(X) - 1) // (_EDGES + 1)
    edges = ordered[:, places] / 2 + ordered[:, places + 1] / 2
    bins = [np.searchsorted(*pair) for pair in zip(edges, columns, strict=True)]
    return edges, np.array(bins, np.uint8)
