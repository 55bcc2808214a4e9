"""The base of every object that a saved model describes in its manifest."""

import inspect
from typing import Any, ClassVar, TypeAlias, TypeVar

from sklearn.base import BaseEstimator

State: TypeAlias = dict[str, Any]


class Part(BaseEstimator):  # type: ignore[misc]
    """A scikit-learn-style object that is saved by ``kind``, so that its class can move.

    Constructor parameters and attributes that end in ``_`` are saved. Their names belong to the
    saved format: renaming one needs a migration.
    """

    _kind: ClassVar[str] = ""

    def __init_subclass__(cls, kind: str = "") -> None:
        super().__init_subclass__()
        cls._kind = kind
        if kind:
            KINDS[kind] = cls

    def __post_init__(self) -> None:
        self._prepare()

    def _state(self) -> State:
        """Everything that is saved."""
        fitted = {k: v for k, v in vars(self).items() if k.endswith("_") and not k.startswith("_")}
        return {**self.get_params(deep=False), **fitted}

    def _prepare(self) -> None:
        """Build what is derived from the state, so that no request has to."""


P = TypeVar("P", bound=Part)
KINDS: dict[str, type[Part]] = {}


def kind_of(part: Part | type[Part]) -> str:
    """The name under which it is saved; empty for a user's subclass."""
    return part._kind


def state_of(part: Part) -> State:
    """Everything that is saved."""
    return part._state()


def restore(cls: type[P], state: State, into: P | None = None) -> P:
    """The inverse of `state_of`. Parameters that were added since take their defaults."""
    parameters = inspect.signature(cls.__init__).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    return _filled(cls.__new__(cls) if into is None else into, defaults | state)


def fresh(part: P) -> P:
    """An unfitted copy. Unlike ``clone``, it leaves the user's fitted objects fitted."""
    return type(part)(**part.get_params(deep=False))


def changed(part: P, **state: object) -> P:
    """A copy with some attributes changed."""
    return _filled(type(part).__new__(type(part)), vars(part) | state)


def _filled(part: P, state: State) -> P:
    part.__dict__.update(state)
    part._prepare()
    return part
