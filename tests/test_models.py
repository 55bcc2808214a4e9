"""Every kind of underlying model, and the fast path for forests."""

import os
import subprocess
import sys

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from sklearn import ensemble
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from synthetic import curved, probabilities

import mlflow_conformal as mc
from mlflow_conformal.inputs.table import Schema
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.forest import fast_forest
from mlflow_conformal.models.training import Training
from mlflow_conformal.models.votes import VoteQuantiles, spread
from mlflow_conformal.signals.neighbours import Neighbours

FORESTS = [
    "RandomForestRegressor",
    "ExtraTreesRegressor",
    "RandomForestClassifier",
    "ExtraTreesClassifier",
]
NAMES = ["first col", "b", "c", "d"]


@given(
    st.sampled_from(FORESTS),
    st.integers(0, 10**6),
    st.integers(1, 60),
    st.booleans(),
    st.sampled_from([1e-30, 1, 1e30]),
)
def test_the_walker_gives_the_forests_own_answers(name, seed, rows, gaps, scale):
    rng = np.random.default_rng(seed)
    X = (
        np.round(rng.normal(size=(rows + 40, 3)), 1)
        * scale
        * (1 + rng.normal(size=(rows + 40, 3)) * 1e-7)
    )
    X[rng.random(X.shape) < 0.2 * gaps] = np.nan
    forest = getattr(ensemble, name)(5, random_state=seed).fit(X[:rows], rng.integers(3, size=rows))
    fast = fast_forest(forest)
    expected = getattr(forest, "predict_proba", forest.predict)(X)
    assert np.array_equal(fast.votes(fast.matrix(X)).mean, expected.reshape(len(X), -1))


def test_spread_and_quantiles_are_the_trees_whatever_the_batch():
    X, y = curved(3000, 0)
    forest = ensemble.RandomForestRegressor(50, random_state=0).fit(X[:300], y[:300])
    member = mc.ConformalRegressor(forest).calibrate(X[300:], y[300:]).calibration_.members.first
    trees, table = np.array([tree.predict(X) for tree in forest.estimators_]), Schema.of(X).read(X)
    batch = member.batch(table)
    assert batch.read(spread) == pytest.approx(trees.std(axis=0))
    assert batch.read(VoteQuantiles((0.05, 0.9))) == pytest.approx(
        np.quantile(trees, [0.05, 0.9], axis=0).T
    )
    assert member.batch(table.take(slice(7, 8))).read(spread)[0] == batch.read(spread)[7]


def test_leaf_quantiles_are_those_of_a_quantile_regression_forest():
    X, y = curved(500, 0)
    forest = ensemble.RandomForestRegressor(7, min_samples_leaf=6, random_state=0).fit(
        X[:200], y[:200]
    )
    predictor = mc.ConformalRegressor(forest, mc.LeafQuantiles(0.83)).calibrate(
        X[200:], y[200:], (X[:200], y[:200])
    )
    location, order = (
        predictor.answer(predictor.schema.read(X[200:240]), mc.Request(0.9)).location,
        np.argsort(y[:200]),
    )
    for leaves, low, high in zip(
        forest.apply(X[200:240]), location.low, location.high, strict=True
    ):
        together = forest.apply(X[:200])[order] == leaves
        shares = (together / together.sum(axis=0)).mean(axis=1).cumsum()
        assert [low, high] == y[:200][order][np.searchsorted(shares, [0.085, 0.915])].tolist()


def test_the_forest_refuses_what_scikit_learn_refuses():
    X, y = curved(200, 0)
    predictor = mc.ConformalRegressor(
        ensemble.RandomForestRegressor(5).fit(X[:99], y[:99])
    ).calibrate(X[99:], y[99:])
    for bad in (np.inf, 1e39):
        with pytest.raises(mc.ConformalError, match="infinite or too large in 1 row"):
            predictor.predict([[bad, 0, 0, 0]])


def test_subclasses_and_other_ensembles_are_simply_called():
    class Doubled(ensemble.RandomForestRegressor):
        def predict(self, X):
            return 2 * super().predict(X)

    X, y = curved(300, 0)
    for model in (
        Doubled(10),
        ensemble.BaggingRegressor(max_features=0.5),
        ensemble.AdaBoostRegressor(n_estimators=5),
    ):
        model.fit(X[:150], y[:150])
        predictor = mc.ConformalRegressor(model, difficulty="variance").calibrate(X[150:], y[150:])
        intervals = predictor.predict_interval(X)
        assert intervals.mean(axis=1) == pytest.approx(model.predict(X))
        assert np.ptp(np.diff(intervals)) > 0


def test_kernels_compile_where_no_cache_can_be_written():
    script = "from mlflow_conformal.models import kernels; print(len(kernels.average.signatures))"
    env = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "ZipCacheLocator"}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip() == "1"
    )


