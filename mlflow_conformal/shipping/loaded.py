"""The code of the models in memory, for imports of their modules that nothing else answers."""

import gc
import sys
import weakref
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow_conformal.shipping.code import Code


def _family(top: str, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    return {name: one for name, one in modules.copy().items() if name.partition(".")[0] == top}


class _Loaded(Loader):
    """Lends a model's module to the whole process, as long as its name can mean only that."""

    def __init__(self) -> None:
        self._codes: weakref.WeakSet[Code] = weakref.WeakSet()
        self._lent: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
        self._ever_on_path: set[str] = set()

    def add(self, code: "Code") -> None:
        """Take a new model's code, and withdraw the names that it makes ambiguous."""
        self._codes.add(code)
        self.arrange_path()
        weakref.finalize(code, self.arrange_path).atexit = False
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]
        for top, digest in code.digests.items():
            if (lender := self._lender(top)) and lender.digests[top] != digest:
                del self._lent[top]
                for name in _family(top, sys.modules):
                    del sys.modules[name]

    def arrange_path(self) -> None:
        """Worker processes inherit only ``sys.path``, so code that has no rival is at its end."""
        codes = list(self._codes)
        rivals = {
            top
            for code in codes
            for top, digest in code.digests.items()
            if any(other.digests.get(top, digest) != digest for other in codes)
        }
        users_path = self._users_path()
        alone = {str(code.files.path) for code in codes if rivals.isdisjoint(code.digests)}
        alone -= set(users_path)
        self._ever_on_path |= alone  # A program may restore an earlier sys.path.
        sys.path[:] = [*users_path, *sorted(alone)]

    def _users_path(self) -> list[str]:
        return [entry for entry in sys.path if entry not in self._ever_on_path]

    def shipping(self, name: str) -> list["Code"]:
        """Those that have the module ``name``."""
        return [code for code in list(self._codes) if code.namespace.covers(name)]

    def _lender(self, top: str) -> "Code | None":
        code = self._lent.get(top)
        return code if code and sys.modules.get(top) is code.namespace.modules.get(top) else None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        """Python's hook for finding a module."""
        if path is not None:
            lender = self._lender(name.partition(".")[0])
            found = lender is not None and lender.namespace.find_spec(name, path) is not None
            return ModuleSpec(name, self) if found else None
        if not self.shipping(name):
            return None
        specs = (
            one.find_spec(name, self._users_path() if one is PathFinder else None)
            for one in sys.meta_path
            if one is not self
        )
        return next(filter(None, specs), ModuleSpec(name, self))

    def exec_module(self, module: ModuleType) -> None:
        """Python's hook for running a module. It hands out what is left in ``sys.modules``."""
        top = module.__name__.partition(".")[0]
        code = self._lent[top] = self._lender(top) or self._only(top)
        del sys.modules[module.__name__]
        code.import_module(module.__name__)
        sys.modules.update(_family(top, code.namespace.modules))

    def _only(self, top: str) -> "Code":
        gc.collect()  # A model that is gone has no say.
        codes = self.shipping(top)
        if not codes:
            raise ModuleNotFoundError(f"No module named {top!r}", name=top)
        if len({code.digests[top] for code in codes}) > 1:
            raise ImportError(
                f"{len(codes)} loaded models ship a module {top!r}, and they differ. Import it "
                "with an import statement in the model's own code, or load only one of them.",
                name=top,
            )
        return codes[0]


LOADED = _Loaded()
