"""Pickle the user's objects so that they load in a process that lacks the user's modules."""

import site
import sys
import sysconfig
import threading
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from mlflow_conformal.core.errors import blaming

_OURS = __name__.partition(".")[0]
_registry_lock = threading.Lock()  # cloudpickle's list of modules is global.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the modules that the pickle names."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, type | FunctionType):
            self.modules.add(obj.__module__ or "")
        return super().reducer_override(obj)


def _is_loose(name: str, shipped: Sequence[Path]) -> bool:
    """Whether a module is the user's own source, neither installed nor shipped with the model."""
    file: str | None = getattr(sys.modules.get(name), "__file__", None)
    if not file or name in ("__main__", _OURS) or name in sys.stdlib_module_names:
        return False
    homes: list[Any] = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("purelib"),
    ]
    path = Path(file).resolve()
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not installed and not any(
        path.is_relative_to(Path(h).resolve()) for h in [*homes, *shipped]
    )


def dump(objects: list[Any], path: Path, shipped: Sequence[Path]) -> set[str]:
    """Write the objects, with loose code by value. Gives the installed packages that they need."""
    with _registry_lock, blaming("Pickling the model (code_paths= ships its source instead)"):
        already, loose = cloudpickle.list_registry_pickle_by_value(), set[str]()
        try:
            while True:  # Code pickled by value may name further loose modules.
                with path.open("wb") as file:
                    pickler = _Pickler(file)
                    pickler.dump(objects)
                tops = {name.partition(".")[0] for name in pickler.modules}
                found = {name for name in pickler.modules if name.partition(".")[0] != _OURS}
                found = {name for name in found if _is_loose(name, shipped)} - loose - already
                if not found:
                    return tops - {name.partition(".")[0] for name in loose} - {_OURS}
                for name in found:
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                loose |= found
        finally:
            for name in loose:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])
