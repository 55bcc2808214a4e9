"""The moves of an alias, kept in the registered model's tags.

The registry has no transaction around an alias and a tag. So a move is written down first, then
made, then marked as done. After a crash in between, the alias itself tells whether it was made.
"""

import json
import uuid
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime

import mlflow
from mlflow.entities.model_registry import RegisteredModel

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.lifecycle.runs import PREFIX
from mlflow_conformal.lifecycle.versions import holder, registered_model

_LONGEST_TRAIL = 200


class AliasMovedError(ConformalError):
    """Someone else moved the alias while we were deciding."""


@dataclass(frozen=True)
class Move:
    """One move of an alias.

    Attributes
    ----------
    action
        ``promote`` or ``rollback``.
    version, previous
        The new holder and the old one.
    trail
        The versions that rollbacks would go back to, the next one last.
    run_id
        The run with the evidence for a promotion.
    """

    action: str
    version: str
    previous: str | None
    trail: list[str]
    run_id: str | None
    time: str
    done: bool = False


def _prefix(alias: str) -> str:
    return f"{PREFIX}.history.{alias}."


def moves_of(model: RegisteredModel, alias: str) -> list[Move]:
    """The moves that took effect, oldest first."""
    keys = sorted(key for key in model.tags if key.startswith(_prefix(alias)))
    written = [Move(**json.loads(model.tags[key])) for key in keys]
    next_seen = [*(move.previous for move in written[1:]), holder(model, alias)]
    return [
        replace(move, done=True)
        for move, seen in zip(written, next_seen, strict=False)
        if move.done or move.version == seen
    ]


def history(name: str, alias: str = "champion") -> list[Move]:
    """List the promotions and rollbacks of an alias, oldest first.

    Parameters
    ----------
    name : str
        The registered model.
    alias : str, default="champion"
        The alias.

    Returns
    -------
    list of Move
        Each has an ``action``, ``version``, ``previous``, ``run_id`` and ``time``.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> _ = mc.promote("models:/price/1", X_test, y_test)
    >>> [move.action for move in mc.history("price")]
    ['promote']
    """
    return moves_of(registered_model(name), alias)


def trail_of(model: RegisteredModel, alias: str) -> list[str]:
    """The versions behind the alias's holder, even if it was last moved by hand."""
    moves, current = moves_of(model, alias), holder(model, alias)
    trail = [*moves[-1].trail, moves[-1].version] if moves else []
    return trail[: len(trail) - 1 - trail[::-1].index(current)] if current in trail else trail


def move(
    before: RegisteredModel,
    alias: str,
    action: str,
    version: str,
    trail: list[str],
    run_id: str | None = None,
) -> Move:
    """Move the alias, unless it has moved since ``before`` was read."""
    client, previous = mlflow.MlflowClient(), holder(before, alias)

    def unmoved() -> RegisteredModel:
        now = client.get_registered_model(before.name)
        if holder(now, alias) != previous:
            raise AliasMovedError(
                f"The alias {alias!r} moved from version {previous} to {holder(now, alias)} in the "
                "meantime, and was left there. Run this again."
            )
        return now

    number = sum(key.startswith(_prefix(alias)) for key in unmoved().tags) + 1
    key = f"{_prefix(alias)}{number:05d}-{uuid.uuid4().hex[:4]}"
    time = datetime.now(UTC).isoformat(timespec="seconds")
    entry = Move(action, version, previous, trail[-_LONGEST_TRAIL:], run_id, time)
    client.set_registered_model_tag(before.name, key, json.dumps(asdict(entry)))
    try:
        unmoved()
    except AliasMovedError:
        client.delete_registered_model_tag(before.name, key)
        raise
    client.set_registered_model_alias(before.name, alias, version)
    entry = replace(entry, done=True)
    client.set_registered_model_tag(before.name, key, json.dumps(asdict(entry)))
    return entry
