"""The interface of an underlying model, and a batch of rows that runs it only once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import spell
from mlflow_conformal.core.checks import as_finite, as_finite_vector, refuse_rows
from mlflow_conformal.core.errors import ConformalError, blaming, listing
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.table import Table, take
from mlflow_conformal.models.votes import Summary

# The model's output under the key None, and each summary of its votes under that summary.
Results: TypeAlias = dict[Summary | None, Array]


class Model(Part):
    """An underlying model. Its output is ``(n,)`` numbers or ``(n, classes)`` probabilities.

    Attributes
    ----------
    columns_
        The columns that it reads, or None for all.
    classes_
        The labels of the output's columns, or None for regression.
    """

    # Whether ``columns_`` are features that other learners can use too.
    reads_features: ClassVar[bool] = True
    columns_: list[Any] | None = None
    classes_: Array | None = None

    def bind(self, data: Any, spare: Sequence[Any]) -> None:
        """Decide which columns of ``data`` to read. The ``spare`` ones serve other purposes."""

    def predict(self, batch: "Batch") -> Any:
        """The model's own answer, unchecked."""
        raise NotImplementedError

    def describe(self) -> str:
        """A short name for reports."""
        raise NotImplementedError

    def identity(self) -> Hashable:
        """Equal for adapters that give the same output."""
        return id(self)

    def features(self, table: Table) -> Any:
        """The rows as difficulty estimators see them."""
        return table.numbers(self.columns_ if self.reads_features else None)

    @property
    def has_votes(self) -> bool:
        """Whether the model is an ensemble whose members each predict the target."""
        return False

    def run(self, batch: "Batch", summaries: Sequence[Summary]) -> Results:
        """The checked output, and the summaries of the votes."""
        if summaries:
            raise ConformalError(
                f"{self.describe()} is not a forest or a bagged ensemble, so it has no votes to "
                "take a variance or quantiles of. Use difficulty='knn' or 'model', or "
                "nonconformity='cqr_residuals'."
            )
        rows = len(batch.table)
        if rows == 0:
            return {None: np.zeros(0 if self.classes_ is None else (0, len(self.classes_)))}
        with blaming("The model"):
            output = self.predict(batch)
        if self.classes_ is None:
            return {None: as_finite_vector(output, "The model's prediction", rows)}
        return {None: _as_probabilities(output, self.classes_, rows)}

    def find_classes(self, table: Table, labels: Array) -> Array:
        """The labels of the output's columns, for a model that does not state them."""
        with blaming("The model"):
            output = self.predict(Batch(table.take(slice(2)), self))
        seen = pd.Index(pd.unique(labels)).dropna()
        names = {spell(label): label for label in seen}
        if isinstance(output, pd.DataFrame) and names.keys() <= set(map(spell, output.columns)):
            classes = pd.Index([names.get(spell(name), name) for name in output.columns])
            return np.asarray(classes)
        width = max(np.shape(output)[1], 2) if np.ndim(output) == 2 else 2
        if len(seen) == width:
            return np.asarray(seen.sort_values())
        if seen.dtype.kind in "iu" and seen.isin(range(width)).all():
            return np.arange(width)
        raise ConformalError(
            f"The model gives probabilities of {width} classes, but the labels are "
            f"{listing(seen.tolist())}. Pass classes=[…] in the order of the model's columns."
        )


def _as_probabilities(output: Any, classes: Array, rows: int) -> Array:
    if isinstance(output, pd.DataFrame):
        named = {spell(name): name for name in output.columns}
        if all(spell(label) in named for label in classes):
            output = output[[named[spell(label)] for label in classes]]
    contract = (
        "A classifier must give one probability for each class, as an array or as a table with "
        "the labels for column names; with two classes, that of the second is enough."
    )
    array = np.asarray(output)
    single = array.shape in ((rows,), (rows, 1))
    if single and (len(classes) != 2 or array.dtype.kind != "f"):
        raise ConformalError(f"The model gives labels, not probabilities. {contract}")
    probabilities = as_finite(array, "The model's probability")
    if single:
        second = probabilities.reshape(rows)
        refuse_rows((second < 0) | (second > 1), "The model's output is no probability", contract)
        return np.stack([1 - second, second], axis=1)
    if array.shape != (rows, len(classes)):
        raise ConformalError(
            f"The model's output has shape {array.shape}, not {(rows, len(classes))}. {contract}"
        )
    return probabilities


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
    def features(self) -> Any:
        """The rows after the model's own preprocessing, if it has any."""
        with blaming("The model"):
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
