"""Hashes of rows, to notice rows that are used twice. Saved models depend on them."""

import hashlib
import zlib
from collections.abc import Callable
from numbers import Integral

import numpy as np
import pandas as pd
from scipy import sparse, special

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.core.types import Array, ColumnName, Seed, TableLike
from mlflow_conformal.inputs.table import Table

BY_CHANCE = 1e-6


def fingerprints(table: Table, y: Array | None = None) -> Array:
    """One 64-bit hash a row. It survives a change of dtype and a trip through a CSV file."""
    schema = table.schema
    if schema.columns is None:
        width = int(np.prod(schema.shape))
        blocks = [table.source if schema.shape == (width,) else table.source.reshape(-1, width)]
    else:
        numeric = [name for name in schema.names if name in schema.numeric]
        blocks = [table.numbers(numeric)] if numeric else []
        blocks += [_cells(table, n)[:, None] for n in schema.names if n not in schema.numeric]
    hashes = np.zeros(len(table), np.uint64)
    for block in blocks:
        hashes = _scramble(hashes + _hash_rows(block))
    return hashes if y is None else with_column(hashes, y)


def _cells(table: Table, name: ColumnName) -> Array:
    """A column. Arrays give way to a digest, since their text leaves out most of a large one."""
    cells = table.column(name)
    if not table.schema.types[name].element:
        return cells
    return np.array([hashlib.sha256(cell.tobytes()).hexdigest() for cell in cells], object)


def with_column(hashes: Array, values: Array) -> Array:
    """The fingerprints of rows that have one more column, or several."""
    return _scramble(hashes + _hash_rows(values[:, None] if values.ndim == 1 else values))


def runs_of(hashes: Array, length: int) -> Array:
    """A hash of each run of so many consecutive rows, which must be a power of two."""
    for step in 2 ** np.arange(length.bit_length() - 1):
        hashes = _scramble(_scramble(hashes[:-step]) + hashes[step:])
    return hashes


def seed_for(prints: Array, seed: int, purpose: str) -> np.random.SeedSequence:
    """A seed that repeats for the same rows and differs for others, on any machine."""
    total = seed + int(prints.sum(dtype=np.uint64))
    return np.random.SeedSequence([total, zlib.crc32(purpose.encode())])


def uniform_draws(seed: Seed, keys: Callable[[], Array], shape: tuple[int, int]) -> Array:
    """Uniform numbers of shape ``(draws, rows)``.

    Under a whole-number seed they follow from each row's key, so that a row gets the same ones in
    any batch, and rows that come one at a time get different ones.
    """
    rng = generator(seed, "draws")
    if not isinstance(seed, Integral):
        return rng.random(shape)
    salts = rng.integers(2**64, size=(shape[0], 1), dtype=np.uint64)
    return np.asarray((_scramble(keys() + salts) >> np.uint64(11)) * 2.0**-53)


def _scramble(words: Array) -> Array:
    """The SplitMix64 finaliser."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ (words >> np.uint64(31)))


def _hash_rows(block: TableLike) -> Array:
    rows, width = block.shape
    factors = _scramble(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    if sparse.issparse(block):
        words = sparse.csr_array((_words(block.data), block.indices, block.indptr), block.shape)
        return np.asarray(words @ factors)
    parts = pieces(rows, PIECE_CELLS // (8 * max(width, 1)))
    return np.concatenate([np.einsum("ij,j->i", _words(block[piece]), factors) for piece in parts])


def _words(values: Array) -> Array:
    if values.dtype.kind in "fiub":
        with np.errstate(over="ignore"):
            rounded = values.astype(np.float32) + np.float32(0)  # Adding zero turns −0 into 0.
        rounded[np.isnan(rounded)] = np.nan
        return rounded.view(np.uint32).astype(np.uint64)
    cells = values.ravel()
    try:
        found = Categories.of(cells)
    except ConformalError:  # Cells that are lists or arrays.
        found = Categories.of(np.array([str(cell) for cell in cells], object))
    hashed: Array = pd.util.hash_array(np.array(found.names, object), categorize=False)
    return hashed[found.codes].reshape(values.shape)


def nearly_distinct(prints: Array) -> bool:
    """Whether these rows show that their table has almost no duplicates."""
    return len(prints) >= 50 and len(pd.unique(prints)) >= 0.99 * len(prints)


def reused(old: Array, new: Array) -> Array:
    """Mark the new rows that are among the old, unless chance explains them.

    A table's ordinary duplicates fall within either sample as readily as across the two. Reused
    rows fall only across.
    """
    shared = np.asarray(pd.Index(new).isin(old[pd.Index(old).isin(new)]))  # Hashes only the new.
    if not shared.any():
        return shared
    # Duplicates grow with the rows. Far more of them than the old rows foretell are copies.
    foretold = (len(old) - len(pd.unique(old)) + 1) * (len(new) / len(old)) ** 2
    if nearly_distinct(old) and len(new) - len(once := pd.unique(new)) > 3 * foretold:
        new = once
    codes, distinct = pd.factorize(np.concatenate([old, new]))
    in_old = np.bincount(codes[: len(old)], minlength=len(distinct))
    in_new = np.bincount(codes[len(old) :], minlength=len(distinct))
    pairs = int((in_old + in_new == 2).sum())
    across = int(((in_old == 1) & (in_new == 1)).sum())
    chance = 2 * len(old) * len(new) / (len(codes) * (len(codes) - 1))
    too_many = across > 0 and special.bdtrc(across - 1, pairs, chance) < BY_CHANCE
    contained = across == min(len(old), len(new)) == pairs and across >= 3
    identical = len(distinct) >= 5 and np.array_equal(in_old, in_new)
    return shared if too_many or contained or identical else np.zeros_like(shared)
