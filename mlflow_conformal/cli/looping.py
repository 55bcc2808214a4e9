"""The commands of the closed loop: serve and feedback."""

import os
import shutil
from pathlib import Path
from typing import Any

from mlflow_conformal.cli.console import Console
from mlflow_conformal.cli.main import FAILED
from mlflow_conformal.cli.server import mlflow_command
from mlflow_conformal.cli.tables import kinds, label_type, one_or_list, pop_file_options, targets_of
from mlflow_conformal.endpoint import feedback as joining
from mlflow_conformal.endpoint import renewal
from mlflow_conformal.endpoint.inbox import Inbox, home
from mlflow_conformal.endpoint.records import ANSWER_ID
from mlflow_conformal.endpoint.saving import save_endpoint
from mlflow_conformal.files.reading import Reader
from mlflow_conformal.flavor.loading import load_judge, metadata_of
from mlflow_conformal.lifecycle.runs import key_part
from mlflow_conformal.lifecycle.versions import require_version, uri_of

# The endpoint tries again by itself, and MLflow's own retries would hide an outage for minutes.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


def serve(
    console: Console,
    uri: str,
    key: tuple[str, ...],
    host: str,
    port: int,
    workers: int,
    record: bool,
) -> None:
    """Become ``mlflow models serve`` on a new endpoint."""
    folder = home() / "endpoints" / key_part(f"{host}-{port}")
    shutil.rmtree(folder, ignore_errors=True)
    save_endpoint(uri, folder, key, record)
    flags = ["--host", host, "--port", str(port), "--workers", str(workers)]
    command, env = mlflow_command(
        "models", "serve", "-m", str(folder), "--env-manager", "local", *flags
    )
    console.note(f"Starting: {' '.join(command[2:])}")
    os.execve(command[0], command, _IMPATIENT | env)


def feedback(
    console: Console, uri: str, labels: Path, target: tuple[str, ...], renew: bool, **options: Any
) -> int:
    """Join a file of labels to the recorded answers, and renew if asked."""
    keys, version = Inbox(uri).keys(), require_version(uri)
    judge, groups = load_judge(uri_of(version)), list(options.pop("groups"))
    targets = targets_of(target, metadata_of(uri_of(version)), judge)
    calibration = judge.calibration_
    entity = options["entity"] or (calibration.sample_columns or {}).get("entity")
    key_columns = [ANSWER_ID, *(name for key in keys for name in key)]
    entities = [str(entity)] if entity else []
    types = kinds([*groups, *entities], "label") | kinds(key_columns, "verbatim")
    for name in targets:
        types |= label_type(name, calibration.classes, calibration.target_kind)
    required = [*targets, *groups, *filter(None, [options["entity"]])]
    reader = Reader(required, types, targets=targets, **pop_file_options(options))
    table = reader.read(labels, allow_empty=True)  # A quiet day brings no labels.
    result = joining.feedback(uri, table, table[one_or_list(targets)], groups or None, **options)
    names = "alarm alarms reasons counted matched unmatched repeated conflicting answers waiting"
    facts = {name: getattr(result, name) for name in names.split()}
    facts["metrics"] = {} if result.report is None else result.report.finite_metrics
    renewed = [renewal.renew(uri)] if renew else []
    for one in renewed:
        shown = ("outcome", "moved", "version", "previous", "reasons", "run_id")
        facts["renewal"] = {name: getattr(one, name) for name in shown}
    console.show(result, *renewed, model_uri=result.uri, **facts)
    # Another scheduler may have renewed it first.
    replaced = any(not result.uri.endswith(f"/{one.version}") for one in renewed)
    return FAILED if result.alarm and not replaced else 0