@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from([2, 40]), st.booleans())
def test_neighbours_are_exact_with_ties_to_the_earlier_row(seed, k, width, discrete):
    rng = np.random.default_rng(seed)
    rows = (
        rng.integers(2, size=(70, width)) if discrete else rng.normal(5, 1e-2, (70, width))
    ).astype(np.float32)
    stored, queries = rows[:50], rows[45:]
    squares = ((queries[:, None] - stored).astype(float) ** 2).sum(axis=2)
    nearest = np.argsort(squares, axis=1, kind="stable")[:, :k]
    assert np.array_equal(Neighbours(stored).find(queries, k, False), np.sort(nearest))
    assert Neighbours(stored).find(queries, k, True) == pytest.approx(
        np.sqrt(np.sort(squares)[:, :k])
    )


def test_neighbour_difficulty_caps_its_sample():
    predictor = mc.ConformalRegressor(mc.Column(0), difficulty=mc.KNNDifficulty(max_rows=50))
    assert (
        len(
            predictor.calibrate(*curved(100, 0), curved(500, 1))
            .calibration_.members.first.signals["difficulty"]
            .rows_
        )
        == 50
    )


class TestResidualsAreHeldOut:
    X, y = curved(400, 0)

    def errors(self, model, order=slice(None)):
        X, y = self.X[order], self.y[order]
        adapter = (
            mc.ConformalRegressor(model).calibrate(*curved(20, 1)).calibration_.members.first.model
        )
        return Training.seen_by(adapter, Schema.of(X).read(X), y, 0).errors()

    def test_out_of_bag(self):
        forest = ensemble.RandomForestRegressor(60, oob_score=True, random_state=0).fit(
            self.X, self.y
        )
        assert self.errors(forest) == pytest.approx(abs(self.y - forest.oob_prediction_))

    @pytest.mark.parametrize("form", ["shuffled", "no bags"])
    def test_a_model_that_memorises_shows_honest_errors(self, form):
        kind = (
            ensemble.RandomForestRegressor if form == "shuffled" else ensemble.ExtraTreesRegressor
        )
        model = kind(40, random_state=0).fit(self.X, self.y)
        X, y = curved(2000, 2)
        errors = self.errors(model, slice(None, None, -1))
        assert errors.mean() == pytest.approx(abs(y - model.predict(X)).mean(), rel=0.25)


def test_a_fitted_error_model_is_used_as_it_is():
    X, y = curved(400, 0)
    errors = LinearRegression().fit(X, 1 + X[:, 0])
    a, b = (
        mc.ConformalRegressor(mc.Column(1), difficulty=difficulty)
        .calibrate(X, y)
        .predict_interval(X)
        for difficulty in (
            mc.ModelDifficulty(errors, beta=0.5, scale=False),
            lambda X: 1.5 + X[:, 0],
        )
    )
    assert a == pytest.approx(b)


def test_the_model_runs_once_however_many_signals_and_predictors_read_it():
    calls = []

    def model(X):
        calls.append(len(X))
        return X[:, 1]

    options = {"difficulty": "model", "mondrian": mc.Bins("prediction", 2)}
    predictors = {"a": mc.ConformalRegressor(model), "b": mc.ConformalRegressor(model, **options)}
    for predictor in predictors.values():
        predictor.calibrate(*curved(200, 0))
    calls.clear()
    predictors["b"].predict_interval(curved(30, 1)[0])
    mc.compare(predictors, *curved(70, 2), log=False)
    assert calls == [30, 70]


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize(
    "kind",
    [lightgbm.LGBMRegressor, xgboost.XGBRegressor, lightgbm.LGBMClassifier, xgboost.XGBClassifier],
)
def test_boosting_libraries(kind, as_frame):
    X, y = curved(600, 0)
    X, classifies = pd.DataFrame(X, columns=NAMES) if as_frame else X, "Classifier" in kind.__name__
    y = (y > 15) * 1 if classifies else y
    model = kind(
        n_estimators=10, n_jobs=1, **({"verbose": -1} if "LGBM" in kind.__name__ else {})
    ).fit(X[:300], y[:300])
    predictor = (mc.ConformalClassifier if classifies else mc.ConformalRegressor)(
        model, mondrian=mc.Bins(mc.KNNDifficulty(kind="residual"), 2)
    )
    predictor.calibrate(X[300:], y[300:], (X[:300], y[:300]))
    assert predictor.predict(X) == pytest.approx(model.predict(X))
    booster = model.booster_ if "LGBM" in kind.__name__ else model.get_booster()
    assert type(predictor)(booster).calibrate(X[300:], y[300:]).predict(X) == pytest.approx(
        model.predict(X)
    )


