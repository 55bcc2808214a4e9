"""A predictor as a JSON tree that points to arrays, MLflow models and the user's objects."""

import math
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import (
    KINDS,
    Part,
    State,
    changed,
    fresh,
    kind_of,
    restore,
    state_of,
)
from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.models.folder import ModelFolder
from mlflow_conformal.shipping.code import OURS
from mlflow_conformal.storage.migrations import FORMAT_VERSION, migrated

# Importing the tasks registers every kind of part.
from mlflow_conformal.tasks import inference  # noqa: F401


def is_ours(thing: object) -> bool:
    """Whether this package defines a module, class or function."""
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    return str(name).partition(".")[0] == OURS


def _local_models(value: Any, seen: set[int]) -> dict[str, Part]:
    """The MLflow models in a predictor that came from an absolute path, by that path."""
    if id(value) in seen or not isinstance(value, Part | list | tuple | dict):
        return {}
    seen.add(id(value))
    inner = vars(value) if isinstance(value, Part) else value
    if isinstance(value, Part) and isinstance(inner.get("folder"), ModelFolder):  # type: ignore[union-attr]
        uri = value.uri
        return {uri: value} if uri.startswith("file:") or Path(uri).is_absolute() else {}
    items = inner.values() if isinstance(inner, dict) else inner
    return {uri: part for item in items for uri, part in _local_models(item, seen).items()}


def _state_of_subclass(part: Part) -> State:
    """A user's class may keep anything, so all is saved but what is built again after loading."""
    rebuilt = vars(changed(part))
    return {
        name: value
        for name, value in vars(part).items()
        if rebuilt.get(name) is value
        and not isinstance(getattr(type(part), name, None), cached_property)
    }


@dataclass
class Contents:
    """What the tree points to, by position, and the format that it is in."""

    version: int = FORMAT_VERSION
    arrays: list[Array] = field(default_factory=list)
    folders: list[ModelFolder] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._places: dict[int, int] = {}
        self._local_models: dict[str, Part] = {}
        self._searched: set[int] = set()

    def _place(self, value: Any, shelf: list[Any]) -> int:
        """Shelve each object once, so that shared ones stay shared."""
        if id(value) not in self._places:
            self._places[id(value)] = len(shelf)
            shelf.append(value)
        return self._places[id(value)]

    def state_of(self, part: Part) -> State:
        """What is saved of a part. A model's path on this machine gives way to the model itself."""
        self._local_models |= _local_models(part, self._searched)
        state = state_of(part) if is_ours(type(part)) else _state_of_subclass(part)
        for name, value in state.items():
            path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
            if path in self._local_models:
                state[name] = Path(path).name if name == "uri" else fresh(self._local_models[path])
        return state

    def encode(self, value: Any) -> Any:
        """The tree of ``value``. Anything but a list or scalar is an object with one tag."""
        if isinstance(value, np.generic | os.PathLike):
            value = value.item() if isinstance(value, np.generic) else os.fspath(value)
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if kind is list:
            return [self.encode(item) for item in value]
        if kind is tuple:
            return {"tuple": self.encode(list(value))}
        if kind is dict:
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if kind is pd.Timestamp:
            return {"timestamp": value.isoformat()}
        if kind is np.ndarray:
            if value.dtype == object:
                return {"labels": self.encode(value.tolist())}
            return {"array": self._place(value, self.arrays)}
        if kind is ModelFolder:
            return {"mlflow_model": self._place(value, self.folders)}
        if isinstance(value, Part) and kind_of(value) and is_ours(kind):
            if id(value) in self._places:
                return {"same": self._places[id(value)]}
            state = {name: self.encode(item) for name, item in self.state_of(value).items()}
            self._place(value, self.parts)
            return {"part": {"kind": kind_of(value), "state": state}}
        return {"object": self._place(value, self.objects)}

    def decode(self, tree: Estimator) -> Any:
        """The inverse of ``encode``."""
        if isinstance(tree, list):
            return [self.decode(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        [(tag, body)] = tree.items()
        shelves: dict[str, list[Any]] = {
            "array": self.arrays,
            "mlflow_model": self.folders,
            "object": self.objects,
            "same": self.parts,
        }
        if tag in shelves:
            return shelves[tag][body]
        if tag != "part":
            return _BUILDERS[tag](self.decode(body))
        if body["kind"] not in KINDS:
            raise ConformalError(
                f"The model has an unknown part, {body['kind']!r}. Upgrade this package."
            )
        state = {name: self.decode(item) for name, item in body["state"].items()}
        state = migrated(body["kind"], state, self.version)
        self.parts.append(self.restored(KINDS[body["kind"]], state))
        return self.parts[-1]

    def restored(self, cls: type[Part], state: State) -> Part:
        """The part that has this state."""
        return restore(cls, state)


_BUILDERS: State = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "timestamp": pd.Timestamp,
    "labels": lambda items: np.array(items, dtype=object),
}
