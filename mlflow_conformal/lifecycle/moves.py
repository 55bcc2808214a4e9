"""The moves of an alias, kept in the registered model's tags.

The registry has no transaction around an alias and a tag. So a move is written down first, then
made, then marked as done. After a crash in between, the alias itself tells whether it was made.
Of two processes that have both written a move down, at least one sees the other's, and withdraws.
"""

import json
import re
import secrets
import uuid
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from time import monotonic, sleep

import mlflow
from mlflow.entities.model_registry import RegisteredModel

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.lifecycle.runs import in_run
from mlflow_conformal.lifecycle.tags import on_unity_catalog, tag_key
from mlflow_conformal.lifecycle.versions import as_stored, holder, registered_model, unless_missing

_LONGEST_TRAIL = 200
# Unity Catalog allows 50 tags of 1,000 characters, so older moves go to a run.
_LONGEST_TRAIL_ON_UNITY, _MOST_TAGS_ON_UNITY = 90, 20
_ARCHIVE = "moves.json"
_SENTENCE = re.compile(
    r"(\S+): (\w+) from version (\w+) to (\d+)( \(unfinished\))?"
    r"(?:; evidence in run (\S+?))?(?:; rollbacks go to (.+))?"
)
# A move that stays unfinished for so long was cut short.
_SECONDS_TO_FINISH = 5


class AliasMovedError(ConformalError):
    """Someone else moved the alias while we were deciding."""


@dataclass(frozen=True)
class Move:
    """One move of an alias.

    Attributes
    ----------
    action
        ``promote``, ``renew`` or ``rollback``.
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

    def __str__(self) -> str:
        """As its tag holds it."""
        text = (
            f"{self.time}: {self.action} from version {self.previous or 'none'} to {self.version}"
        )
        if not self.done:
            text += " (unfinished)"
        if self.run_id:
            text += f"; evidence in run {self.run_id}"
        if self.trail:
            text += f"; rollbacks go to {', '.join(self.trail[::-1])}"
        return text


def _read(text: str) -> Move:
    """The inverse of ``str``. Format 1 has JSON."""
    if (found := _SENTENCE.fullmatch(text)) is None:
        return Move(**json.loads(text))
    time, action, previous, version, unfinished, run_id, trail = found.groups()
    back = re.findall(r"\d+", trail or "")[::-1]
    previous = None if previous == "none" else previous
    return Move(action, version, previous, back, run_id, time, not unfinished)


def _tagged(model: RegisteredModel) -> dict[str, str]:
    return {key: value for key, value in model.tags.items() if key.startswith(tag_key("history."))}


def _archived(model: RegisteredModel) -> dict[str, str]:
    run_id = model.tags.get(tag_key("archive"))
    run = unless_missing(mlflow.MlflowClient().get_run, run_id) if run_id else None
    return {} if run is None else mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/{_ARCHIVE}")


def _written(model: RegisteredModel, alias: str) -> dict[str, Move]:
    """The moves that were written down, by their keys, oldest first."""
    every = _archived(model) | _tagged(model)
    prefix = tag_key(f"history.{as_stored(model, alias)}.")
    own = [key for key in sorted(every) if re.fullmatch(rf"{re.escape(prefix)}\d+.\w{{4}}", key)]
    return {key: _read(every[key]) for key in own}


def _make_room(model: RegisteredModel) -> None:
    """Copy all moves to a run, and only then take the finished ones off the tags."""
    client, tagged = mlflow.MlflowClient(), _tagged(model)
    if len(tagged) >= _MOST_TAGS_ON_UNITY:
        with in_run(f"history {model.name}", child=True) as run_id:
            client.log_dict(run_id, _archived(model) | tagged, _ARCHIVE)
        client.set_registered_model_tag(model.name, tag_key("archive"), run_id)
        for key in [key for key, value in tagged.items() if _read(value).done]:
            client.delete_registered_model_tag(model.name, key)


def moves_of(model: RegisteredModel, alias: str) -> list[Move]:
    """The moves that took effect, oldest first."""
    written = list(_written(model, alias).values())
    next_seen = [*(move.previous for move in written[1:]), holder(model, alias)]
    return [
        replace(move, done=True)
        for move, seen in zip(written, next_seen, strict=False)
        if move.done or move.version == seen
    ]


def moved_aliases(model: RegisteredModel) -> list[str]:
    """The aliases that have a history, also those that no longer exist."""
    start = len(tag_key("history."))
    return sorted({re.sub(r".\d{5,}.\w{4}$", "", key[start:]) for key in _tagged(model)})


def history(name: str, alias: str = "champion") -> list[Move]:
    """List the promotions, renewals and rollbacks of an alias, oldest first.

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
    alias = as_stored(before, alias)

    def unmoved() -> dict[str, Move]:
        now = client.get_registered_model(before.name)
        if holder(now, alias) != previous:
            raise AliasMovedError(
                f"The alias {alias!r} moved from version {previous} to {holder(now, alias)} in the "
                "meantime, and was left there. Run this again."
            )
        return _written(now, alias)

    if on_unity_catalog():
        _make_room(client.get_registered_model(before.name))
    trail = trail[-(_LONGEST_TRAIL_ON_UNITY if on_unity_catalog() else _LONGEST_TRAIL) :]
    while True:
        deadline, known = monotonic() + _SECONDS_TO_FINISH, unmoved()
        while known and not [*known.values()][-1].done and monotonic() < deadline:
            sleep(0.1)
            known = unmoved()
        key = tag_key(f"history.{alias}.{len(known) + 1:05d}-{uuid.uuid4().hex[:4]}")
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = Move(action, version, previous, trail, run_id, now)
        client.set_registered_model_tag(before.name, key, str(entry))
        try:
            if unmoved().keys() <= {*known, key}:
                break
        except AliasMovedError:
            client.delete_registered_model_tag(before.name, key)
            raise
        client.delete_registered_model_tag(before.name, key)
        sleep(secrets.randbelow(300) / 1000)
    client.set_registered_model_alias(before.name, alias, version)
    entry = replace(entry, done=True)
    client.set_registered_model_tag(before.name, key, str(entry))
    return entry
