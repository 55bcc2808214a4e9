"""scikit-learn's common transformers as array operations."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from sklearn.utils import _safe_indexing

from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.models.fast.cells import UNSEEN_TEXT, Feature, Lookup, Step, require
from mlflow_conformal.models.libraries import plain_name

# A step, and the features that it gives. Those of a sparse matrix are None.
Compiled: TypeAlias = tuple[Step, list[Feature] | None]
_FUNCTIONS = (np.log, np.log1p, np.log2, np.log10, np.sqrt)


class Slots(NamedTuple):
    """A sparse matrix with as many entries in each row, of which those that are 0 are absent."""

    values: Array
    columns: Array
    width: int

    @classmethod
    def joined(cls, blocks: Sequence["Array | Slots"]) -> "Slots":
        """Dense and sparse blocks side by side."""
        values, columns, width = [], [], 0
        for block in blocks:
            if not isinstance(block, Slots):
                places = np.arange(block.shape[1], dtype=np.int32)
                block = cls(block, np.broadcast_to(places, block.shape), len(places))
            values.append(block.values)
            columns.append(block.columns + width)
            width += block.width
        return cls(np.hstack(values), np.hstack(columns), width)

    def dense(self) -> Array:
        """As an array."""
        X = np.zeros((len(self.values), self.width))
        rows, slots = self.values.nonzero()
        X[rows, self.columns[rows, slots]] = self.values[rows, slots]
        return X

    def compressed(self, container: Callable[..., Any]) -> Any:
        """As one of SciPy's CSR types."""
        values = np.ascontiguousarray(self.values, np.float64)
        present, ends = values != 0, np.zeros(len(values) + 1, np.int32)
        present.sum(axis=1).cumsum(out=ends[1:])
        parts = values[present], np.ascontiguousarray(self.columns)[present], ends
        return container(parts, shape=(len(values), self.width))


def compile_step(transformer: Estimator, features: list[Feature] | None) -> Compiled:
    """The array form of a fitted transformer that reads these features."""
    if transformer is None or (isinstance(transformer, str) and transformer == "passthrough"):
        return _unchanged, features
    compiler = _COMPILERS.get(plain_name(transformer, "sklearn"))
    require(compiler and features)
    assert compiler and features
    require(getattr(transformer, "n_features_in_", len(features)) == len(features))
    return compiler(transformer, features)


def chained(steps: Sequence[Step]) -> Step:
    """One step after another."""

    def run(X: Array, declined: Array) -> Any:
        for step in steps:
            X = step(X, declined)
        return X

    return run


def _unchanged(X: Array, declined: Array) -> Array:
    return X


def _pipeline(pipeline: Estimator, inputs: list[Feature]) -> Compiled:
    steps: list[Step] = []
    features: list[Feature] | None = inputs
    for _, transformer in pipeline.steps:
        step, features = compile_step(transformer, features)
        steps.append(step)
    return chained(steps), features


def _by_columns(transformer: Estimator, features: list[Feature]) -> Compiled:
    require(not transformer.transformer_weights)
    names = getattr(transformer, "feature_names_in_", None)
    positions = pd.DataFrame([range(len(features))], columns=names)
    branches, outputs = [], []
    for name, inner, columns in transformer.transformers_:
        span = transformer.output_indices_[name]
        if isinstance(inner, str) and inner == "drop":
            continue
        chosen = np.asarray(_safe_indexing(positions, columns, axis=1))
        require(chosen.ndim == 2)
        if chosen.size:
            step, given = compile_step(inner, [features[place] for place in chosen[0]])
            branches.append((step, chosen[0]))
            outputs += given or [Feature() for _ in range(span.stop - span.start)]
    is_sparse = transformer.sparse_output_
    require(branches and (not is_sparse or all(one.numeric for one in outputs)))

    def run(X: Array, declined: Array) -> Array | Slots:
        blocks = [step(X[:, places], declined) for step, places in branches]
        if is_sparse:
            return Slots.joined(blocks)
        return np.hstack([one.dense() if isinstance(one, Slots) else one for one in blocks])

    return run, None if is_sparse else outputs


def _require_doubles(features: Sequence[Feature]) -> None:
    """scikit-learn would calculate with a block of float32 in that precision."""
    dtypes = {one.dtype if one.numeric else "object" for one in features}
    require(np.result_type(*dtypes) != np.float32)


def _filler(feature: Feature, value: Any) -> Any:
    """NaN for a word among numbers, which leaves those rows to the imputer."""
    if feature.numeric:
        return np.nan if isinstance(value, str) else value
    return feature.key(value)


def _imputer(imputer: Estimator, features: list[Feature]) -> Compiled:
    require(isinstance(imputer.missing_values, float) and np.isnan(imputer.missing_values))
    _require_doubles(features)
    require(not pd.isna(imputer.statistics_).any())  # It would drop that column, with a warning.
    fill = np.array(list(map(_filler, features, imputer.statistics_.tolist())), np.float64)
    marked = imputer.indicator_.features_.tolist() if imputer.add_indicator else []

    def run(X: Array, declined: Array) -> Array:
        gaps = np.isnan(X)
        filled = np.where(gaps, fill, X)
        declined |= ~np.isfinite(filled).all(axis=1)
        return np.hstack([filled, gaps[:, marked]]) if marked else filled

    return run, features + [Feature() for _ in marked]


