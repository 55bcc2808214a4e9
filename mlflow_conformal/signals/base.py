"""The interface of a signal, and the signals that the user supplies."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, TypeAlias

import pandas as pd

from mlflow_conformal.core.assumptions import Assumption
from mlflow_conformal.core.checks import as_finite_vector, as_vector, refuse_rows
from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.types import Array, ColumnName, Estimator
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.simple import ColumnModel
from mlflow_conformal.models.training import Training
from mlflow_conformal.models.votes import Summary


class Signal(Part):
    """A fitted function that gives one value a row.

    It is fitted in two steps. ``learn`` sees labelled rows that are never calibration rows.
    ``fit_unlabelled`` sees the calibration rows' measurements, but not their labels.
    """

    # Which of ``difficulty`` and ``weights`` it may be. A difficulty may also be binned.
    slots: ClassVar[tuple[str, ...]] = ()
    needs_labels: ClassVar[bool] = False
    # Whether it learns from the calibration rows' features, and from rows that then give no scores.
    needs_features: ClassVar[bool] = False
    needs_own_rows: ClassVar[bool] = False
    # Whether it is an estimate that the proof takes for exact.
    approximate: ClassVar[bool] = False
    works_out_of_bag: ClassVar[bool] = True
    reads_model: ClassVar[bool] = False
    reads_features: ClassVar[bool] = False
    # The user's models that it calls.
    models_: Sequence[Model] = ()

    def named_columns(self) -> Sequence[ColumnName] | None:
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

    def learn_features(self, source: Batch, seed: int) -> None:
        """Fit on calibration rows without their labels."""

    def measure(self, batch: Batch) -> Array:
        """The raw value of each row."""
        raise NotImplementedError

    def fit_unlabelled(self, measured: Array) -> None:
        """Fit scales or edges on the calibration rows' raw values."""

    def transform(self, measured: Array) -> Any:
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

    def assumptions(self) -> list[Assumption]:
        """What the guarantee takes for granted about it."""
        return []

    def disclosures(self) -> list[str]:
        """What it stores of training rows."""
        return []


# An argument that names a signal: a word, a signal, a function, or an object with ``apply``.
SignalLike: TypeAlias = object


class Column(Signal, kind="column"):
    """A column of the input: a difficulty, a weight, or predictions made elsewhere.

    Parameters
    ----------
    name : str, int or list
        The column's name, or its position in an array. As a classifier's model it takes a list of
        columns, one for each class.

    Examples
    --------
    >>> predictor = mc.ConformalRegressor(mc.Column("forecast"))
    >>> predictor.calibrate({"forecast": range(9)}, range(9)).predict({"forecast": [2.5]})
    array([2.5])
    """

    slots = ("difficulty", "weights")

    def __init__(self, name: ColumnName | list[ColumnName]) -> None:
        self.name = name

    def _as_model(self) -> Model:
        return ColumnModel(list(self.named_columns()))

    def named_columns(self) -> Sequence[ColumnName]:
        return list(self.name) if isinstance(self.name, list | tuple) else [self.name]

    def measure(self, batch: Batch) -> Array:
        if isinstance(self.name, list | tuple):
            raise ConformalError(f"Only a classifier's model can be several columns: {self.name}.")
        return batch.table.column(self.name)


class Function(Signal, kind="function"):
    """The user's callable, or object with ``apply``, from rows to one value each."""

    def __init__(self, function: Estimator) -> None:
        self.function = function

    def named_columns(self) -> None:
        return None

    def measure(self, batch: Batch) -> Array:
        call: Estimator = getattr(self.function, "apply", self.function)
        with as_conformal_error(self.describe()):
            values = call(batch.table.data()) if len(batch) else []
        return as_vector(values, f"The result of {self.describe()}", len(batch))

    def describe(self) -> str:
        return f"{getattr(self.function, '__name__', type(self.function).__name__)}(X)"


def is_function(spec: object) -> bool:
    """Whether `Function` can wrap it. A pandas Series has ``apply`` too, but is data."""
    return not isinstance(spec, Signal | type | pd.Series | pd.DataFrame) and (
        callable(spec) or hasattr(spec, "apply")
    )


def name_of(spec: object) -> str:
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
