"""With a difficulty that says nothing, normalized intervals blow up and Mondrian ones do not.

The synthetic experiment of Boström and Johansson (2020), "Mondrian conformal regressors".
"""

import mlflow
import numpy as np
import pandas as pd

import mlflow_conformal as mc

ROWS, BETA = 10_000, 0.01
rng = np.random.default_rng(0)


def sample(randomness: float) -> pd.DataFrame:
    """Predictions, and a difficulty that is mere noise for the share ``randomness`` of them."""
    y, noise, other = rng.normal(size=(3, ROWS))
    sigma = np.abs(np.where(rng.random(ROWS) > randomness, noise, other)) + BETA
    return pd.DataFrame({"h": y + noise * rng.random(ROWS), "sigma": sigma, "y": y})


variants = {
    "standard": {},
    "normalized": {"difficulty": mc.Column("sigma")},
    "Mondrian": {"mondrian": mc.Bins(mc.Column("sigma"), 20)},
}
mlflow.set_experiment("uninformative-difficulty")
results = []
for randomness in (0.0, 0.5, 1.0):
    calibration, test = sample(randomness), sample(randomness)
    for name, options in variants.items():
        predictor = mc.ConformalRegressor(mc.Column("h"), **options).calibrate(calibration, "y")
        report = mc.evaluate(predictor, test, "y")
        with mlflow.start_run(run_name=f"{name}, randomness {randomness}"):
            mc.log_report(report, plots=randomness == 1)
        widths = np.diff(predictor.predict_interval(test))
        results.append(
            [randomness, name, report.metrics["coverage_90"], widths.mean(), widths.max()]
        )
columns = ["randomness", "method", "coverage", "mean_width", "widest"]
print(pd.DataFrame(results, columns=columns).round(3).to_string(index=False))