def _arithmetic(features: list[Feature], *operations: tuple[Any, ...] | None) -> Compiled:
    """Each operation is a ufunc and its further arguments."""
    require(all(one.numeric for one in features))
    _require_doubles(features)
    kept = [deepcopy(operation) for operation in operations if operation]

    def run(X: Array, declined: Array) -> Array:
        declined |= np.isinf(X).any(axis=1)
        for function, *arguments in kept:
            X = function(X, *arguments)
        return X

    return run, [Feature() for _ in features]


def _standard(scaler: Estimator, features: list[Feature]) -> Compiled:
    return _arithmetic(
        features,
        scaler.with_mean and (np.subtract, scaler.mean_),
        scaler.with_std and (np.divide, scaler.scale_),
    )


def _robust(scaler: Estimator, features: list[Feature]) -> Compiled:
    return _arithmetic(
        features,
        scaler.with_centering and (np.subtract, scaler.center_),
        scaler.with_scaling and (np.divide, scaler.scale_),
    )


def _min_max(scaler: Estimator, features: list[Feature]) -> Compiled:
    clip = scaler.clip and (np.clip, *scaler.feature_range)
    return _arithmetic(features, (np.multiply, scaler.scale_), (np.add, scaler.min_), clip)


def _max_abs(scaler: Estimator, features: list[Feature]) -> Compiled:
    clip = (np.clip, -1, 1) if getattr(scaler, "clip", False) else None
    return _arithmetic(features, (np.divide, scaler.scale_), clip)


def _function(transformer: Estimator, features: list[Feature]) -> Compiled:
    require(not transformer.validate and not transformer.kw_args)
    if transformer.func is None:
        return _unchanged, features
    require(any(transformer.func is function for function in _FUNCTIONS))
    # Of narrower types NumPy gives narrower floats.
    require(all(one.dtype in ("float64", "int64", "int32") for one in features))
    return _arithmetic(features, (transformer.func,))


def _asked(encoder: Estimator, features: list[Feature], strict: bool) -> tuple[Step, Lookup, Any]:
    """The encoder's own output for each level, so that none of its rules is written again here.

    Row ``i`` of that output is for each column's entry ``i`` in the lookup. A ``strict`` encoder
    raises or warns at an unseen level, so it gets the rows that have one.
    """
    levels = [own.tolist() for own in encoder.categories_]
    lookup = Lookup(features, levels)
    cells = np.empty((lookup.sizes.max(), len(levels)), object)
    for place, (own, feature) in enumerate(zip(levels, features, strict=True)):
        unseen = -np.pi if feature.numeric else UNSEEN_TEXT
        require(unseen not in feature.keys)
        cells[:, place] = own[0] if strict else unseen
        cells[: len(own), place] = own

    def entries(X: Array, declined: Array) -> Array:
        found = lookup(X, declined)
        if strict:
            declined |= (found == lookup.others).any(axis=1)
        return found

    return entries, lookup, encoder.set_output(transform="default").transform(cells)


def _numbering(encoder: Estimator, features: list[Feature]) -> Compiled:
    """An encoder that gives each level a number, or one for each class."""
    strict = getattr(encoder, "handle_unknown", None) == "error"
    entries, lookup, output = _asked(deepcopy(encoder), features, strict)
    by_column = output.reshape(len(output), len(features), -1).astype(np.float64)
    table = np.concatenate([by_column[:size, place] for place, size in enumerate(lookup.sizes)])

    def run(X: Array, declined: Array) -> Any:
        return table.take(entries(X, declined), axis=0).reshape(len(X), -1)

    return run, [Feature(output.dtype.name) for _ in range(output.shape[1])]


def _one_hot(encoder: Estimator, features: list[Feature]) -> Compiled:
    strict = encoder.handle_unknown in ("error", "warn") or encoder.drop is not None
    is_sparse, nothing = encoder.sparse_output, [None] * len(features)
    entries, lookup, output = _asked(
        deepcopy(encoder).set_params(sparse_output=True), features, strict
    )
    rare = getattr(encoder, "infrequent_categories_", nothing)
    dropped = nothing if encoder.drop_idx_ is None else encoder.drop_idx_
    widths = lookup.sizes - 1 - [0 if levels is None else len(levels) - 1 for levels in rare]
    ends = (widths - [level is not None for level in dropped]).cumsum()
    ones = output.tocoo()
    width = output.shape[1]
    require(ends[-1] == width)
    owners = ends.searchsorted(ones.col, "right")
    real = ones.row < lookup.sizes[owners]
    table = np.full(lookup.sizes.sum(), -1, np.int32)
    table[(lookup.starts[owners] + ones.row)[real]] = ones.col[real]

    def run(X: Array, declined: Array) -> Array | Slots:
        columns = table[entries(X, declined)]
        slots = Slots(columns >= 0, columns, width)
        return slots if is_sparse else slots.dense()

    return run, None if is_sparse else [Feature(output.dtype.name) for _ in range(width)]


_COMPILERS: dict[str | None, Callable[[Estimator, list[Feature]], Compiled]] = {
    "Pipeline": _pipeline,
    "ColumnTransformer": _by_columns,
    "SimpleImputer": _imputer,
    "StandardScaler": _standard,
    "RobustScaler": _robust,
    "MinMaxScaler": _min_max,
    "MaxAbsScaler": _max_abs,
    "FunctionTransformer": _function,
    "OrdinalEncoder": _numbering,
    "TargetEncoder": _numbering,
    "OneHotEncoder": _one_hot,
}
