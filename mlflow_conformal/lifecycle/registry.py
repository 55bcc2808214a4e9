"""Promote only what holds its guarantee, and go back when it stops holding."""

import re
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import mlflow
import pandas as pd
from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import PerRow, TableLike
from mlflow_conformal.evaluation.description import settings
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.evaluation.gate import Decision, gate
from mlflow_conformal.flavor.loading import NotConformalError, load
from mlflow_conformal.lifecycle import descriptions
from mlflow_conformal.lifecycle.journal import ATTEMPTS, Journal
from mlflow_conformal.lifecycle.moves import AliasMovedError, Move, move, trail_of
from mlflow_conformal.lifecycle.runs import PREFIX, RunLog, in_run
from mlflow_conformal.lifecycle.status import log_page
from mlflow_conformal.lifecycle.tags import has_alarmed, set_tag
from mlflow_conformal.lifecycle.tracking import write_report
from mlflow_conformal.lifecycle.versions import (
    holder,
    registered_model,
    require_holder,
    require_version,
    unless_missing,
    uri_of,
)

P = TypeVar("P", bound="Promotion")


@dataclass(frozen=True, repr=False, kw_only=True)
class Promotion(Decision):
    """The gate's decision, and what became of the alias.

    Attributes
    ----------
    name, alias, version : str
        The registered model, the alias, and the version that was judged.
    moved : bool
        Whether the alias was moved to ``version``.
    previous : str or None
        The version that held it when the gate began.
    run_id : str or None
        The run with the evidence; None in a dry run.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> result = mc.promote("models:/price/1", X_test, y_test, dry_run=True)
    >>> result.outcome, result.moved
    ('pass', False)
    """

    name: str
    alias: str
    version: str
    previous: str | None
    moved: bool = False
    run_id: str | None = None

    def blocks(self) -> list[str | pd.DataFrame]:
        alias = f"{self.name}@{self.alias}"
        if self.moved:
            result = f"{alias} now points to version {self.version}" + (
                f" (was {self.previous})" if self.previous else ""
            )
        else:
            result = f"{alias} was not moved" + ("" if self.run_id else " (dry run)")
        return [*super().blocks(), result + "."]


def promote(
    model_uri: str,
    X: TableLike,
    y: PerRow,
    alias: str = "champion",
    confidence: float | None = None,
    dry_run: bool = False,
    **options: Any,
) -> Promotion:
    """Run the gate against the alias's holder, and move the alias only on ``pass``.

    The rows of earlier attempts on this version count too, so a retry gains nothing by luck.

    Parameters
    ----------
    model_uri : str
        A registered version, such as ``models:/price/4``.
    X, y
        As for `evaluate`: labelled rows that neither version has seen.
    alias : str, default="champion"
        The alias to move.
    confidence : float, optional
        By default the level that the version serves, which is 0.9 unless it was logged otherwise.
    dry_run : bool, default=False
        Decide, but write nothing.
    **options
        Those of `gate`: ``groups``, ``tolerance``, ``margin``, ``max_unbounded``, ``time``,
        ``entity``, ``independent`` and ``unseen``.

    Returns
    -------
    Promotion
        The decision, and whether the alias moved.

    Examples
    --------
    >>> _ = mc.log_model(predictor, registered_model_name="price")
    >>> mc.promote("models:/price/1", X_test, y_test).moved
    True
    """
    if not re.fullmatch(r"[\w-]{1,200}", alias, re.ASCII) or re.fullmatch(
        r"(?i)latest|v\d+", alias
    ):
        raise ConformalError(f"{alias!r} cannot be an alias. Use a word such as 'champion'.")
    version = require_version(model_uri)
    model, number = registered_model(version.name), str(version.version)
    previous = holder(model, alias)
    challenger = load(uri_of(version))
    champion = None
    notes = []
    if previous not in (None, number):
        try:
            champion = load(f"models:/{model.name}/{previous}").predictor
        except NotConformalError:
            notes.append(f"Version {previous} is not a conformal model, so it sets no bar.")
    level = challenger.served.options.confidence if confidence is None else confidence
    attempts = Journal(version, "attempt", as_level(level))
    entries = attempts.entries(ATTEMPTS)
    earlier = [Evidence.from_bytes(attempts.read(entry)) for entry in entries]
    decision = gate(
        challenger.predictor, X, y, level, champion=champion, earlier=earlier, **options
    )
    result = Promotion(
        **vars(replace(decision, reasons=decision.reasons + notes)),
        name=model.name,
        alias=alias,
        version=number,
        previous=previous,
    )
    if dry_run:
        return result
    attempts.start(settings(challenger.predictor))
    attempts.add(ATTEMPTS, len(entries) + 1, "rows", "parquet", decision.evidence.to_bytes())
    # The logged model may be in another tracking store, or be an imported folder.
    logged = unless_missing(mlflow.get_logged_model, challenger.metadata.model_id or "none")
    with in_run(f"promote {model.name} v{number}", child=True) as run_id:
        log = RunLog(run_id, logged.model_id if logged else None)
        result = replace(result, run_id=run_id)
        asked = {key: value for key, value in options.items() if isinstance(value, str | float)}
        log.params(
            settings(challenger.predictor) | asked | {"uri": uri_of(version), "confidence": level}
        )
        write_report(log, result.report, plots=True)
        return conclude(log, model, version, result, level, "promote")


