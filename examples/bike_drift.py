"""Calibrate on 2011, raise an alarm in 2012, recalibrate, and promote the new version.

Data: Capital Bikeshare's hourly rentals, from Fanaee-T and Gama (2013),
doi:10.1007/s13748-013-0040-3.
"""

import argparse

import mlflow
import pandas as pd
from bikes import FEATURES, read_rentals
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import train_test_split

import mlflow_conformal as mc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="the file hour.csv; default: the UCI repository's")
args = parser.parse_args()
table = read_rentals(args.data)
old, new = table[table["yr"] == 0], table[table["yr"] == 1]

train, rest = train_test_split(old, test_size=1 / 2, random_state=0)
calibration, test = train_test_split(rest, test_size=1 / 2, random_state=0)
forest = RandomForestRegressor(n_jobs=-1, random_state=0).fit(train[FEATURES], train["cnt"])
predictor = mc.ConformalRegressor(forest, difficulty="variance", bounds=(0, None))

mlflow.set_experiment("bike-sharing")
info = mc.log_model(predictor.calibrate(calibration, "cnt"), registered_model_name="bikes")
print(mc.promote(f"models:/bikes/{info.registered_model_version}", test, "cnt"))

for week, batch in new.groupby(pd.Grouper(key="dteday", freq="W")):
    result = mc.check("models:/bikes@champion", batch, "cnt")
    print(f"\nThe week to {week:%d %B %Y}: {result}")
    if result.alarm:
        break

# The next eight weeks give the new scores, and the evidence for promoting them.
recent = new[new["dteday"].between(week, week + pd.Timedelta(weeks=8), inclusive="right")]
calibration, test = train_test_split(recent, test_size=1 / 2, random_state=0)
info = mc.recalibrate("models:/bikes@champion", calibration, "cnt")
print(mc.promote(f"models:/bikes/{info.registered_model_version}", test, "cnt"))
