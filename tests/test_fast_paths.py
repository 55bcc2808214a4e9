"""Fast paths give the model's own answers and errors, or leave the rows to the model."""

import pickle
import re
import warnings

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow.utils.proto_json_utils import parse_tf_serving_input
from scipy import sparse
from sklearn import preprocessing as pre
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import mlflow_conformal as mc
from mlflow_conformal.inputs.table import Schema
from mlflow_conformal.learners.waves import cos
from mlflow_conformal.models.base import Batch
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.fast.booster import Booster
from mlflow_conformal.models.fast.checks import same_answers, same_features
from mlflow_conformal.models.fast.path import fast_booster
from mlflow_conformal.models.forest import fast_forest
from mlflow_conformal.models.libraries import booster_answer

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = st.integers(0, 10**6)
NUMBERS, LEVELS = ["size", "count"], ["town", "kind", "floor"]


def houses(rows, seed, text="str", gap=np.nan):
    rng = np.random.default_rng(seed)
    towns = rng.choice(["Ames", "Bath", "Cork", "7", "e"], rows, p=[0.4, 0.3, 0.2, 0.08, 0.02])
    towns = pd.Series(np.where(rng.random(rows) < 0.1, gap, towns.astype(object)), dtype=object)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(size=rows)),
            "count": rng.integers(0, 9, rows),
            "town": towns if text == "object" else towns.astype(text),
            "kind": pd.Categorical(rng.choice([f"k{i}" for i in range(40)], rows)),
            "floor": rng.choice([10, 20, 35], rows),
            "sold": rng.random(rows) < 0.5,
        }
    )
    y = X["size"].fillna(3) + X["kind"].cat.codes % 3 + 2 * towns.isna() + (X["floor"] == 20)
    return X, y.to_numpy() + rng.random(rows)


def spoilt(X, rng):
    """Tables of a few rows and of many, as requests bring them, some with odd cells."""
    odd = {
        "size": [None, np.inf, 0, -2.5, "1.5", "big", 1e308],
        "count": [None, 2.5, 2**60, True],
        "town": [None, np.nan, "Oslo", 7, ""],
        "kind": [None, "new"],
        "floor": [None, 21, 20.0],
        "sold": ["false", None],
    }
    for rows in (1, 3, 40, 200):
        yield X.sample(rows, random_state=rng)
        for name in rng.choice(X.columns, 2):
            some = X.sample(rows, random_state=rng).astype(object)
            some.iat[0, X.columns.get_loc(name)] = odd[name][rng.integers(len(odd[name]))]
            yield some


