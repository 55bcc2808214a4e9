"""Underlying models, each with the signals that read its output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import numpy as np

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.parts import Part, State, changed, fresh
from mlflow_conformal.core.records import concatenate
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.core.types import Array, ColumnName
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.training import Training, gather
from mlflow_conformal.models.votes import Summary, Votes
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.mondrian import sources_of

C = TypeVar("C", Array, Categories)


@dataclass(frozen=True)
class Readings(Generic[C]):
    """What a model and the signals in each slot say of some rows.

    As measured, ``mondrian`` holds the values to be grouped. Once transformed, it holds categories.
    """

    output: Array
    difficulty: Array | None = None
    band: Array | None = None
    mondrian: C | None = None
    weights: Array | None = None


@dataclass(eq=False)
class Member(Part, kind="member"):
    """A model, and its signals by the slots of `Readings`."""

    model: Model
    signals: dict[str, Signal]

    def _prepare(self) -> None:
        if self.summaries():
            Votes.none().average()  # Compiles the kernels.

    def sources(self) -> list[Signal]:
        """The distinct signals that learn and measure."""
        return list(
            dict.fromkeys(one for slot in self.signals.values() for one in sources_of(slot))
        )

    def models(self) -> list[Model]:
        """The model, and the user's other models that signals call."""
        return [self.model, *(model for source in self.sources() for model in source.models_)]

    def summaries(self) -> list[Summary]:
        """What the signals read of the model's votes."""
        return [summary for source in self.sources() for summary in source.summaries()]

    @property
    def needs_labels(self) -> bool:
        """Whether any signal learns from labelled rows of its own."""
        return any(source.needs_labels for source in self.sources())

    def named_columns(self) -> list[ColumnName]:
        """The columns that signals name."""
        return [name for source in self.sources() for name in source.named_columns() or ()]

    def needed_columns(self) -> Sequence[ColumnName] | None:
        """The columns that the model and the signals read, or None for all."""
        model = self.model
        everything = model.columns_ is None or any(
            source.named_columns() is None or (source.reads_features and not model.reads_features)
            for source in self.sources()
        )
        return None if everything else [*(model.columns_ or ()), *self.named_columns()]

    def batch(self, table: Table) -> Batch:
        """Rows on which the model will run once, for every signal."""
        return Batch(table, self.model, self.summaries())

    def learn(self, training: Training) -> None:
        """Fit the signals that learn from labels."""
        for source in self.sources():
            if source.needs_labels:
                source.learn(training)

    def measure(self, batch: Batch) -> Readings[Array]:
        """The model's output, and each slot's raw values."""
        return Readings(batch.output, **{slot: s.read(batch) for slot, s in self.signals.items()})

    def measure_held_out(self, training: Training, n_folds: int) -> Readings[Array]:
        """``measure`` on the training rows, by copies of the signals that did not learn them."""
        folds = training.folds(n_folds)
        for source in self.sources():
            if source.needs_labels and source not in training.batch.memo:
                parts = []
                for learnt, held in folds:
                    copy = fresh(source)
                    copy.learn(training.take(learnt))
                    parts.append(copy.measure(training.batch.take(held)))
                training.batch.memo[source] = gather(parts, [held for _, held in folds])
        return self.measure(training.batch)

    def fit_unlabelled(self, measured: Readings[Array]) -> None:
        """Fit scales and edges."""
        for slot, signal in self.signals.items():
            signal.fit_unlabelled(getattr(measured, slot))

    def transform(self, measured: Readings[Array]) -> Readings[Categories]:
        """Replace each slot's raw values by its final ones."""
        final = {slot: s.transform(getattr(measured, slot)) for slot, s in self.signals.items()}
        return Readings(measured.output, **final)

    def read(self, batch: Batch) -> Readings[Categories]:
        """Measure and transform."""
        return self.transform(self.measure(batch))


@dataclass(eq=False)
class Members(Part, kind="members"):
    """One member, or one for each fold. The first also holds the categorizer that all share."""

    members: list[Member]

    def __len__(self) -> int:
        return len(self.members)

    @property
    def first(self) -> Member:
        """The only member, unless the predictor has ``cv``."""
        return self.members[0]

    def pieces(self, rows: int) -> list[slice]:
        """Pieces of the rows that are short enough to keep every member's output in memory."""
        classes = self.first.model.classes_
        cells = len(self) * (1 if classes is None else len(classes))
        return pieces(rows, rows if len(self) == 1 else 4 * PIECE_CELLS // cells)

    def output(self, table: Table) -> Array:
        """The mean of the models' outputs, without the work of the signals."""
        total = sum(Batch(table, member.model).output for member in self.members)
        return np.asarray(total / len(self))

    def read(self, table: Table, batch: Batch | None = None) -> Readings[Categories]:
        """Final readings. Those of several members get a second axis."""
        first, *others = self.members
        readings = first.read(first.batch(table) if batch is None else batch)
        if not others:
            return readings
        every = [readings, *(member.read(member.batch(table)) for member in others)]
        stacked: State = {
            slot: np.stack([getattr(r, slot) for r in every], 1) for slot in self._own_slots
        }
        return replace(readings, **stacked)

    @property
    def _own_slots(self) -> tuple[str, ...]:
        return "output", *self.members[1].signals

    def pooled(self, readings: Readings[Categories]) -> Readings[Categories]:
        """The readings of the members' mean, as if it were one model."""
        if len(self) == 1:
            return readings
        return replace(readings, **{s: getattr(readings, s).mean(1) for s in self._own_slots})

    def read_pooled(self, table: Table) -> Readings[Categories]:
        """``pooled`` readings of any number of rows."""
        parts = self.pieces(len(table))
        return concatenate([self.pooled(self.read(table.take(piece))) for piece in parts])

    def without(self, slot: str) -> Self:
        """The same members, with one slot empty."""
        kept = ({k: s for k, s in member.signals.items() if k != slot} for member in self.members)
        return type(self)([Member(m.model, s) for m, s in zip(self.members, kept, strict=True)])

    def recategorized(self, measured: Readings[Array]) -> Self:
        """A single member, with its categorizer fitted on other rows."""
        if measured.mondrian is None:
            return self
        categorizer = changed(self.first.signals["mondrian"])
        categorizer.fit_unlabelled(measured.mondrian)
        return type(self)(
            [Member(self.first.model, self.first.signals | {"mondrian": categorizer})]
        )
