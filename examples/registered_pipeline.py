"""From a Pipeline that is already in the registry to a promoted, served guarantee.

Data: Efron, Hastie, Johnstone and Tibshirani (2004), as bundled with scikit-learn.
"""

import argparse

import mlflow
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mlflow_conformal as mc

# What you already have: a registered model, and labelled rows that it has not seen.
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="a numeric CSV file with the target last")
args = parser.parse_args()
table = pd.read_csv(args.data) if args.data else load_diabetes(as_frame=True, scaled=False).frame
X_train, X, y_train, y = train_test_split(
    table.iloc[:, :-1], table.iloc[:, -1], train_size=0.25, random_state=0
)
pipeline = make_pipeline(StandardScaler(), Ridge()).fit(X_train, y_train)
mlflow.set_experiment("registered-pipeline")
base = mlflow.sklearn.log_model(pipeline, name="pipeline", registered_model_name="base")

# The ten lines.
X_cal, X_test, y_cal, y_test = train_test_split(X, y, test_size=0.5, random_state=0)
predictor = mc.ConformalRegressor(f"models:/base/{base.registered_model_version}")
predictor.calibrate(X_cal, y_cal)
report = mc.evaluate(predictor, X_test, y_test)
info = mc.log_model(predictor, report=report, registered_model_name="guaranteed")
decision = mc.promote(
    f"models:/guaranteed/{info.registered_model_version}", X_test, y_test, tolerance=0.1
)
print(decision)
if decision:
    with mc.serving("models:/guaranteed@champion") as server:
        print(server.ask({"dataframe_records": X_test[:1].to_dict("records")}))
