"""The sets of ``auto_calibrate`` against those of MAPIE's best score, picked in hindsight.

python -m benchmarks.set_sizes TABLE.csv:TARGET[:DROPPED,COLUMNS] …
"""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from mapie.classification import SplitConformalClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mlflow_conformal as mc
from benchmarks.tables import split, tables
from benchmarks.timing import header, row

LEVELS = [0.9, 0.95]
MODELS: dict[str, Callable[[int], Any]] = {
    "forest": lambda seed: RandomForestClassifier(100, random_state=seed),
    "LightGBM": lambda seed: LGBMClassifier(verbose=-1, n_jobs=1, random_state=seed),
    "linear": lambda _: make_pipeline(StandardScaler(), LogisticRegression()),
}


def one_split(table: pd.DataFrame, target: str, seed: int, name: str) -> Iterator[dict[str, Any]]:
    """Each method's mean set size and coverage at each level."""
    parts = split(table, target, seed)
    train, calibration, (X, y) = ((X, y.astype(int)) for X, y in parts)
    model = MODELS[name](seed).fit(*train)
    chosen = mc.auto_calibrate(model, *calibration, train)
    sets = {"ours": [chosen.predict_set(X, level) for level in LEVELS]}
    # MAPIE has only one score for two classes.
    for score in ["lac", "aps", "raps", "top_k"][: 1 if len(model.classes_) == 2 else None]:
        peer = SplitConformalClassifier(model, LEVELS, score, random_state=seed)
        sets[score] = list(np.moveaxis(peer.conformalize(*calibration).predict_set(X)[1], -1, 0))
    for method, found in sets.items():
        for level, kept in zip(LEVELS, found, strict=True):
            figures = {"size": kept.sum(axis=1).mean(), "coverage": kept[range(len(y)), y].mean()}
            yield {"method": method, "level": level} | figures


def main() -> None:
    """Print a table for each model."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    args = parser.parse_args()
    for model in args.models:
        print(f"\nModel: {model}\n")
        titles = (f"{who} at {c:.0%}" for c in LEVELS for who in ("Ours", "MAPIE", "Our coverage"))
        header("Table", *titles)
        ratios = []
        for name, table, target in tables(args.tables):
            found = [one for s in range(args.splits) for one in one_split(table, target, s, model)]
            means = pd.DataFrame(found).groupby(["method", "level"]).mean()
            ours, best = means.loc["ours"], means.drop("ours")["size"].groupby("level").min()
            ratios.append(ours["size"] / best)
            cells = (
                (f"{ours['size'][c]:.2f}", f"{best[c]:.2f}", f"{ours['coverage'][c]:.1%}")
                for c in LEVELS
            )
            row(name, *(cell for three in cells for cell in three))
        means = np.exp(np.log(ratios).mean(axis=0))
        row(
            "Geometric mean of ours over MAPIE's", *(c for m in means for c in (f"{m:.3f}", "", ""))
        )


if __name__ == "__main__":
    logging.disable(logging.INFO)
    with warnings.catch_warnings(action="ignore"):
        main()
