"""How a pickle points to our classes and objects: by kind or public name, as modules will move."""

import copyreg
import importlib
import pickle
from types import ModuleType
from typing import IO, Any

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import KINDS, Part, State, kind_of, restore
from mlflow_conformal.models.folder import ModelFolder
from mlflow_conformal.shipping.code import OURS
from mlflow_conformal.storage.codec import Contents, is_ours
from mlflow_conformal.storage.migrations import class_of_format_1, migrated

_RESTORE = "restore"


def _restore(*_: object) -> None:
    """Stands for `Unpickler.restore`."""


def reduce_part(part: Part, contents: Contents) -> tuple[object, ...]:
    """One of our objects, or one of a user's subclass, as its class and state."""
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return new, (type(part),), contents.state_of(part), None, None, _restore


def reference(thing: object, contents: Contents) -> tuple[str, Any] | None:
    """The lasting name of a class, function or nested model of ours, if it has one."""
    if thing is _restore:
        return _RESTORE, None
    if type(thing) is ModelFolder:
        return "tree", contents.encode(thing)
    if not (callable(thing) or isinstance(thing, ModuleType)) or not is_ours(thing):
        return None
    if isinstance(thing, type) and issubclass(thing, Part) and kind_of(thing):
        return "kind", kind_of(thing)
    package, name = importlib.import_module(OURS), getattr(thing, "__name__", "")
    if thing is package:
        return "public", None
    return ("public", name) if name in package.__all__ and getattr(package, name) is thing else None


def refusal(thing: Any) -> ConformalError:
    """For what is ours and has no lasting name."""
    return ConformalError(
        f"Your code holds {getattr(thing, '__qualname__', thing.__name__)}, which is internal to "
        "this package and may move, so it cannot be saved. Use the names of the package's top "
        "level, and keep arrays rather than results such as reports or distributions."
    )


class Unpickler(pickle.Unpickler):
    """Resolves what `reference` wrote."""

    def __init__(self, file: IO[bytes], contents: Contents) -> None:
        super().__init__(file)
        self._contents = contents

    def persistent_load(self, pid: Any) -> Any:
        tag, name = pid
        if tag == _RESTORE:
            return self.restore
        if tag == "public":
            package = importlib.import_module(OURS)
            return package if name is None else getattr(package, name)
        return KINDS[name] if tag == "kind" else self._contents.decode(name)

    def restore(self, part: Part, state: State) -> None:
        """Fill a new part, as the nearest class of ours would be."""
        base: Any = next(one for one in type(part).__mro__ if is_ours(one))
        restore(base, migrated(kind_of(base), state, self._contents.version), into=part)

    def find_class(self, module: str, name: str) -> Any:
        if self._contents.version > 1 or module.partition(".")[0] != OURS:
            return super().find_class(module, name)
        package = importlib.import_module(OURS)
        return getattr(package, name) if name in package.__all__ else class_of_format_1(name)
