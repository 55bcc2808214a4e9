"""Samples, expectations, decisions and a level for each row, against each row's own points."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import Ridge
from synthetic import forecasts, gaussian, plain

import mlflow_conformal as mc
from mlflow_conformal.predictors import members

pytestmark = pytest.mark.filterwarnings("ignore::mlflow_conformal.UnboundedWarning")
X, Y = forecasts(30, 9)


def split(**options):
    return mc.ConformalRegressor(mc.Column("h"), **options).calibrate(
        *forecasts(99, 0), forecasts(99, 1)
    )


def folded():
    rows, y = forecasts(99, 0)
    return mc.ConformalRegressor(Ridge(), cv=3).fit(rows[["h"]], y).predict_distribution(X)


SYSTEMS = {
    "split": lambda: split(difficulty=mc.Column("sigma"), bounds=(10, 95)).predict_distribution(X),
    "categories": lambda: split(mondrian=mc.Groups("region")).predict_distribution(X),
    "learnt": lambda: split(nonconformity="distribution").predict_distribution(X),
    "stream": lambda: mc.Stream(split(), adapt="auto").run(X, Y).distribution,
    "folds": folded,
    "pieces": folded,
}


@pytest.fixture(params=SYSTEMS)
def distribution(request, monkeypatch):
    if request.param == "pieces":
        monkeypatch.setattr(members, "PIECE_CELLS", 8)
    return SYSTEMS[request.param]()


def profit(y, stock, price):
    return price * np.minimum(y, stock) - stock


def test_expectations_and_decisions_are_those_of_the_points(distribution):
    points, prices, stocks = (
        map(distribution.values, range(30)),
        1.13 + np.arange(30) / 7,
        range(20, 90, 3),
    )
    gains = np.array(
        [[profit(y, s, p).mean() for s in stocks] for y, p in zip(points, prices, strict=True)]
    )
    assert distribution.expectation(lambda y, p: profit(y, 50, p), prices) == pytest.approx(
        gains[:, 10]
    )
    assert np.array_equal(
        distribution.decide(stocks, profit, prices), np.take(stocks, gains.argmax(1))
    )


def test_samples_are_even_draws_from_the_points(distribution):
    draws = distribution.sample(3000, 0)
    assert draws.shape == (30, 3000)
    assert np.array_equal(draws, distribution.sample(3000, 0))
    assert abs(np.corrcoef(draws[:2])[0, 1]) < 0.08
    for row in (0, 29):
        assert np.unique(draws[row]) == pytest.approx(np.unique(distribution.values(row)))
        assert stats.ks_2samp(draws[row], distribution.values(row)).statistic < 0.04


@pytest.mark.parametrize("side", [None, "lower", "upper"])
def test_a_level_for_each_row_equals_asking_for_each_level(distribution, side):
    levels = np.resize([0.07, 0.29, 0.5, 0.55, 0.9, 1e-9, 1 - 1e-9], 30)
    expected = [distribution.quantile(level, side)[row] for row, level in enumerate(levels)]
    assert distribution.quantile(levels, side).tolist() == expected


def test_weights_count():
    rows = pd.DataFrame({"h": np.zeros(4), "w": [1.0, 1, 1, 7]})
    predictor = mc.ConformalRegressor(mc.Column("h"), weights=mc.Column("w"))
    found = predictor.calibrate(rows, [1, 2, 3, 4]).predict_distribution(rows)
    assert found.expectation(np.square) == pytest.approx([12.6] * 4)
    assert np.mean(found.sample(2000, 0) == 4) == pytest.approx(0.7, abs=0.02)
    levels = np.float32([0.1, 0.2, 0.6, 0.3])
    assert found.quantile(levels).tolist() == [found.quantile(p)[i] for i, p in enumerate(levels)]


def test_actions_keep_their_types_and_the_first_wins_a_tie():
    found = plain().predict_distribution({"h": [-5.0, 5.0]})
    chosen = found.decide(["wait", 3, 4], lambda y, action: 0 if action == "wait" else np.sign(y))
    assert chosen.tolist() == ["wait", 3]


def test_an_unseen_category_has_no_expectation_and_no_decision():
    found = split(mondrian=mc.Groups("region")).predict_distribution(
        X[:2].assign(region=["east", "?"])
    )
    assert np.isnan(found.expectation(abs)).tolist() == [False, True]
    assert np.isnan(found.sample(2)).tolist() == [[False] * 2, [True] * 2]
    with pytest.raises(mc.ConformalError, match="no calibration rows to decide by in 1 row"):
        found.decide([1], np.multiply)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda d: d.sample(0), "n must be a whole number"),
        (lambda d: d.quantile([0.5, 90, 0.1]), "not strictly between 0 and 1 in 1 row"),
        (lambda d: d.quantile([0.5]), "one value for each of 3 rows"),
        (lambda d: d.decide([], np.multiply), "one action or more"),
        (lambda d: d.decide([1], lambda y, a: min(y, a)), "must work on arrays"),
        (lambda d: d.expectation(np.mean), "element by element"),
        (lambda d: d.expectation(lambda y: y * np.nan), "f is NaN"),
        (lambda d: d.expectation(np.multiply, [1, 2]), "one value for each of 3 rows"),
    ],
)
def test_bad_questions_are_refused(ask, message):
    with pytest.raises(mc.ConformalError, match=message):
        ask(plain(50).predict_distribution(gaussian(3, 1)[0]))


def test_the_commands_take_a_column_of_levels(cli, store):
    rows, y = gaussian(400, 0)
    rows.assign(service=np.resize([0.1, 0.9], 400), y=y).to_csv("t.csv", index=False)
    flags = "--target y --auto --quantile-column service --register m --no-plots"
    cli("calibrate", "t.csv", *flags.split())
    assert mc.load_model("models:/m/1").schema.names == ["h"]
    reply = pd.read_csv(
        io.StringIO(cli("predict", "models:/m/1", "t.csv", "--confidence", "0.8").stdout)
    )
    assert (
        reply["quantile_service"].tolist()
        == reply["lower"].where(reply.index % 2 == 0, reply["upper"]).tolist()
    )
