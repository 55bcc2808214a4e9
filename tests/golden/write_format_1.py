"""Run by the release that wrote format 1: save every kind of part, and fill a registry.

``test_released.py`` starts this in an empty folder. It may use only that release's names.
"""

import pickle
import warnings

import lightgbm
import mlflow
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from synthetic import curved, gaussian, house_model, houses, plain, probabilities

import mlflow_conformal as mc
from mlflow_conformal.core.parts import Part


class Subclass(mc.ConformalRegressor):
    """Format 1 pickled a user's subclass whole, with all of our objects inside it."""

    def predict(self, X):
        return super().predict(X) + 1


def regressors():
    train, rows = curved(120, 0), curved(150, 1)
    forest = RandomForestRegressor(40, random_state=0).fit(*train)
    mlflow.sklearn.save_model(LinearRegression().fit(*train), "linear", pip_requirements=[])
    mlflow.pyfunc.save_model("rule", python_model=lambda X: 20 + X[:, 0], pip_requirements=[])
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(*train), 5)
    mlflow.lightgbm.save_model(booster, "booster", pip_requirements=[])
    for name, model, options in [
        ("trees", forest, {"nonconformity": "cqr", "mondrian": mc.Bins("variance", 2)}),
        ("leaves", forest, {"nonconformity": "cqr_leaves", "mondrian": lambda X: X[:, 0] > 0.5}),
        ("residuals", forest, {"nonconformity": "cqr_residuals", "difficulty": "model"}),
        ("ratio", forest, {"weights": mc.DensityRatio(train[0] ** 0.8), "bounds": (0, None)}),
        ("nested", "linear", {"nonconformity": mc.CQR("booster", "rule")}),
        ("function", lambda X: 15 + X[:, 1], {"mondrian": mc.Bins("prediction", 2)}),
    ]:
        yield name, mc.ConformalRegressor(model, **options).calibrate(*rows, train), rows
    for name, cv in [("folds", 3), ("splitter", KFold(4)), ("bootstrap", mc.Bootstrap(8))]:
        yield name, mc.ConformalRegressor(Ridge(), difficulty="knn", cv=cv).fit(*rows), rows
    yield "bags", mc.ConformalRegressor(forest, cv="oob").fit(*rows), rows
    yield "auto", mc.auto_calibrate(forest, *rows, train), rows
    stream = mc.Stream(mc.ConformalRegressor(forest).calibrate(*curved(99, 2)), 0.8, 200, 0.01)
    stream.run(*rows)
    yield "stream", stream.predictor, rows
    train, rows = houses(100, 0), houses(150, 1)
    mixed = mc.ConformalRegressor(house_model(*train), "relative", "knn", mc.Groups("zone", 5))
    yield "mixed", mixed.calibrate(*rows, train), rows
    search = GridSearchCV(house_model(*train), {}, cv=2).fit(*train)
    yield "search", mc.ConformalRegressor(search, difficulty="knn").calibrate(*rows, train), rows
    for name, kind in [("text", mc.ConformalRegressor), ("subclass", Subclass)]:
        yield name, kind(mc.Column("area"), difficulty="knn").calibrate(*rows, train), rows


def classifiers():
    train, rows = probabilities(120, 0), probabilities(150, 1)
    forest = RandomForestClassifier(20, random_state=0).fit(*train)
    for score in ["hinge", "margin", "aps", "raps", "saps", "top_k", np.negative]:
        predictor = mc.ConformalClassifier(forest, score, mc.ByClass()).calibrate(*rows)
        yield getattr(score, "__name__", score), predictor, rows
    yield "cross", mc.ConformalClassifier(LogisticRegression(), "aps", cv=3).fit(*rows), rows
    # That release bound these columns to the sorted labels, and its models must go on doing so.
    rows = pd.DataFrame(rows[0], columns=list("wxyz")), np.array(list("dcba"))[rows[1]]
    yield "columns", mc.ConformalClassifier(mc.Column(list("wxyz"))).calibrate(*rows), rows


def save_models():
    expected = {}
    for name, predictor, rows in [*regressors(), *classifiers()]:
        mc.save_model(predictor, f"models/{name}")
        X, params = rows[0][:40], {"quantiles": [0.2, 0.9], "thresholds": [15.0, 200.0]}
        params = params if predictor.task == "regression" else {"confidence": 0.8}
        expected[name] = {
            "request": (X, params),
            "reply": mlflow.pyfunc.load_model(f"models/{name}").predict(X, params),
            "prediction": predictor.predict(X),
            "settings": mc.describe(predictor).settings,
            "calibration_rows": rows,
        }
    return expected


def fill_registry():
    for seed in range(3):
        mc.log_model(plain(seed=seed), registered_model_name="m")
        mc.promote(f"models:/m/{seed + 1}", *gaussian(1500, 100))
    mc.rollback("m")
    mc.check("models:/m/1", *gaussian(400, 10, noise=2))
    mc.check("models:/m/2", *gaussian(300, 11))
    check = mc.check("models:/m/2", *gaussian(200, 12), batch_id="second day")
    moves = [(m.action, m.version, m.previous, m.run_id, m.time) for m in mc.history("m")]
    return {"moves": moves, "history": check.history}


warnings.simplefilter("ignore")
with open("expected.pkl", "wb") as file:  # noqa: PTH123
    pickle.dump({"models": save_models(), "kinds": set(Part.kinds), **fill_registry()}, file)
print(mc.__file__)
