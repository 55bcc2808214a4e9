"""Rows that a model was trained on are told from fresh ones."""

import pickle
import warnings

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn import datasets, ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from mlflow_conformal.premises.seen import training_evidence
from mlflow_conformal.premises.sign import Sign

N = 1200
LIGHTGBM = {"verbose": -1, "n_jobs": 1}
CATBOOST = {"iterations": 100, "allow_writing_files": False, "verbose": 0, "thread_count": 1}


def rows(classes=0, seed=0, decimals=12):
    """N rows to train on, and as many fresh ones."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2 * N, 6)).round(decimals)
    y = X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(size=2 * N)
    return X, np.digitize(y, [0, 1][: classes - 1]) if classes else y


def ask(model, X, y, chosen):
    return training_evidence(model, X.iloc[chosen] if hasattr(X, "iloc") else X[chosen], y[chosen])


def assert_tells(model, X, y, size=600):
    """Training rows, alone or as 80% of a mixture, are caught; fresh rows are not."""
    seen = np.random.default_rng(1).permutation(N)[:size]
    fresh = np.arange(N, N + size)
    found = ask(model, X, y, seen)
    assert found.checked and found.seen and found.reason
    assert ask(model, X, y, np.r_[fresh[: size // 5], seen[size // 5 :]]).seen
    assert ask(model, X, y, fresh) == Sign(True, False, "")


def build(name, classifies, **options):
    library = {"LGBM": lightgbm, "XGB": xgboost}.get(name, ensemble)
    if name == "CatBoost":
        library = pytest.importorskip("catboost")
    options |= {"LGBM": LIGHTGBM, "XGB": {"n_jobs": 1}, "CatBoost": CATBOOST}.get(name, {})
    return getattr(library, name + ("Classifier" if classifies else "Regressor"))(**options)


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandomForest", {"n_estimators": 60, "max_features": 2}),
        ("RandomForest", {"n_estimators": 60, "max_features": 2, "min_samples_leaf": 5}),
        ("RandomForest", {"n_estimators": 60, "max_features": 2, "max_depth": 6}),
        ("RandomForest", {"max_features": 2, "max_samples": 0.5}),
        ("ExtraTrees", {"n_estimators": 30}),
        ("Bagging", {"n_estimators": 50, "max_features": 0.7}),
        ("GradientBoosting", {"max_features": 2}),
        ("HistGradientBoosting", {"max_iter": 40}),
        ("LGBM", {"n_estimators": 60}),
        ("LGBM", {"subsample": 0.8, "subsample_freq": 1}),
        ("XGB", {"n_estimators": 40}),
        ("XGB", {"n_estimators": 40, "subsample": 0.8}),
        ("CatBoost", {}),
    ],
    ids=str,
)
def test_models_of_trees(name, options, classes):
    X, y = rows(classes)
    assert_tells(build(name, classes, **options).fit(X[:N], y[:N]), X, y)


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize("name", ["HistGradientBoosting", "LGBM", "XGB", "CatBoost"])
def test_boosters_on_categories_gaps_and_rounded_numbers(name, classes):
    X, y = rows(classes, decimals=1)
    X[::9, 2] = np.nan
    frame = pd.DataFrame(X).add_prefix("x")
    frame.insert(0, "kind", pd.Categorical(np.where(X[:, 3] > 0, "high", "low")))
    options = {"XGB": {"enable_categorical": True}, "CatBoost": {"cat_features": ["kind"]}}
    model = build(name, classes, **options.get(name, {})).fit(frame[:N], y[:N])
    assert_tells(model, frame, y)


@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestRegressor(20),
        ensemble.RandomForestClassifier(class_weight="balanced"),
        ensemble.ExtraTreesClassifier(30),
        DecisionTreeRegressor(),
        KNeighborsRegressor(),
        KNeighborsClassifier(),
    ],
    ids=repr,
)
def test_models_that_recall_rows_need_few(model):
    X, y = rows(2 * hasattr(model, "predict_proba"))
    assert_tells(model.fit(X[:N], y[:N]), X, y, size=150)


def test_a_large_training_set_is_met_with_more_rows():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 30, (50_000, 6))
    y = X[:, 0] + 10 * rng.normal(size=len(X))
    model = build("LGBM", False).fit(X[:40_000], y[:40_000])
    assert ask(model, X, y, slice(40_000)).seen
    assert ask(model, X, y, slice(40_000, None)) == Sign(True, False, "")


def test_one_tree_of_classes():
    X, y = rows(3)
    assert ask(DecisionTreeClassifier().fit(X[:N], y[:N]), X, y, np.arange(300)).seen


@pytest.mark.parametrize("name", ["RandomForest", "LGBM", "XGB", "CatBoost"])
@pytest.mark.parametrize("classes", [0, 2])
def test_sample_weights(name, classes):
    X, y = rows(classes)
    weights = np.random.default_rng(0).uniform(0.2, 0.4, N)
    assert_tells(build(name, classes).fit(X[:N], y[:N], sample_weight=weights), X, y)


def test_a_weight_on_the_positive_class():
    X, y = rows(2)
    assert_tells(build("XGB", True, scale_pos_weight=3).fit(X[:N], y[:N]), X, y)


def test_saved_boosters(tmp_path):
    X, y = rows(3)
    data, held = lightgbm.Dataset(X[:N], y[:N]), lightgbm.Dataset(X[-300:], y[-300:])
    stop = [lightgbm.early_stopping(5, verbose=False)]
    settings = {"objective": "multiclass", "num_class": 3, **LIGHTGBM}
    light = lightgbm.train(settings, data, valid_sets=[held], callbacks=stop)
    extreme = xgboost.train(
        {"objective": "multi:softmax", "num_class": 3}, xgboost.DMatrix(X[:N], y[:N]), 30
    )
    for number, (flavor, booster) in enumerate(
        [(mlflow.lightgbm, light), (mlflow.xgboost, extreme)]
    ):
        flavor.save_model(booster, str(tmp_path / str(number)), pip_requirements=[])
        assert_tells(flavor.load_model(str(tmp_path / str(number))), X, y)


def test_saved_catboost(tmp_path):
    X, y = rows(2)
    build("CatBoost", True).fit(X[:N], y[:N]).save_model(str(tmp_path / "model"))
    assert_tells(build("CatBoost", True).load_model(str(tmp_path / "model")), X, y)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: make_pipeline(StandardScaler(), make_pipeline("passthrough", model)),
        lambda model: GridSearchCV(make_pipeline(model), {}, cv=2),
        lambda model: CalibratedClassifierCV(model, cv=5),
        FixedThresholdClassifier,
        lambda model: TunedThresholdClassifierCV(model, cv=2),
        lambda model: ensemble.VotingClassifier([("a", LogisticRegression()), ("b", model)]),
        lambda model: ensemble.StackingClassifier([("a", model)], cv=2),
    ],
)
def test_wrapped_classifiers_with_text_labels(wrap):
    X, y = rows(2)
    y = np.array(["stay", "churn"])[y]
    model = wrap(ensemble.ExtraTreesClassifier(20)).fit(X[:N], y[:N])
    assert_tells(model, X, y)
    assert_tells(FrozenEstimator(model), X, y)


def test_transformed_targets():
    X, y = rows()
    model = TransformedTargetRegressor(KNeighborsRegressor(), transformer=StandardScaler())
    assert_tells(model.fit(X[:N], y[:N]), X, y)


@pytest.mark.parametrize("final", [KNeighborsRegressor(), DecisionTreeRegressor()], ids=repr)
def test_texts_and_sparse_rows(final):
    X, y = rows(decimals=1)
    texts = [" ".join(f"w{i}_{int(10 * value) + 50}" for i, value in enumerate(row)) for row in X]
    model = make_pipeline(TfidfVectorizer(), final).fit(texts[:N], y[:N])
    assert training_evidence(model, texts[:200], y[:200]).seen
    assert not training_evidence(model, texts[N:], y[N:]).seen
    assert training_evidence(clone(final).fit(sparse.csr_array(X), y), sparse.coo_array(X), y).seen


def fresh_problems():
    """Features and targets whose second half is fresh, though much like the first."""
    rng = np.random.default_rng(2)
    X, y = rows()
    yield "noise-free", X[:, :2], np.sin(X[:, 0]) * X[:, 1]
    yield "steps", X, np.floor(X[:, 0]) + (X[:, 1] > 0)
    yield "zero-inflated", X, np.maximum(y - 1, 0)
    yield "offset", X, y + 1e9
    cells = rng.integers(0, 6, (2 * N, 4)).astype(float)
    yield "discrete", cells, cells @ [1, 6, 36, 216]
    for name, chosen in {
        "duplicates": rng.permutation(2 * N) // 3,
        "one row": np.r_[np.arange(N), np.zeros(N, int)],
        "narrower": np.r_[np.arange(N), N + np.argsort(np.abs(X[N:, 0]))],
    }.items():
        yield name, X[chosen], y[chosen]
    patient = np.arange(2 * N) % 150
    visits = np.c_[X[patient, :4], X[:, 4:]]
    yield "patients", visits, y[patient] + X[:, 4] + 0.3 * rng.normal(size=2 * N)
    yield "patients, drifting", visits + 0.05 * rng.normal(size=X.shape), y[patient] + X[:, 4]
    hours = np.c_[np.arange(2 * N) % 24, np.arange(2 * N) // 24 % 7, X[:, 0].round(1)]
    yield "hours", hours, np.sin(hours[:, 0] / 3) + 0.3 * y
    yield "new labels", np.r_[X[:N], X[:N]], np.tile(X[:N, 0], 2) + rng.normal(size=2 * N)


@pytest.mark.parametrize(("X", "y"), [pytest.param(X, y, id=n) for n, X, y in fresh_problems()])
def test_fresh_rows_that_resemble_the_training_rows(X, y):
    forest = {"n_estimators": 40, "max_features": 0.5}
    for model in [
        ensemble.RandomForestRegressor(**forest),
        ensemble.ExtraTreesRegressor(**forest),
        build("LGBM", False),
        build("XGB", False, n_estimators=40),
        KNeighborsRegressor(),
    ]:
        model.fit(X[:N], y[:N])
        for size in (1, 20, 300, N):
            assert not ask(model, X, y, np.arange(N, N + size)).seen, (model, size)


@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_breast_cancer])
def test_easy_classes_far_outnumbering_the_training_rows(load):
    X, y = load(return_X_y=True)
    for name in ("RandomForest", "ExtraTrees", "LGBM", "XGB"):
        for step in (2, 8):
            model = build(name, True).fit(X[::step], y[::step])
            assert not ask(model, X, y, np.arange(len(y)) % step > 0).seen


@pytest.mark.parametrize("name", ["RandomForest", "LGBM"])
@pytest.mark.parametrize(
    ("file", "target"),
    [("bank8FM.csv", "rej"), ("adult.csv.gz", "income"), ("elec2.csv.gz", "class")],
)
def test_real_tables(real_table, name, file, target):
    X, y = real_table(file, target)
    X = X.select_dtypes("number")
    assert_tells(build(name, target != "rej").fit(X[:N], y[:N]), X, y)


@pytest.mark.parametrize("name", ["HistGradientBoosting", "XGB"])
def test_a_whole_training_set_of_whole_numbers(real_table, name):
    X, y = real_table("ames_housing.csv", "SalePrice")
    X = X.select_dtypes("number").drop(columns=["Order", "PID"])
    assert ask(build(name, False).fit(X[:1500], y[:1500]), X, y, np.arange(1500)).seen


def test_what_cannot_be_read_is_unchecked():
    X, y = rows()
    tree = DecisionTreeRegressor().fit(X, y)
    for model, given, targets in [
        (Ridge().fit(X, y), X, y),
        (xgboost.XGBRegressor(booster="gblinear").fit(X, y), X, y),
        (ensemble.RandomForestRegressor(), X, y),
        (len, X, y),
        (tree, X[:0], y[:0]),
        (tree, X[:3], y[:3]),
        (tree, X, np.c_[y, y]),
    ]:
        assert training_evidence(model, given, targets) == Sign(False, False, "")


@pytest.mark.parametrize("name", ["RandomForest", "HistGradientBoosting", "LGBM", "XGB"])
def test_asking_leaves_no_trace(name, capfd):
    X, y = rows(2)
    model = build(name, True).fit(X[:N], y[:N])
    before = pickle.dumps((model, np.random.get_state()))  # noqa: NPY002
    with warnings.catch_warnings(record=True, action="always") as warned:
        assert ask(model, X, y, slice(500)) == ask(model, X, y, slice(500))
    assert pickle.dumps((model, np.random.get_state())) == before  # noqa: NPY002
    assert not warned
    assert capfd.readouterr() == ("", "")
