"""Serve 2012 a day at a time, with labels a day late and nobody intervening.

Data: Capital Bikeshare's hourly rentals, from Fanaee-T and Gama (2013),
doi:10.1007/s13748-013-0040-3.
"""

import argparse
import os
import tempfile
import time

import mlflow
import pandas as pd
from bikes import FEATURES, read_rentals
from sklearn.ensemble import RandomForestRegressor

import mlflow_conformal as mc

os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
URI = "models:/rentals@champion"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="the file hour.csv; default: the UCI repository's")
parser.add_argument("--days", type=int, default=366, help="how many days of 2012 to serve")
args = parser.parse_args()
table = read_rentals(args.data)
old, new = table[table["yr"] == 0], table[table["yr"] == 1]
new = new[new["dteday"].dt.day_of_year <= args.days]

# Whole days of 2011 go to training, calibration and the gate.
part = old["dteday"].dt.day_of_year % 4
train, calibration, test = old[part < 2], old[part == 2], old[part == 3]
forest = RandomForestRegressor(50, random_state=0).fit(train[FEATURES], train["cnt"])
predictor = mc.ConformalRegressor(forest, bounds=(0, None))
predictor.calibrate(calibration[FEATURES], calibration["cnt"], time=calibration["dteday"])
mlflow.set_experiment("bike-sharing")
info = mc.log_model(predictor, registered_model_name="rentals")
uri = f"models:/rentals/{info.registered_model_version}"
print(promotion := mc.promote(uri, test[FEATURES], test["cnt"], tolerance=0.1))

live, replies, yesterday = promotion.version, [], None
with tempfile.TemporaryDirectory() as folder:
    mc.save_endpoint(URI, folder, key="instant")
    with mc.serving(folder) as server:
        for day, hours in new.groupby("dteday"):
            request = {"dataframe_records": hours[["instant", *FEATURES]].to_dict("records")}
            # A real night is long enough for the server to follow the alias.
            while (reply := server.ask(request))[0]["model_version"] != live:
                time.sleep(0.5)
            replies += reply
            if yesterday is not None:  # What `mlflow-conformal feedback --renew` does.
                mc.feedback(URI, yesterday[["instant", "cnt"]], "cnt")
                if renewal := mc.renew(URI):
                    live = renewal.version
                    print(f"\n{day:%d %B}: {renewal}")
            yesterday = hours

served = pd.DataFrame(replies, new.index)
static = predictor.predict_interval(new)
covered = pd.DataFrame(
    {
        "served": new["cnt"].between(served["lower"], served["upper"]),
        "static": new["cnt"].between(*static.T),
    }
)
print(covered.groupby(new["mnth"]).mean().round(2))
print(f"The served answers covered {covered['served'].mean():.1%}.")
print(f"The first version alone would have covered {covered['static'].mean():.1%}.")
