"""What it takes to run one library's model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd
from pandas.api import types

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.types import Array, ColumnName, Estimator
from mlflow_conformal.inputs.table import Table, as_dense
from mlflow_conformal.inputs.tensors import element_type, stacked
from mlflow_conformal.models.sampling import SAMPLE_ROWS
from mlflow_conformal.models.selection import Selection

Columns: TypeAlias = list[ColumnName] | None

# Rows at once: of plain numbers, and of images, sequences and tokens.
_LIGHT_BATCH, _HEAVY_BATCH = 1024, 32


@dataclass
class Runner:
    """Calls a ``model``. One from MLflow has its signature's ``inputs`` and its ``options``."""

    model: Estimator
    selection: Selection
    inputs: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)

    # The MLflow flavour that logs such a model.
    flavor: ClassVar[str]
    # How many rows are worth asking about, to learn what the output is and whether it changed.
    sample_rows: ClassVar[int] = SAMPLE_ROWS
    # Whether the names of the output's columns are the model's own labels.
    names_classes: ClassVar[bool] = False

    @staticmethod
    def takes(model: Estimator) -> bool:
        """Whether it runs this model."""
        raise NotImplementedError

    @property
    def picklable(self) -> bool:
        """Whether the model can be saved without MLflow."""
        return True

    @property
    def module(self) -> Estimator:
        """The PyTorch module that gives the answers, if there is one."""
        return None

    @property
    def fixed_rows(self) -> int | None:
        """The one size of batch that an exported model takes, if it has one."""
        return None

    def batch_size(self, table: Table) -> int | None:
        """The most rows of this table to answer at once; None for all."""
        return None

    def choices(self, data: pd.DataFrame, spare: Sequence[ColumnName]) -> Sequence[Columns]:
        """The columns that the model may read, the likeliest first. None stands for all."""
        return [None]

    def answer(self, table: Table, columns: Columns) -> Any:
        """The model's outputs."""
        raise NotImplementedError


class NetworkRunner(Runner):
    """Calls a model whose input is one tensor, or several by name."""

    def batch_size(self, table: Table) -> int:
        tensors = any(column.element for column in table.schema.columns or ())
        heavy = tensors or len(table.schema.shape) > 1 or table.schema.dtype.startswith("int")
        return _HEAVY_BATCH if heavy else _LIGHT_BATCH

    @staticmethod
    def one_input(data: pd.DataFrame, spare: Sequence[ColumnName]) -> Sequence[Columns]:
        """The columns of arrays, or else of numbers: without the spare ones, and with them."""
        usable = [name for name in data if element_type(data[name])]
        usable = usable or [name for name in data if types.is_numeric_dtype(data[name])]
        if not usable:
            raise ConformalError(
                f"The model reads numbers, and the columns {listing(data.columns)} hold none. "
                "Encode them first, or pass a function that does so and calls the model."
            )
        others = [name for name in usable if name not in spare]
        return [others, usable] if others and others != usable else [usable]

    @staticmethod
    def column(table: Table, name: ColumnName) -> Array:
        """One named input."""
        return stacked(table.column(name), f"Column {name!r}")

    @classmethod
    def matrix(cls, table: Table, columns: Columns) -> Array:
        """The only input: an array as it came, one column of arrays, or columns side by side."""
        if columns and len(columns) == 1 and table.schema.types[columns[0]].kind == "other":
            return cls.column(table, columns[0])
        numbers = table.numbers(columns)
        if isinstance(numbers, pd.DataFrame):
            return np.asarray(numbers.to_numpy(np.float64, na_value=np.nan))
        return np.asarray(as_dense(numbers))
