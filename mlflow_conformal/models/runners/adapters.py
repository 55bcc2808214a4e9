"""Adapters for the models that a `Runner` calls: as objects, or inside an MLflow model."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.core.types import Array, ColumnName, Estimator, TableLike
from mlflow_conformal.inputs.table import Schema, Table, take
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.folder import ModelFolder
from mlflow_conformal.models.row_order import refuse_mixing
from mlflow_conformal.models.runners.base import Columns, Runner
from mlflow_conformal.models.runners.onnx import OnnxRunner
from mlflow_conformal.models.runners.prophet import ProphetRunner
from mlflow_conformal.models.runners.pytorch import TorchRunner
from mlflow_conformal.models.runners.spark import SparkRunner
from mlflow_conformal.models.runners.text import TextRunner
from mlflow_conformal.models.sampling import evenly_spaced
from mlflow_conformal.models.selection import Selected

RUNNERS: tuple[type[Runner], ...] = (
    TorchRunner,
    TextRunner,
    OnnxRunner,
    SparkRunner,
    ProphetRunner,
)


def runner_for(model: Estimator) -> type[Runner] | None:
    """The runner that takes this model, if any does."""
    return next((runner for runner in RUNNERS if runner.takes(model)), None)


class RunnerModel(Model, kind="runner_model"):
    """A PyTorch module, a transformers pipeline or a Prophet model."""

    def __init__(self, model: Estimator) -> None:
        self.model = model

    @cached_property
    def runner(self) -> Runner:
        """What calls the model."""
        runner = self._runner(self.model)
        if not runner.picklable:
            raise ConformalError(
                f"A {self.describe()} cannot be saved as an object. Log it with "
                f"mlflow.{runner.flavor}.log_model, and pass its URI."
            )
        return runner

    def _runner(self, model: Estimator, *logged: Any) -> Runner:
        runner = runner_for(model)
        assert runner is not None
        return runner(model, self.selection_, *logged)

    @property
    def borrowed(self) -> Estimator:
        return self.runner.module

    def _origin(self) -> Hashable:
        return id(self.model)

    def describe(self) -> str:
        return type(self.model).__name__

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        if isinstance(data, pd.DataFrame):
            *others, last = self.runner.choices(data, spare)
            self.columns_ = next((one for one in others if self._reads(data, one)), last)

    def _reads(self, data: pd.DataFrame, columns: Columns) -> bool:
        """Whether the model takes these columns. A network does not say how many it has."""
        rows = take(data, np.arange(self.runner.fixed_rows or 2) % len(data))
        with suppress(ConformalError), as_conformal_error("The model"):
            self.runner.answer(Schema.of(rows, columns).read(rows), columns)
            return True
        return False

    def sample(self, table: Table) -> Table:
        return evenly_spaced(table, self.runner.sample_rows)

    def bind_classes(self, table: Table, labels: Array, declared: Array | None) -> None:
        super().bind_classes(table, labels, declared)
        if self.runner.names_classes and self.output_.source == "names":
            self.output_.source = "model"

    def _refuse_misplaced_answers(self, table: Table) -> None:
        if self.runner.module is not None:
            refuse_mixing(self._present_output, table, self.describe())

    def _batch_size(self, table: Table) -> int | None:
        runner = self.runner
        return runner.fixed_rows or self.selection_.batch_size or runner.batch_size(table)

    def _select_piece(self, batch: Batch) -> Selected:
        rows, fixed = len(batch), self.runner.fixed_rows
        if fixed in (None, rows):
            return super()._select_piece(batch)
        filled = Batch(batch.table.take(np.arange(fixed) % rows), self)
        values, kind = super()._select_piece(filled)
        return Selected(values[:rows], kind)

    def call(self, batch: Batch) -> Any:
        return self.runner.answer(batch.table, self.columns_)


class LoggedRunnerModel(RunnerModel, kind="mlflow_runner_model"):
    """An MLflow model that holds one of those, or an ONNX or Spark ML model."""

    borrowed = None

    def __init__(self, folder: ModelFolder, uri: str) -> None:
        self.folder = folder
        self.uri = uri

    @cached_property
    def runner(self) -> Runner:
        return self._runner(self.folder.raw(), self.folder.inputs(), self.folder.options())

    def _origin(self) -> Hashable:
        return self.folder.identity()

    def describe(self) -> str:
        return f"MLflow model {self.uri}"

    def bind(self, data: TableLike, spare: Sequence[ColumnName]) -> None:
        self.columns_ = self.folder.columns(data)
        if self.columns_ is None:
            with self.folder.running():
                super().bind(data, spare)

    def call(self, batch: Batch) -> Any:
        with self.folder.running():
            return super().call(batch)
