"""Inputs that trip other libraries, each with its right answer. Those of HTTP are with serving."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from synthetic import (
    curved,
    forecasts,
    gaussian,
    house_model,
    houses,
    identity,
    plain,
    probabilities,
)

import mlflow_conformal as mc


def refused(message):
    return pytest.raises(mc.ConformalError, match=message)


def grouped(values, **options):
    X = pd.DataFrame({"h": 0.0, "g": values})
    y = np.random.default_rng(0).normal(size=len(X))
    return mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("g", **options)).calibrate(X, y)


def test_too_few_rows_give_unbounded_answers_and_say_how_many_are_needed():
    with pytest.warns(mc.UnboundedWarning, match="19 calibration rows"):
        assert plain(10).predict_interval({"h": [0]}, 0.95).tolist() == [[-np.inf, np.inf]]
    P, y = probabilities(10, 0)
    with pytest.warns(mc.UnboundedWarning, match="19 calibration rows"):
        assert mc.ConformalClassifier(identity).calibrate(P, y).predict_set(P, 0.95).all()
    assert np.isfinite(plain(19).predict_interval({"h": [0]}, 0.95)).all()


def test_only_small_and_unseen_categories_are_unbounded():
    predictor = grouped(["north"] * 200 + ["south"] * 3)
    X = {"h": [0, 0, 0], "g": ["north", "south", "North"]}
    with pytest.warns(mc.UnboundedWarning):
        assert np.isfinite(predictor.predict_interval(X)).all(axis=1).tolist() == [
            True,
            False,
            False,
        ]
    distribution = predictor.predict_distribution(X)
    assert np.isfinite(distribution.quantile(0.9)).tolist() == [True, False, False]
    assert np.isnan(distribution.crps(0.0)).tolist() == [False, False, True]


def test_rare_and_unseen_values_can_be_pooled():
    predictor = grouped(["a"] * 100 + list("bcdefghij") * 3, min_size=20)
    intervals = predictor.predict_interval({"h": [0, 0], "g": ["b", "never seen"]})
    assert np.isfinite(intervals).all()
    assert np.array_equal(*intervals)


@pytest.mark.parametrize("dtype", [object, "float64", "Int64", "category"])
def test_a_category_is_one_however_it_is_spelt(dtype):
    predictor = grouped(pd.Series([1, 2, None] * 30, dtype=dtype))
    spellings = [
        [1, None],
        [1.0, np.nan],
        np.array([1, None], object),
        pd.array([1, None], "Int64"),
    ]
    answers = [predictor.predict_interval(pd.DataFrame({"h": 0.0, "g": g})) for g in spellings]
    assert np.isfinite(answers).all()
    assert all(np.array_equal(answers[0], other) for other in answers)
    assert predictor.calibration_.scores.names == ["1", "2", "(missing)"]


def test_a_new_level_of_a_categorical_is_not_taken_for_a_gap():
    predictor = grouped(pd.Categorical(["a", None] * 50))
    with pytest.warns(mc.UnboundedWarning):
        assert np.isinf(predictor.predict_interval({"h": [0], "g": ["b"]})).all()


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        ([7] * 1000, [1000]),
        ([1] * 900 + [2] * 100, [900, 100]),
        ([1] * 100 + [2] * 900, [100, 900]),
        (range(999), [333] * 3),
    ],
)
def test_equal_values_share_a_bin(values, sizes):
    predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Bins("prediction", 3))
    predictor.calibrate({"h": list(values)}, np.zeros(len(values)))
    assert mc.describe(predictor).categories["rows"].tolist() == sizes


def test_a_class_that_calibration_lacks_stays_in_every_set():
    X, y = probabilities(900, 0, classes=3)
    model, two = LogisticRegression().fit(X[:300], y[:300]), np.flatnonzero(y[300:] < 2) + 300
    assert mc.ConformalClassifier(model).calibrate(X[two], y[two]).predict_set(X).shape == (900, 3)
    with pytest.warns(mc.UnboundedWarning):
        sets = (
            mc.ConformalClassifier(model, mondrian=mc.ByClass())
            .calibrate(X[two], y[two])
            .predict_set(X)
        )
    assert sets.all(axis=0).tolist() == [False, False, True]


@pytest.mark.parametrize("labels", [["<=50K", ">50K"], [False, True], [3, 70], [0.5, 2.0]])
def test_labels_keep_their_type_and_unknown_ones_are_named(labels):
    X, codes = probabilities(400, 0, classes=2)
    y = np.array(labels)[codes]
    model = LogisticRegression().fit(X[:200], codes[:200] if labels[0] == 0.5 else y[:200])
    spec, options = (model.predict_proba, {"classes": labels}) if labels[0] == 0.5 else (model, {})
    classifier = mc.ConformalClassifier(spec, **options).calibrate(X[200:], y[200:].tolist())
    assert classifier.classes_.tolist() == labels
    assert {type(label) for label in classifier.predict(X).tolist()} == {type(labels[0])}
    with refused("does not know in 1 row: 'cat'"):
        classifier.calibrate(X[:3], [*labels, "cat"])
    assert len(classifier.calibration_.scores) == 200


@pytest.mark.parametrize("bad", [np.nan, np.inf, None])
def test_no_row_is_dropped_silently(bad):
    with refused("y is missing or infinite in 1 row, first at position 1"):
        mc.ConformalRegressor(mc.Column("h")).calibrate({"h": [1.0, 2.0]}, [1, bad])
    with refused("prediction is missing or infinite in 1 row"):
        plain().predict_interval({"h": [1.0, bad]})
    with refused("probability is missing or infinite"):
        mc.ConformalClassifier(identity).calibrate(np.array([[0.5, 0.5], [bad, 1]], float), [0, 1])


def test_difficulty_at_zero_is_floored_if_ours_and_refused_if_the_users():
    X, _ = curved(300, 0)
    y = (X[:, 0] > 0.5) * 1.0
    forest = RandomForestRegressor(10, random_state=0).fit(X[:100], y[:100])
    for difficulty in (mc.VarianceDifficulty(beta=0), mc.KNNDifficulty(3, beta=0)):
        predictor = mc.ConformalRegressor(forest, difficulty=difficulty).calibrate(X[100:], y[100:])
        assert np.isfinite(predictor.predict_interval(X)).all()
    with refused("not positive in 200 rows"):
        mc.ConformalRegressor(forest, difficulty=lambda X: np.zeros(len(X))).calibrate(
            X[100:], y[100:]
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"difficulty": "knn"},
        {"difficulty": "model"},
        {"mondrian": mc.Bins("prediction", 3)},
        {"nonconformity": mc.ResidualQuantiles(shift=False)},
    ],
    ids=str,
)
def test_the_targets_units_do_not_matter(options):
    X, y = curved(700, 0)

    def intervals(unit):
        model = LinearRegression().fit(X[:300], y[:300] * unit)
        predictor = mc.ConformalRegressor(model, **options).calibrate(
            X[300:600], y[300:600] * unit, (X[:300], y[:300] * unit)
        )
        return predictor.predict_interval(X[600:]) / unit

    assert intervals(1e-9) == pytest.approx(intervals(1), rel=1e-6)
    assert intervals(1e9) == pytest.approx(intervals(1), rel=1e-6)


def test_targets_are_aligned_by_position():
    X, y = gaussian(100, 0)
    expected = plain(100).calibration_id
    for form in (
        y[:, None],
        pd.Series(y, index=np.arange(100)[::-1]),
        pd.DataFrame({"y": y}),
        list(y),
        pl.Series(y),
    ):
        assert mc.ConformalRegressor(mc.Column("h")).calibrate(X, form).calibration_id == expected
    with refused("one value for each of 100 rows"):
        mc.ConformalRegressor(mc.Column("h")).calibrate(X, y[:99])


def test_columns_are_found_by_name():
    X, y = curved(400, 0)
    X = pd.DataFrame(X, columns=list("abcd"))
    model = LinearRegression().fit(X[:200], y[:200])
    predictor = mc.ConformalRegressor(model).calibrate(
        X[200:].assign(id="x")[["id", *"dcba"]], y[200:]
    )
    expected = model.predict(X)
    for form in (
        X[list("cabd")].assign(extra=1),
        pl.from_pandas(X),
        X.to_dict("list"),
        X.to_dict("records"),
    ):
        assert predictor.predict(form) == pytest.approx(expected)
    with refused("lacks 1 column: 'b'. Did you mean 'B'"):
        predictor.predict(X.rename(columns={"b": "B"}))
    with refused("share a name"):
        predictor.predict(X[[*"abcda"]])


def test_an_array_is_read_in_the_models_column_order():
    X, y = curved(400, 0)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = LinearRegression().fit(frame[:200], y[:200])
    predictor = mc.ConformalRegressor(model).calibrate(frame[200:][list("dcba")], y[200:])
    with refused("order"):
        predictor.predict(X)


@pytest.mark.parametrize(
    "difficulty", ["knn", "variance", "model", mc.KNNDifficulty(kind="residual")], ids=str
)
def test_difficulty_works_behind_a_pipeline_on_mixed_columns(difficulty):
    train, (X, y) = houses(300, 0), houses(800, 1)
    model = house_model(*train)
    predictor = mc.ConformalRegressor(model, difficulty=difficulty).calibrate(
        X[:400], y[:400], train
    )
    assert predictor.predict(X) == pytest.approx(model.predict(X))
    assert 0.84 < mc.evaluate(predictor, X[400:], y[400:]).metrics["coverage_90"] < 0.96
    gap = int(np.flatnonzero(X["street"].isna())[0])
    alone = X[gap : gap + 1].astype(object).assign(street=[None])
    assert predictor.predict_interval(alone)[0] == pytest.approx(predictor.predict_interval(X)[gap])


def test_neighbours_work_on_raw_text_dates_and_gaps():
    X, y = houses(900, 0)
    predictor = mc.ConformalRegressor(lambda rows: rows["area"] + 90, difficulty="knn").calibrate(
        X[:600], y[:600]
    )
    assert np.ptp(np.diff(predictor.predict_interval(X[600:]))) > 0


def test_sparse_rows_and_lists_of_text():
    from sklearn.feature_extraction.text import TfidfVectorizer

    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["good", "bad", "fine", "poor", "so"], 8)) for _ in range(400)]
    y = np.array([text.count("good") for text in texts]) + rng.normal(size=400)
    matrix = TfidfVectorizer().fit_transform(texts)
    for model, X in [
        (make_pipeline(TfidfVectorizer(), RandomForestRegressor(10)), texts),
        (Ridge(), sparse.csc_matrix(matrix)),
    ]:
        model.fit(X[:200], y[:200])
        predictor = mc.ConformalRegressor(model, difficulty="knn").calibrate(
            X[200:], y[200:], (X[:200], y[:200])
        )
        assert predictor.predict_interval(X).mean(axis=1) == pytest.approx(model.predict(X))


@pytest.mark.parametrize("confidence", [90, 0, 1, np.nan, "0.9", None, True])
def test_a_bad_confidence(confidence):
    with refused("strictly between 0 and 1"):
        plain().predict_interval({"h": [0]}, confidence)


@pytest.mark.parametrize("n", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"difficulty": "knn"},
        {"difficulty": "model", "mondrian": mc.Groups("zone")},
        {"nonconformity": "cqr"},
        {"nonconformity": "cqr_leaves"},
    ],
    ids=str,
)
def test_zero_rows_and_one_row(n, options):
    X, y = houses(200, 1)
    predictor = mc.ConformalRegressor(house_model(*houses(50, 0)), **options).calibrate(X, y)
    distribution = predictor.predict_distribution(X[:n])
    assert predictor.predict_interval(X[:n]).shape == distribution.interval().shape == (n, 2)
    assert (
        predictor.predict_p(X[:n], y[:n]).shape
        == distribution.crps(y[:n]).shape
        == predictor.predict(X[:n]).shape
        == (n,)
    )
    P, labels = probabilities(100, 0)
    classifier = mc.ConformalClassifier(identity, "aps", mc.ByClass()).calibrate(P, labels)
    assert (
        classifier.predict_set(P[:n], smoothing=True).shape
        == classifier.predict_p(P[:n]).shape
        == (n, 4)
    )


class TestReusedRows:
    def test_calibration_rows_in_train_are_refused(self):
        X, y = curved(1000, 0)
        model = LinearRegression().fit(X, y)
        with refused("300 of the 300 calibration rows were also used for training"):
            mc.ConformalRegressor(model).calibrate(X[:300], y[:300], (X, y))
        with refused("40 of the 500"):
            mc.ConformalRegressor(model).calibrate(X[500:], y[500:], (X[:540], y[:540]))

    @pytest.mark.parametrize("distinct", [4, 60, 1500, 30000])
    def test_ordinary_duplicates_are_not(self, distinct):
        for seed in range(20):
            ids = np.random.default_rng(seed).integers(distinct, size=1500)
            X = ids[:, None] * 1.0
            predictor = mc.ConformalRegressor(mc.Column(0)).calibrate(
                X[1000:], ids[1000:] % 2, (X[:1000], ids[:1000] % 2)
            )
            assert len(predictor.calibration_.scores) == 500

    def test_copies_do_not_hide_them_and_streams_refuse_them_too(self):
        X, y = gaussian(2000, 0)
        with refused("also used for calibration"):
            mc.gate(plain(), pd.concat([X, X]), np.tile(y, 2))
        with refused("also used for calibration"):
            mc.Stream(plain()).run(X, y)
        with refused("also used for training"):
            mc.Stream(plain().calibrate(*gaussian(99, 1), train=(X, y))).run(X, y)

    def test_evaluating_on_calibration_rows_warns(self):
        with pytest.warns(UserWarning, match="used for calibration"):
            mc.evaluate(plain(), *gaussian(2000, 0))


def test_ends_never_cross():
    X, y = forecasts(500, 0)
    X = X.assign(high=X["h"] - 30 * X["sigma"], low=X["h"] + 30 * X["sigma"])
    band = mc.CQR(mc.Column("low"), mc.Column("high"))
    predictor = mc.ConformalRegressor(mc.Column("h"), band, bounds=(0, 100)).calibrate(X, y)
    odd = X[:3].assign(h=[-500, 500, 50], low=[-500, 500, 50], high=[-501, 501, 50])
    assert predictor.predict_interval(odd).tolist() == [[0, 0], [100, 100], [50, 50]]
    with refused("outside bounds"):
        mc.ConformalRegressor(mc.Column("h"), bounds=(60, None)).calibrate(X, y)


def test_eight_threads_get_the_answers_of_one():
    train, (X, y) = curved(300, 0), curved(1500, 1)
    forest = RandomForestRegressor(40, random_state=0).fit(*train)
    predictor = mc.ConformalRegressor(
        forest, difficulty="knn", mondrian=mc.Bins("variance", 3)
    ).calibrate(X, y, train)

    def answer(n):
        return predictor.predict_interval(X[:n]), predictor.predict_distribution(X[:n]).crps(y[:n])

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(answer, range(1, 1500, 37)))
    intervals, crps = answer(1500)
    assert all(
        np.array_equal(a, intervals[: len(a)]) and np.array_equal(b, crps[: len(b)])
        for a, b in results
    )


def test_memory_grows_with_the_sum_of_the_rows():
    test = gaussian(100_000, 1)
    tracemalloc.start()
    try:
        coverage = mc.evaluate(plain(100_000), *test).metrics["coverage_90"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert coverage == pytest.approx(0.9, abs=0.01)
    assert peak < 400 * 200_000


def test_identifiers_and_sizes_past_the_limits_are_refused():
    with refused("looks like an identifier"):
        grouped(np.arange(500))
    with refused("looks like an identifier"):
        mc.evaluate(plain(), *gaussian(500, 1), groups=np.arange(500))
    with refused("Too many bins"):
        plain(mondrian=mc.Bins("prediction", 10**9))
    with refused("Too many categories"):
        grouped(np.arange(30_000) // 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nonconformity": "absolut"}, "Did you mean 'absolute'"),
        ({"difficulty": "sigma"}, r"use Column\(name\)"),
        ({"difficulty": "variance"}, "not a forest"),
        ({"mondrian": mc.ByClass()}, "cannot serve as mondrian"),
        ({"mondrian": mc.Groups("hh")}, "lacks 1 column"),
        ({"mondrian": mc.Bins(np.arange(9))}, "ndarray cannot serve"),
        ({"mondrian": pd.Series([1])}, "Series cannot serve"),
        ({"difficulty": mc.Groups("h")}, "cannot serve as difficulty"),
        ({"weights": "variance"}, "cannot serve as weights"),
        ({"weights": mc.Column("h")}, "is negative"),
        ({"bounds": (1, 0)}, "low < high"),
        ({"nonconformity": "relative"}, "not positive"),
        ({"difficulty": lambda X: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_bad_options_are_named(options, message):
    with refused(message):
        plain(**options)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (LinearRegression(), lambda model, rows: model.fit(*rows)),
        (SGDRegressor(), lambda model, rows: model.partial_fit(*rows)),
        (make_pipeline(StandardScaler(), Ridge()), lambda model, rows: model[0].fit(rows[0])),
        (
            RandomForestRegressor(3, warm_start=True),
            lambda model, rows: model.set_params(n_estimators=5).fit(*rows),
        ),
    ],
    ids=["fit", "partial_fit", "transformer", "warm_start"],
)
def test_a_model_that_is_fitted_again_is_noticed(model, change, tmp_path):
    X, y = curved(200, 0)
    predictor = mc.ConformalRegressor(model.fit(X[:100], y[:100])).calibrate(X[100:], y[100:])
    change(model, (X, y))
    with refused("fitted again after calibration"):
        predictor.predict_interval(X)
    with refused("fitted again after calibration"):
        mc.save_model(predictor, tmp_path / "m")


def test_scikit_learn_conventions():
    X, y = curved(300, 0)
    model, difficulty = LinearRegression().fit(X[:100], y[:100]), mc.KNNDifficulty(k=5)
    predictor = mc.ConformalRegressor(FrozenEstimator(model), difficulty=difficulty).fit(
        X[100:], y[100:]
    )
    assert vars(difficulty) == difficulty.get_params()
    assert "difficulty=KNNDifficulty(k=5)" in repr(predictor)
    copy = clone(predictor)
    with pytest.raises(NotFittedError):
        copy.predict_interval(X)
    assert copy.fit(X[100:], y[100:]).calibration_id == predictor.calibration_id
    assert copy.set_params(difficulty__k=9).get_params()["difficulty__k"] == 9 != difficulty.k
    assert predictor.score(X, y) == model.score(X, y)
    with refused("not fitted"):
        mc.ConformalRegressor(LinearRegression()).calibrate(X, y)


def test_a_column_of_lists_that_the_model_ignores_stops_no_learner():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"h": rng.normal(size=300), "tags": [["a"] * (k % 3) for k in range(300)]})
    y = X["h"] + rng.normal(size=300)
    with_tags, without = (mc.auto_calibrate(mc.Column("h"), rows, y) for rows in (X, X[["h"]]))
    np.testing.assert_array_equal(with_tags.predict_interval(X), without.predict_interval(X))
