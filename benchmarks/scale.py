"""Everything else that users call, at the usual size and at ten times that."""

import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
import psutil

import mlflow_conformal as mc
from benchmarks.problems import GivenProbabilities, N, features, forecasts, forest, probabilities
from benchmarks.timing import header, row, timed
from mlflow_conformal.core.parts import fresh

_numbers = count()


def run() -> None:
    """Print the tables."""
    header("Call, ms", "10,000 rows", "100,000 rows")
    for make in (_lifecycle, _categories, _classes):
        small, large = make(N), make(10 * N)
        for name in small:
            row(name, timed(small[name], 0.5)[0], timed(large[name], 0.5)[0])
    print()
    _commands()
    print()
    _memory()


def _lifecycle(n: int) -> dict[str, Callable[[], Any]]:
    calibration, test = features(n, 1), features(n, 2)
    variants = {
        "plain": {},
        "variance": {"difficulty": "variance"},
        "cqr": {"nonconformity": "cqr"},
    }
    predictors = {
        k: mc.ConformalRegressor(forest(), **v).calibrate(*calibration) for k, v in variants.items()
    }
    predictor = predictors["variance"]
    report, name = mc.evaluate(predictor, *test), f"m{n}"
    mc.log_model(predictor, registered_model_name=name)
    served = mlflow.pyfunc.load_model(f"models:/{name}/1")
    return {
        "`calibrate`, 500 trees with variance": lambda: fresh(predictor).calibrate(*calibration),
        "pyfunc `predict`": lambda: served.predict(test[0]),
        "`save_model`": lambda: mc.save_model(predictor, f"saved{next(_numbers)}"),
        "`load_model`": lambda: mc.load_model(f"models:/{name}/1"),
        "`log_model` with a report and plots": lambda: mc.log_model(predictor, report=report),
        "`compare`, three variants, logged": lambda: mc.compare(predictors, *test),
        "`gate`": lambda: mc.gate(predictor, *test),
        "`check`": lambda: mc.check(f"models:/{name}/1", *features(n, 9 + next(_numbers))),
    }


def _categories(n: int) -> dict[str, Callable[[], Any]]:
    def rows(seed: int) -> tuple[pd.DataFrame, np.ndarray]:
        h, y = forecasts(n, seed)
        return pd.DataFrame(
            {"h": h[:, 0], "shop": np.random.default_rng(seed).integers(1000, size=n).astype(str)}
        ), y

    calibration, test = rows(0), rows(1)
    predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("shop")).calibrate(
        *calibration
    )
    return {
        "1,000 categories: `calibrate`": lambda: fresh(predictor).calibrate(*calibration),
        "1,000 categories: intervals": lambda: predictor.predict_interval(test[0]),
        "1,000 categories: report and its table": lambda: mc.evaluate(predictor, *test).groups,
    }


def _classes(n: int) -> dict[str, Callable[[], Any]]:
    calibration, test = probabilities(n, 0, 1000), probabilities(n, 1, 1000)
    classifier = mc.ConformalClassifier(
        GivenProbabilities().fit(test[0]), mondrian=mc.ByClass()
    ).calibrate(*calibration)
    return {
        "1,000 classes, `ByClass`: `calibrate`": lambda: fresh(classifier).calibrate(*calibration),
        "1,000 classes: sets": lambda: classifier.predict_set(test[0]),
        "1,000 classes: p-values": lambda: classifier.predict_p(test[0]),
        "1,000 classes: report and its table": lambda: mc.evaluate(classifier, *test).groups,
    }


def _process(*arguments: str) -> tuple[float, float]:
    """The seconds that a Python process takes, and its peak memory in MB."""
    start, peak = time.perf_counter(), 0
    env = os.environ | {"MLFLOW_TRACKING_URI": mlflow.get_tracking_uri()}
    process = psutil.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env
    )
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode not in (0, 1, 3):  # Any verdict of a gate or a check will do.
        raise AssertionError(f"{arguments} exited with {process.returncode}")
    return time.perf_counter() - start, peak / 1e6


def _commands() -> None:
    header("Command", "Seconds", "Peak memory, MB")
    row("`import mlflow_conformal`", *_process("-c", "import mlflow_conformal"))
    row("`import mlflow`, for scale", *_process("-c", "import mlflow"))
    for name, rows, seed in [("small", N, 0), ("large", 10 * N, 1), ("new", N, 2), ("newer", N, 3)]:
        X, y = features(rows, seed)
        pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(f"{name}.csv", index=False)
    head, _, body = Path("large.csv").read_text().partition("\n")
    with Path("huge.csv").open("w") as huge:
        huge.writelines([head + "\n", *[body] * 50])
    commands = {
        "`--help`": "--help",
        "`calibrate`, 10,000 rows, with training": "calibrate small.csv --target y --register cli",
        "`calibrate`, 100,000 rows": "calibrate large.csv --target y",
        "`compare`, 10,000 rows, the default variants": "compare small.csv --target y",
        "`promote`, 10,000 rows": "promote models:/cli/1 new.csv",
        "`check`, 10,000 rows": "check models:/cli/1 newer.csv",
        "`recalibrate`, 10,000 rows": "recalibrate models:/cli/1 newer.csv",
        "`inspect`": "inspect models:/cli/1",
        "`predict`, 100,000 rows": "predict models:/cli/1 large.csv -o out.csv",
        "`predict`, 5,000,000 rows (860 MB)": "predict models:/cli/1 huge.csv -o out.csv",
    }
    for name, command in commands.items():
        row(name, *_process("-m", "mlflow_conformal", *command.split()))


def _memory() -> None:
    header(
        "A million calibration rows and a million test rows",
        "Seconds",
        "Peak allocated, MB",
        "Goal",
    )
    calibration, test = forecasts(10**6, 0), forecasts(10**6, 1)
    for name, options in [
        ("Standard", {}),
        (
            "Normalized and Mondrian",
            {"difficulty": mc.Column(0), "mondrian": mc.Bins("prediction", 10)},
        ),
    ]:
        tracemalloc.start()
        start = time.perf_counter()
        mc.evaluate(mc.ConformalRegressor(mc.Column(0), **options).calibrate(*calibration), *test)
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        row(name, seconds, peak, "300" + (" **missed**" if peak > 300 else ""))
