"""A Mondrian predictive system lowers the CRPS, and calibrates point predictions, on bank8FM.

After Boström, Johansson and Löfström (2021), "Mondrian conformal predictive distributions".
Data: the DELVE project, University of Toronto.
"""

import argparse

import mlflow
import pandas as pd
from sklearn.datasets import fetch_openml
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import train_test_split

import mlflow_conformal as mc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="a CSV file with the target last; default: OpenML's")
parser.add_argument("--trees", type=int, default=500)
args = parser.parse_args()

table = pd.read_csv(args.data) if args.data else fetch_openml("bank8FM", version=1).frame
X, y = table.iloc[:, :-1].astype(float), table.iloc[:, -1]
X_rest, X_test, y_rest, y_test = train_test_split(X, y, test_size=1 / 4, random_state=0)
X_train, X_cal, y_train, y_cal = train_test_split(X_rest, y_rest, test_size=1 / 3, random_state=0)
forest = RandomForestRegressor(args.trees, n_jobs=-1, random_state=0).fit(X_train, y_train)

mlflow.set_experiment("bank8FM")
results = {}
for name, mondrian in {
    "split": None,
    "5 bins": mc.Bins("prediction", 5),
    "20 bins": mc.Bins("prediction", 20),
}.items():
    system = mc.ConformalRegressor(forest, "signed", mondrian=mondrian).calibrate(X_cal, y_cal)
    report = mc.evaluate(system, X_test, y_test)
    with mlflow.start_run(run_name=name):
        mc.log_report(report)
    results[name] = {
        key: report.metrics[key]
        for key in ("crps", "mse", "mse_calibrated", "coverage_90", "ks_pvalue")
    }
print(pd.DataFrame(results).T.round(6))

distribution = system.predict_distribution(X_test[:3])
print("\nThe forest's predictions: ", system.predict(X_test[:3]).round(4))
print("Calibrated means:         ", distribution.mean().round(4))
print("Calibrated medians:       ", distribution.median().round(4))