def outcome(work, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = work(*arguments)
        except mc.ConformalError as error:
            return re.sub(r"\[\d\d:\d\d:\d\d\]", "", str(error)), None  # XGBoost gives the time.
    return result, any(one.category is UserWarning for one in caught)


def assert_alike(estimator, X, read, same, seed):
    """The model gives the same answers, errors and warnings with its fast path as without."""
    classes, schema = getattr(estimator, "classes_", None), Schema.of(X)
    slow, fast = (EstimatorModel.bound(estimator, X, classes) for _ in range(2))
    fast.speed_up(schema.read(X))
    assert fast.fast.route(schema) is not None
    for rows in spoilt(X, np.random.default_rng(seed)):
        (found, warned), (expected, warns) = (
            outcome(read, Batch(schema.read(rows), model)) for model in (fast, slow)
        )
        assert warned == warns
        assert found == expected if isinstance(expected, str) else same(found, expected)


def build(kind, **options):
    return st.builds(kind, **{name: st.sampled_from(values) for name, values in options.items()})


BOTH = [False, True]
SCALERS = st.one_of(
    build(pre.StandardScaler, with_mean=BOTH, with_std=BOTH),
    build(pre.RobustScaler, with_centering=BOTH, with_scaling=BOTH),
    build(pre.MinMaxScaler, clip=BOTH, feature_range=[(0, 1), (-2, 3)]),
    build(pre.MaxAbsScaler),
    build(pre.FunctionTransformer, func=[None, np.sqrt]),
    build(SimpleImputer, strategy=["mean", "median", "constant"], add_indicator=BOTH),
)
ENCODERS = st.one_of(
    build(
        pre.OneHotEncoder,
        drop=[None, "first", "if_binary"],
        sparse_output=BOTH,
        handle_unknown=["error", "ignore", "infrequent_if_exist", "warn"],
        min_frequency=[None, 8],
        max_categories=[None, 3],
    ),
    build(pre.OrdinalEncoder, encoded_missing_value=[np.nan, -2], max_categories=[None, 3]),
    build(pre.OrdinalEncoder, handle_unknown=["use_encoded_value"], unknown_value=[-1, np.nan]),
    build(pre.TargetEncoder, target_type=["continuous", "multiclass"]),
)


@settings(max_examples=20)
@given(
    st.lists(SCALERS, min_size=1, max_size=3),
    st.none() | build(SimpleImputer, strategy=["most_frequent", "constant"]),
    ENCODERS,
    st.sampled_from([("str", np.nan), ("object", np.nan), ("object", None), ("category", None)]),
    st.sampled_from([0, 1]),
    st.sampled_from(["drop", "passthrough"]),
    SEEDS,
)
def test_transformers_give_their_own_features(
    scalers, imputer, encoder, text, sparsity, rest, seed
):
    X, y = houses(250, seed, text[0], np.nan if imputer else text[1])
    levels = make_pipeline(imputer, encoder) if imputer else encoder
    columns = ColumnTransformer(
        [("numbers", make_pipeline(*scalers), NUMBERS), ("levels", levels, slice(2, 5))],
        remainder=rest,
        sparse_threshold=sparsity,
    )
    pipeline = make_pipeline(columns, DummyRegressor()).fit(X, y.astype(int) % 3)
    assert_alike(pipeline, X, lambda batch: batch.features, same_features, seed)


def lightgbm_of(objective, **options):
    kind = "Classifier" if objective.startswith(("binary", "multi")) else "Regressor"
    small = {"n_estimators": 6, "min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1}
    return getattr(lightgbm, f"LGBM{kind}")(objective=objective, verbose=-1, **small, **options)


def xgboost_of(objective, **options):
    kind = "Classifier" if objective.startswith(("binary", "multi")) else "Regressor"
    options |= {"n_estimators": 6, "enable_categorical": True}
    return getattr(xgboost, f"XGB{kind}")(objective=objective, **options)


def histogram_of(objective):
    if objective in ("binary", "multi"):
        return HistGradientBoostingClassifier(max_iter=6, min_samples_leaf=3)
    return HistGradientBoostingRegressor(loss=objective, max_iter=6, min_samples_leaf=3)


BOOSTERS = [
    *((lightgbm_of, name, {}) for name in ("l2", "l1", "poisson", "tweedie", "multiclass")),
    (lightgbm_of, "binary", {"sigmoid": 0.7}),
    (lightgbm_of, "multiclassova", {"use_missing": False}),
    (lightgbm_of, "binary", {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}),
    (lightgbm_of, "gamma", {"boosting_type": "dart"}),
    *((xgboost_of, name, {}) for name in ("count:poisson", "binary:logistic", "multi:softmax")),
    (xgboost_of, "reg:squarederror", {"num_parallel_tree": 2, "gamma": 2}),
    (xgboost_of, "multi:softprob", {"max_cat_to_onehot": 100}),
    (xgboost_of, "reg:tweedie", {"max_depth": 30, "min_child_weight": 0, "reg_lambda": 0}),
    *((histogram_of, name, {}) for name in ("squared_error", "poisson", "binary", "multi")),
]
EVERY_BOOSTER = pytest.mark.parametrize(
    "recipe", BOOSTERS, ids=[f"{make.__name__[:-3]}-{name}" for make, name, _ in BOOSTERS]
)


def fitted(recipe, X, y, head=()):
    make, objective, options = recipe
    classes = 2 if objective.startswith("binary") else 3 if objective.startswith("multi") else 0
    booster = make(objective, **options)
    model = make_pipeline(*head, booster) if head else booster
    return model.fit(X, y.argsort().argsort() * classes // len(y) if classes else y)


@EVERY_BOOSTER
@settings(max_examples=3)
@given(SEEDS, st.sampled_from([1e-36, 1, 1e20]), st.booleans())
def test_boosters_give_their_own_answers_on_arrays(recipe, seed, scale, gaps):
    rng = np.random.default_rng(seed)
    X = np.round(rng.normal(size=(500, 4)), 1)
    y = np.exp(X[:, 0]) + (X[:, 1] == 0) + (X[:, 2] > 0)
    X[:, 1:] *= scale * (1 + rng.normal(size=(500, 3)) * 1e-9)
    X[200 * (not gaps) :][rng.random(X[200 * (not gaps) :].shape) < 0.2] = np.nan
    model = fitted(recipe, X[:200], y[:200])
    fast = fast_booster(model)
    forms = [X, X[-100:], X.astype(np.float32), rng.integers(-3, 3, (50, 4))]
    for rows in forms + [sparse.csr_matrix(X[-n:]) for n in (9, 300) if fast.absent is not None]:
        assert same_answers(fast.predict(fast.matrix(rows)), booster_answer(model, rows))


@EVERY_BOOSTER
@settings(max_examples=2)
@given(SEEDS)
def test_boosters_give_their_own_answers_on_categories(recipe, seed):
    X, y = houses(300, seed, "category")
    X = X.astype({"floor": "category"})
    assert_alike(fitted(recipe, X, y), X, lambda batch: batch.output, same_answers, seed)


@settings(max_examples=20)
@given(SEEDS, st.integers(1, 8), st.booleans())
def test_small_trees_are_swept_to_the_same_leaves(seed, depth, gaps):
    rng = np.random.default_rng(seed)
    X = np.where(rng.random((400, 3)) < 0.2 * gaps, np.nan, rng.normal(size=(400, 3)).round(1))
    forest = RandomForestRegressor(5, max_depth=depth, random_state=seed)
    fast = fast_forest(forest.fit(X[:60], rng.random(60) < 0.05))
    assert np.array_equal(fast.votes(fast.matrix(X)).mean[:, 0], forest.predict(X))


def test_cosines_are_numpys():
    angles = np.linspace(-50, 50, 100_000).reshape(100, -1)
    assert np.abs(cos(angles) - np.cos(angles)).max() < 2e-14


def encoded(**options):
    levels = pre.OneHotEncoder(handle_unknown="ignore", **options)
    return make_column_transformer((SimpleImputer(), NUMBERS), (levels, LEVELS))


@pytest.mark.parametrize("recipe", [BOOSTERS[0], BOOSTERS[10], BOOSTERS[-1]])
@pytest.mark.parametrize("output", ["default", "pandas"])
def test_a_booster_after_transformers(recipe, output):
    X, y = houses(300, 0)
    dense = output == "pandas" or recipe[0] is histogram_of
    head = encoded(sparse_output=not dense).set_output(transform=output)
    assert_alike(fitted(recipe, X, y, [head]), X, lambda batch: batch.output, same_answers, 0)


def model_of(predictor):
    return predictor.calibration_.members.first.model


def walks(monkeypatch):
    """A list that gets an item for each answer of a fast booster."""
    calls, predict = [], Booster.predict
    monkeypatch.setattr(Booster, "predict", lambda *given: calls.append(1) or predict(*given))
    return calls


def test_numbered_levels_and_early_stopping(monkeypatch):
    X, y = houses(600, 1)
    X = X[["size", "floor", "count"]].to_numpy()
    rows = np.vstack([X[:50], [[1, level, level] for level in (-1, -0.5, 0.5, 20.5, 1e12, np.nan)]])
    held, calls = {"eval_set": [(X[200:300], y[300:400])]}, walks(monkeypatch)
    stop = {"callbacks": [lightgbm.early_stopping(2, verbose=False)], "categorical_feature": [1, 2]}
    for model, options in [
        (lightgbm_of("l2"), held | stop),
        (xgboost_of("reg:gamma", early_stopping_rounds=2, feature_types=[*"qcc"]), held),
        (HistGradientBoostingRegressor(max_iter=5, categorical_features=[1, 2]), {}),
    ]:
        model.fit(X[:200], y[:200], **options)
        predictor = mc.ConformalRegressor(model).calibrate(X[400:], y[400:])
        calls.clear()
        assert np.array_equal(predictor.predict(rows), model.predict(rows))
        assert calls


class Doubled(pre.StandardScaler):
    def transform(self, X):
        return 2 * super().transform(X)


class Shifted(lightgbm.LGBMRegressor):
    def predict(self, X):
        return super().predict(X) + (np.asarray(X)[:, 0] > 1e6)


@pytest.mark.parametrize(
    ("model", "steps", "walked"),
    [
        (make_pipeline(SimpleImputer(), Doubled(), pre.MinMaxScaler(), Ridge()), 1, False),
        (make_pipeline(SimpleImputer(), pre.StandardScaler(), PCA(), lightgbm_of("l2")), 2, True),
        (make_pipeline(SimpleImputer(missing_values=0), Ridge()), 0, False),
        (Shifted(verbose=-1), 0, False),
        (lightgbm_of("l2", linear_tree=True), 0, False),
        (lightgbm_of("l2", zero_as_missing=True), 0, False),
        (lightgbm_of("l2", reg_sqrt=True), 0, False),
        (xgboost_of("reg:squarederror", booster="dart", rate_drop=0.5), 0, False),
        (xgboost_of("reg:squarederror", missing=0), 0, False),
    ],
)
def test_what_is_not_recognised_is_left_to_the_model(model, steps, walked):
    X, y = houses(300, 2)
    X = X[NUMBERS].fillna(0).astype(float)
    predictor = mc.ConformalRegressor(model.fit(X[:150], y[:150])).calibrate(X[150:], y[150:])
    fast = model_of(predictor).fast
    assert getattr(fast.route(predictor.schema), "n_steps", 0) == steps
    assert (fast.booster is not None) == walked
    assert predictor.predict(X) == pytest.approx(model.predict(X), 1e-12)


def test_float32_is_left_to_the_transformers():
    X, y = houses(300, 3)
    X = X[NUMBERS].fillna(0).astype(np.float32)
    columns = make_column_transformer((pre.StandardScaler(), make_column_selector()))
    model = make_pipeline(columns, Ridge()).fit(X[:150], y[:150])
    predictor = mc.ConformalRegressor(model).calibrate(X[150:], y[150:])
    assert np.array_equal(predictor.predict(X), model.predict(X))


def test_a_path_that_differs_on_calibration_rows_stays_off_after_loading(monkeypatch, tmp_path):
    X, y = houses(300, 4)
    X, transform = X[NUMBERS].fillna(0.123), pre.StandardScaler.transform
    monkeypatch.setattr(
        pre.StandardScaler, "transform", lambda self, X: transform(self, X) + (X == 0.123).values
    )
    model = make_pipeline(pre.StandardScaler(), Ridge()).fit(X[:150], y[:150])
    mc.save_model(mc.ConformalRegressor(model).calibrate(X[150:], y[150:]), tmp_path / "m")
    assert np.array_equal(mc.load_model(tmp_path / "m").predict(X), model.predict(X))


def test_fitting_again_is_still_noticed():
    X, y = houses(400, 5)
    model = make_pipeline(encoded(), lightgbm_of("l2")).fit(X[:200], y[:200])
    predictor = mc.ConformalRegressor(model).calibrate(X[200:], y[200:])
    before = predictor.predict(X)
    model.fit(X[:200], y[:200])
    assert np.array_equal(predictor.predict(X), before)
    model.fit(X[:200], -y[:200])
    with pytest.raises(mc.ConformalError, match="fitted again"):
        predictor.predict(X)


@pytest.mark.parametrize("flavor", ["sklearn", "lightgbm", "xgboost"])
def test_logged_and_loaded_models_are_fast(flavor, tmp_path, monkeypatch):
    X, y = houses(400, 6)
    options = {"pip_requirements": []}
    if flavor == "sklearn":
        model = make_pipeline(encoded(), lightgbm_of("l2")).fit(X[:200], y[:200])
        expected, options["serialization_format"] = model.predict(X), "cloudpickle"
    else:
        X = X[NUMBERS]
        options["signature"] = mlflow.models.infer_signature(X)
        data = (lightgbm.Dataset if flavor == "lightgbm" else xgboost.DMatrix)(X[:200], y[:200])
        model = (lightgbm if flavor == "lightgbm" else xgboost).train({"verbose": -1}, data, 5)
        expected = booster_answer(model, X)
    getattr(mlflow, flavor).save_model(model, str(tmp_path / "inner"), **options)
    predictor = mc.ConformalRegressor(str(tmp_path / "inner")).calibrate(X[200:], y[200:])
    mc.save_model(predictor, tmp_path / "outer")
    calls = walks(monkeypatch)
    for one in (
        predictor,
        mc.load_model(tmp_path / "outer"),
        pickle.loads(pickle.dumps(predictor)),
    ):
        assert model_of(one).fast.route(one.schema) is not None
        calls.clear()
        assert np.array_equal(one.predict(X), expected)
        assert calls
        if flavor != "sklearn":
            with pytest.raises(mc.ConformalError, match="int64"):  # The signature says long.
                one.predict(X[:1].assign(count=1.5))


def test_wide_tables_are_declared_only_for_the_sake_of_codes(tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 20))).add_prefix("x")
    for name, declared in [("north", False), ("007", True)]:
        predictor = mc.ConformalRegressor(lambda rows: rows["x0"])
        mc.save_model(predictor.calibrate(X.assign(place=name), X["x1"]), tmp_path / name)
        inputs = mlflow.models.Model.load(tmp_path / name).get_input_schema()
        assert (inputs is not None) == declared


def test_undeclared_instances_may_have_nulls():
    X, y = houses(400, 7)
    model = make_pipeline(encoded(), Ridge()).fit(X[:200], y[:200])
    predictor = mc.ConformalRegressor(model).calibrate(X[200:], y[200:])
    records = X[:40].astype(object).where(X[:40].notna(), None).to_dict("records")
    request = parse_tf_serving_input({"instances": records})
    assert np.array_equal(predictor.predict(request), predictor.predict(X[:40]))


@pytest.mark.parametrize("change", ["load", "update", "param", "best_iteration"])
def test_a_booster_that_was_changed_in_place_is_not_saved(tmp_path, change):
    import xgboost

    X = np.random.default_rng(0).normal(size=(1000, 2)).round(1)
    y = X[:, 0] + 5 + np.random.default_rng(1).normal(size=1000)
    model = xgboost.XGBRegressor(n_estimators=20).fit(X[500:], y[500:])
    predictor = mc.ConformalRegressor(model).calibrate(X[:500], y[:500])
    model.set_params(n_jobs=1)
    assert np.array_equal(predictor.predict(X), model.predict(X))
    if change == "load":
        xgboost.XGBRegressor(n_estimators=20).fit(X, -y).save_model(tmp_path / "other.json")
        model.load_model(tmp_path / "other.json")
    elif change == "update":
        model.get_booster().update(xgboost.DMatrix(X, -y), 20)
    elif change == "param":
        model.set_params(missing=0)
    else:
        model.get_booster().best_iteration = 2
    with pytest.raises(mc.ConformalError, match="was fitted again"):
        predictor.predict(X)
        assert change == "best_iteration"  # Only its answers show that, and saving asks for them.
        mc.save_model(predictor, tmp_path / "m")
