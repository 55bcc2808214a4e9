"""Standard, Mondrian and class-conditional sets for the biodegradability of 1,055 compounds.

After Henrik Boström's tutorial on crepes. Data: Mansouri, Ringsted, Ballabio, Todeschini and
Consonni (2013).
"""

import argparse

import mlflow
import pandas as pd
from sklearn.datasets import fetch_openml
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import mlflow_conformal as mc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="a CSV file with the class last; default: OpenML's")
parser.add_argument("--trees", type=int, default=500)
parser.add_argument("--splits", type=int, default=8)
args = parser.parse_args()

table = pd.read_csv(args.data) if args.data else fetch_openml("qsar-biodeg", version=1).frame
X, y = table.iloc[:, :-1], table.iloc[:, -1].astype(str).replace({"1": "NRB", "2": "RB"})
variants = {
    "standard": None,
    "Mondrian": mc.Bins(mc.Column(X.columns[0]), 5),  # The Laplace matrix's leading eigenvalue.
    "class-conditional": mc.ByClass(),
}

mlflow.set_experiment("qsar")
results = []
for seed in range(args.splits):
    X_rest, X_test, y_rest, y_test = train_test_split(X, y, test_size=1 / 4, random_state=seed)
    X_train, X_cal, y_train, y_cal = train_test_split(
        X_rest, y_rest, test_size=1 / 3, random_state=seed
    )
    forest = RandomForestClassifier(args.trees, n_jobs=-1, random_state=seed).fit(X_train, y_train)
    for name, mondrian in variants.items():
        classifier = mc.ConformalClassifier(forest, mondrian=mondrian).calibrate(X_cal, y_cal)
        report = mc.evaluate(classifier, X_test, y_test, [0.9, 0.99], smoothing=True)
        with mlflow.start_run(run_name=f"{name}, split {seed}"):
            mc.log_report(report, plots=seed == 0)
        errors = 1 - report.groups.set_index(["grouping", "group"])
        results.append(
            {
                "method": name,
                "error_90": 1 - report.metrics["coverage_90"],
                "size_90": report.metrics["mean_set_size_90"],
                "error_99": 1 - report.metrics["coverage_99"],
                "size_99": report.metrics["mean_set_size_99"],
                "RB_error_90": errors.loc[("class", "RB"), "coverage_90"],
            }
        )
print(pd.DataFrame(results).groupby("method", sort=False).mean().round(3))
