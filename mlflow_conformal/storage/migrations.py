"""Bring the parts of older formats up to date. Nothing else in the package knows of them.

A new constructor parameter needs no step here, since a restored part takes its default. A step is
for state whose meaning changed, and must keep the old model's answers.
"""

import hashlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.used_rows import UsedRows
from mlflow_conformal.models.encoding import text_hash

FORMAT_VERSION = 2

State: TypeAlias = dict[str, Any]


def _ledger_of_format_1(state: State) -> State:
    """Its id was a hash of the ledger alone, and it kept each row's fingerprint."""
    digest = hashlib.sha256(repr(state["names"]).encode())
    for values in (*state["scores"].values(), *state["rows"].values(), *(state["adapted"] or ())):
        digest.update(np.ascontiguousarray(values).data)
    rows = dict(state["rows"])
    calibrated, spent = UsedRows(rows.pop("fingerprint")), UsedRows(state["spent"])
    return state | {
        "rows": rows,
        "calibrated": calibrated,
        "spent": spent,
        "id": digest.hexdigest()[:8],
    }


def _encoder_of_format_1(state: State) -> State:
    """It kept text as it was. A long hash tells the same values apart."""
    levels = {place: list(map(text_hash, names)) for place, names in state["levels_"].items()}
    return state | {"levels_": levels, "modulus": 2**32}


# By the format that they start from, and the kind of part.
_STEPS: dict[int, dict[str, Callable[[State], State]]] = {
    1: {
        "aps": lambda state: state | {"own_share": 1.0},
        "encoder": _encoder_of_format_1,
        "ledger": _ledger_of_format_1,
    },
}


def migrated(kind: str, state: State, version: int) -> State:
    """The state of a part that was saved in format ``version``, as the present format has it."""
    for older in range(version, FORMAT_VERSION):
        state = _STEPS[older].get(kind, dict)(state)
    return state


def migrate_pickled(value: Any, version: int, done: set[int]) -> None:
    """Migrate, in place, the parts inside a user's subclass, which format 1 pickled whole."""
    if id(value) in done or not isinstance(value, Part | list | tuple | dict):
        return
    done.add(id(value))
    inner = vars(value) if isinstance(value, Part) else value
    for item in inner.values() if isinstance(inner, dict) else inner:
        migrate_pickled(item, version, done)
    if isinstance(value, Part) and value.kind_name:
        state = migrated(value.kind_name, value.__dict__, version)
        value.__dict__.update(vars(value.restore(state)))
