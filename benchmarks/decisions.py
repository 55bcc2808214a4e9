"""Recall at a guaranteed precision, against MAPIE's controller in each of its settings.

    python -m benchmarks.decisions TABLE.csv:TARGET[:DROPPED,COLUMNS] …

The rarer of a table's two classes is positive. A forest and a logistic regression learn from a
third of the rows, or 3,000. The other rows are the population: calibration rows are drawn from it
with replacement, so each threshold's true precision and recall are known.
"""

import argparse
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from mapie.risk_control import BinaryClassificationController
from mapie.risk_control.fwer_control import FWERFixedSequenceTesting
from scipy import special
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mlflow_conformal as mc
from benchmarks.problems import Rows
from benchmarks.timing import header, row

SIZES, PRECISIONS = (500, 2000), (0.8, 0.85, 0.9, 0.95)
OURS, DEFAULT, SPLIT = "RiskController", "MAPIE, default", "MAPIE, split fixed sequence"
UNCORRECTED = "Every threshold tested, no guarantee"
DESCENDING = np.linspace(0.99, 0, 100)
SETTINGS = {DEFAULT: {}, SPLIT: {"fwer_method": "split_fixed_sequence"}} | {
    f"MAPIE, fixed sequence, {n} starts": {
        "fwer_method": FWERFixedSequenceTesting(n),
        "list_predict_params": DESCENDING,
    }
    for n in (1, 5, 10, 20)
}


def populations(spec: str) -> Iterator[Rows]:
    """Each model's probabilities for the rows that it did not learn, and their labels."""
    path, target, *dropped = spec.split(":")
    table = pd.read_csv(path).sample(frac=1, random_state=0)
    y = (table[target] == table[target].value_counts().idxmin()).to_numpy(int)
    X = pd.get_dummies(table.drop(columns=[target, *(n for d in dropped for n in d.split(","))]))
    X, n = X.fillna(X.median()).to_numpy(float), min(len(y) // 3, 3000)
    forest = RandomForestClassifier(200, min_samples_leaf=2, random_state=0)
    for model in (forest, make_pipeline(StandardScaler(), LogisticRegression())):
        yield model.fit(X[:n], y[:n]).predict_proba(X[n:]), y[n:]


def accepted(
    P: np.ndarray, y: np.ndarray, precision: float, new: np.ndarray
) -> dict[str, np.ndarray]:
    """The ``new`` rows that each method accepts."""
    ours = mc.RiskController(mc.Column(1), precision=precision, classes=[0, 1])
    found = {OURS: ours.calibrate(P, y, independent=True).decide(new) == 1}
    order = np.argsort(-P[:, 1])  # What an exact test could reach, if trying many cost nothing.
    passed = special.bdtrc(y[order].cumsum() - 1, np.arange(1, len(y) + 1), precision) <= 0.1
    scores = np.append(P[order, 1], -np.inf)
    found[UNCORRECTED] = new[:, 1] > scores[1:][passed & (np.diff(scores) < 0)].min(initial=np.inf)
    for name, options in SETTINGS.items():
        peer = BinaryClassificationController(lambda P: P, "precision", precision, **options)
        first = len(y) * 3 // 10 if name == SPLIT else 0
        if first:
            peer.learn_fixed_sequence_order(P[:first], y[:first], binary=True)
        threshold = peer.calibrate(P[first:], y[first:]).best_predict_param
        found[name] = new[:, 1] >= (np.inf if threshold is None else threshold)
    return found


def main() -> None:
    """Print the mean recall for each table, and then for each method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--draws", type=int, default=3)
    args, rng, lines = parser.parse_args(), np.random.default_rng(0), []
    warnings.simplefilter("ignore")
    for spec in args.tables:
        for P, y in populations(spec):
            for n, precision, _ in product(SIZES, PRECISIONS, range(args.draws)):
                rows = rng.integers(len(y), size=n)
                for name, taken in accepted(P[rows], y[rows], precision, P).items():
                    hits = y[taken].sum()
                    figures = hits / y.sum(), hits < precision * taken.sum()
                    lines.append((Path(spec.split(":")[0]).stem, name, n, *figures))
    results = pd.DataFrame(lines, columns=["table", "method", "rows", "recall", "failed"])
    means = results.groupby("method")[["recall", "failed"]].mean()
    best = means["recall"].drop([OURS, UNCORRECTED]).idxmax()
    header("Table", OURS, DEFAULT, best)
    for name, recall in results.pivot_table("recall", "table", "method").iterrows():
        row(name, *(f"{recall[method]:.3f}" for method in (OURS, DEFAULT, best)))
    print()
    header("Method", *(f"Recall, {n:,} rows" for n in SIZES), "Both", "Over default", "Failures")
    by_size = results.pivot_table("recall", "method", "rows")
    for name, (recall, failed) in means.sort_values("recall", ascending=False).iterrows():
        ratio = recall / means.loc[DEFAULT, "recall"]
        row(name, *by_size.loc[name], recall, f"{ratio:.2f}×", f"{failed:.1%}")


if __name__ == "__main__":
    main()
