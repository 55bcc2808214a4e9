import numpy as np
import pandas as pd
import pytest
from prophet import Prophet

import mlflow_conformal as mc

pytestmark = pytest.mark.flavors
PINS = {"pip_requirements": ["prophet"]}


def sales(rows, seed):
    """Days in no order, of which many come twice with different prices."""
    rng = np.random.default_rng(seed)
    days, price = rng.integers(300, size=rows), rng.normal(size=rows)
    X = pd.DataFrame(
        {"ds": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"), "price": price}
    )
    return X, days / 10 + 3 * price + rng.normal(size=rows)


X, Y = sales(300, 1)


@pytest.fixture(scope="module")
def model():
    train, y = sales(300, 0)
    return Prophet(uncertainty_samples=200).add_regressor("price").fit(train.assign(y=y))


@pytest.fixture(scope="module")
def expected(model):
    return np.array([model.predict(X[row : row + 1])["yhat"].item() for row in range(len(X))])


def test_by_uri(model, expected, logged, whole_life):
    whole_life(mc.ConformalRegressor(logged("prophet", model, **PINS)), X, Y, expected)


def test_as_an_object_on_dates_that_are_text(model, expected, whole_life):
    rows = X.assign(ds=X["ds"].dt.strftime("%Y-%m-%d"))
    whole_life(mc.ConformalRegressor(model), rows, Y, expected)
    assert model.uncertainty_samples == 200


@pytest.mark.parametrize("example", [None, X[:3]], ids=["bare", "signature"])
def test_from_the_command_line(model, expected, logged, by_command, example):
    uri = logged("prophet", model, input_example=example, **PINS)
    regressor = by_command(uri, X, Y, "--time", "ds")
    assert regressor.predict(X) == pytest.approx(expected)


def test_behind_a_function(model, expected):
    regressor = mc.ConformalRegressor(lambda rows: model.predict(rows)).calibrate(X, Y)
    assert regressor.predict(X) == pytest.approx(expected)
    order = np.argsort(X["ds"].to_numpy())
    with pytest.raises(mc.ConformalError, match="sorts its rows"):
        mc.ConformalRegressor(lambda rows: model.predict(rows)["yhat"]).calibrate(
            X.iloc[order], Y[order]
        )


def test_its_own_band(model):
    band = mc.CQR(*(mc.Output(model, column=f"yhat_{end}") for end in ("lower", "upper")))
    regressor = mc.ConformalRegressor(model, nonconformity=band).calibrate(X, Y)
    new, y = sales(1000, 2)
    lower, upper = regressor.predict_interval(new).T
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.06)
    assert np.mean(upper - lower) < 4.5
