"""Several targets or horizons are covered at once, or each alone."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loops import URI, endpoint, live
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.multioutput import MultiOutputRegressor

import mlflow_conformal as mc

NAMES = ["price", "days", "visits"]


def table(n, seed):
    """Three targets in units of their own, whose noise grows with ``x``."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"x": rng.uniform(0.1, 1, n), "z": rng.normal(size=n), "g": rng.integers(2, size=n)}
    )
    Y = (X[["z"]].to_numpy() + X[["x"]].to_numpy() * rng.normal(size=(n, 3))) * [1e5, 1, 1e-3]
    return X, pd.DataFrame(Y, columns=NAMES)


def inside(intervals, Y):
    return (intervals[..., 0] <= np.asarray(Y)) & (np.asarray(Y) <= intervals[..., 1])


@pytest.fixture(scope="module")
def ridge():
    return Ridge().fit(*table(500, 0))


@settings(max_examples=20)
@given(st.integers(9, 60), st.integers(2, 5), st.integers(0, 99))
def test_the_band_equals_its_definition(n, width, seed):
    rng = np.random.default_rng(seed)
    train, Y = rng.normal(size=(2, n, width)) * 10.0 ** np.arange(width)
    predictor = mc.ConformalRegressor(lambda X: np.zeros((len(X), width)))
    predictor.calibrate(np.zeros((n, 1)), Y, train=(np.ones((n, 1)), train), independent=True)
    scales = np.sort(abs(train), axis=0)[int(0.7 * n) :].mean(axis=0)
    rank = -(-9 * (n + 1) // 10) - 1
    joint, each = (predictor.predict_interval([[0]], joint=j)[0, :, 1] for j in (True, False))
    assert joint == pytest.approx(np.sort((abs(Y) / scales).max(axis=1))[rank] * scales)
    assert each == pytest.approx(np.sort(abs(Y), axis=0)[rank])


@pytest.mark.parametrize(
    ("model", "difficulty"),
    [
        (Ridge(), None),
        (Ridge(), "model"),
        (Ridge(), "knn"),
        (Ridge(), mc.Column("x")),
        (RandomForestRegressor(15, min_samples_leaf=3), "variance"),
        (MultiOutputRegressor(RandomForestRegressor(10, min_samples_leaf=3)), "variance"),
    ],
)
def test_all_at_once_and_each_alone_in_each_category(model, difficulty):
    train, (X, Y) = table(1000, 0), table(4000, 2)
    predictor = mc.ConformalRegressor(
        model.fit(*train), difficulty=difficulty, mondrian=mc.Groups("g")
    )
    intervals = predictor.calibrate(*table(3000, 1), train=train).predict_interval(X)
    assert intervals.shape == (4000, 3, 2)
    rates = pd.Series(inside(intervals, Y).all(axis=1)).groupby(X["g"]).mean()
    assert rates.tolist() == pytest.approx([0.9, 0.9], abs=0.04)
    alone = inside(predictor.predict_interval(X, joint=False), Y).mean(axis=0)
    assert alone == pytest.approx([0.9] * 3, abs=0.025)
    assert np.array_equal(predictor.predict_p(X, Y[NAMES[::-1]]) > 0.1, inside(intervals, Y).all(1))
    widths = np.diff(intervals[:, 1])[:, 0]
    assert difficulty is None or widths[X["x"] > 0.8].mean() > 1.2 * widths[X["x"] < 0.3].mean()


def test_correlated_horizons_beat_bonferroni():
    rng, zeros = np.random.default_rng(0), np.zeros((6000, 1))
    Y = rng.normal(size=(6000, 24)).cumsum(axis=1)
    predictor = mc.ConformalRegressor(lambda X: np.zeros((len(X), 24))).calibrate(zeros, Y)
    joint, apart = (
        predictor.predict_interval(zeros[:1]),
        predictor.predict_interval(zeros[:1], 1 - 0.1 / 24, False),
    )
    assert np.diff(joint).sum() < 0.9 * np.diff(apart).sum()


def test_what_cannot_be_done_is_refused(ridge):
    X, Y = table(300, 1)
    predictor, forest = (
        mc.ConformalRegressor(ridge).calibrate(X, Y),
        RandomForestRegressor(10).fit(X, Y),
    )
    for call, message in [
        (lambda: mc.ConformalRegressor(ridge, "signed").calibrate(X, Y), "nonconformity='signed'"),
        (lambda: mc.ConformalRegressor(ridge, cv=3).fit(X, Y), "with cv"),
        (lambda: mc.ConformalRegressor(ridge).calibrate(X, Y[NAMES[:2]]), "y has 2 columns"),
        (lambda: mc.ConformalRegressor(ridge, difficulty="variance").calibrate(X, Y), "no forest"),
        (lambda: mc.ConformalRegressor(forest).calibrate(X, Y), "was trained on"),
        (lambda: mc.evaluate(predictor, X, Y["days"]), "3 columns"),
        (lambda: predictor.predict_distribution(X), "no predictive distribution"),
        (lambda: mc.Stream(predictor), "one target a row"),
    ]:
        with pytest.raises(mc.ConformalError, match=message):
            call()


def test_targets_in_another_order_than_the_models_are_not_mixed_up(ridge):
    X, Y = table(600, 1)
    with pytest.raises(mc.ConformalError, match="order"):
        mc.ConformalRegressor(ridge).calibrate(X, Y[["days", "price", "visits"]])


def test_the_whole_lifecycle(store, ridge):
    predictor = mc.auto_calibrate(ridge, *table(3000, 1), train=table(500, 0))
    report, (X, Y) = mc.evaluate(predictor, *table(2000, 2)), table(600, 3)
    assert (
        "all their targets" in report.summary and report.metrics["output_days_coverage_90"] > 0.93
    )
    live(predictor, report=report)
    assert mc.promote("models:/price/1", *table(2000, 2)).outcome == "pass"
    plain = mc.ConformalRegressor(ridge).calibrate(*table(3000, 1))
    assert (
        mc.compare({"plain": plain, "auto": predictor}, *table(2000, 2), log=False).best == "auto"
    )
    model = endpoint()
    reply = pd.concat([model.predict(X[:300]), model.predict(X[300:], {"joint": False})])
    assert pd.DataFrame(reply["upper"][:300].tolist()).to_numpy() == pytest.approx(
        predictor.predict_interval(X[:300])[..., 1]
    )
    assert not mc.feedback(URI, reply, Y[NAMES[::-1]]).alarm
    assert "one target a row" in mc.renew(URI).reasons[0]
    X, Y = table(900, 4)
    assert mc.check(URI, X, Y.assign(days=Y["days"] * 3)).alarm
    info = mc.recalibrate(URI, X, Y, window=2000)
    assert list(mlflow.pyfunc.load_model(info.model_uri).predict(X[:1])["lower"][0]) == NAMES


def test_the_command_line(cli):
    for seed, name in enumerate(["old", "new"]):
        pd.concat(table(2400, seed), axis=1).to_csv(f"{name}.csv", index=False)
    targets = [word for name in NAMES for word in ("--target", name)]
    assert "all their targets" in cli("calibrate", "old.csv", *targets, "--register", "m").stdout
    cli("promote", "models:/m/1", "new.csv")
    cli("predict", "models:/m/1", "new.csv", "--param", "joint=false", "-o", "out.csv")
    answers, truth = pd.read_csv("out.csv"), pd.read_csv("new.csv")
    assert truth["days"].between(
        answers["lower_days"], answers["upper_days"]
    ).mean() == pytest.approx(0.9, abs=0.05)
