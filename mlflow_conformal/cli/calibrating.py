"""The commands that make predictors from a table: ``calibrate`` and ``compare``."""

import os
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

import mlflow

from mlflow_conformal.cli.console import Console
from mlflow_conformal.cli.main import DEFAULT_STORE, FAILED
from mlflow_conformal.cli.methods import Method, read_variants, usual_variants
from mlflow_conformal.cli.tables import pop_file_options, read_labelled
from mlflow_conformal.cli.workbench import Workbench
from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.fingerprints import fingerprints
from mlflow_conformal.core.sources import labelled
from mlflow_conformal.evaluation.description import describe
from mlflow_conformal.evaluation.display import as_text
from mlflow_conformal.evaluation.gate import refuse_seen_rows
from mlflow_conformal.evaluation.outcomes import as_levels, suffix
from mlflow_conformal.evaluation.report import Report, evaluate
from mlflow_conformal.flavor.connection import require_server
from mlflow_conformal.flavor.loading import load
from mlflow_conformal.lifecycle import comparison
from mlflow_conformal.lifecycle.runs import RunLog, in_run
from mlflow_conformal.lifecycle.tracking import log_model


def _connect(experiment: str | None, register: str | None) -> None:
    """Fail now, rather than after the work, if the results cannot be stored."""
    require_server()
    if register is not None and (not register.strip() or {"/", ":", "@"} & set(register)):
        raise ConformalError(f"--register needs a name without '/', ':' or '@', not {register!r}.")
    if experiment is not None and "MLFLOW_RUN_ID" not in os.environ:
        mlflow.set_experiment(experiment)


def _log(
    report: Report, register: str | None, target: str, flags: dict[str, Any], **options: Any
) -> dict[str, Any]:
    with in_run(f"calibrate {register or target}") as run_id:
        info = log_model(
            report.predictor,
            report=report,
            registered_model_name=register,
            confidence=float(report.outcomes.levels[0]),
            metadata={"target": target},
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
    store = f"MLFLOW_TRACKING_URI={DEFAULT_STORE} " * (mlflow.get_tracking_uri() == DEFAULT_STORE)
    command = f"{store}mlflow models serve -m {shlex.quote(uri)} --env-manager local"
    return f"Logged {uri}. To serve it:\n  {command}"


def calibrate(
    console: Console,
    confidence: tuple[float, ...],
    register: str | None,
    experiment: str | None,
    shift: Path | None,
    threshold_column: str | None,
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
        threshold_column=threshold_column,
        **options,
    )
    predictor = bench.calibrate(method, levels[0], shift)
    X, y, groups = bench.test_rows()
    with console.step("Evaluating and logging"):
        report = evaluate(predictor, X, y, levels, groups)
        refuse_seen_rows(predictor, report.outcomes.columns["fingerprint"])
        flags = {"data": bench.data.name, "target": bench.target, "seed": bench.seed}
        facts = _log(
            report, register, bench.target, flags, threshold_column=threshold_column, plots=plots
        )
    for level in as_levels(levels):
        if share := report.metrics[f"unbounded_rate_{suffix(level)}"]:
            needed = describe(predictor, float(level)).rows_needed
            console.note(
                f"Warning: {share:.1%} of the test rows are unbounded at {suffix(level)}%, which "
                f"needs {needed} calibration rows in each category. See `inspect`."
            )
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
    as_level(confidence)
    specs = read_variants(variant, variants)
    _connect(experiment, register)
    saved = {name: load(spec) for name, spec in specs.items() if isinstance(spec, str)}
    predictors, target = (
        {name: loaded.predictor for name, loaded in saved.items()},
        options["target"],
    )
    if saved and len(saved) == len(specs):  # Nothing to calibrate, so every row is a test row.
        data = options["test"] or options["data"]
        X, y = read_labelled(next(iter(saved.values())), list(predictors.values()), data, options)
        groups = options["groups"]
    else:
        named = [
            name for spec in specs.values() if isinstance(spec, Method) for name in spec.columns()
        ]
        bench = Workbench(console, file_options=pop_file_options(options), named=named, **options)
        for name, spec in (specs or usual_variants(str(bench.task), bench.has_votes)).items():
            if isinstance(spec, Method):
                console.note(f"Variant {name}")
                predictors[name] = bench.calibrate(spec, confidence)
        X, y, groups = bench.test_rows()
    for name, predictor in predictors.items():
        refuse_seen_rows(
            predictor, fingerprints(*predictor.read(labelled(X, y).local())), f"{name}'s "
        )
    with console.step(f"Comparing {len(predictors)} predictors"):
        result = comparison.compare(predictors, X, y, confidence, groups)
    facts, steps = {}, []
    if register and result.best:
        facts = _log(result.reports[result.best], register, target, {"variant": result.best})
        steps = [_next_steps(facts["model_uri"])]
    console.show(
        result, *steps, **facts | {"run_id": result.run_id}, best=result.best, table=result.table
    )
    return 0 if result.best else FAILED
