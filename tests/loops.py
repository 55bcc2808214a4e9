"""A live model, its endpoint, and rows for them."""

import mlflow
import numpy as np
import pandas as pd

import mlflow_conformal as mc

URI = "models:/price@champion"


def rows(n, seed, noise=1.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"h": rng.uniform(10, 20, n), "order": 10**6 * seed + np.arange(n)})
    return X.assign(shop=rng.choice(["a", "b"], n)), X["h"].to_numpy() + noise * rng.normal(size=n)


def live(predictor=None, **options):
    """Register a version, and give it the alias."""
    predictor = predictor or mc.ConformalRegressor(mc.Column("h")).calibrate(*rows(1000, 0))
    info = mc.log_model(predictor, registered_model_name="price", **options)
    version = str(info.registered_model_version)
    mlflow.MlflowClient().set_registered_model_alias("price", "champion", version)


def endpoint(path="endpoint", **options):
    mc.save_endpoint(URI, path, **options)
    return mlflow.pyfunc.load_model(path)
