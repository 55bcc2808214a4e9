"""Underlying models, each with the signals that read its output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.limits import PIECE_CELLS
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.sources import Columns, stack
from mlflow_conformal.core.table import Table
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.pyfunc import mlflow_model
from mlflow_conformal.models.simple import ColumnModel, FunctionModel
from mlflow_conformal.models.training import Training, gather
from mlflow_conformal.models.votes import Summary, Votes
from mlflow_conformal.signals.base import Column, Signal


def as_model(spec: Any) -> Model:
    """The adapter that a ``model`` argument means."""
    if isinstance(spec, Model):
        return spec.fresh()
    if isinstance(spec, Column):
        return ColumnModel(list(spec.named_columns()))
    if isinstance(spec, str) or hasattr(spec, "__fspath__"):
        return mlflow_model(str(spec))
    if any(hasattr(spec, name) for name in ("predict", "predict_proba", "fit")):
        return EstimatorModel(spec)
    if callable(spec):
        return FunctionModel(spec)
    raise ConformalError(
        "model must be a fitted estimator, a function, an MLflow model URI or a Column, "
        f"not {type(spec).__name__}."
    )


class Member(Part, kind="member"):
    """A model, and signals by slot: ``difficulty``, ``band``, ``mondrian`` and ``weights``."""

    def __init__(self, model: Model, signals: dict[str, Signal]) -> None:
        self.model = model
        self.signals = signals

    def prepare(self) -> None:
        if self.summaries():
            Votes.none().average()  # Compiles the kernels.

    def models(self) -> list[Model]:
        """The model, and any that give the band's quantiles."""
        return [self.model, *getattr(self.signals.get("band"), "models_", ())]

    def sources(self) -> list[Signal]:
        """The distinct signals that learn and measure."""
        return list(dict.fromkeys(signal.source() for signal in self.signals.values()))

    def summaries(self) -> list[Summary]:
        """What the signals read of the model's votes."""
        return [summary for source in self.sources() for summary in source.summaries()]

    @property
    def learns(self) -> bool:
        """Whether any signal needs labelled rows of its own."""
        return any(source.learns for source in self.sources())

    def named_columns(self) -> list[Any]:
        """The columns that signals name."""
        return [name for source in self.sources() for name in source.named_columns() or ()]

    def needed_columns(self) -> Sequence[Any] | None:
        """The columns that the model and the signals read, or None for all."""
        model, sources = self.model, self.sources()
        everything = model.columns_ is None or any(
            source.named_columns() is None or (source.reads_features and not model.reads_features)
            for source in sources
        )
        return None if everything else [*(model.columns_ or ()), *self.named_columns()]

    def batch(self, table: Table) -> Batch:
        """Rows on which the model will run once, for every signal."""
        return Batch(table, self.model, self.summaries())

    def learn(self, training: Training) -> None:
        """Fit the signals that learn from labels."""
        for source in self.sources():
            if source.learns:
                source.learn(training)

    def measure(self, batch: Batch) -> Columns:
        """The model's ``output``, and each slot's raw values."""
        return {"output": batch.output} | {slot: s.read(batch) for slot, s in self.signals.items()}

    def measure_held_out(self, training: Training, n_folds: int) -> Columns:
        """``measure`` on the training rows, by copies of the signals that did not learn them."""
        folds = training.folds(n_folds)
        for source in self.sources():
            if source.learns and source not in training.batch.memo:
                parts = []
                for learnt, held in folds:
                    copy = source.fresh()
                    copy.learn(training.take(learnt))
                    parts.append(copy.measure(training.batch.take(held)))
                training.batch.memo[source] = gather(parts, [held for _, held in folds])
        return self.measure(training.batch)

    def settle(self, measured: Columns) -> None:
        """Fit scales and edges."""
        for slot, signal in self.signals.items():
            signal.settle(measured[slot])

    def finish(self, measured: Columns) -> dict[str, Any]:
        """Replace each slot's raw values by its final ones."""
        return measured | {slot: s.finish(measured[slot]) for slot, s in self.signals.items()}


class Members(Part, kind="members"):
    """One member, or one for each fold. The first also holds the categorizer that all share."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members

    def __len__(self) -> int:
        return len(self.members)

    @property
    def first(self) -> Member:
        """The only member, unless the predictor has ``cv``."""
        return self.members[0]

    def runs(self, rows: int) -> list[slice]:
        """Runs of rows that are short enough to keep every member's output in memory."""
        classes = self.first.model.classes_
        cells = len(self) * (1 if classes is None else len(classes))
        return pieces(rows, rows if len(self) == 1 else 4 * PIECE_CELLS // cells)

    def output(self, table: Table) -> Array:
        """The mean of the models' outputs, without the work of the signals."""
        total = sum(Batch(table, member.model).output for member in self.members)
        return np.asarray(total / len(self))

    def own_labels(self, table: Table) -> Array | None:
        """The class that most models choose; None if they choose the likeliest."""
        votes = [member.model.own_labels(table) for member in self.members]
        if any(vote is None for vote in votes):
            return None
        counts = np.zeros((len(table), np.array(votes).max() + 1), np.intp)
        for vote in votes:
            counts[np.arange(len(table)), vote] += 1
        return np.asarray(counts.argmax(axis=1))

    def readings(self, table: Table, batch: Batch | None = None) -> dict[str, Any]:
        """Final readings. Those of several members get a second axis."""
        first, *others = self.members
        readings = first.finish(first.measure(first.batch(table) if batch is None else batch))
        if others:
            rest = [member.finish(member.measure(member.batch(table))) for member in others]
            for name in rest[0]:
                readings[name] = np.stack([readings[name], *(one[name] for one in rest)], axis=1)
        return readings

    def pooled(self, readings: dict[str, Any]) -> dict[str, Any]:
        """The readings of the members' mean, as if it were one model."""
        if len(self) == 1:
            return readings
        own = ("output", *self.members[1].signals)
        return readings | {name: readings[name].mean(axis=1) for name in own}

    def measure(self, table: Table) -> Columns:
        """Plain arrays, one entry a row, that ``finish`` turns into pooled readings."""
        if len(self) == 1:
            return self.first.measure(self.first.batch(table))
        parts = [self.pooled(self.readings(table.take(run))) for run in self.runs(len(table))]
        return stack(
            part | ({"mondrian": part["mondrian"].labels()} if "mondrian" in part else {})
            for part in parts
        )

    def without(self, slot: str) -> "Members":
        """The same members, with one slot empty."""
        return Members(
            [
                Member(m.model, {k: s for k, s in m.signals.items() if k != slot})
                for m in self.members
            ]
        )

    def recategorized(self, measured: Columns) -> "Members":
        """The same members, with a single member's categorizer settled on other rows."""
        first = self.first
        if len(self) > 1 or "mondrian" not in first.signals:
            return self
        categorizer = first.signals["mondrian"].replace()
        categorizer.settle(measured["mondrian"])
        return Members([Member(first.model, first.signals | {"mondrian": categorizer})])

    def finish(self, measured: Columns) -> dict[str, Any]:
        """The second half of ``measure``."""
        if len(self) == 1:
            return self.first.finish(measured)
        named = {"mondrian": Categories.of(measured["mondrian"])} if "mondrian" in measured else {}
        return measured | named
