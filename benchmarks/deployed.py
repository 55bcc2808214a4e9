"""Pipelines and boosted trees, as people deploy them, against crepes around the same model.

The Ames table is read from ``ames_housing.csv`` in the folder that ``CONFORMAL_DATA`` names. For
single-thread times, run this under ``taskset -c 0``.
"""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import crepes
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import mlflow_conformal as mc
from benchmarks.problems import N, features
from benchmarks.serving import _save_glue, client
from benchmarks.timing import close, duel, race_header
from mlflow_conformal.cli.server import serving
from mlflow_conformal.core.errors import count


def ames_pipeline(X: pd.DataFrame, final: Any) -> Any:
    """Impute and scale the numbers, and impute and one-hot encode the text."""
    numbers = X.select_dtypes("number").columns.tolist()
    scale = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    encode = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    return make_pipeline(make_column_transformer((scale, numbers), remainder=encode), final)


def _both(model: Any, X: Any, y: Any) -> tuple[Any, Any]:
    peer = crepes.WrapRegressor(model).calibrate(X, np.asarray(y))
    return mc.ConformalRegressor(model).calibrate(X, y), partial(peer.predict_int, confidence=0.9)


def _race(name: str, ours: Any, peer: Any, X: Any, goals: dict[int, float], agree: Any) -> None:
    for rows, goal in goals.items():
        some = X[:rows].copy()
        jobs = partial(ours.predict_interval, some), "crepes", partial(peer, some)
        duel(f"{name}, {count(rows)}", *jobs, goal, agree)


def _ames(path: Path) -> None:
    X = pd.read_csv(path).drop(columns="Order").sample(frac=1, random_state=0)
    y, agree = X.pop("SalePrice"), close(1e-6)
    test = X[2500:].sample(N, replace=True, random_state=0).reset_index(drop=True)
    for name, final, goals in [
        ("forest", RandomForestRegressor(max_features=0.3, random_state=0), {1: 5}),
        ("ridge", Ridge(), {1: 5, N: 2}),
    ]:
        model = ames_pipeline(X, final).fit(X[:1500], y[:1500])
        ours, peer = _both(model, X[1500:2500], y[1500:2500])
        _race(f"Ames Pipeline, {name}", ours, peer, test, goals, agree)
        mc.save_model(ours, folder := tempfile.mkdtemp(dir="."))
        # JSON's null arrives as None, which the imputers would not take for a gap.
        glue = _save_glue(name, lambda rows, peer=peer: peer(rows.fillna(np.nan)))
        row = test[:1].astype(object).where(test[:1].notna(), None)
        body = {"dataframe_split": row.to_dict("split", index=False)}
        with serving(folder) as server, serving(glue) as theirs:
            jobs = client(server, body), "crepes", client(theirs, body)
            duel(f"Ames Pipeline, {name}, 1 row over HTTP", *jobs, 2, agree)


def _boosters() -> Iterator[tuple[str, Any, dict[int, float]]]:
    yield "LightGBM", lightgbm.LGBMRegressor(n_estimators=500, verbose=-1), {1: 2, N: 3}
    histogram = HistGradientBoostingRegressor(max_iter=500, early_stopping=False)
    yield "Histogram boosting", histogram, {1: 5, N: 2}
    yield "XGBoost", xgboost.XGBRegressor(n_estimators=500), {1: 2, N: 2}


def run() -> None:
    """Print the table."""
    race_header()
    if folder := os.environ.get("CONFORMAL_DATA"):
        _ames(Path(folder, "ames_housing.csv"))
    train, (X, y), (test, _) = features(10_000, 0, 20), features(2000, 1, 20), features(N, 2, 20)
    for name, model, goals in _boosters():
        ours, peer = _both(model.fit(*train), X, y)
        _race(f"{name}, 500 trees", ours, peer, test, goals, close(1e-5))
        if name == "LightGBM":
            chosen = mc.auto_calibrate(model, X, y)
            # Its intervals are of another method, so there is nothing to compare.
            _race("Automatic choice on LightGBM", chosen, peer, test, {1: 0.5, N: 1}, _any)


def _any(ours: Any, theirs: Any) -> bool:
    return np.shape(ours) == np.shape(theirs)
