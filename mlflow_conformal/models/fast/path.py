"""A model's fast path. Each part is kept only if it gives the model's own answers."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import is_
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.threads import pieces
from mlflow_conformal.core.types import Array, ColumnName, Estimator, TableLike
from mlflow_conformal.inputs.table import Schema, Table
from mlflow_conformal.models.fast.booster import Booster
from mlflow_conformal.models.fast.cells import Feature, Reader, Step, UnrecognisedError, require
from mlflow_conformal.models.fast.checks import attempt, same_answers, same_features
from mlflow_conformal.models.fast.histogram import HistogramBoosting
from mlflow_conformal.models.fast.lightgbm import LightGBM
from mlflow_conformal.models.fast.transformers import Slots, chained, compile_step
from mlflow_conformal.models.fast.xgboost import XGBoost
from mlflow_conformal.models.libraries import booster_answer, plain_name
from mlflow_conformal.models.watch import Snapshot

_BOOSTERS: dict[str, dict[str | None, type[Booster]]] = {
    "lightgbm": dict.fromkeys(("LGBMRegressor", "LGBMClassifier", "Booster"), LightGBM),
    "xgboost": dict.fromkeys(("XGBRegressor", "XGBClassifier", "Booster"), XGBoost),
    "sklearn": dict.fromkeys(
        ("HistGradientBoostingRegressor", "HistGradientBoostingClassifier"), HistogramBoosting
    ),
}
_PROBES, _FEW_ROWS = 256, 8


def fast_booster(estimator: Estimator) -> Booster | None:
    """The fast form of a plain booster, if it gives the booster's answers at its splits."""
    for library, kinds in _BOOSTERS.items():
        if kind := kinds.get(plain_name(estimator, library)):
            with attempt(type(estimator).__name__):
                booster = kind(estimator)
                given, X = booster.probes()
                expected = booster_answer(estimator, given)
                for rows in (slice(None), *pieces(len(X), 64)):  # Few rows may go another way.
                    require(same_answers(booster.predict(X[rows]), expected[rows]))
                return booster
    return None


@dataclass(frozen=True)
class Original:
    """The model's own way from a table to its answer.

    Attributes
    ----------
    columns, input
        The columns that it reads, and a table's rows as it takes them.
    head, final
        Its transformers, and the estimator after them.
    ask
        If ``final`` is a booster, its answer to what the transformers give.
    integers
        The columns in which it refuses gaps and fractions.
    """

    columns: Sequence[ColumnName] | None
    input: Callable[[Table], TableLike]
    head: Sequence[Estimator]
    final: Estimator
    ask: Callable[[TableLike], Any]
    integers: Collection[ColumnName] = ()

    def transform(self, X: TableLike, steps: slice) -> TableLike:
        """Apply some of the transformers."""
        for transformer in self.head[steps]:
            X = transformer.transform(X)
        return X


@dataclass
class Route:
    """From tables of one form to the output of ``n_steps`` transformers, which is ``like`` this.

    With none, it leads to a booster's own matrix.
    """

    reader: Reader
    step: Step
    n_steps: int = 0
    like: TableLike = None

    def __call__(self, table: Table) -> TableLike:
        """The matrix, unless some row needs the model itself, which may raise its own error."""
        X, declined = self.reader.read(table)
        X = self.step(X, declined)
        require(not declined.any())
        if isinstance(X, Slots):
            return X.compressed(type(self.like))
        if isinstance(self.like, pd.DataFrame):
            index = getattr(table.source, "index", None)
            return pd.DataFrame(X, index, self.like.columns, copy=False)
        return X

    def accepted(self, table: Table) -> Table:
        """The rows that it does not leave to the model."""
        X, declined = self.reader.read(table)
        self.step(X, declined)
        return table.take(np.flatnonzero(~declined))


