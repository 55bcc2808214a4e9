"""``auto_calibrate`` against the best variant of each peer, picked in hindsight for each figure.

    python -m benchmarks.tightness TABLE.csv:TARGET[:DROPPED,COLUMNS] …

Each table is cut into a half and two quarters for training, calibration and test, several times.
"""

import argparse
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import crepes
import numpy as np
import pandas as pd
from crepes.extras import DifficultyEstimator, binning
from lightgbm import LGBMRegressor
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from quantile_forest import RandomForestQuantileRegressor
from scoringrules import interval_score
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mlflow_conformal as mc
from benchmarks.problems import Rows
from benchmarks.tables import split, tables
from benchmarks.timing import header, row

LEVELS = (0.5, 0.9, 0.95, 0.99)
# The CRPS is twice the mean pinball loss at these levels, which every system can be asked for.
GRID = (np.arange(50) + 0.5) / 50
FIGURES = ["CRPS", *(f"{level:.0%}" for level in LEVELS)]
MODELS: dict[str, Callable[[int], Any]] = {
    "forest": lambda seed: RandomForestRegressor(100, oob_score=True, random_state=seed),
    "LightGBM": lambda seed: LGBMRegressor(verbose=-1, n_jobs=1, random_state=seed),
    "linear": lambda _: make_pipeline(StandardScaler(), RidgeCV()),
}


class Forecast(NamedTuple):
    """A method's intervals by level, and its quantiles at ``GRID`` if it has a distribution."""

    library: str
    variant: str
    intervals: dict[float, np.ndarray]
    quantiles: np.ndarray | None = None


