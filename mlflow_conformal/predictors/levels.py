"""What a predictor remembers of its calibration input."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array, TableLike
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.table import Schema, Table
from mlflow_conformal.predictors.members import Member, Members, Readings
from mlflow_conformal.signals.base import Column, Signal
from mlflow_conformal.signals.mondrian import apart, sources_of

_FEWEST_ROWS = 256
_MOST_ROWS = 20_000
_MOST_MEMBERS = 10


def schema_to_keep(schema: Schema, members: Members, data: TableLike) -> Schema:
    """The schema to save, given the fitted ``members`` and calibration rows.

    A categorical's levels may be personal data, so they stay only if the user's code reads them.
    """
    categoricals = [column for column in schema.columns or () if column.levels]
    if not categoricals:
        return schema
    trials = [_Trial(one, schema.read(data)) for one in members.members[:_MOST_MEMBERS]]

    def unread(columns: Sequence[ColumnType]) -> bool:
        return not any(trial.reads(columns) for trial in trials)

    with warnings.catch_warnings(action="ignore"):  # They would be about rows that we made up.
        if not unread(categoricals):
            categoricals = [c for c in categoricals if len(categoricals) > 1 and unread([c])]
    return schema.with_columns([column.without_levels() for column in categoricals])


class _Trial:
    """Finds by experiment whether a member depends on categorical columns."""

    def __init__(self, member: Member, table: Table) -> None:
        self.member, self.table = member, table
        signals = {
            slot: s for slot, s in member.signals.items() if not all(map(_is_ours, sources_of(s)))
        }
        self.users_part = Member(member.model, signals)
        self._usual: dict[int, Readings[Array]] = {}

    def reads(self, columns: Sequence[ColumnType]) -> bool:
        """Whether other values, other codes or the loss of the levels change anything."""
        levels = max(len(column.levels or ()) for column in columns)
        many = self._rows(min(max(levels, _FEWEST_ROWS), _MOST_ROWS))
        one, schema = self._rows(1), self.table.schema
        recoded = schema.with_columns([_recoded(column) for column in columns])
        bare = schema.with_columns([column.without_levels() for column in columns])
        try:
            return (
                self._differs(self.users_part, _shuffled(many, columns))
                or self._differs(self.member, Table(many.source, recoded))
                or self._differs(self.member, Table(one.source, bare))
            )
        except ConformalError:
            return True

    def _rows(self, n: int) -> Table:
        rows = self.table.take(np.arange(n) * max(len(self.table) // n, 1) % len(self.table))
        return Table(rows.source.reset_index(drop=True), rows.schema)

    def _differs(self, member: Member, changed: Table) -> bool:
        n = len(changed)
        if n not in self._usual:
            self._usual[n] = self.member.measure(self.member.batch(self._rows(n)))
        found = member.measure(member.batch(changed))
        slots = ("output", *member.signals)
        return not all(_same(getattr(found, s), getattr(self._usual[n], s)) for s in slots)


def _is_ours(signal: Signal) -> bool:
    """Whether it reads columns only by value, as ``Column`` and our encoder do."""
    return isinstance(signal, Column) or (
        signal.reads_features and signal.named_columns() is not None
    )


def _recoded(column: ColumnType) -> ColumnType:
    first, *rest = column.levels or []
    return replace(column, levels=[*rest, first])


def _shuffled(table: Table, columns: Sequence[ColumnType]) -> Table:
    """The rows with every level of these columns dealt out at random. Gaps stay."""
    frame, rng = table.source.copy(), generator(0, "levels")
    for column in columns:
        levels = column.levels or []
        choices = rng.permutation(len(levels)) if len(levels) > 1 else np.array([-1])
        codes = rng.permutation(np.resize(choices, len(frame)))
        codes[frame[column.name].isna().to_numpy()] = -1
        frame[column.name] = pd.Categorical.from_codes(codes, levels)
    return Table(frame, table.schema)


def _same(found: Array, usual: Array) -> bool:
    if found.dtype.names:
        return all(map(_same, apart(found), apart(usual)))
    if found.dtype.kind == usual.dtype.kind == "f":  # Threads may add up in another order.
        return bool(np.allclose(found, usual, rtol=1e-12, atol=0, equal_nan=True))
    return bool(pd.Series(found.ravel()).equals(pd.Series(usual.ravel())))
