"""The modules that a model ships in ``code_paths``, kept apart from all others of their names.

They stay out of ``sys.modules``. Their functions have an ``__import__`` of their own, so an import
that runs long after loading still finds the model's module.
"""

import builtins
import hashlib
import importlib
import importlib.util
import inspect
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from mlflow_conformal.core.types import Estimator
from mlflow_conformal.shipping.exposure import Namespace, exposed
from mlflow_conformal.shipping.files import Files, content_of
from mlflow_conformal.shipping.loaded import LOADED

OURS = __name__.partition(".")[0]


def module_name(path: Path) -> str | None:
    """The name that imports this file or folder, if any does."""
    if path.is_dir():
        return path.name if any(map(inspect.getmodulename, path.rglob("*"))) else None
    return inspect.getmodulename(path)


def digest(path: Path) -> bytes:
    """Equal for copies of a file or folder."""
    return hashlib.sha256(pickle.dumps(content_of(path))).digest()


def take_off_path(folder: Path) -> None:
    """Undo MLflow's putting a model's code ahead of the user's modules."""
    home = folder.resolve()
    sys.path[:] = [entry for entry in sys.path if not entry or Path(entry).resolve() != home]
    LOADED.arrange_path()


class Code:
    """A model's ``code`` folder, without the copy of this package."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.paths = sorted(p for p in files.path.glob("*") if p.name not in (OURS, "__pycache__"))
        self.digests = {
            name: digest(path)
            for path in self.paths
            if (name := module_name(path)) and name not in sys.stdlib_module_names
        }
        own_builtins = vars(builtins) | {"__import__": self._import}
        self.namespace = Namespace(files.path, frozenset(self.digests), own_builtins)
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            __getattr__=partial(getattr, importlib), import_module=self.import_module
        )
        if self.digests:
            LOADED.add(self)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within this, every import of one of its names finds its module."""
        if not self.digests:
            yield
            return
        with exposed(self.namespace):
            yield

    @contextmanager
    def loading(self) -> Iterator[None]:
        """`running`, and the functions and classes that are unpickled belong to this code."""
        # cloudpickle gives functions its own builtins, and would overwrite the methods of a class
        # that it has met before, which another version or the user's program may be using.
        settings = vars(cloudpickle.cloudpickle)
        own = {"__builtins__": self.namespace.builtins, "_DYNAMIC_CLASS_TRACKER_BY_ID": {}}
        with self.running():
            before = {name: settings[name] for name in own if self.digests and name in settings}
            settings.update({name: own[name] for name in before})
            try:
                yield
            finally:
                settings.update(before)

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """``importlib.import_module``, as this code sees it."""
        name = importlib.util.resolve_name(name, package)
        if not self.namespace.covers(name):
            return importlib.import_module(name)
        if name in (modules := self.namespace.modules):
            return modules[name]
        with self.running():
            return importlib.import_module(name)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        package = (globals or {}).get("__package__")
        full = importlib.util.resolve_name("." * level + name, package)
        # Callers in C, such as pickle, pass an empty list, and then look in sys.modules.
        if fromlist == [] or not self.namespace.covers(full):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return self._importlib if module is importlib else module
        known = self.namespace.modules
        if full in known and all(wanted in vars(known[full]) for wanted in fromlist or ()):
            return known[full if fromlist else full.partition(".")[0]]
        with self.running():
            return builtins.__import__(name, globals, locals, fromlist, level)


def importing_from(function: Estimator) -> Code | None:
    """The code that the imports in a function's body look in first."""
    owner = getattr(function.__builtins__.get("__import__"), "__self__", None)
    return owner if isinstance(owner, Code) else None