def test_a_classifier_without_probabilities_and_a_chosen_class_order():
    X, y = probabilities(600, 0, classes=3)
    model = make_pipeline(StandardScaler(), LinearSVC()).fit(X[:300], y[:300])
    usual, backwards = (
        mc.ConformalClassifier(model, classes=order).calibrate(X[300:], y[300:])
        for order in (None, [2, 1, 0])
    )
    assert np.array_equal(usual.predict(X), model.predict(X))
    assert np.array_equal(usual.predict_p(X), backwards.predict_p(X)[:, ::-1])


def test_probability_columns_are_matched_by_name():
    P, y = probabilities(300, 0, classes=3)
    X, labels = pd.DataFrame(P, columns=["z", "a", "m"]), np.array(["z", "a", "m"])
    classifier = mc.ConformalClassifier(mc.Column(["m", "z", "a"])).calibrate(X, labels[y])
    assert np.array_equal(classifier.predict(X), labels[P.argmax(axis=1)])


def test_a_model_for_the_other_task_is_refused():
    X, y = probabilities(200, 0, classes=3)
    model = LogisticRegression().fit(X, y)
    with pytest.raises(mc.ConformalError, match="Use ConformalClassifier"):
        mc.ConformalRegressor(model).calibrate(X, y)
    with pytest.raises(mc.ConformalError, match="labels, not probabilities"):
        mc.ConformalClassifier(model.predict, classes=[0, 1, 2]).calibrate(X, y)


class TestMlflowModels:
    def test_a_registered_estimator_is_pinned_and_nested(self, store, tmp_path):
        X, y = probabilities(400, 0)
        models = [LogisticRegression(C=c).fit(X[:200], y[:200]) for c in (1, 0.01)]
        for model in models:
            mlflow.sklearn.log_model(
                model, name="m", registered_model_name="base", pip_requirements=["requests"]
            )
        store.set_registered_model_alias("base", "live", "1")
        classifier = mc.ConformalClassifier("models:/base@live").calibrate(X[200:], y[200:])
        store.set_registered_model_alias("base", "live", "2")
        mc.save_model(classifier, tmp_path / "saved")
        mc.save_model(mc.load_model(tmp_path / "saved"), tmp_path / "again")
        loaded = mc.load_model(tmp_path / "again")
        assert isinstance(loaded.calibration_.members.first.model, EstimatorModel)
        assert loaded.predict_proba(X) == pytest.approx(models[0].predict_proba(X))
        assert not list((tmp_path / "again").rglob("objects.pkl"))
        assert "requests==" in (tmp_path / "again" / "requirements.txt").read_text()

    def test_any_pyfunc_gets_the_input_that_its_signature_wants(self, tmp_path):
        class Rule(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input, params=None):
                return pd.DataFrame({"value": model_input["n"] * (model_input["kind"] == "a")})

        X = pd.DataFrame({"n": np.arange(100), "kind": pd.Categorical(["a", "b"] * 50), "extra": 1})
        signature = mlflow.models.infer_signature(pd.DataFrame({"n": [1.5], "kind": ["a"]}))
        mlflow.pyfunc.save_model(
            tmp_path / "rule", python_model=Rule(), signature=signature, pip_requirements=[]
        )
        predictor = mc.ConformalRegressor(str(tmp_path / "rule")).calibrate(X, X["n"])
        mc.save_model(predictor, tmp_path / "saved")
        assert mlflow.pyfunc.load_model(tmp_path / "saved").predict(X[:4])[
            "prediction"
        ].tolist() == [0, 0, 2, 0]

    @pytest.mark.parametrize("flavour", ["sklearn", "lightgbm", "xgboost"])
    def test_columns_reach_the_model_in_its_own_order(self, tmp_path, flavour):
        X, y = curved(300, 0)
        X = pd.DataFrame(X, columns=list("abcd"))
        model = {
            "sklearn": lambda: LinearRegression().fit(X.to_numpy(), y),
            "lightgbm": lambda: lightgbm.train(
                {"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, y), 5
            ),
            "xgboost": lambda: xgboost.train({"nthread": 1}, xgboost.DMatrix(X, y), 5),
        }[flavour]()
        signature = mlflow.models.infer_signature(X) if flavour == "sklearn" else None
        getattr(mlflow, flavour).save_model(
            model, tmp_path / "m", signature=signature, pip_requirements=[]
        )
        shuffled, expected = (
            X[list("dbca")].assign(id="x"),
            mlflow.pyfunc.load_model(tmp_path / "m").predict(X),
        )
        for spec in [tmp_path / "m", model][: 1 if flavour == "sklearn" else 2]:
            assert mc.ConformalRegressor(spec).calibrate(shuffled, y, unseen=True).predict(
                shuffled
            ) == pytest.approx(expected)
