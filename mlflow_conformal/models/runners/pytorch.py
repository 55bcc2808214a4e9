"""PyTorch modules, in evaluation mode and without gradients."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.types import Array, ColumnName, Estimator
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.inputs.tensors import as_elements, element_type
from mlflow_conformal.models.modules import evaluating, is_module
from mlflow_conformal.models.runners.base import Columns, NetworkRunner

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class TorchRunner(NetworkRunner):
    """Calls ``forward`` with one tensor, with its named arguments, or with a dict of tensors."""

    flavor = "pytorch"

    @staticmethod
    def takes(model: Estimator) -> bool:
        libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
        return is_module(model) and "pytorch_forecasting" not in libraries  # It reads frames.

    @property
    def picklable(self) -> bool:
        import torch

        return not isinstance(self.model, torch.jit.ScriptModule)

    @property
    def module(self) -> Estimator:
        return self.model

    @cached_property
    def _examples(self) -> list[Any]:
        """The inputs with which the module was exported, as shapes and dtypes."""
        import torch

        nodes = self.model.graph.nodes if isinstance(self.model, torch.fx.GraphModule) else ()
        found = (node.meta.get("val") for node in nodes if node.op == "placeholder")
        return [one for one in found if isinstance(one, torch.Tensor) and one.ndim]

    @property
    def fixed_rows(self) -> int | None:
        rows = self._examples[0].shape[0] if self._examples else None
        return rows if isinstance(rows, int) else None

    @cached_property
    def _arguments(self) -> dict[str, bool]:
        """The arguments of ``forward``, and whether each is required."""
        if not self.picklable:
            own = self.model.forward.schema.arguments[1:]
            return {one.name: not one.has_default_value() for one in own}
        found = inspect.signature(self.model.forward).parameters.values()
        named = [one for one in found if one.kind in _NAMED and one.name not in self.options]
        return {one.name: one.default is one.empty for one in named}

    def choices(self, data: pd.DataFrame, spare: Sequence[ColumnName]) -> Sequence[Columns]:
        required = [name for name, needed in self._arguments.items() if needed]
        named: list[ColumnName] = [name for name in self._arguments if name in data]
        if len(required) > 1 and (absent := [name for name in required if name not in data]):
            raise ConformalError(
                f"The module's forward takes {listing(required)}, and X lacks {listing(absent)}. "
                "Pass a dict of tensors with those names."
            )
        # Beside other plain columns, one that is called x is not the argument x.
        if len(required) > 1 or any(element_type(data[name]) for name in named):
            return [named]
        return self.one_input(data, spare)

    def answer(self, table: Table, columns: Columns) -> Any:
        import torch

        names: Any = columns or []
        tensors = any(table.schema.types[name].element for name in names)
        by_name = tensors or sum(self._arguments.values()) > 1
        if names and by_name and all(name in self._arguments for name in names):
            named = self._tensors(table, names)
            # An exported module takes its arguments as it was given them, which is by position.
            args, kwargs = (list(named.values()), {}) if self._examples else ([], named)
        elif tensors and len(names) > 1:
            args, kwargs = [self._tensors(table, names)], {}
        else:
            matrix = self.matrix(table, columns)
            args, kwargs = [self._tensor(matrix, self._dtype(table, names, 0), "X")], {}
        # Scripted modules come only from MLflow, which has put its own copy in evaluation mode.
        module = evaluating(self.model) if self.picklable else self.model
        with torch.no_grad():
            output = module(*args, **kwargs, **self.options)
        return tuple(output) if isinstance(output, list) else output

    def _tensors(self, table: Table, names: list[Any]) -> Any:
        return {
            name: self._tensor(
                self.column(table, name), self._dtype(table, [name], place), f"Column {name!r}"
            )
            for place, name in enumerate(names)
        }

    def _dtype(self, table: Table, names: list[ColumnName], place: int) -> str | None:
        """The NumPy dtype of an input that does not hold floats. Calibration's types decide."""
        if place < len(self._examples):
            known = str(self._examples[place].dtype).removeprefix("torch.")
        elif self.inputs and self.inputs.is_tensor_spec() and len(self.inputs.inputs) == 1:
            known = str(self.inputs.inputs[0].type)
        else:
            return self._dtype_of_data([table.schema.types[name] for name in names], table)
        return None if "float" in known else known

    def _dtype_of_data(self, columns: list[Any], table: Table) -> str | None:
        """Whole numbers are indices for a module with embeddings. Otherwise they are amounts."""
        import torch

        dtypes = {(one.element or one.dtype).lower() for one in columns} or {table.schema.dtype}
        if dtypes == {"bool"} and any(one.element for one in columns):
            return "bool"
        if not all("int" in dtype for dtype in dtypes):
            return None
        layers = torch.nn.Embedding | torch.nn.EmbeddingBag
        return "int64" if any(isinstance(one, layers) for one in self.model.modules()) else None

    def _tensor(self, values: Array, dtype: str | None, title: str) -> Any:
        """A copy, since a module may change its input, on the device of the weights."""
        import torch

        weight = next((one for one in self.model.parameters() if one.is_floating_point()), None)
        weight = torch.zeros(()) if weight is None else weight
        floats = "float64" if weight.dtype == torch.float64 else "float32"
        array = np.array(as_elements(values, dtype or floats, title), order="C")
        return torch.from_numpy(array).to(weight.device, None if dtype else weight.dtype)
