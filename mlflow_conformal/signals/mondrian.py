"""Mondrian categorizers: each category gets the guarantee on its own (Vovk et al. 2005)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlflow_conformal.core import limits
from mlflow_conformal.core.categories import MISSING, OTHER, Categories
from mlflow_conformal.core.checks import as_count, as_floats, refuse_rows
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import changed, fresh
from mlflow_conformal.core.types import Array
from mlflow_conformal.models.base import Batch
from mlflow_conformal.signals.base import Column, Function, Prediction, Signal, is_function, name_of
from mlflow_conformal.signals.difficulty import as_signal

_NAME = str | int | np.integer


class Categorizer(Signal):
    """Turns the values of another signal into categories."""

    source_: Signal

    def attach(self, difficulty: Signal | None) -> None:
        """Create the source. It may be the predictor's own difficulty."""

    def source(self) -> Signal:
        return self.source_

    def transform(self, measured: Array) -> Categories:
        raise NotImplementedError


def _side_by_side(columns: Sequence[Array]) -> Array:
    """A structured array, in which each column keeps its type."""
    return np.asarray(np.rec.fromarrays(list(columns)))


def apart(measured: Array) -> list[Array]:
    """The columns of a measurement, which has several if categories are crossed."""
    return [measured[name] for name in measured.dtype.names or ()] or [measured]


def _distinct(measured: Array) -> Categories:
    parts = [Categories.of(column) for column in apart(measured)]
    return parts[0] if len(parts) == 1 else Categories.crossed(parts)


class Columns(Column, kind="columns"):
    """Several columns of the input, side by side."""

    def measure(self, batch: Batch) -> Array:
        return _side_by_side([batch.table.column(name) for name in self.named_columns()])


class Groups(Categorizer, kind="groups"):
    """One category for each value of a column, or of a function's result.

    Parameters
    ----------
    column : str, int, list or callable
        A column's name, its position in an array, or a function of the rows. A list of columns
        gives a category for each combination of their values.
    min_size : int, optional
        Pool values with fewer calibration rows, and unseen ones, into the category ``(other)``.

    Examples
    --------
    >>> by_shop = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("shop"))
    >>> _ = by_shop.calibrate({**X_cal, "shop": ["a", "b"] * 500}, y_cal)
    >>> mc.describe(by_shop).categories["category"].tolist()
    ['a', 'b']
    """

    def __init__(self, column: Any, min_size: int | None = None) -> None:
        self.column = column
        self.min_size = min_size

    def attach(self, difficulty: Signal | None) -> None:
        if isinstance(self.column, list | tuple):
            if not self.column or not all(isinstance(name, _NAME) for name in self.column):
                raise ConformalError(
                    f"A list in Groups must name one or more columns, not {self.column!r}. To "
                    "cross other categories, pass a list of them as mondrian."
                )
            self.source_ = Columns(list(self.column))
        else:
            named = isinstance(self.column, _NAME)
            self.source_ = Column(self.column) if named else as_signal(self.column)

    def fit_unlabelled(self, measured: Array) -> None:
        found = _distinct(measured)
        self.kept_: list[str] | None = None
        if self.min_size is not None:
            large = found.sizes() >= as_count(self.min_size, "min_size")
            self.kept_ = [name for name, keep in zip(found.names, large, strict=True) if keep]
        self._prepare()
        pooled = self.transform(measured) if self.kept_ else found
        pooled.refuse_identifier(self.describe())

    def _prepare(self) -> None:
        self._kept = frozenset(getattr(self, "kept_", None) or ())

    def transform(self, measured: Array) -> Categories:
        found = _distinct(measured)
        if self.kept_ is None:
            return found
        names = [name if name in self._kept else OTHER for name in found.names]
        return Categories(found.codes, names).merged()

    def describe(self) -> str:
        column = (
            self.source_.describe() if isinstance(self.source_, Function) else repr(self.column)
        )
        return f"Groups({column}{f', min_size={self.min_size}' if self.min_size else ''})"


