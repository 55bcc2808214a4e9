"""Seeded simulations: coverage over many calibration sets is what the theory promises."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from synthetic import REGIONS, curved, forecasts, identity, probabilities

import mlflow_conformal as mc

pytestmark = pytest.mark.filterwarnings("ignore::mlflow_conformal.UnboundedWarning")


def covered(predictor, X, y, confidence=0.9):
    lower, upper = predictor.predict_interval(X, confidence).T
    return (lower <= y) & (y <= upper)


def assert_near(rates, low, high):
    """The mean of the runs is within three standard errors of a range."""
    slack = 3 * stats.sem(rates)
    assert low - slack <= np.mean(rates) <= high + slack


@pytest.mark.parametrize("name", ["absolute", "signed", "relative"])
def test_each_mondrian_category_is_covered(name):
    rates = {region: [] for region in REGIONS}
    for seed in range(120):
        X, y = forecasts(500, seed)
        predictor = mc.ConformalRegressor(
            mc.Column("h"), name, mc.Column("sigma"), mc.Groups("region")
        )
        hits = covered(predictor.calibrate(X[:200], y[:200]), X[200:], y[200:])
        for region, found in rates.items():
            found.append(hits[X["region"][200:] == region].mean())
    for found in rates.values():
        assert_near(found, 0.9, 0.93)


@pytest.fixture(scope="module")
def forest():
    return RandomForestRegressor(40, min_samples_leaf=3, random_state=0).fit(*curved(500, 0))


@pytest.mark.parametrize(
    "options",
    [
        {"difficulty": "variance"},
        {"difficulty": mc.VarianceDifficulty(beta=0.01, scale="minmax")},
        {"difficulty": mc.KNNDifficulty(1, "residual")},
        {"difficulty": mc.ModelDifficulty(DecisionTreeRegressor())},
        {"difficulty": "knn", "mondrian": mc.Bins("difficulty", 2)},
        {"mondrian": mc.Bins("prediction", 3)},
        {"nonconformity": "cqr", "difficulty": "variance"},
        {"nonconformity": "cqr_leaves"},
    ],
    ids=str,
)
def test_learnt_signals_keep_the_guarantee_without_training_rows(forest, options):
    rates = []
    for seed in range(1, 101):
        X, y = curved(450, seed)
        predictor = mc.ConformalRegressor(forest, **options).calibrate(X[:150], y[:150])
        rates.append(covered(predictor, X[150:], y[150:]).mean())
    assert_near(rates, 0.9, 0.92)


@pytest.mark.parametrize("name", ["hinge", "margin", "aps", "raps", "saps", "top_k"])
@pytest.mark.parametrize("mondrian", [None, mc.ByClass()])
def test_smoothed_sets_hit_the_level_and_plain_ones_exceed_it(name, mondrian):
    plain, smoothed = [], []
    for seed in range(150):
        P, y = probabilities(240, seed)
        classifier = mc.ConformalClassifier(identity, name, mondrian, classes=range(4)).calibrate(
            P[:40], y[:40]
        )
        own = (np.arange(200), y[40:])
        plain.append(classifier.predict_set(P[40:], 0.8)[own].mean())
        smoothed.append(classifier.predict_set(P[40:], 0.8, True, seed)[own].mean())
    assert_near(smoothed, 0.8, 0.8)
    assert_near(plain, 0.8, 1)


def test_smoothed_p_values_are_uniform_under_heavy_ties():
    rng, found = np.random.default_rng(0), {"absolute": [], "signed": [], "cdf": [], "class": []}
    for _ in range(700):
        y, X, P = rng.integers(3, size=6), np.ones((6, 1)), np.tile([0.5, 0.25, 0.25], (6, 1))
        for name in ("absolute", "signed"):
            regressor = mc.ConformalRegressor(mc.Column(0), name).calibrate(X[:5], y[:5])
            found[name].append(regressor.predict_p(X[5:], y[5:], True, rng)[0])
        found["cdf"].append(regressor.predict_distribution(X[5:]).cdf(y[5], rng.random())[0])
        classifier = mc.ConformalClassifier(identity, classes=range(3)).calibrate(P[:5], y[:5])
        found["class"].append(classifier.predict_p(P[5:], True, rng)[0, y[5]])
    assert min(stats.kstest(p, "uniform").pvalue for p in found.values()) > 0.01


@pytest.mark.parametrize("cv", [4, mc.Bootstrap(12)], ids=str)
def test_cross_conformal_covers_even_with_a_model_that_memorises(cv):
    intervals, sets = [], []
    for seed in range(30):
        X, y = curved(300, seed)
        regressor = mc.ConformalRegressor(DecisionTreeRegressor(), cv=cv).fit(X[:100], y[:100])
        intervals.append(covered(regressor, X[100:], y[100:]).mean())
        classifier = mc.ConformalClassifier(DecisionTreeClassifier(), cv=cv).fit(
            X[:100], y[:100] > 15
        )
        sets.append(
            mc.evaluate(classifier, X[100:], y[100:] > 15, smoothing=True).metrics["coverage_90"]
        )
    assert_near(intervals, 0.88, 0.98)
    assert_near(sets, 0.88, 0.98)


def test_out_of_bag_calibration_covers():
    rates = []
    for seed in range(12):
        X, y = curved(700, seed)
        predictor = mc.ConformalRegressor(
            RandomForestRegressor(50), difficulty="knn", mondrian=mc.Bins("variance", 2), cv="oob"
        )
        rates.append(covered(predictor.fit(X[:300], y[:300]), X[300:], y[300:]).mean())
    assert_near(rates, 0.89, 0.93)


def test_weights_restore_coverage_under_covariate_shift():
    def rows(n, mean, rng):
        x = rng.normal(mean, 1, n)
        return pd.DataFrame({"x": x, "h": 0.0, "w": np.exp(x)}), np.exp(x / 2) * rng.normal(size=n)

    rates = {"none": [], "known": [], "learnt": []}
    for seed in range(40):
        rng = np.random.default_rng(seed)
        (X, y), (X_new, y_new) = rows(900, 0, rng), rows(500, 1, rng)
        learnt = mc.DensityRatio(X_new[["x", "h"]])
        for name, weights in [("none", None), ("known", mc.Column("w")), ("learnt", learnt)]:
            predictor = mc.ConformalRegressor(mc.Column("h"), weights=weights)
            # Training rows from elsewhere must not be taken for the source of the shift.
            predictor.calibrate(X if name == "known" else X[["x", "h"]], y, rows(300, 3, rng))
            rates[name].append(covered(predictor, X_new, y_new).mean())
    assert np.mean(rates["none"]) < 0.8
    assert_near(rates["known"], 0.9, 0.92)
    assert_near(rates["learnt"], 0.88, 0.93)
    assert predictor.guarantee == "approximate"
    assert 100 < mc.evaluate(predictor, X_new, y_new).metrics["effective_sample_size"] < 600
    with pytest.raises(mc.ConformalError, match="population='source'"):
        predictor.recalibrated(*rows(3000, 0, rng))
    kept = predictor.recalibrated(*rows(3000, 0, rng), population="source")
    assert kept.guarantee == "approximate"
    assert covered(kept, *rows(3000, 1, rng)).mean() == pytest.approx(0.9, abs=0.04)
    renewed = predictor.recalibrated(*rows(3000, 1, rng), population="target")
    assert covered(renewed, *rows(3000, 1, rng)).mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("width", [2, 12])
def test_learnt_weights_follow_a_change_of_spread(width):
    def rows(n, spread, rng):
        X = rng.normal(size=(n, width)) * np.append([spread, spread], np.ones(width - 2))
        return X, (0.2 + np.abs(X[:, :2]).sum(axis=1)) * rng.normal(size=n)

    rates = []
    for rng in map(np.random.default_rng, range(10)):
        new, ratio = rows(2000, 1.5, rng), mc.DensityRatio(rows(1000, 1.5, rng)[0])
        predictor = mc.ConformalRegressor(lambda X: 0 * X[:, 0], weights=ratio)
        rates.append(covered(predictor.calibrate(*rows(1000, 1, rng)), *new).mean())
    assert np.mean(rates) >= 0.875


def test_a_weight_of_zero_leaves_a_row_out():
    X, y = forecasts(600, 0)
    east = (X["region"] == "east").to_numpy()
    weighted = mc.ConformalRegressor(
        mc.Column("h"), weights=lambda X: X["region"] == "east"
    ).calibrate(X, y)
    alone = mc.ConformalRegressor(mc.Column("h")).calibrate(X[east], y[east])
    assert np.array_equal(weighted.predict_interval(X[east]), alone.predict_interval(X[east]))


def test_ks_p_value_rarely_rejects_a_valid_model_and_rejects_a_shifted_one():
    def p_value(seed, noise):
        predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("region"))
        predictor.calibrate(*forecasts(1000, seed))
        return mc.evaluate(predictor, *forecasts(2000, seed + 1000, noise)).metrics["ks_pvalue"]

    assert np.mean([p_value(seed, 1) < 0.05 for seed in range(150)]) < 0.09
    assert p_value(0, 1.6) < 0.001


def test_default_difficulties_beat_the_standard_regressor(real_table):
    X, y = real_table("bank8FM.csv", "rej")
    train = X[:3000], y[:3000]
    model = RandomForestRegressor(50, random_state=0).fit(*train)

    def score(difficulty):
        predictor = mc.ConformalRegressor(model, difficulty=difficulty).calibrate(
            X[3000:5000], y[3000:5000], train
        )
        return mc.evaluate(predictor, X[5000:], y[5000:]).metrics["interval_score_90"]

    standard = score(None)
    assert max(score("variance"), score("model")) < 0.88 * standard
    assert (
        max(score(mc.KNNDifficulty(kind=kind)) for kind in ("std", "distance", "residual"))
        < standard
    )


class TestAutoCalibrate:
    def test_keeps_the_prediction_and_every_calibration_row(self):
        train, (X, y), test = curved(500, 0), curved(600, 1), curved(3000, 2)
        model = LinearRegression().fit(*train)
        chosen = mc.auto_calibrate(model, X, y, train, bounds=(-50, None))
        standard = mc.evaluate(mc.ConformalRegressor(model).calibrate(X, y), *test).metrics
        found = mc.evaluate(chosen, *test).metrics
        assert np.array_equal(chosen.predict(X), model.predict(X))
        assert (len(chosen.calibration_.scores), chosen.guarantee, chosen.bounds) == (
            600,
            "finite-sample",
            (-50, None),
        )
        assert found["interval_score_90"] < 0.8 * standard["interval_score_90"]
        assert found["coverage_90"] > 0.87
        assert chosen.candidates["chosen"].sum() == 1 < len(chosen.candidates)

    def test_the_choice_ignores_the_labels_that_calibrate(self):
        train, (P, y) = probabilities(400, 0), probabilities(400, 1)
        a, b = (mc.auto_calibrate(identity, P, labels, train) for labels in (y, y[::-1]))
        pd.testing.assert_frame_equal(a.candidates, b.candidates)

    def test_without_training_rows_it_covers_each_class(self):
        rates = []
        for seed in range(25):
            P, y = probabilities(900, seed, classes=3)
            chosen = mc.auto_calibrate(identity, P[:400], y[:400], per_class=True)
            rates.append(chosen.predict_set(P[400:])[y[400:] == 0, 0].mean())
        assert len(chosen.calibration_.scores) == 200
        assert_near(rates, 0.9, 0.93)

    def test_works_on_a_column_of_predictions_and_on_few_rows(self):
        X, y = forecasts(600, 0)
        chosen = mc.auto_calibrate(mc.Column("h"), X, y)
        assert covered(chosen, *forecasts(3000, 1)).mean() > 0.86
        assert len(mc.auto_calibrate(mc.Column("h"), X[:30], y[:30]).calibration_.scores) == 30
