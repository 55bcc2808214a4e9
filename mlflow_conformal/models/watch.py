"""Notice that the user's model was fitted again, which its calibration scores would not describe.

A look at the objects that hold its state costs microseconds. Where they have changed, or cannot be
looked into, its answers on a few calibration rows decide.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.inputs.table import Table
from mlflow_conformal.models.libraries import LIBRARIES
from mlflow_conformal.models.modules import is_module, marks
from mlflow_conformal.models.sampling import SAMPLE_ROWS, evenly_spaced

# Attributes without a trailing underscore that hold fitted state.
_ALSO_FITTED = ("_Booster", "_predictors", "steps", "estimator", "n_neighbors", "weights")
_CONSTANTS = (type(None), bool, int, float, str, np.generic, type, ModuleType)
_MOST_ITEMS, _MOST_BYTES, _MOST_OBJECTS = 50, 10_000, 1_000
# A model that hides its state is asked about these in every call.
_FEW_ROWS = 32


class Snapshot:
    """The objects that a model's state consists of.

    Attributes
    ----------
    complete
        Whether every change of the model would show in them.
    """

    def __init__(self, model: Estimator, libraries_only: bool = False, params: bool = True) -> None:
        self.complete = True
        self._libraries_only, self._params = libraries_only, params
        self._views: list[tuple[Callable[[], Collection[Any]], list[Any]]] = []
        self._values: list[tuple[Callable[[], object], object]] = []
        self._visited: set[int] = set()
        self._visit(model)

    def unchanged(self) -> bool:
        """Whether the model still holds the same objects."""
        for view, then in self._views:
            now = view()
            if len(now) != len(then) or not all(map(is_, now, then)):
                return False
        return all(read() == then for read, then in self._values)

    @property
    def stateless(self) -> bool:
        """Whether there is nothing that could change, as in a plain function."""
        held = (item for _, then in self._views for item in then)
        return self.complete and all(isinstance(item, type | ModuleType) for item in held)

    def _note(self, view: Callable[[], Collection[Any]]) -> list[Any]:
        self._views.append((view, list(view())))
        return self._views[-1][1]

    def _visit(self, value: Any) -> None:
        if isinstance(value, _CONSTANTS) or id(value) in self._visited:
            return
        self._visited.add(id(value))
        if is_module(value):
            self._note(lambda: [value])
            read = partial(marks, value, modes=not self._libraries_only)
            self._values.append((read, read()))
            return
        if type(value).__module__.startswith("catboost") and hasattr(value, "get_metadata"):
            guid = partial(value.get_metadata().get, "model_guid")  # Its fit replaces no object.
            self._values.append((guid, guid()))
        if type(value).__module__.startswith(LIBRARIES) and hasattr(value, "fit"):
            state = vars(value)
            names = [name for name in state if name.endswith("_") or name in _ALSO_FITTED]
            names += [
                name for name in state if self._params and name[0] != "_" and name not in names
            ]
            booster = state.get("_Booster")  # Further rounds are added to it in place.
            if rounds := getattr(booster, "num_boosted_rounds", None):
                self._values.append((rounds, rounds()))
            self._visit_estimators(self._note(lambda: [state.get(name) for name in names]))
        elif not self._libraries_only:
            for item in self._contents(value):
                self._visit(item)

    def _visit_estimators(self, items: Collection[Any]) -> None:
        """A library's fit replaces its arrays, so only the estimators in it need a closer look."""
        for item in items:
            if isinstance(item, list):  # A warm start adds to a list in place.
                self._note(lambda item=item: item[-1:])  # type: ignore[misc]
            if isinstance(item, list | tuple):
                self._visit_estimators(item if len(item) <= _MOST_ITEMS else item[-1:])
            elif hasattr(item, "fit") and not type(item).__module__.startswith("sklearn.tree"):
                self._visit(item)

    def _contents(self, value: Any) -> Collection[Any]:
        if isinstance(value, FunctionType):
            return self._note(partial(_state_read_by, value))
        if isinstance(value, MethodType):
            return [value.__self__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES:
            self._values.append((value.tobytes, value.tobytes()))
            return []
        state = (
            value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", None)
        )
        if state is not None and len(state) <= _MOST_ITEMS and len(self._visited) < _MOST_OBJECTS:
            # Tensors and the handles of compiled libraries keep their state out of sight.
            self.complete &= not hasattr(value, "__array__") and not hasattr(value, "_b_base_")
            return self._note(state.values if isinstance(state, dict) else lambda: state)
        self.complete &= callable(value) and state is None
        return []


def _state_read_by(function: FunctionType) -> list[Any]:
    """The variables that a function reads, but for libraries' functions and lists of records."""
    names, scope = function.__code__.co_names, function.__globals__
    values = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
    values += [scope[name] for name in names if name in scope]
    return [
        value
        for value in (*values, *(function.__defaults__ or ()))
        if getattr(value, "__globals__", scope) is scope or isinstance(value, MethodType)
        if not isinstance(value, list) or (value and hasattr(value[0], "predict"))
    ]


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()  # Beside an empty cell, contents are not compared.


class Watch:
    """Tells whether a model still gives the answers that it gave at calibration.

    Without ``rows``, as after loading, it knows only whether a library's estimator was fitted.
    """

    def __init__(
        self, model: Estimator, answer: Callable[[Table], Array], rows: Table | None = None
    ) -> None:
        self._model, self._answer = model, answer
        self._rows: Table | None = None
        if rows is not None and not (first := Snapshot(model)).stateless:
            most = SAMPLE_ROWS if first.complete else _FEW_ROWS
            self._rows = evenly_spaced(rows, most)
            self._expected = answer(self._rows)
            if most == _FEW_ROWS and not self._agrees():  # Its answers are random.
                self._rows = None
        # Only answers can tell a harmless new parameter, such as n_jobs, from another.
        self._snapshot = Snapshot(model, self._rows is None, params=self._rows is not None)

    def unchanged(self) -> bool:
        """Whether it is still the model that was calibrated."""
        if self._snapshot.unchanged():
            return self._snapshot.complete or self._agrees()
        if self._rows is None or not self._agrees():
            return False
        self._snapshot = Snapshot(self._model)
        return True

    def answers_as_before(self) -> bool:
        """Ask the model, whatever its objects show. A change inside a compiled library shows so."""
        if self._rows is None or self._agrees():
            return True
        with suppress(ConformalError):  # Random answers tell nothing.
            return not np.allclose(self._answer(self._rows), self._answer(self._rows))
        return False

    def _agrees(self) -> bool:
        assert self._rows is not None
        try:
            found = self._answer(self._rows)
        except ConformalError:
            return False
        # Threads sum in any order, and some libraries do so in float32.
        tolerance = 1e-5 * np.ptp(self._expected) + 1e-6 * np.abs(self._expected).max()
        return found.shape == self._expected.shape and bool(
            np.abs(found - self._expected).max() <= tolerance
        )
