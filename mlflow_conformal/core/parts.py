"""The base of every object that a saved model describes in its manifest."""

import inspect
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator


class Part(BaseEstimator):  # type: ignore[misc]
    """A scikit-learn-style object that is saved by ``kind``, so that its class can move.

    Constructor parameters and attributes that end in ``_`` are saved. Their names belong to the
    saved format: renaming one needs a migration.
    """

    kinds: ClassVar[dict[str, type["Part"]]] = {}
    kind_name: ClassVar[str] = ""

    def __init_subclass__(cls, kind: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.kind_name = kind
        if kind:
            Part.kinds[kind] = cls

    def state(self) -> dict[str, Any]:
        """Everything that is saved."""
        fitted = {
            name: value
            for name, value in vars(self).items()
            if name.endswith("_") and not name.startswith("_")
        }
        return {**self.get_params(deep=False), **fitted}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        """The inverse of ``state``. Parameters that were added since take their defaults."""
        parameters = inspect.signature(cls.__init__).parameters.values()
        defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        part = cls.__new__(cls)
        part.__dict__.update(defaults | state)
        part.prepare()
        return part

    def prepare(self) -> None:
        """Build what is derived from the state, so that no request has to."""

    def fresh(self) -> Self:
        """An unfitted copy. Unlike ``clone``, it leaves the user's fitted objects fitted."""
        return type(self)(**self.get_params(deep=False))

    def replace(self, **state: Any) -> Self:
        """A copy with some attributes changed."""
        part = type(self).__new__(type(self))
        part.__dict__.update(vars(self) | state)
        part.prepare()
        return part
