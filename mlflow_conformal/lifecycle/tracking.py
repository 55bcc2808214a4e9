"""Log a predictor and its report."""

from inspect import signature
from typing import Any

import mlflow
import numpy as np
from mlflow.models import Model
from mlflow.models.model import ModelInfo

from mlflow_conformal.core.checks import suffix
from mlflow_conformal.core.errors import ConformalError, count, suggestion
from mlflow_conformal.evaluation.description import describe, settings
from mlflow_conformal.evaluation.evidence import digest
from mlflow_conformal.evaluation.report import Report
from mlflow_conformal.flavor import FLAVOR_NAME, saving
from mlflow_conformal.lifecycle import descriptions
from mlflow_conformal.lifecycle.runs import PREFIX, RunLog, as_markdown, as_params, in_run, key_part
from mlflow_conformal.lifecycle.tags import on_unity_catalog, tag_key
from mlflow_conformal.lifecycle.versions import require_usable_name
from mlflow_conformal.predictors.base import Predictor, as_predictor

# Past this, a grouping's coverage is in the table only: the UI cannot chart so many metrics.
_MOST_GROUP_METRICS = 100
_TAGGED = ("task", "guarantee", "calibration_id")


def log_model(
    predictor: Predictor,
    name: str = "model",
    report: Report | None = None,
    registered_model_name: str | None = None,
    tags: dict[str, str] | None = None,
    plots: bool = True,
    **options: Any,
) -> ModelInfo:
    """Log a predictor in the active run, or in a run of its own.

    Parameters
    ----------
    predictor : Predictor
        A calibrated predictor.
    name : str, default="model"
        The logged model's name.
    report : Report, optional
        Its result from `evaluate`, to log on the run and on the model.
    registered_model_name : str, optional
        Register a new version under this name, once everything else is logged.
    tags : dict, optional
        Tags for the logged model and the version.
    plots : bool, default=True
        Whether to draw the report's figures.
    **options
        Those of `save_model`, such as ``confidence`` and ``threshold_column``.

    Returns
    -------
    mlflow.models.model.ModelInfo
        With the ``model_uri`` and any ``registered_model_version``.

    Examples
    --------
    >>> info = mc.log_model(predictor, report=mc.evaluate(predictor, X_test, y_test))
    >>> mc.load_model(info.model_uri).calibration_id == predictor.calibration_id
    True
    """
    params = settings(as_predictor(predictor))
    known = signature(saving.save_model).parameters
    for option in options.keys() - known.keys():
        raise ConformalError(
            f"log_model has no option {option!r}. {suggestion(option, ['name', *known])}"
        )
    if report is not None and report.calibration_id != predictor.calibration_id:
        raise ConformalError("The report is of another calibration. Evaluate this predictor.")
    require_usable_name(registered_model_name)
    if registered_model_name is not None and on_unity_catalog():  # It demands an input signature.
        options.setdefault("input_schema", True)
    tags = as_params({key: params[key] for key in _TAGGED}) | (tags or {})
    with in_run(f"calibrate {registered_model_name or name}") as run_id:
        log = RunLog(run_id)
        # Model.log would give this model an earlier one's params, and the metrics at its step.
        earlier = log.client.get_run(run_id).data.params
        own = {key: value for key, value in earlier.items() if not key.startswith(f"{PREFIX}.")}
        step = 0 if own == earlier else -1
        log.model_id = mlflow.initialize_logged_model(
            name, run_id, {k: str(v) for k, v in tags.items()}, own | as_params(params), FLAVOR_NAME
        ).model_id
        info: ModelInfo = Model.log(
            None,
            saving,
            name=name,
            model_id=log.model_id,
            step=step,
            predictor=predictor,
            **options,
        )
        log.params(params)
        log.dataset("calibration", predictor.calibration_.rows.digest, len(predictor.calibration_))
        if predictor.candidates is not None:
            log.table(predictor.candidates, f"{log.free_folder('auto')}/candidates.json")
        if report is not None:
            write_report(log, report, plots)
        log.note(*([] if report is None else [report]), describe(predictor).summary)
    if registered_model_name is not None:
        ours = f"{PREFIX}."
        tags = {
            tag_key(k.removeprefix(ours)) if k.startswith(ours) else k: v for k, v in tags.items()
        }
        if report is not None:
            tags[tag_key("measured")] = (
                f"On {count(len(report))}, {report.summary[:1].lower()}{report.summary[1:]}"[:500]
            )
        version = mlflow.register_model(info.model_uri, registered_model_name, tags=tags)
        info.registered_model_version = version.version
        log.client.update_model_version(
            version.name,
            str(version.version),
            as_markdown(describe(predictor, options.get("confidence"))),
        )
        descriptions.refresh(version.name, [version.version])
    return info


def log_report(report: Report, model_id: str | None = None, plots: bool = True) -> None:
    """Log a report in the active run, or in a run of its own.

    Parameters
    ----------
    report : Report
        From `evaluate`.
    model_id : str, optional
        A logged model that gets the metrics too.
    plots : bool, default=True
        Whether to draw the figures.

    Examples
    --------
    >>> mc.log_report(mc.evaluate(predictor, X_test, y_test), plots=False)
    """
    with in_run("evaluate") as run_id:
        log = RunLog(run_id, model_id)
        log.params(settings(report.predictor))
        write_report(log, report, plots)


def write_report(log: RunLog, report: Report, plots: bool) -> None:
    """Log the report's rows as a dataset, its metrics, its table and its figures."""
    dataset = log.dataset("evaluation", digest(report.evaluation.fingerprints), len(report))
    log.metrics(report.finite_metrics | group_metrics(report), dataset)
    write_artifacts(log, report, plots)


def write_artifacts(log: RunLog, report: Report, plots: bool) -> list[str]:
    """Log the table by group and the figures. Gives their paths."""
    folder = log.free_folder("report")
    paths = [f"{folder}/groups.json"]
    log.table(report.groups, paths[0])
    for kind in report.plot_kinds if plots else ():
        paths.append(f"{folder}/{kind}.png")
        log.figure(lambda ax, kind=kind: report.plot(kind, ax), paths[-1])  # type: ignore[misc]
    return paths


def group_metrics(report: Report) -> dict[str, float]:
    """Each group's coverage, under keys such as ``group/class/RB/coverage_90``."""
    table = report.groups.iloc[1:]
    table = table[table.groupby("grouping")["rows"].transform("size") <= _MOST_GROUP_METRICS]
    folders = [
        f"group/{key_part(a)}/{key_part(b)}"
        for a, b in zip(table["grouping"], table["group"], strict=True)
    ]
    levels = report.evaluation.by_level.items()
    return {
        f"{folder}/{key}": float(value)
        for key in (f"{claim.name}_{suffix(level)}" for level, at in levels for claim in at.claims)
        for folder, value in zip(folders, np.asarray(table[key]), strict=True)
        if np.isfinite(value)
    }