class Bins(Categorizer, kind="bins"):
    """Equally full bins of a number (Boström and Johansson 2020). Equal values share a bin.

    Parameters
    ----------
    of : str, Difficulty, Column or callable, default="prediction"
        ``"prediction"``, ``"difficulty"`` for the predictor's own, or anything that
        ``difficulty`` takes.
    n_bins : int, default=5
        The number of bins. Ties can leave fewer.

    Examples
    --------
    >>> binned = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Bins(n_bins=4))
    >>> mc.describe(binned.calibrate(X_cal, y_cal)).categories["rows"].tolist()
    [250, 250, 250, 250]
    """

    def __init__(self, of: Any = "prediction", n_bins: int = 5) -> None:
        self.of = of
        self.n_bins = n_bins

    def attach(self, difficulty: Signal | None) -> None:
        n_bins = as_count(self.n_bins, "n_bins")
        limits.refuse_above(n_bins, limits.CATEGORIES, "bins", "Five to twenty are usual.")
        word = self.of if isinstance(self.of, str) else None
        if word == "difficulty":
            if difficulty is None:
                raise ConformalError(
                    "Bins('difficulty') needs a difficulty. Name one instead, as in Bins('knn', 5)."
                )
            self.source_ = difficulty
        else:
            self.source_ = Prediction() if word == "prediction" else as_signal(self.of)

    def _numbers(self, measured: Array) -> Array:
        name = f"The value that {self.describe()} bins"
        values = as_floats(measured, name)
        refuse_rows(np.isinf(values), f"{name} is infinite", "Correct those rows.")
        return values

    def fit_unlabelled(self, measured: Array) -> None:
        values = self._numbers(measured)
        ordered = np.sort(values[~np.isnan(values)])
        cuts = np.arange(1, self.n_bins) * len(ordered) // self.n_bins
        # A cut inside a run of equal values moves to its end; or to its start, for the last run.
        cuts = np.searchsorted(ordered, ordered[cuts[cuts > 0] - 1], "right")
        cuts = np.unique(np.minimum(cuts, np.searchsorted(ordered, ordered[-1:]).sum()))
        cuts = cuts[cuts > 0]
        # Midway between values, so that rounding in the model cannot move a row to another bin.
        self.edges_ = np.minimum(
            ordered[cuts - 1] / 2 + ordered[cuts] / 2, np.nextafter(ordered[cuts], -np.inf)
        )
        self._prepare()

    def _prepare(self) -> None:
        bins = range(len(getattr(self, "edges_", ())) + 1)
        self._names = [*(f"bin {number + 1}" for number in bins), MISSING]

    def transform(self, measured: Array) -> Categories:
        values = self._numbers(measured)
        codes = np.searchsorted(self.edges_, values)
        codes[np.isnan(values)] = len(self.edges_) + 1
        return Categories(codes, self._names)

    def describe(self) -> str:
        return f"Bins({self.source_.describe()}, {self.n_bins})"


class Crossed(Categorizer, kind="crossed"):
    """One category for each combination of other categorizers' categories."""

    def __init__(self, parts: Sequence[Categorizer]) -> None:
        self.parts = parts

    def read(self, batch: Batch) -> Array:
        return _side_by_side([part.read(batch) for part in self.parts])

    def fit_unlabelled(self, measured: Array) -> None:
        self.parts = [changed(part) for part in self.parts]  # A recalibrated copy shares them.
        for part, values in zip(self.parts, apart(measured), strict=True):
            part.fit_unlabelled(values)
        self.transform(measured).refuse_identifier(self.describe())

    def transform(self, measured: Array) -> Categories:
        pairs = zip(self.parts, apart(measured), strict=True)
        return Categories.crossed([part.transform(values) for part, values in pairs])

    def describe(self) -> str:
        return " × ".join(part.describe() for part in self.parts)


def sources_of(signal: Signal) -> list[Signal]:
    """The signals that do the learning and measuring for one slot."""
    if isinstance(signal, Crossed):
        return [source for part in signal.parts for source in sources_of(part)]
    return [signal.source()]


def as_categorizer(spec: object, difficulty: Signal | None) -> Categorizer:
    """The unfitted categorizer that a ``mondrian`` argument means. A list crosses its items."""
    if isinstance(spec, list | tuple) and spec:
        parts = [as_categorizer(item, difficulty) for item in spec]
        return parts[0] if len(parts) == 1 else Crossed(parts)
    if isinstance(spec, Categorizer):
        categorizer = fresh(spec)
    elif isinstance(spec, Column):
        categorizer = Groups(spec.name)
    elif is_function(spec):
        categorizer = Groups(spec)
    else:
        raise ConformalError(
            f"{name_of(spec)} cannot serve as mondrian. Use Groups(column), Bins(of, n_bins), a "
            "callable that gives categories, for a ConformalClassifier ByClass(), or a list of "
            "these to cross them."
        )
    categorizer.attach(difficulty)
    return categorizer
