"""``auto_calibrate`` against the best variant of crepes or MAPIE, picked in hindsight.

    python -m benchmarks.tightness TABLE.csv:TARGET[:DROPPED,COLUMNS] …

Each table is cut into halves and quarters for training, calibration and test, several times.
"""

import argparse
import logging
import warnings
from pathlib import Path

import crepes
import numpy as np
import pandas as pd
from crepes.extras import DifficultyEstimator, MondrianCategorizer
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from scoringrules import interval_score
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

import mlflow_conformal as mc
from benchmarks.problems import Rows
from benchmarks.timing import header, row

MOST_ROWS = 6000


def peer_intervals(
    forest: RandomForestRegressor, train: Rows, calibration: Rows, X: np.ndarray
) -> dict[str, np.ndarray]:
    """The 90% intervals of each peer's variants."""
    residuals = train[1] - forest.oob_prediction_
    estimators = {
        "distance": DifficultyEstimator().fit(train[0], scaler=True),
        "label spread": DifficultyEstimator().fit(train[0], y=train[1], scaler=True),
        "residuals": DifficultyEstimator().fit(train[0], residuals=residuals, scaler=True),
        "variance": DifficultyEstimator().fit(train[0], learner=forest, scaler=True),
    }
    bins = max(2, min(10, len(calibration[1]) // 60))
    variants = {
        "standard": {},
        "signed bins": {
            "cps": True,
            "mc": MondrianCategorizer().fit(calibration[0], f=forest.predict, no_bins=bins),
        },
    }
    for name, de in estimators.items():
        variants[name] = {"de": de}
        variants[f"bins of {name}"] = {
            "mc": MondrianCategorizer().fit(calibration[0], de=de, no_bins=bins)
        }
    found = {
        f"crepes, {name}": crepes.WrapRegressor(forest)
        .calibrate(*calibration, seed=0, **options)
        .predict_int(X, confidence=0.9)
        for name, options in variants.items()
    }
    normalized = SplitConformalRegressor(forest, 0.9, "residual_normalized").conformalize(
        *calibration
    )
    cqr = ConformalizedQuantileRegressor(
        HistGradientBoostingRegressor(loss="quantile", quantile=0.5), 0.9
    )
    cqr.fit(*train).conformalize(*calibration)
    return found | {
        "MAPIE, normalized": normalized.predict_interval(X)[1][..., 0],
        "MAPIE, CQR": np.sort(cqr.predict_interval(X)[1][..., 0]),
    }


def scores(table: pd.DataFrame, target: str, seed: int) -> dict[str, float]:
    """Each method's interval score on one split, and our coverage."""
    table = table.sample(frac=1, random_state=seed).head(MOST_ROWS)
    y = table.pop(target).to_numpy(float)
    coded = table.apply(
        lambda c: c if c.dtype.kind in "fiub" else c.astype("category").cat.codes
    ).astype(float)
    X, cuts = coded.fillna(coded.median()).to_numpy(), [len(y) // 2, 3 * len(y) // 4]
    train, calibration, (X_test, y_test) = zip(np.split(X, cuts), np.split(y, cuts), strict=True)
    forest = RandomForestRegressor(100, oob_score=True, n_jobs=-1, random_state=seed).fit(*train)
    intervals = peer_intervals(forest, train, calibration, X_test)
    lower, upper = (
        intervals.setdefault(
            "auto", mc.auto_calibrate(forest, *calibration, train).predict_interval(X_test)
        )
    ).T
    found = {name: interval_score(y_test, *ends.T, 0.1).mean() for name, ends in intervals.items()}
    return found | {"coverage": np.mean((lower <= y_test) & (y_test <= upper))}


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--splits", type=int, default=3)
    args, ratios = parser.parse_args(), []
    header("Table", "Rows", "Coverage", "Ours", "Best peer", "Which")
    for spec in args.tables:
        path, target, *dropped = spec.split(":")
        table = pd.read_csv(path).drop(columns=dropped[0].split(",") if dropped else [])
        means = pd.DataFrame([scores(table, target, seed) for seed in range(args.splits)]).mean()
        coverage, relative = means.pop("coverage"), means / means["crepes, standard"]
        ours, best = relative["auto"], relative.drop("auto").idxmin()
        ratios.append([ours, relative[best]])
        row(
            Path(path).stem,
            f"{min(len(table), MOST_ROWS):,}",
            f"{coverage:.1%}",
            f"{ours - 1:+.1%}",
            f"{relative[best] - 1:+.1%}",
            best,
        )
    row(
        "Geometric mean",
        "",
        "",
        *(f"{ratio - 1:+.1%}" for ratio in np.exp(np.log(ratios).mean(axis=0))),
        "",
    )


if __name__ == "__main__":
    logging.disable(logging.INFO)
    with warnings.catch_warnings(action="ignore"):
        main()
