"""Lend names in ``sys.modules`` to one model's modules for a while, then give them back."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


class Namespace:
    """The modules of one folder. While it is `exposed`, their names mean them and no others."""

    def __init__(self, folder: Path, names: frozenset[str], builtins: dict[str, Any]) -> None:
        self.folder = folder
        self.names = names
        self.builtins = builtins
        self.modules: dict[str, ModuleType] = {}

    def covers(self, name: str) -> bool:
        """Whether the folder has this module, or its top package."""
        return name.partition(".")[0] in self.names

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        """Python's hook for finding a module."""
        spec = PathFinder.find_spec(name, path or [str(self.folder)]) if self.covers(name) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self.builtins)
        if spec and spec.submodule_search_locations is not None:
            # A package without __init__.py would otherwise follow sys.path.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec

    def swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Put ``modules`` under its names in ``sys.modules``. Gives those that were there."""
        before = {name: sys.modules.pop(name) for name in list(sys.modules) if self.covers(name)}
        sys.modules.update(modules)
        return before


class _Loader(SourceFileLoader):
    """Gives a module its own ``__import__``, and leaves no bytecode in the model's folder."""

    def __init__(self, name: str, path: str, builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = builtins

    def exec_module(self, module: Any) -> None:
        # cloudpickle sends a module to workers with its loader, so that must be a plain one.
        module.__loader__ = module.__spec__.loader = SourceFileLoader(self.name, self.path)
        module.__builtins__ = self._builtins
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


@dataclass
class _Loan:
    """A namespace on show, the modules that it hides, and the threads that use it."""

    namespace: Namespace
    hidden: dict[str, ModuleType]
    threads: list[int] = field(default_factory=list)


_loans: list[_Loan] = []
_turn = threading.Condition()


@contextmanager
def exposed(namespace: Namespace) -> Iterator[None]:
    """Threads share one namespace, and take turns with different ones. A thread may nest them."""
    thread = threading.get_ident()

    def is_on_show() -> bool:
        return bool(_loans) and _loans[-1].namespace is namespace

    with _turn:
        _turn.wait_for(lambda: not _loans or is_on_show() or thread in _loans[-1].threads)
        if not is_on_show():
            _loans.append(_Loan(namespace, namespace.swap(namespace.modules)))
            sys.meta_path = [namespace, *sys.meta_path]  # Other threads may be reading the list.
        loan = _loans[-1]
        loan.threads.append(thread)
    try:
        yield
    finally:
        with _turn:
            loan.threads.remove(thread)
            while _loans and not _loans[-1].threads:
                _give_back(_loans.pop())
            _turn.notify_all()


def _give_back(loan: _Loan) -> None:
    finders = list(sys.meta_path)
    finders.remove(loan.namespace)
    sys.meta_path = finders
    loan.namespace.modules = loan.namespace.swap(loan.hidden)
