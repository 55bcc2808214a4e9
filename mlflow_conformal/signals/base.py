"""The interface of a signal, and the signals that the user supplies."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import pandas as pd

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.checks import as_finite_vector, as_vector, refuse_rows
from mlflow_conformal.core.errors import ConformalError, blaming
from mlflow_conformal.core.parts import Part
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.training import Training
from mlflow_conformal.models.votes import Summary


class Signal(Part):
    """A fitted function that gives one value a row.

    It is fitted in two steps. ``learn`` sees labelled rows that are never calibration rows.
    ``settle`` sees the calibration rows' measurements, but not their labels.
    """

    # Which of ``difficulty`` and ``weights`` it may be. A difficulty may also be binned.
    slots: ClassVar[tuple[str, ...]] = ()
    learns: ClassVar[bool] = False
    reads_model: ClassVar[bool] = False
    reads_features: ClassVar[bool] = False

    def named_columns(self) -> Sequence[Any] | None:
        """The input columns that it reads itself, or None for all."""
        return ()

    def summaries(self) -> Sequence[Summary]:
        """The summaries of the model's votes that it reads."""
        return ()

    def source(self) -> "Signal":
        """The signal that does the learning and measuring."""
        return self

    def learn(self, training: Training) -> None:
        """Fit on labelled rows."""

    def measure(self, batch: Batch) -> Array:
        """The raw value of each row."""
        raise NotImplementedError

    def settle(self, measured: Array) -> None:
        """Fit scales or edges on the calibration rows' raw values."""

    def finish(self, measured: Array) -> Any:
        """Turn raw values into final ones. By default they must be positive numbers."""
        name = f"The difficulty {self.describe()}"
        values = as_finite_vector(measured, name, len(measured))
        refuse_rows(values <= 0, f"{name} is not positive", "Add a small constant to it.")
        return values

    def read(self, batch: Batch) -> Array:
        """``measure``, once for each batch however many slots this signal fills."""
        key: Hashable = self.source()
        if key not in batch.memo:
            batch.memo[key] = self.source().measure(batch)
        return batch.memo[key]  # type: ignore[no-any-return]

    def describe(self) -> str:
        """A short name for reports."""
        return " ".join(repr(self).split())


class Column(Signal, kind="column"):
    """A column of the input: a difficulty, a weight, or predictions made elsewhere.

    As a classifier's model it takes a list of columns, one for each class.

    >>> Column("forecast")
    Column(name='forecast')
    """

    slots = ("difficulty", "weights")

    def __init__(self, name: Any) -> None:
        self.name = name

    def named_columns(self) -> Sequence[Any]:
        return list(self.name) if isinstance(self.name, list | tuple) else [self.name]

    def measure(self, batch: Batch) -> Array:
        if isinstance(self.name, list | tuple):
            raise ConformalError(f"Only a classifier's model can be several columns: {self.name}.")
        return batch.table.column(self.name)


class Function(Signal, kind="function"):
    """The user's callable, or object with ``apply``, from rows to one value each."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def named_columns(self) -> None:
        return None

    def measure(self, batch: Batch) -> Array:
        call: Callable[[Any], Any] = getattr(self.function, "apply", self.function)
        with blaming(self.describe()):
            values = call(batch.table.data()) if len(batch) else []
        return as_vector(values, f"The result of {self.describe()}", len(batch))

    def describe(self) -> str:
        return f"{getattr(self.function, '__name__', type(self.function).__name__)}(X)"


def is_function(spec: Any) -> bool:
    """Whether `Function` can wrap it. A pandas Series has ``apply`` too, but is data."""
    return not isinstance(spec, Signal | type | pd.Series | pd.DataFrame) and (
        callable(spec) or hasattr(spec, "apply")
    )


def name_of(spec: Any) -> str:
    """A wrong argument, as a message names it."""
    return repr(spec) if isinstance(spec, str | Signal | type) else f"A {type(spec).__name__}"


class Prediction(Signal, kind="prediction"):
    """The model's prediction; for a classifier, its largest probability."""

    reads_model = True

    def measure(self, batch: Batch) -> Array:
        output = batch.output
        return output if output.ndim == 1 else output.max(axis=1)

    def describe(self) -> str:
        return "'prediction'"
