"""Approve, decline or refer: automatic decisions that are right at a guaranteed rate, by sex.

A high income stands for a good applicant. Data: Becker and Kohavi (1996), from the 1994 US census.
"""

import argparse

import mlflow
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import fetch_openml
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import mlflow_conformal as mc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="a CSV file with the income last; default: OpenML's")
args = parser.parse_args()

table = pd.read_csv(args.data) if args.data else fetch_openml("adult", version=2).frame
table = table.drop_duplicates().sample(frac=1, random_state=0)
X, y = table.iloc[:, :-1], table.iloc[:, -1].astype(str)
train = slice(12_000)
calibration = slice(12_000, 32_000)
test = slice(32_000, None)

codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
encoder = make_column_transformer(
    (codes, make_column_selector(dtype_exclude="number")), remainder="passthrough"
)
model = make_pipeline(encoder, HistGradientBoostingClassifier(random_state=0))
model.fit(X[train], y[train])

# Among both women and men, 90% of the approved earn over 50K, and 97% of the declined do not.
controller = mc.RiskController(
    model, precision=0.9, npv=0.97, positive=">50K", mondrian=mc.Groups("sex")
).calibrate(X[calibration], y[calibration])
print(mc.describe(controller))

decisions = pd.Series(controller.decide(X[test]), X[test].index)
actions = decisions.map({">50K": "approve", "<=50K": "decline"}).fillna("refer")
print(pd.crosstab(actions.rename("action"), y[test]))

mlflow.set_experiment("approve or refer")
info = mc.log_model(controller, registered_model_name="applicants")
promotion = mc.promote(f"models:/applicants/{info.registered_model_version}", X[test], y[test])
print(promotion.report, promotion, sep="\n")