class FastPath:
    """Array operations for a Pipeline's first steps, and the walker for a booster.

    Its methods give None where the model itself has to be called.
    """

    def __init__(self, original: Original) -> None:
        self._original, self.booster = original, fast_booster(original.final)
        self._parts = [*original.head, original.final]
        self._snapshots = [Snapshot(part, libraries_only=True) for part in self._parts]
        self._routes: dict[Hashable, Route | None] = {}

    def describes(self, parts: Sequence[Estimator]) -> bool:
        """Whether it was built from these transformers and this estimator, as they are now."""
        same = len(parts) == len(self._parts) and all(map(is_, parts, self._parts))
        return same and all(snapshot.unchanged() for snapshot in self._snapshots)

    def features(self, table: Table) -> TableLike:
        """What the transformers give."""
        if len(table) and (route := self.route(table.schema)):
            try:
                X = route(table)
            except UnrecognisedError:
                return None
            return self._original.transform(X, slice(route.n_steps, None))
        return None

    def answer(self, table: Table, features: TableLike) -> Array | None:
        """The booster's output. It reads the ``features`` if there are transformers."""
        if self.booster is None:
            return None
        try:
            if self._original.head:
                X = self.booster.matrix(features)
            elif route := self.route(table.schema):
                X = route(table)
            else:
                X = self._original.input(table)
                require(not isinstance(X, pd.DataFrame))
                X = self.booster.matrix(X)
            return self.booster.predict(X)
        except UnrecognisedError:
            return None

    def route(self, schema: Schema) -> Route | None:
        """The route for tables of this schema, which is built and checked once."""
        if schema.form not in self._routes:
            found = None
            if self._original.head or self.booster:
                with attempt("the columns and transformers"):
                    found = self._checked(self._new_route(Reader(schema, self._original.columns)))
            self._routes[schema.form] = found
        return self._routes[schema.form]

    def _new_route(self, reader: Reader) -> Route:
        if self._original.head:
            steps = _leading_steps(self._original.head, reader.features)
            return Route(reader, chained(steps), len(steps))
        assert self.booster is not None
        whole = [i for i, name in enumerate(reader.names) if name in self._original.integers]
        steps = [_only_integers(whole)] if whole else []
        return Route(reader, chained(steps + self.booster.steps(reader.features)))

    def _checked(self, route: Route) -> Route | None:
        original, probes = self._original, route.accepted(route.reader.probes(_PROBES))
        require(len(probes) >= _FEW_ROWS)
        # A few rows are read in another way than many.
        for table in (probes, probes.take(slice(_FEW_ROWS))):
            given = original.input(table)
            if route.n_steps:
                expected = original.transform(given, slice(route.n_steps))
                route.like = expected[:0].copy()
                require(same_features(route(table), expected))
            elif self.booster and isinstance(given, pd.DataFrame):
                require(same_answers(self.booster.predict(route(table)), original.ask(given)))
            else:
                return None  # An array needs no route.
        return route

    def agrees_on(self, table: Table) -> bool:
        """Whether it gives the model's own features and answers for these real rows."""
        original, route = self._original, self.route(table.schema)
        if route is None and self.booster is None:
            return True
        with attempt("the calibration rows"):
            if len(table := route.accepted(table) if route else table):
                done = route.n_steps if route else 0
                X = original.transform(original.input(table), slice(done))
                require(not (route and done) or same_features(route(table), X))
                if self.booster is not None:
                    X = original.transform(X, slice(done, None))
                    found = self.answer(table, X)
                    require(found is None or same_answers(found, original.ask(X)))
            return True
        return False


def _leading_steps(head: Sequence[Estimator], inputs: list[Feature]) -> list[Step]:
    """The recognised steps, up to the last one that gives only numbers."""
    steps, usable = [], 0
    features: list[Feature] | None = inputs
    with suppress(UnrecognisedError):
        for transformer in head:
            step, features = compile_step(transformer, features)
            steps.append(step)
            if all(one.numeric for one in features or ()):
                usable = len(steps)
    require(usable)
    return steps[:usable]


def _only_integers(places: list[int]) -> Step:
    def run(X: Array, declined: Array) -> Array:
        values = X[:, places]
        declined |= ((values != np.rint(values)) | (np.abs(values) >= 2**53)).any(axis=1)
        return X

    return run
