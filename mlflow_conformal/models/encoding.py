"""Any features as a dense matrix, for the learners that this package fits itself."""

import zlib
from contextlib import suppress
from typing import Self

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_floats
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, TableLike
from mlflow_conformal.inputs.tensors import element_type, stacked

_LEVELS = 16
_SPARSE_COLUMNS = 2048
_FAR = 1e6


class Encoder(Part, kind="encoder"):
    """Numbers and dates scaled by their range, gaps at the mean, common text values one-hot.

    Of a sparse matrix it keeps the most used columns. Text is known by a hash modulo ``modulus``,
    short enough that it names no value.
    """

    def __init__(self, modulus: int = 2**14) -> None:
        self.modulus = modulus

    def fit(self, features: TableLike) -> Self:
        """Learn ranges and common values."""
        self.kept_: Array | None = None
        self.levels_: dict[int, list[int]] = {}
        if sparse.issparse(features):
            used = np.bincount(features.tocsr().indices, minlength=features.shape[1])
            self.kept_ = np.sort(np.argsort(-used, kind="stable")[:_SPARSE_COLUMNS])
        elif (frame := _as_frame(features)) is not None:
            for place, (_, column) in enumerate(frame.infer_objects().items()):
                plain = types.is_numeric_dtype(column) or types.is_datetime64_any_dtype(column)
                if plain or element_type(column):
                    continue
                self.levels_[place] = []
                with suppress(ConformalError):  # Cells such as lists have no levels to learn from.
                    found = Categories.of(column.to_numpy(dtype=object))
                    common = np.argsort(-found.sizes(), kind="stable")[:_LEVELS]
                    repeated = common[found.sizes()[common] >= _fewest_rows(len(column))]
                    self.levels_[place] = self._hashes(found)[repeated].tolist()
        numbers = np.asarray(self._numbers(features), np.float64)
        known = np.isfinite(numbers)
        self.center_ = numbers.sum(axis=0, where=known) / np.maximum(known.sum(axis=0), 1)
        span = numbers.max(0, where=known, initial=-np.inf) - numbers.min(
            0, where=known, initial=np.inf
        )
        self.factor_ = (1 / np.where(span > 0, span, 1)).astype(np.float32)
        return self

    @property
    def only_free_text(self) -> bool:
        """Whether no column has anything that rows could share."""
        return len(self.center_) == 0

    def _hashes(self, found: Categories) -> Array:
        return np.array([text_hash(name) % self.modulus for name in found.names], np.int64)

    def transform(self, features: TableLike) -> Array:
        """A finite, C-ordered float32 matrix."""
        if np.shape(features)[0] == 0:  # No cell shows how wide a column of arrays is.
            return np.empty((0, len(self.center_)), np.float32)
        numbers = self._numbers(features)
        matrix = np.empty(numbers.shape, np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            np.subtract(numbers, self.center_, out=matrix, casting="unsafe")
            matrix *= self.factor_
        if not -_FAR <= matrix.min(initial=0) <= matrix.max(initial=0) <= _FAR:
            matrix = np.clip(np.nan_to_num(matrix), -_FAR, _FAR)
        return matrix

    def _numbers(self, features: TableLike) -> Array:
        if sparse.issparse(features):
            return np.asarray(features.tocsr()[:, self.kept_].toarray())
        frame = _as_frame(features)
        if frame is None:
            return np.reshape(features, (len(features), int(np.prod(np.shape(features)[1:]))))
        blocks = []
        for place, (name, column) in enumerate(frame.items()):
            if self.levels_.get(place) == []:
                blocks.append(np.zeros((len(frame), 0), bool))
            elif place in self.levels_:
                found = Categories.of(column.to_numpy(dtype=object))
                blocks.append(self._hashes(found)[found.codes, None] == self.levels_[place])
            elif types.is_datetime64_any_dtype(column):
                start = pd.Timestamp(0, tz=column.dt.tz)
                blocks.append((column - start).dt.total_seconds().to_numpy())
            elif element_type(column):
                blocks.append(
                    stacked(column.to_numpy(), f"Column {name!r}").reshape(len(frame), -1)
                )
            else:
                blocks.append(as_floats(column, f"Column {name!r}"))
        return np.column_stack(blocks)


def text_hash(text: str) -> int:
    """A 32-bit hash that is the same on every machine."""
    return zlib.crc32(text.encode(errors="surrogatepass"))


def _fewest_rows(rows: int) -> int:
    """A value in fewer rows says nothing about new ones."""
    return max(2, rows // 200)


def _as_frame(features: TableLike) -> pd.DataFrame | None:
    """A frame, unless the features are a numeric array."""
    if isinstance(features, pd.DataFrame):
        return features
    array = np.asarray(features)
    return None if array.dtype.kind in "fiub" else pd.DataFrame(array)
