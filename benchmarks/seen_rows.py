"""How often training rows are caught and fresh rows refused, on the real tables in a folder.

Run ``python -m benchmarks.seen_rows FOLDER [SEED]``.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.timing import header, row
from mlflow_conformal.core.types import Array
from mlflow_conformal.premises.seen import training_evidence

# File, target, kind of model, columns to drop, and training rows.
TABLES = [
    ("qsar_biodeg.csv", "experimental_class", "Classifier", [], 600),
    ("ames_housing.csv", "SalePrice", "Regressor", ["Order", "PID"], 1500),
    ("bank8FM.csv", "rej", "Regressor", [], 4000),
    ("letter.csv", "letter", "Classifier", [], 3000),
    (
        "bike_sharing_hour.csv",
        "cnt",
        "Regressor",
        ["instant", "dteday", "casual", "registered"],
        8000,
    ),
    ("adult.csv.gz", "income", "Classifier", [], 10_000),
    ("elec2.csv.gz", "class", "Classifier", [], 5000),
]
QUIET = {"allow_writing_files": False, "verbose": 0, "thread_count": 1}
FAMILIES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "Random forest": ("sklearn.ensemble", "RandomForest", {"max_features": 0.33}),
    "Random forest, leaves of 5": (
        "sklearn.ensemble",
        "RandomForest",
        {"max_features": 0.33, "min_samples_leaf": 5},
    ),
    "Extra trees": ("sklearn.ensemble", "ExtraTrees", {"max_features": 0.33}),
    "One tree": ("sklearn.tree", "DecisionTree", {}),
    "Gradient boosting": ("sklearn.ensemble", "GradientBoosting", {}),
    "Histogram boosting": ("sklearn.ensemble", "HistGradientBoosting", {}),
    "LightGBM": ("lightgbm", "LGBM", {"verbose": -1, "n_jobs": 1}),
    "XGBoost": ("xgboost", "XGB", {"n_jobs": 1}),
    "CatBoost": ("catboost", "CatBoost", {"iterations": 300, **QUIET}),
    "Neighbours": ("sklearn.neighbors", "KNeighbors", {}),
}
# The rows, as a share of the training set, and the share of them that was seen.
SEEN = {
    "All": (1, 1),
    "Half": (0.5, 1),
    "A quarter": (0.25, 1),
    "A tenth": (0.1, 1),
    "Half, 70% seen": (0.5, 0.7),
    "A quarter, 70% seen": (0.25, 0.7),
}
SEEN_TRIALS = 5
FRESH_SIZES = [20, 50, 100, 200, 400, 1000, 2500]
FRESH_TRIALS = 70


def read(path: Path, target: str, kind: str, dropped: list[str]) -> tuple[Array, Array]:
    """A table as numbers, which every family takes."""
    table = pd.read_csv(path).drop(columns=dropped)
    for name in table.select_dtypes(exclude="number"):
        table[name] = pd.factorize(table[name])[0]
    y = table.pop(target).to_numpy(float if kind == "Regressor" else int)
    return table.fillna(-1).to_numpy(float), y


def models(kind: str, seed: int) -> Iterator[tuple[str, Any]]:
    """An unfitted model of each family that is installed."""
    for family, (module, stem, options) in FAMILIES.items():
        if find_spec(module):
            seeded = {} if stem == "KNeighbors" else {"random_state": seed}
            yield family, getattr(import_module(module), stem + kind)(**options, **seeded)


def trials(train: Array, fresh: Array, rng: np.random.Generator) -> Iterator[tuple[str, Array]]:
    """Sets of rows, each under the name of its column."""
    for name, (share, seen) in SEEN.items():
        size = int(share * len(train))
        for _ in range(SEEN_TRIALS):
            own = rng.permutation(train)[: int(seen * size)]
            yield name, np.r_[own, rng.permutation(fresh)[: size - len(own)]]
    for size in rng.choice([size for size in FRESH_SIZES if size < len(fresh)], FRESH_TRIALS):
        yield "Fresh", rng.permutation(fresh)[:size]


def run(folder: Path, seed: int) -> None:
    """Print the table."""
    rng = np.random.default_rng(seed)
    refused: dict[tuple[str, str], list[bool]] = defaultdict(list)
    times: dict[str, list[float]] = defaultdict(list)
    for file, target, kind, dropped, n_training in TABLES:
        X, y = read(folder / file, target, kind, dropped)
        train, fresh = np.split(rng.permutation(len(y)), [n_training])
        for family, model in models(kind, seed):
            model.fit(X[train], y[train])
            for name, rows in trials(train, fresh, rng):
                start = time.process_time()
                refused[family, name].append(training_evidence(model, X[rows], y[rows]).seen)
                if name == "Fresh" and len(rows) >= 1000:
                    times[family].append(1000 * (time.process_time() - start))
    header("Model", *SEEN, "Fresh, refused", "ms")
    for family, spent in times.items():
        caught = [f"{np.mean(refused[family, name]):.0%}" for name in SEEN]
        wrongly = refused[family, "Fresh"]
        row(family, *caught, f"{sum(wrongly)} of {len(wrongly)}", round(np.median(spent)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.seen_rows", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("seed", type=int, nargs="?", default=2027)
    run(**vars(parser.parse_args()))