def of_crepes(model: Any, train: Rows, calibration: Rows, X: np.ndarray) -> Iterator[Forecast]:
    """Conformal regressors and predictive systems: plain, normalized and Mondrian."""
    held_out = getattr(model, "oob_prediction_", None)
    residuals = train[1] - (cross_val_predict(model, *train) if held_out is None else held_out)
    arguments = {"distance": {}, "spread": {"y": train[1]}, "errors": {"residuals": residuals}}
    arguments |= {} if held_out is None else {"variance": {"learner": model}}
    both, n = np.vstack([calibration[0], X]), len(calibration[1])
    h, n_bins = model.predict(both), max(2, min(10, n // 200))

    def binned(values: np.ndarray) -> np.ndarray:
        return binning(values, binning(values[:n], n_bins, seed=0)[1], seed=0)

    variants = {"standard": {}, "bins": {"bins": binned(h)}}
    for name, given in arguments.items():
        sigmas = DifficultyEstimator().fit(train[0], scaler=True, **given).apply(both)
        variants[name] = {"sigmas": sigmas}
        variants[f"{name}, bins"] = {"sigmas": sigmas, "bins": binned(h)}
        variants[f"bins of {name}"] = {"bins": binned(sigmas)}
    for name, options in variants.items():
        old, new = ({k: v[rows] for k, v in options.items()} for rows in (slice(n), slice(n, None)))
        plain, system = (
            kind().fit(calibration[1] - h[:n], **old)
            for kind in (crepes.ConformalRegressor, crepes.ConformalPredictiveSystem)
        )
        # It fails on percentiles that are unbounded in some bin.
        rows = np.unique(old.get("bins", np.zeros(n)), return_counts=True)[1].min()
        tails = np.array([*((1 - level) / 2 for level in LEVELS), *GRID[:25]]).round(6)
        bounded, ask = tails * rows > 1, partial(system.predict_percentiles, h[n:], **new)
        low, high = np.full((2, len(X), len(tails)), np.inf)
        low[:, bounded] = ask(lower_percentiles=list(100 * tails[bounded]))
        high[:, bounded] = ask(higher_percentiles=list(100 - 100 * tails[bounded]))
        signed = {c: np.column_stack([low[:, k], high[:, k]]) for k, c in enumerate(LEVELS)}
        quantiles = np.hstack([low[:, len(LEVELS) :], high[:, len(LEVELS) :][:, ::-1]])
        intervals = {level: plain.predict_int(h[n:], confidence=level, **new) for level in LEVELS}
        yield Forecast("crepes", name, intervals, quantiles)
        yield Forecast("crepes", f"{name}, signed", signed)


def of_mapie(model: Any, calibration: Rows, X: np.ndarray) -> Iterator[Forecast]:
    """Its normalized score, which spends a part of the calibration rows on the difficulty."""
    rows = len(calibration[1]) // 2
    levels = [level for level in LEVELS if rows * (1 - level) > 1]
    fitted = SplitConformalRegressor(model, levels, "residual_normalized").conformalize(
        *calibration
    )
    ends = np.moveaxis(fitted.predict_interval(X)[1], -1, 0)
    yield Forecast("MAPIE", "normalized", dict(zip(levels, ends, strict=True)))


def of_own_models(train: Rows, calibration: Rows, X: np.ndarray) -> Iterator[Forecast]:
    """Peers that replace the model: MAPIE's CQR, and quantile forests, which have no guarantee."""
    intervals = {}
    for level in (level for level in LEVELS if len(calibration[1]) * (1 - level) > 2):
        booster = LGBMRegressor(objective="quantile", alpha=0.5, verbose=-1, n_jobs=1)
        cqr = ConformalizedQuantileRegressor(booster, level)
        ends = cqr.fit(*train).conformalize(*calibration).predict_interval(X)[1]
        intervals[level] = np.sort(ends[..., 0])
    yield Forecast("MAPIE", "CQR", intervals)
    for leaf in (1, 5):
        forest = RandomForestQuantileRegressor(
            100, min_samples_leaf=leaf, max_samples_leaf=None, random_state=0
        ).fit(*train)
        tails = [(1 + side * level) / 2 for level in LEVELS for side in (-1, 1)]
        found = forest.predict(X, [*tails, *GRID], weighted_leaves=True)
        intervals = {level: found[:, 2 * k : 2 * k + 2] for k, level in enumerate(LEVELS)}
        yield Forecast("Quantile forest", f"leaves of {leaf}", intervals, found[:, len(tails) :])


def ours(predictor: mc.ConformalRegressor, X: np.ndarray) -> Forecast:
    """Everything from one calibration, which was chosen for 90%."""
    distribution = predictor.predict_distribution(X)
    quantiles = np.column_stack([distribution.quantile(level) for level in GRID])
    return Forecast("Ours", "", {c: predictor.predict_interval(X, c) for c in LEVELS}, quantiles)


def judged(forecast: Forecast, y: np.ndarray, hardest: np.ndarray) -> dict[str, Any]:
    """Mean scores, which are infinite where a method has no bounded answer, and coverage at 90%."""
    found: dict[str, Any] = dict.fromkeys(FIGURES, np.inf)
    if forecast.quantiles is not None and np.isfinite(forecast.quantiles).all():
        errors = y[:, None] - forecast.quantiles
        found["CRPS"] = 2 * np.mean(errors * (GRID - (errors < 0)))
    for level, ends in forecast.intervals.items():
        if np.isfinite(ends).all():
            found[f"{level:.0%}"] = interval_score(y, *ends.T, 1 - level).mean()
    lower, upper = forecast.intervals[0.9].T
    covered = (lower <= y) & (y <= upper)
    names = {"library": forecast.library, "variant": forecast.variant}
    return names | found | {"coverage": covered.mean(), "hardest": covered[hardest].mean()}


def one_split(table: pd.DataFrame, target: str, seed: int, models: list[str]) -> Iterator[dict]:
    """Every method's figures. The hardest rows are those where a forest's trees disagree most."""
    train, calibration, (X, y) = split(table, target, seed)
    forest = MODELS["forest"](seed).fit(*train)
    hardest = np.argsort(np.std([tree.predict(X) for tree in forest], axis=0))[-len(y) // 5 :]
    shared = list(of_own_models(train, calibration, X))
    for name in models:
        model = forest if name == "forest" else MODELS[name](seed).fit(*train)
        start = time.process_time()
        chosen = mc.auto_calibrate(model, *calibration, train)
        about = {"model": name, "seconds": time.process_time() - start}
        peers = *of_crepes(model, train, calibration, X), *of_mapie(model, calibration, X), *shared
        yield from (judged(one, y, hardest) | about for one in (ours(chosen, X), *peers))


def relative(results: pd.DataFrame) -> pd.DataFrame:
    """By model, table and library: its best figures over the standard method's.

    Coverage is that of the variant that is best at 90%.
    """
    means = results.groupby(["model", "table", "library", "variant"], sort=False).mean()
    standard = means.xs(("crepes", "standard"), level=["library", "variant"])[FIGURES]
    groups = means.groupby(["model", "table", "library"], sort=False)
    ratios = (groups[FIGURES].min() / standard).replace([0, np.inf], np.nan)
    best = means.loc[groups["90%"].idxmin()].droplevel("variant")
    return ratios.join(best.drop(columns=FIGURES))


def show(name: str, figures: pd.DataFrame) -> None:
    """A row of geometric means, and of mean coverage."""
    means = np.exp(np.log(figures[FIGURES]).mean())
    shares = (f"{figures[column].mean():.1%}" for column in ("coverage", "hardest"))
    row(name, *("" if np.isnan(mean) else f"{mean:.3f}" for mean in means), *shares)


def main() -> None:
    """Print a table of libraries for each model, and one of our figures by table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    args = parser.parse_args()
    results = pd.DataFrame(
        found | {"table": name}
        for name, table, target in tables(args.tables)
        for seed in range(args.splits)
        for found in one_split(table, target, seed, args.models)
    )
    for model, figures in relative(results).groupby("model", sort=False):
        # A level counts only on the tables where every library has a bounded answer.
        complete = figures[FIGURES[1:]].notna().groupby("table").transform("all")
        shared = figures.assign(**figures[FIGURES[1:]].where(complete))
        print(f"\nModel: {model}. Tables at 99%: {shared['99%'].count() // 4}\n")
        header("Library", *FIGURES, "Coverage", "Hardest fifth")
        for library, own in shared.groupby("library", sort=False):
            show(library, own)
        print()
        header("Table, with our seconds of CPU", *FIGURES, "Coverage", "Hardest fifth")
        for table, own in figures.xs("Ours", level="library").groupby("table", sort=False):
            show(f"{table}, {own['seconds'].item():.1f}", own)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    with warnings.catch_warnings(action="ignore"):
        main()