def conclude(
    log: RunLog,
    model: RegisteredModel,
    version: ModelVersion,
    result: P,
    confidence: float,
    action: str,
) -> P:
    """Record a decision, and on a pass move the alias, unless it moved since ``model`` was read."""
    _record(log, version, result, confidence)
    if result.outcome == "pass" and result.previous != result.version:
        trail = trail_of(model, result.alias) + ([result.previous] if result.previous else [])
        try:
            move(model, result.alias, action, result.version, trail, log.run_id)
            result = replace(result, moved=True)
        except AliasMovedError as error:
            result = replace(result, outcome="inconclusive", reasons=[str(error)])
            _record(log, version, result, confidence)
    log.note(result)
    descriptions.refresh(model.name, [result.version, result.previous])
    if result.moved:
        log_page(model.name, log.run_id)
    return result


def _record(log: RunLog, version: ModelVersion, result: Promotion, confidence: float) -> None:
    facts = {
        "gate": result.outcome,
        "gate.previous": result.previous or "none",
        "gate.reasons": " ".join(result.reasons),
        "gate.run_id": log.run_id,
    }
    for name, value in facts.items():
        set_tag(version, name, value)
    log.client.set_tag(log.run_id, f"{PREFIX}.gate", result.outcome)
    more = {
        "gate.alias": result.alias,
        "gate.confidence": confidence,
        "gate.reasons": result.reasons,
    }
    log.client.log_dict(log.run_id, facts | more, "decision.json")


def rollback(name: str, alias: str = "champion", force: bool = False) -> Move:
    """Give the alias back to its previous holder. Each call goes one step further back.

    Parameters
    ----------
    name : str
        The registered model.
    alias : str, default="champion"
        The alias.
    force : bool, default=False
        Accept a version whose last check raised an alarm.

    Returns
    -------
    Move
        With the ``version`` that now holds the alias, and the ``previous`` one.

    Examples
    --------
    >>> for version in (1, 2):
    ...     _ = mc.log_model(predictor, registered_model_name="price")
    ...     _ = mc.promote(f"models:/price/{version}", X_test, y_test)
    >>> mc.rollback("price").version
    '1'
    """
    model = registered_model(name)
    current, trail = require_holder(model, alias), trail_of(model, alias)
    target = None
    while trail and target is None:
        target = unless_missing(mlflow.MlflowClient().get_model_version, name, trail.pop())
    if target is None:
        raise ConformalError(
            f"No version that still exists held {name}@{alias} before version {current}."
        )
    if has_alarmed(target) and not force:
        raise ConformalError(
            f"The last check of version {target.version} raised an alarm, so its guarantee does "
            "not hold either. Recalibrate instead, or force the rollback."
        )
    done = move(model, alias, "rollback", str(target.version), trail)
    descriptions.refresh(name, [done.version, done.previous])
    return done
