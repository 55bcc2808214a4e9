"""A hash of everything in a part, the user's own models and functions included."""

import hashlib
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from mlflow_conformal.core.parts import Part, state_of


def digest_of(value: Any) -> str:
    """Hexadecimal digits that differ for parts which could answer differently."""
    digest, visited = hashlib.sha256(), dict[int, Any]()

    def add(item: Any) -> None:
        if isinstance(item, Part):
            if id(item) not in visited:
                visited[id(item)] = item
                add([type(item).__name__, sorted(state_of(item).items())])
        elif isinstance(item, dict | list | tuple):
            digest.update(f"[{len(item)}".encode())
            for inner in item.items() if isinstance(item, dict) else item:
                add(inner)
        elif isinstance(item, np.ndarray):
            if item.dtype.kind in "fiub":
                digest.update(np.ascontiguousarray(item).data)
            else:
                add(item.tolist())
        elif isinstance(item, str | int | float | np.generic | None):
            digest.update(f"{item},".encode())
        else:
            with suppress(Exception):  # What cannot be pickled is refused when it is saved.
                cloudpickle.dump(item, SimpleNamespace(write=digest.update))

    add(value)
    return digest.hexdigest()
