"""The interface of an underlying model, and a batch of rows that runs it only once."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.categories import spell
from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.core.parts import Part, State, restore
from mlflow_conformal.core.threads import pieces
from mlflow_conformal.core.types import Array, ColumnName, Estimator, TableLike
from mlflow_conformal.inputs.table import Table, take
from mlflow_conformal.models.classes import (
    ClassOutput,
    could_be_labels,
    labels_only,
    match_classes,
    scale_of,
    values_only,
)
from mlflow_conformal.models.fast.path import FastPath, Original
from mlflow_conformal.models.row_order import refuse_sorting
from mlflow_conformal.models.sampling import SAMPLE_ROWS, evenly_spaced
from mlflow_conformal.models.selection import Selected, Selection
from mlflow_conformal.models.values import as_values
from mlflow_conformal.models.votes import Summary
from mlflow_conformal.models.watch import Watch

# The model's output under the key None, and each summary of its votes under that summary.
Results: TypeAlias = dict[Summary | None, Array]
_CHECKED_ROWS = 1000


class Model(Part):
    """An underlying model. Its output is numbers, or ``(n, classes)`` probabilities.

    Attributes
    ----------
    columns_
        The columns that it reads, or None for all.
    classes_
        The labels of the output's columns, or None for regression.
    output_
        How a classifier's own answer becomes probabilities.
    selection_
        What an `Output` says about the model's answer.
    n_outputs_
        If set, a regression's output has shape ``(n, n_outputs_)``, and otherwise ``(n,)``.
    output_names_
        The targets' names. An answer that is a table of just these columns is matched by name.
    may_be_fast_
        False if its fast path differed from it on calibration rows, which a loaded model lacks.
    """

    # Whether ``columns_`` are features that other learners can use too.
    reads_features: ClassVar[bool] = True
    columns_: list[ColumnName] | None = None
    classes_: Array | None = None
    output_ = ClassOutput()
    selection_ = Selection()
    n_outputs_: int | None = None
    output_names_: list[ColumnName] | None = None
    may_be_fast_ = True
    _watch: Watch | None = None
    fast: FastPath | None = None

    def __reduce__(self) -> tuple[object, ...]:
        # The watch holds rows, and objects by identity.
        return restore, (type(self), self._state())

    def _state(self) -> State:
        self.refuse_changes(thorough=True)
        return super()._state()

    @property
    def borrowed(self) -> Estimator:
        """The user's object, which the user could change; None if there is none."""
        return None

    def watch(self, table: Table | None = None) -> None:
        """From now on, notice if the model changes its answers on some of these rows."""
        if table is not None:
            self.speed_up(table)
            table = self.sample(table)
            self._refuse_misplaced_answers(table)
        if self.borrowed is not None:
            self._watch = Watch(self.borrowed, self._present_output, table)

    def speed_up(self, table: Table | None = None) -> None:
        """Build its fast path, and keep that if it agrees with the model on these rows too."""
        original = self._original() if self.may_be_fast_ else None
        self.fast = None if original is None else FastPath(original)
        rows = None if table is None else evenly_spaced(table, _CHECKED_ROWS)
        if self.fast and rows and not self.fast.agrees_on(rows):
            self.fast, self.may_be_fast_ = None, False

    def _original(self) -> Original | None:
        """What a fast path would stand in for."""
        return None

    def sample(self, table: Table) -> Table:
        """Enough of the rows to tell what the model's output is."""
        return evenly_spaced(table, SAMPLE_ROWS)

    def _refuse_misplaced_answers(self, table: Table) -> None:
        refuse_sorting(self._present_output, table, self.describe())

    def _present_output(self, table: Table) -> Array:
        itself = object.__new__(type(self))  # The fast path would not show a change.
        itself.__dict__ = self.__dict__ | {"fast": None}
        return itself._run(Batch(table, itself), ())[None]

    def refuse_changes(self, thorough: bool = False) -> None:
        """Raise if the model was fitted again, since the scores no longer describe it."""
        watch = self._watch
        if watch and not (watch.unchanged() and (not thorough or watch.answers_as_before())):
            raise ConformalError(
                f"The {self.describe()} was fitted again after calibration, which voids the "
                "guarantee. Call calibrate again."
            )

    def input(self, table: Table) -> TableLike:
        """The rows as the model takes them."""
        return table.data(self.columns_)

    def native(self) -> Estimator:
        """The fitted estimator or booster that gives the answers, if there is one to look into."""
        return None

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        """Decide which columns of ``data`` to read. The ``spare`` ones serve other purposes."""

    def plan(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        """Like ``bind``, for a model of which copies are to be fitted."""
        self.bind(data, spare)

    def refit(
        self, table: Table, y: Array, rows: Array, params: Mapping[str, object] | None = None
    ) -> "Model":
        """A copy that is fitted anew on some ``rows``; or this model, if it cannot be fitted."""
        return self

    def call(self, batch: "Batch") -> Any:
        """The model's own answer, in whatever form."""
        raise NotImplementedError

    def predict(self, batch: "Batch") -> TableLike:
        """The part of that answer which is wanted, unchecked."""
        return self._select(batch).values

    def _select(self, batch: "Batch") -> Selected:
        size = self._batch_size(batch.table)
        if size is None or len(batch) <= size:
            return self._select_piece(batch)
        parts = (Batch(batch.table.take(rows), self) for rows in pieces(len(batch), size))
        return Selected.joined([self._select_piece(part) for part in parts])

    def _select_piece(self, batch: "Batch") -> Selected:
        return self.selection_.read(self.call(batch), batch.table)

    def _batch_size(self, table: Table) -> int | None:
        return self.selection_.batch_size

    def describe(self) -> str:
        """A short name for reports."""
        raise NotImplementedError

    def identity(self) -> Hashable:
        """Equal for adapters that give the same output."""
        self.refuse_changes()  # Another adapter's output is about to stand for this one's.
        return self._origin(), self.selection_.kind, repr(self.selection_.column)

    def _origin(self) -> Hashable:
        return id(self if self.borrowed is None else self.borrowed)

    def features(self, table: Table) -> TableLike:
        """The rows as difficulty estimators see them."""
        return table.numbers(self.columns_ if self.reads_features else None)

    @property
    def has_votes(self) -> bool:
        """Whether the model is an ensemble whose members each predict the target."""
        return False

    def run(self, batch: "Batch", summaries: Sequence[Summary]) -> Results:
        """The checked output, and the summaries of the votes."""
        self.refuse_changes()
        return self._run(batch, summaries)

    def _run(self, batch: "Batch", summaries: Sequence[Summary]) -> Results:
        if summaries:
            raise ConformalError(
                f"{self.describe()} is not a forest or a bagged ensemble, so it has no votes to "
                "take a variance or quantiles of. Use difficulty='knn' or 'model', or "
                "nonconformity='cqr_residuals'."
            )
        rows = len(batch.table)
        if rows == 0:
            width = self.n_outputs_ if self.classes_ is None else len(self.classes_)
            return {None: np.zeros(0 if width is None else (0, width))}
        with as_conformal_error("The model"):
            output = self.predict(batch)
        if self.classes_ is None:
            values = as_values(output, rows, self.n_outputs_, self.output_names_)
            return {None: special.expit(values) if self.selection_.kind == "logits" else values}
        return {None: self.output_.probabilities(output, self.classes_, rows)}

    def bind_classes(self, table: Table, labels: Array, declared: Array | None) -> None:
        """Learn what the output's columns stand for, from calibration rows and their labels."""
        self.classes_ = np.zeros(0)  # Asks for probabilities.
        with as_conformal_error("The model"):
            output, kind = self._select(Batch(self.sample(table), self))
            if kind == "values":
                raise values_only()
            if could_be_labels(output) and could_be_labels(self.predict(Batch(table, self))):
                raise labels_only()
        width = np.shape(output)[1] if np.ndim(output) == 2 else 1
        self.classes_, self.output_ = match_classes(self._names_of(output), width, labels, declared)
        if isinstance(output, pd.DataFrame) and self.output_.names:
            output = output.rename(columns=spell)[self.output_.names]
        self.output_.scale = scale_of(output, kind)

    def _names_of(self, output: TableLike) -> Sequence[ColumnName] | None:
        if isinstance(output, pd.Series):
            return None if output.name is None else [output.name]
        return output.columns.tolist() if isinstance(output, pd.DataFrame) else None

    def own_labels(self, table: Table) -> Array | None:
        """Positions in ``classes_`` of the model's labels; None if they are the likeliest ones."""
        return None


class Batch:
    """Rows with what is known about them. The first reader runs the model for all."""

    def __init__(
        self,
        table: Table,
        model: Model,
        summaries: Iterable[Summary] = (),
        run: Callable[["Batch", Sequence[Summary]], Results] | None = None,
    ) -> None:
        self.table = table
        self.model = model
        self.summaries = list(dict.fromkeys(summaries))
        self.memo: dict[Hashable, Any] = {}
        self._run = run or model.run
        self._results: Results = {}

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def features(self) -> TableLike:
        """The rows after the model's own preprocessing, if it has any."""
        with as_conformal_error("The model"):
            return self.model.features(self.table)

    @property
    def output(self) -> Array:
        """Predictions or probabilities."""
        return self.read(None)

    def read(self, summary: Summary | None) -> Array:
        """A summary of the model's votes, or for None its output."""
        if summary not in self._results:
            wanted = dict.fromkeys([*self.summaries, summary])
            pending = [one for one in wanted if one is not None and one not in self._results]
            self._results |= self._run(self, pending)
        return self._results[summary]

    def take(self, rows: Array | slice, table: Table | None = None) -> "Batch":
        """Some of the rows, sharing this batch's run of the model.

        ``table`` holds those rows as another predictor reads them.
        """

        def run(_: Batch, summaries: Sequence[Summary]) -> Results:
            return {key: self.read(key)[rows] for key in (None, *summaries)}

        part = Batch(self.table.take(rows) if table is None else table, self.model, run=run)
        if "features" in vars(self) and self.model.reads_features:
            part.features = take(self.features, rows)
        return part
