"""The commands that make predictors from a table: ``calibrate`` and ``compare``."""

import os
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import mlflow

from mlflow_conformal.cli.console import Console
from mlflow_conformal.cli.main import DEFAULT_STORE, FAILED
from mlflow_conformal.cli.methods import Method, read_variants
from mlflow_conformal.cli.tables import Flags, one_or_list, pop_file_options, read_labelled
from mlflow_conformal.cli.workbench import Workbench
from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.contracts import Request
from mlflow_conformal.core.errors import UnboundedWarning
from mlflow_conformal.core.parts import changed
from mlflow_conformal.evaluation.description import describe
from mlflow_conformal.evaluation.display import as_text
from mlflow_conformal.evaluation.observation import as_levels, observe
from mlflow_conformal.evaluation.premises import refuse_seen_rows
from mlflow_conformal.evaluation.report import Report, evaluate
from mlflow_conformal.flavor.connection import require_server
from mlflow_conformal.flavor.loading import load
from mlflow_conformal.inputs.used_rows import UsedRows
from mlflow_conformal.lifecycle import comparison
from mlflow_conformal.lifecycle.runs import RunLog, in_run
from mlflow_conformal.lifecycle.tracking import log_model
from mlflow_conformal.lifecycle.versions import require_usable_name
from mlflow_conformal.premises.sample import Sample

_DEPENDENCE = ("time", "entity", "independent", "unseen")


def _connect(experiment: str | None, register: str | None) -> None:
    """Fail now, rather than after the work, if the results cannot be stored."""
    require_server()
    require_usable_name(register)
    if experiment is not None and "MLFLOW_RUN_ID" not in os.environ:
        mlflow.set_experiment(experiment)


def _log(
    report: Report, register: str | None, target: Sequence[str], flags: Flags, **options: Any
) -> Flags:
    with in_run(f"calibrate {register or ', '.join(target)}") as run_id:
        info = log_model(
            report.predictor,
            report=report,
            registered_model_name=register,
            confidence=float(report.evaluation.level),
            metadata={"target": one_or_list(target)},
            **options,
        )
        RunLog(run_id).params(flags)
    version = info.registered_model_version
    return {
        "model_uri": f"models:/{register}/{version}" if register else info.model_uri,
        "model_id": info.model_id,
        "run_id": run_id,
    }


def _next_steps(uri: str) -> str:
    # MLflow's own commands need telling where our default store is.
    store = (
        f"MLFLOW_TRACKING_URI={DEFAULT_STORE} "
        if mlflow.get_tracking_uri() == DEFAULT_STORE
        else ""
    )
    command = f"{store}mlflow models serve -m {shlex.quote(uri)} --env-manager local"
    return f"Logged {uri}. To serve it:\n  {command}"


def calibrate(
    console: Console,
    confidence: tuple[float, ...],
    register: str | None,
    experiment: str | None,
    shift: Path | None,
    threshold_column: str | None,
    quantile_column: str | None,
    plots: bool,
    **options: Any,
) -> None:
    """Calibrate, evaluate and log."""
    levels = [float(level) for level in as_levels(confidence or 0.9)]
    method = Method(**{field.name: options.pop(field.name) for field in fields(Method)})
    _connect(experiment, register)
    bench = Workbench(
        console,
        file_options=pop_file_options(options),
        named=method.columns(),
        refits=method.cv is not None,
        needs_classes=method.needs_classes,
        param_columns=(threshold_column, quantile_column),
        **options,
    )
    with warnings.catch_warnings(action="ignore", category=UnboundedWarning):  # Said below.
        predictor = bench.calibrate(method, levels[0], shift)
    X, y, groups = bench.test_rows()
    with console.step("Evaluating and logging"):
        report = evaluate(predictor, X, y, levels, groups, **bench.declared("test"))
        refuse_seen_rows(report.evaluation)
        flags = {"data": bench.data.name, "target": ", ".join(bench.target), "seed": bench.seed}
        facts = _log(
            report,
            register,
            bench.target,
            flags,
            threshold_column=threshold_column,
            quantile_column=quantile_column,
            plots=plots,
        )
    for level in as_levels(levels):
        predictor.calibration_.warn_of_shortfalls(level)
    method_line = describe(predictor).summary
    tried = (
        [] if predictor.candidates is None else [f"Methods tried:{as_text(predictor.candidates)}"]
    )
    console.show(
        *tried,
        f"{method_line}\n{report}",
        _next_steps(facts["model_uri"]),
        **facts,
        task=predictor.task,
        guarantee=report.guarantee,
        assumptions=report.assumptions,
        calibration_id=predictor.calibration_id,
        metrics=report.finite_metrics,
    )


def compare(
    console: Console,
    confidence: float,
    register: str | None,
    experiment: str | None,
    variant: tuple[str, ...],
    variants: Path | None,
    **options: Any,
) -> int:
    """Rank variants, and register the best if asked."""
    level = as_level(confidence)
    specs = read_variants(variant, variants)
    _connect(experiment, register)
    saved = {name: load(spec) for name, spec in specs.items() if isinstance(spec, str)}
    predictors = {name: loaded.predictor for name, loaded in saved.items()}
    target = options["target"]
    if saved and len(saved) == len(specs):  # Nothing to calibrate, so every row is a test row.
        data = options["test"] or options["data"]
        X, y = read_labelled(next(iter(saved.values())), list(predictors.values()), data, options)
        groups, declared = options["groups"], {name: options[name] for name in _DEPENDENCE}
    else:
        methods = {name: spec for name, spec in specs.items() if isinstance(spec, Method)}
        bench = Workbench(
            console,
            file_options=pop_file_options(options),
            named=[name for method in methods.values() for name in method.columns()],
            refits=any(method.cv for method in methods.values()),
            needs_classes=any(method.needs_classes for method in methods.values()),
            **options,
        )
        for name, method in (methods or bench.candidates(level)).items():
            console.note(f"Variant {name}")
            predictors[name] = bench.calibrate(method, confidence)
        (X, y, groups), declared = bench.test_rows(), bench.declared("test")
    for name, predictor in predictors.items():
        sample = Sample.of(X, y, **declared)
        request = Request(level, diagnostics="none")
        refuse_seen_rows(observe([predictor], sample, [level], None, request)[0], name)
    with console.step(f"Comparing {len(predictors)} predictors"):
        result = comparison.compare(predictors, X, y, confidence, groups, **declared)
    facts, steps = {}, []
    if register and result.best:
        best = result.reports[result.best]
        if len(predictors) > 1:  # The winner did well on these rows partly by luck.
            chosen_on = UsedRows(best.evaluation.fingerprints)
            best.predictor.calibration_ = changed(
                best.predictor.calibration_, selection_rows=chosen_on
            )
        facts = _log(best, register, target, {"variant": result.best})
        steps = [_next_steps(facts["model_uri"])]
    console.show(
        result, *steps, **facts | {"run_id": result.run_id}, best=result.best, table=result.table
    )
    return 0 if result.best else FAILED
