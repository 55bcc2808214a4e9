"""Pickle the user's objects so that they load in a process that lacks the user's modules."""

import pkgutil
import site
import sys
import sysconfig
import threading
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from mlflow_conformal.core.errors import as_conformal_error
from mlflow_conformal.core.parts import Part, State
from mlflow_conformal.shipping.code import OURS, Code, importing_from, module_name
from mlflow_conformal.shipping.loaded import LOADED
from mlflow_conformal.storage import references
from mlflow_conformal.storage.codec import Contents, is_ours

# What tells where a module was on the machine that saved it.
_WHEREABOUTS = ("__file__", "__cached__", "__path__", "__spec__", "__loader__")
_registry_lock = threading.Lock()  # cloudpickle's list of modules is global.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Names no path and no module of ours. Notes the modules and the loaded code that it needs."""

    def __init__(self, file: Any, contents: Contents) -> None:
        super().__init__(file)
        self.contents = contents
        self.modules: set[str] = set()
        self.codes: set[Code] = set()

    def persistent_id(self, obj: Any) -> Any:
        return references.reference(obj, self.contents)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Part):
            return references.reduce_part(obj, self.contents)
        if isinstance(obj, MethodType) and is_ours(obj.__func__):
            return getattr, (obj.__self__, obj.__name__)
        if isinstance(obj, CodeType):
            return self.dispatch_table[CodeType](
                obj.replace(co_filename=Path(obj.co_filename).name)
            )
        if isinstance(obj, ModuleType):
            return self._in_loaded_code(obj, obj.__name__, "") or self._module(obj)
        module = getattr(obj, "__module__", None)
        name = getattr(obj, "__qualname__", None)
        if not callable(obj) or not isinstance(module, str) or not isinstance(name, str):
            return super().reducer_override(obj)
        return self._in_loaded_code(obj, module, name) or self._definition(obj, module)

    def _in_loaded_code(self, obj: Any, module: str, name: str) -> Any:
        """By name, if a loaded model ships it. The new model will ship that code too."""
        for code in LOADED.shipping(module):
            found = code.namespace.modules.get(module)
            for attribute in name.split(".") if name else ():
                found = getattr(found, attribute, None)
            if found is obj:
                self.codes.add(code)
                return pkgutil.resolve_name, (f"{module}:{name}",)
        return None

    def _module(self, module: ModuleType) -> Any:
        if is_ours(module):
            raise references.refusal(module)
        self.modules.add(module.__name__)
        build, (name, *by_value) = self.dispatch_table[ModuleType](module)
        return build, (name, *({k: v[k] for k in v if k not in _WHEREABOUTS} for v in by_value))

    def _definition(self, obj: Any, module: str) -> Any:
        """A class or function: by name if it can be imported, or else by value."""
        self.modules.add(module)
        reduced = super().reducer_override(obj)
        if isinstance(obj, FunctionType) and reduced is not NotImplemented:
            self._tidy(obj, reduced[1][1], reduced[2][1])
        elif is_ours(obj):
            raise references.refusal(obj)
        return reduced

    def _tidy(self, function: FunctionType, space: State, slots: State) -> None:
        """Edit cloudpickle's copies of a function's globals and attributes."""
        for name in _WHEREABOUTS:
            space.pop(name, None)
        if is_ours(function):
            space.update(__name__="__main__", __package__=None)
            slots["__module__"] = "__main__"
        submodules = slots["_cloudpickle_submodules"]
        submodules[:] = [module for module in submodules if not is_ours(module)]
        if code := importing_from(function):
            self.codes.add(code)
            # cloudpickle looked for the submodules that it uses in sys.modules, where they are not.
            submodules[:] = [one for one in submodules if not code.namespace.covers(one.__name__)]
            submodules += [one for name, one in code.namespace.modules.items() if "." in name]


def _is_loose(name: str, shipped: Sequence[Path]) -> bool:
    """Whether a module is the user's own source, neither installed nor shipped with the model."""
    file: str | None = getattr(sys.modules.get(name), "__file__", None)
    top = name.partition(".")[0]
    if not file or top in ("__main__", OURS) or name in sys.stdlib_module_names:
        return False
    homes: list[Any] = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("purelib"),
        *(path for path in shipped if module_name(path) == top),
    ]
    path = Path(file).resolve()
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not installed and not any(path.is_relative_to(Path(h).resolve()) for h in homes)


def dump(contents: Contents, path: Path, shipped: Sequence[Path]) -> tuple[set[str], set[Code]]:
    """Write the objects, with loose code by value. Gives the packages and code that they need."""
    with (
        _registry_lock,
        as_conformal_error("Pickling the model (code_paths= ships its source instead)"),
    ):
        already, loose = cloudpickle.list_registry_pickle_by_value(), set[str]()
        try:
            while True:  # Code pickled by value may name further loose modules.
                with path.open("wb") as file:
                    pickler = _Pickler(file, contents)
                    pickler.dump(contents.objects)
                tops = {name.partition(".")[0] for name in pickler.modules}
                found = {name for name in pickler.modules if _is_loose(name, shipped)}
                found -= loose | already
                if not found:
                    tops -= {OURS, *(name.partition(".")[0] for name in loose)}
                    return tops, pickler.codes
                for name in found:
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                loose |= found
        finally:
            for name in loose:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])
