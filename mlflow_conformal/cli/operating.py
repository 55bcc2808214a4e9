"""The commands for a model in use: promote, check, recalibrate, rollback, status, inspect."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from mlflow_conformal.cli.console import Console
from mlflow_conformal.cli.main import FAILED, INCONCLUSIVE
from mlflow_conformal.cli.tables import read_labelled
from mlflow_conformal.core.errors import printable
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.evaluation.description import describe
from mlflow_conformal.evaluation.display import as_text
from mlflow_conformal.flavor import FLAVOR_NAME
from mlflow_conformal.flavor.loading import NotConformalError, load, loading_once
from mlflow_conformal.lifecycle import monitor, recalibration, registry
from mlflow_conformal.lifecycle import status as states
from mlflow_conformal.lifecycle.moves import moves_of
from mlflow_conformal.lifecycle.tags import tag
from mlflow_conformal.lifecycle.versions import (
    find_version,
    holder,
    registered_model,
    require_version,
    uri_of,
)


@loading_once()
def promote(console: Console, uri: str, data: Path, **options: Any) -> int:
    """Run the gate, and move the alias on ``pass``."""
    version, rivals = require_version(uri), []
    if (number := holder(registered_model(version.name), options["alias"])) is not None:
        # The holder may read columns that the challenger does not.
        with suppress(NotConformalError):
            rivals.append(load(f"models:/{version.name}/{number}").predictor)
    X, y = read_labelled(load(uri_of(version)), rivals, data, options)
    result = registry.promote(uri_of(version), X, y, **options)
    facts = {
        name: value for name, value in vars(result).items() if name not in ("report", "evidence")
    }
    console.show(result, model_uri=uri_of(version), **facts, metrics=result.report.finite_metrics)
    return {"pass": 0, "fail": FAILED, "inconclusive": INCONCLUSIVE}[result.outcome]


@loading_once()
def check(console: Console, uri: str, data: Path, **options: Any) -> int:
    """Add a batch to the monitor."""
    X, y = read_labelled(load(uri_of(require_version(uri))), [], data, options)
    result = monitor.check(uri, X, y, **options)
    facts = {
        name: getattr(result, name)
        for name in ("alarm", "alarms", "over_covers", "reasons", "counted", "run_id")
    }
    console.show(result, model_uri=result.uri, **facts, metrics=result.report.finite_metrics)
    return FAILED if result.alarm else 0


@loading_once()
def recalibrate(
    console: Console, uri: str, data: Path, register: str | None, **options: Any
) -> None:
    """Log a version with new scores."""
    version = find_version(uri)
    uri, name = (uri, register) if version is None else (uri_of(version), register or version.name)
    X, y = read_labelled(load(uri), [], data, options)
    with console.step("Recalibrating"):
        info = recalibration.recalibrate(uri, X, y, registered_model_name=name, **options)
    new = f"models:/{name}/{info.registered_model_version}" if name else info.model_uri
    text = f"Logged {new}, from {uri}. No alias moved: promote it on rows that it has not seen."
    guarantee = Guarantee(info.flavors[FLAVOR_NAME]["guarantee"])
    lines = printable(text), f"Guarantee: {guarantee.statement}"
    console.show(*lines, guarantee=guarantee.value, model_uri=new, parent=uri, run_id=info.run_id)


def rollback(console: Console, name: str, alias: str, force: bool) -> None:
    """Give the alias back."""
    move = registry.rollback(name, alias, force)
    text = f"{name}@{alias} now points to version {move.version} (was {move.previous})."
    console.show(printable(text), model_uri=f"models:/{name}/{move.version}", **asdict(move))


def status(console: Console, name: str, html: Path | None) -> int:
    """Say what is live, and whether it holds."""
    result = states.status(name, html)
    console.show(result, alarm=result.alarm, live=result.live, decisions=result.decisions)
    return FAILED if result.alarm else 0


def inspect(console: Console, uri: str, confidence: float | None) -> None:
    """Describe a model, and its standing in the registry."""
    version = find_version(uri)
    uri = uri if version is None else uri_of(version)
    served = load(uri).served
    description = describe(served.predictor, confidence)
    standing, parts = {"confidence": str(served.options.confidence)}, []
    if version is not None:
        model = registered_model(version.name)
        standing |= {"aliases": ", ".join(version.aliases) or "none"}
        tagged = {name: tag(version, name) for name in ("parent", "gate", "last_check")}
        standing |= {name: value for name, value in tagged.items() if value is not None}
        moves = [
            {"alias": alias} | asdict(move)
            for alias in model.aliases
            for move in moves_of(model, alias)
        ]
        if moves:
            table = pd.DataFrame(moves)[["time", "alias", "action", "previous", "version"]]
            parts = [f"Moves of its model's aliases:{as_text(table.fillna('none'))}"]
    lines = "\n".join(
        printable(f"  {key.replace('_', ' '):<17}{value}") for key, value in standing.items()
    )
    console.show(
        f"{printable(uri)}\n{lines}",
        description,
        *parts,
        model_uri=uri,
        **description.settings | standing | {"confidence": served.options.confidence},
        stores=description.discloses,
        assumptions=description.assumptions,
        categories=description.categories,
    )
