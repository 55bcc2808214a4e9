"""Predictors without a calibration set, against their definitions."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.ensemble import (
    ExtraTreesRegressor,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import KFold, LeaveOneOut, RepeatedKFold, TimeSeriesSplit
from synthetic import curved, forecasts, probabilities

import mlflow_conformal as mc

pytestmark = pytest.mark.filterwarnings("ignore::mlflow_conformal.UnboundedWarning")
SPLITTERS = [
    (KFold(3), 600),
    (KFold(3), 60),
    (LeaveOneOut(), 40),
    (mc.Bootstrap(15), 60),
    (TimeSeriesSplit(3), 80),
]


def judged_by(cv, X, y, predict):
    """For each row that some member never saw: the mean of those members' outputs on ``X``."""
    splits = list(cv.split(X[: len(y)]))
    outputs = [predict(X[learnt], y[learnt]) for learnt, _ in splits]
    views = {
        i: [out for out, (_, held) in zip(outputs, splits, strict=True) if i in held]
        for i in range(len(y))
    }
    return {i: np.mean(view, axis=0) for i, view in views.items() if view}


@pytest.mark.parametrize(("cv", "n"), SPLITTERS, ids=str)
@pytest.mark.parametrize("mondrian", [False, True])
def test_regression(cv, n, mondrian):
    X, y = curved(n + 2000, 0)
    sigma, group = 0.5 + X[:, 0], np.digitize(X[:, 3], [0.4]) * mondrian
    group[-1] = 7 * mondrian
    rows = np.column_stack([X, group])
    predictor = mc.ConformalRegressor(
        LinearRegression(),
        "absolute",
        lambda X: 0.5 + X[:, 0],
        mc.Groups(4) if mondrian else None,
        cv=cv,
    )
    predictor.fit(rows[:n], y[:n])
    views = judged_by(cv, rows, y[:n], lambda A, b: LinearRegression().fit(A, b).predict(rows))
    intervals, p = predictor.predict_interval(rows[n:], 0.8), predictor.predict_p(rows[n:], y[n:])
    distribution = predictor.predict_distribution(rows[n:])
    crps, means, tails = distribution.crps(y[n:]), distribution.mean(), distribution.interval(0.8)
    for t in range(n, n + 20):
        own = [i for i in views if group[i] == group[t]]
        h, a = np.array([[views[i][t], (y[i] - views[i][i]) / sigma[i]] for i in own]).T
        q, k, j = len(own), -(-4 * (len(own) + 1) // 5), (len(own) + 1) // 10
        points = np.sort(h + a * sigma[t])
        assert intervals[t - n] == pytest.approx(
            [np.sort(h - abs(a) * sigma[t])[q - k], np.sort(h + abs(a) * sigma[t])[k - 1]]
        )
        assert p[t - n] == pytest.approx(((abs(a) >= abs(y[t] - h) / sigma[t]).sum() + 1) / (q + 1))
        assert distribution.values(t - n) == pytest.approx(points)
        assert tails[t - n] == pytest.approx([points[j - 1], points[q - j]])
        assert means[t - n] == pytest.approx(points.mean())
        assert crps[t - n] == pytest.approx(
            abs(points - y[t]).mean() - abs(points[:, None] - points).mean() / 2
        )
    assert np.isinf(intervals[-1]).all() == mondrian


@pytest.mark.parametrize(("cv", "n"), SPLITTERS, ids=str)
@pytest.mark.parametrize("by_class", [False, True])
def test_classification(cv, n, by_class):
    X, y = probabilities(n + 15, 1, classes=3)
    classifier = mc.ConformalClassifier(
        LogisticRegression(), mondrian=mc.ByClass() if by_class else None, cv=cv
    ).fit(X[:n], y[:n])
    views = judged_by(cv, X, y[:n], lambda A, b: LogisticRegression().fit(A, b).predict_proba(X))
    p = classifier.predict_p(X[n:])
    for (t, k), found in np.ndenumerate(p):
        strange = [
            views[i][i, y[i]] <= views[i][n + t, k] for i in views if y[i] == k or not by_class
        ]
        assert found == pytest.approx((sum(strange) + 1) / (len(strange) + 1))
    assert np.array_equal(classifier.predict_set(X[n:], 0.777), p > 0.223)


def test_answers_do_not_depend_on_how_rows_are_cut_to_bound_memory(monkeypatch):
    predictor = mc.ConformalRegressor(LinearRegression(), cv=LeaveOneOut()).fit(*curved(30, 0))
    X, y = curved(50, 1)

    def answers():
        d = predictor.predict_distribution(X)
        found = [
            predictor.predict_interval(X),
            predictor.predict_p(X, y),
            d.cdf(y, 0.5),
            d.interval(),
        ]
        return np.concatenate([*found, d.mean(), d.crps(y), d.values(-1)], axis=None)

    whole = answers()
    monkeypatch.setattr("mlflow_conformal.predictors.members.PIECE_CELLS", 100)
    assert len(predictor.calibration_.pieces(50)) == 4
    assert answers() == pytest.approx(whole)


def test_a_class_that_a_fold_lacks():
    X, y = probabilities(100, 0, classes=2)
    y[0] = 5
    classifier = mc.ConformalClassifier(RandomForestClassifier(5), "aps", cv=3).fit(X, y)
    assert classifier.predict_set(X, smoothing=True).shape == (100, 3)


QUANTILES = [
    GradientBoostingRegressor(loss="quantile", alpha=a, n_estimators=10) for a in (0.05, 0.95)
]


@pytest.mark.parametrize(
    "options",
    [
        {"difficulty": "knn"},
        {"difficulty": "variance"},
        {"nonconformity": "cqr_leaves"},
        {"nonconformity": mc.CQR(*QUANTILES)},
    ],
    ids=["knn", "variance", "leaves", "quantile models"],
)
def test_signals_are_fitted_on_each_fold_and_saved(options, tmp_path):
    test = curved(1500, 1)
    predictor = mc.ConformalRegressor(
        RandomForestRegressor(15, random_state=0), cv=3, **options
    ).fit(*curved(400, 0))
    mc.save_model(predictor, tmp_path / "m")
    loaded = mc.load_model(tmp_path / "m")
    assert np.array_equal(loaded.predict_interval(test[0]), predictor.predict_interval(test[0]))
    assert mc.gate(loaded, *test).outcome == "pass"


def test_groups_stay_in_one_fold_and_text_categories_stay_out_of_the_model():
    X, y = forecasts(300, 0)
    groups = np.arange(300) // 10
    predictor = mc.ConformalRegressor(LinearRegression(), mondrian=mc.Groups("region"), cv=5).fit(
        X, y, groups
    )
    assert pd.Series(predictor.calibration_.scores.held_out_by).groupby(groups).nunique().max() == 1
    assert predictor.guarantee == "approximate"
    by_name = clone(predictor).fit(X.assign(shop=groups.astype(str)), y, "shop")
    assert by_name.calibration_id == predictor.calibration_id
    with pytest.raises(mc.ConformalError, match="both sides"), pytest.warns(UserWarning):
        predictor.set_params(cv=KFold(shuffle=True)).fit(X, y, groups)


@pytest.mark.parametrize(
    ("cv", "guarantee"),
    [
        (5, "1-2eps"),
        (mc.Bootstrap(5), "1-2eps"),
        ("oob", "approximate"),
        (TimeSeriesSplit(), "approximate"),
        (RepeatedKFold(n_repeats=2), "approximate"),
    ],
    ids=str,
)
def test_the_guarantee_is_recorded_and_recalibration_makes_it_exact(cv, guarantee):
    predictor = mc.ConformalRegressor(RandomForestRegressor(40 if cv == "oob" else 3), cv=cv).fit(
        *curved(100, 0)
    )
    assert predictor.guarantee == guarantee
    renewed = predictor.recalibrated(*curved(4000, 1))
    assert renewed.guarantee == "finite-sample"
    assert mc.evaluate(renewed, *curved(2000, 2)).metrics["coverage_90"] == pytest.approx(
        0.9, abs=0.035
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"cv": 5, "mondrian": mc.Bins("prediction", 2)},
            "each member would put a row in another category",
        ),
        ({"cv": 5, "weights": mc.Column(0)}, "Weights are unsound"),
        ({"cv": "oob", "nonconformity": "cqr_leaves"}, "would have seen the rows"),
        ({"cv": "oob"}, "bootstrap=True"),
    ],
)
def test_unsound_combinations_are_refused_with_the_reason(options, reason):
    with pytest.raises(mc.ConformalError, match=reason):
        mc.ConformalRegressor(ExtraTreesRegressor(3), **options).fit(*curved(100, 0))
