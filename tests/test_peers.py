"""Agreement with crepes, MAPIE and scoringrules, where they are right."""

import crepes
import numpy as np
import pytest
import scoringrules
from crepes import extras, martingales
from mapie import classification, conformity_scores, regression
from mapie.metrics.regression import regression_mwi_score
from mapie.subsample import Subsample
from sklearn.ensemble import (
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import KFold, LeaveOneOut
from synthetic import curved, probabilities

import mlflow_conformal as mc

# The peers round ranks differently where ε(q + 1) is whole, which these sizes avoid.
TRAIN, CAL, TEST = slice(1500), slice(1500, 2502), slice(2502, 3000)


@pytest.fixture(scope="module")
def bank(real_table):
    X, y = real_table("bank8FM.csv", "rej")
    X = X.to_numpy()
    return X, y, RandomForestRegressor(50, oob_score=True, random_state=0).fit(X[TRAIN], y[TRAIN])


@pytest.mark.parametrize("name", ["hinge", "margin"])
@pytest.mark.parametrize("mondrian", ["none", "class", "function"])
def test_classifiers(real_table, name, mondrian):
    X, y = real_table("qsar_biodeg.csv", "experimental_class")
    X, y = X.to_numpy(), y.astype(str)
    forest = RandomForestClassifier(60, random_state=0).fit(X[:500], y[:500])

    def heavy(rows):
        return rows[:, 2] > 0

    slot, options = {
        "none": (None, {}),
        "class": (mc.ByClass(), {"class_cond": True}),
        "function": (heavy, {"mc": heavy}),
    }[mondrian]
    peer = crepes.WrapClassifier(forest).calibrate(
        X[500:803], y[500:803], nc=getattr(extras, name), **options
    )
    for score in (name, getattr(extras, name)):
        ours = mc.ConformalClassifier(forest, score, slot).calibrate(X[500:803], y[500:803])
        assert ours.predict_p(X[803:]) == pytest.approx(peer.predict_p(X[803:], smoothing=False))
        theirs = peer.predict_set(X[803:], confidence=0.93, smoothing=False, labels=False)
        assert np.array_equal(ours.predict_set(X[803:], 0.93), theirs)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("mondrian", [False, True])
def test_regressors_and_predictive_systems(bank, normalized, mondrian):
    X, y, forest = bank
    de = extras.DifficultyEstimator().fit(X[TRAIN], y=y[TRAIN], scaler=True) if normalized else None
    groups = (lambda rows: rows[:, 0] > 0) if mondrian else None
    ours = mc.ConformalRegressor(forest, difficulty=de, mondrian=groups).calibrate(X[CAL], y[CAL])
    peer = crepes.WrapRegressor(forest).calibrate(X[CAL], y[CAL], de=de, mc=groups)
    assert ours.predict_interval(X[TEST], 0.907) == pytest.approx(
        peer.predict_int(X[TEST], confidence=0.907)
    )
    assert ours.predict_p(X[TEST], y[TEST]) == pytest.approx(
        peer.predict_p(X[TEST], y[TEST], smoothing=False)
    )
    system = crepes.WrapRegressor(forest).calibrate(X[CAL], y[CAL], de=de, mc=groups, cps=True)
    distribution = ours.predict_distribution(X[TEST])
    assert distribution.cdf(y[TEST]) == pytest.approx(
        system.predict_p(X[TEST], y[TEST], smoothing=False)
    )
    assert distribution.interval(0.907) == pytest.approx(
        system.predict_int(X[TEST], confidence=0.907)
    )
    crps = distribution.crps(y[TEST])
    for i, points in enumerate(system.predict_cpds(X[TEST][:40])):
        assert distribution.values(i) == pytest.approx(points)
        assert crps[i] == pytest.approx(
            scoringrules.crps_ensemble(y[TEST][i], points, estimator="nrg")
        )


def test_interval_score(bank):
    X, y, forest = bank
    ours = mc.ConformalRegressor(forest, difficulty="variance").calibrate(X[CAL], y[CAL])
    intervals, found = ours.predict_interval(X[TEST]), mc.evaluate(ours, X[TEST], y[TEST]).metrics
    assert found["interval_score_90"] == pytest.approx(
        scoringrules.interval_score(y[TEST], *intervals.T, 0.1).mean()
    )
    assert found["interval_score_90"] == pytest.approx(
        regression_mwi_score(y[TEST], intervals[..., None], 0.9)
    )


@pytest.mark.parametrize("kind", ["std", "distance", "residual"])
def test_neighbour_difficulty(bank, kind):
    X, y, forest = bank
    inside = ((X[TRAIN].min(axis=0) <= X[CAL]) & (X[TRAIN].max(axis=0) >= X[CAL])).all(axis=1)
    rows, labels = X[CAL][inside], y[CAL][inside]  # crepes clips features to the training range.
    given = {
        "std": {"y": y[TRAIN]},
        "distance": {},
        "residual": {"residuals": y[TRAIN] - forest.oob_prediction_},
    }
    peer = extras.DifficultyEstimator().fit(X[TRAIN], k=10, scaler=False, beta=0.01, **given[kind])
    ours, theirs = (
        mc.ConformalRegressor(forest, difficulty=difficulty).calibrate(
            rows, labels, (X[TRAIN], y[TRAIN])
        )
        for difficulty in (mc.KNNDifficulty(10, kind, beta=0.01, scale=False), peer)
    )
    assert ours.predict_interval(rows) == pytest.approx(theirs.predict_interval(rows), abs=1e-6)


def test_out_of_bag_calibration(bank):
    X, y, forest = bank
    peer = crepes.WrapRegressor(forest).calibrate(X[TRAIN], y[TRAIN], oob=True)
    ours = mc.ConformalRegressor(forest, cv="oob").fit(X[TRAIN], y[TRAIN])
    assert ours.predict_interval(X[TEST]) == pytest.approx(
        peer.predict_int(X[TEST], confidence=0.9)
    )


def test_semi_online_answers(bank):
    X, y, forest = bank
    ours = mc.ConformalRegressor(forest).calibrate(X[CAL], y[CAL])
    result = mc.Stream(ours, 0.9007).run(X[TEST], y[TEST])
    peer = crepes.WrapRegressor(forest).calibrate(X[CAL], y[CAL])
    assert result.intervals == pytest.approx(
        peer.predict_int(X[TEST], y[TEST], confidence=0.9007, online=True)
    )
    system = crepes.WrapRegressor(forest).calibrate(X[CAL], y[CAL], cps=True)
    theirs = system.predict_cpds(X[TEST][:20], y[TEST][:20], online=True)
    for i, points in enumerate(theirs):
        assert result.distribution.values(i) == pytest.approx(points)


def test_martingales():
    p = np.random.default_rng(0).beta(0.7, 1, 300)
    jumper = martingales.SimpleJumper(0.01, martingales.EpsilonBettingFunction([-1, 0, 1]))
    assert mc.SimpleJumper().capital(p) == pytest.approx(jumper.apply(p))
    assert mc.SleeperStayer().capital(p) == pytest.approx(martingales.SleeperStayer().apply(p))
    assert mc.SleeperDrifter().capital(p) == pytest.approx(martingales.SleeperDrifter().apply(p))


@pytest.mark.parametrize(("ours", "theirs"), [("absolute", "absolute"), ("relative", "gamma")])
def test_split_regression_scores(ours, theirs):
    X, y = curved(3000, 0)
    model, y = LinearRegression().fit(X[TRAIN], y[TRAIN]), np.abs(y)
    peer = regression.SplitConformalRegressor(model, 0.9, theirs).conformalize(X[CAL], y[CAL])
    found = mc.ConformalRegressor(model, ours).calibrate(X[CAL], y[CAL]).predict_interval(X[TEST])
    assert found == pytest.approx(peer.predict_interval(X[TEST])[1][..., 0])


def test_quantile_regression():
    X, y = curved(3000, 0)
    models = [
        GradientBoostingRegressor(loss="quantile", alpha=a, n_estimators=20).fit(X[TRAIN], y[TRAIN])
        for a in (0.05, 0.95, 0.5)
    ]
    peer = regression.ConformalizedQuantileRegressor(models, 0.9, prefit=True).conformalize(
        X[CAL], y[CAL]
    )
    ours = mc.ConformalRegressor(models[2], mc.CQR(*models[:2])).calibrate(X[CAL], y[CAL])
    theirs = peer.predict_interval(X[TEST], symmetric_correction=True)[1][..., 0]
    assert ours.predict_interval(X[TEST]) == pytest.approx(theirs, abs=0.02)  # One rank apart.


@pytest.mark.parametrize(("cv", "rows"), [(KFold(5), 1002), (KFold(5), 52), (LeaveOneOut(), 52)])
def test_cv_plus_and_jackknife_plus(cv, rows):
    X, y = curved(3000, 0)
    peer = regression.CrossConformalRegressor(LinearRegression(), 0.9, cv=cv).fit_conformalize(
        X[:rows], y[:rows]
    )
    ours = mc.ConformalRegressor(LinearRegression(), cv=cv).fit(X[:rows], y[:rows])
    assert ours.predict_interval(X[1500:]) == pytest.approx(
        peer.predict_interval(X[1500:])[1][..., 0]
    )


def test_jackknife_plus_after_bootstrap():
    X, y = curved(400, 0)
    peer = regression.JackknifeAfterBootstrapRegressor(
        LinearRegression(), 0.9, resampling=Subsample(30, random_state=1)
    )
    theirs = peer.fit_conformalize(X[:202], y[:202]).predict_interval(X[202:])[1][..., 0]
    ours = mc.ConformalRegressor(LinearRegression(), cv=Subsample(30, random_state=1)).fit(
        X[:202], y[:202]
    )
    assert ours.predict_interval(X[202:]) == pytest.approx(theirs)


@pytest.mark.parametrize(("ours", "theirs"), [("hinge", "lac"), ("top_k", "top_k")])
def test_split_class_scores(ours, theirs):
    X, y = probabilities(3000, 0, classes=6)
    model = LogisticRegression().fit(X[TRAIN], y[TRAIN])
    peer = classification.SplitConformalClassifier(model, 0.9, theirs).conformalize(X[CAL], y[CAL])
    found = mc.ConformalClassifier(model, ours).calibrate(X[CAL], y[CAL]).predict_set(X[TEST])
    assert (found != peer.predict_set(X[TEST])[1][..., 0]).mean() < 0.002  # One rank apart.


@pytest.mark.parametrize("name", ["aps", "raps"])
def test_randomised_adaptive_sets_have_mapies_size(name):
    X, y = probabilities(12000, 0, classes=8)
    model = LogisticRegression().fit(X[:2000], y[:2000])
    score = {
        "aps": conformity_scores.APSConformityScore,
        "raps": conformity_scores.RAPSConformityScore,
    }[name]
    peer = classification.SplitConformalClassifier(
        model, 0.9, score(), random_state=0
    ).conformalize(X[2000:8000], y[2000:8000])
    theirs = peer.predict_set(
        X[8000:], conformity_score_params={"include_last_label": "randomized"}
    )[1]
    ours = mc.ConformalClassifier(model, name).calibrate(X[2000:8000], y[2000:8000])
    sizes = ours.predict_set(X[8000:], smoothing=True, random_state=0).sum(axis=1)
    assert sizes.mean() == pytest.approx(theirs.sum(axis=1).mean(), rel=0.08)
