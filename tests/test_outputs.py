"""A model's output is read as the model means it, or not at all."""

import catboost
import joblib
import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor, StackingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR
from synthetic import curved, identity, probabilities

import mlflow_conformal as mc

CATBOOST = {"iterations": 20, "verbose": 0, "allow_writing_files": False, "thread_count": 1}


def refused(message):
    return pytest.raises(mc.ConformalError, match=message)


def reviews(n, seed):
    rng = np.random.default_rng(seed)
    texts = [" ".join(rng.choice([f"word{k}" for k in range(30)], 12)) for _ in range(n)]
    return texts, np.array([t.count("word1") + t.count("word2") * rng.normal() for t in texts])


class TestClassOrder:
    P, codes = probabilities(400, 0, classes=2)
    churn = np.array(["churn", "stay"])[codes]

    @pytest.mark.parametrize("name", ["p_churn", "churn", "Churn probability", "P(churn)"])
    @pytest.mark.parametrize("classes", [None, ["churn", "stay"], ["stay", "churn"]])
    def test_one_column_is_matched_by_name(self, name, classes):
        classifier = mc.ConformalClassifier(mc.Column(name), classes=classes)
        classifier.calibrate({name: self.P[:, 0]}, self.churn)
        assert classifier.predict({name: [0.99, 0.01]}).tolist() == ["churn", "stay"]

    @pytest.mark.parametrize("name", ["score", "p_not_churn", "no churn"])
    def test_or_needs_classes(self, name):
        X = {name: self.P[:, 1]}
        with refused("Pass classes="):
            mc.ConformalClassifier(mc.Column(name)).calibrate(X, self.churn)
        classifier = mc.ConformalClassifier(mc.Column(name), classes=["churn", "stay"])
        assert classifier.calibrate(X, self.churn).predict({name: [0.99]}) == ["stay"]

    @pytest.mark.parametrize("spelling", ["p_{}", "{}_prob", "P({})", "{}"])
    @pytest.mark.parametrize("labels", [["low", "mid", "very high"], [3, 1, 20]])
    def test_several_columns_are_matched_by_name(self, spelling, labels):
        P, codes = probabilities(300, 0, classes=3)
        X = pd.DataFrame(P, columns=[spelling.format(label).replace(" ", "_") for label in labels])
        y = np.array(labels)
        for classes in (None, sorted(labels)):
            classifier = mc.ConformalClassifier(mc.Column(list(X)), classes=classes)
            assert np.array_equal(classifier.calibrate(X, y[codes]).predict(X), y[P.argmax(axis=1)])

    @pytest.mark.parametrize("labels", [["b", "a", "c"], [1, 2, 3]])
    def test_a_booster_does_not_know_its_labels(self, labels):
        X, codes = probabilities(300, 0, classes=3)
        options = {"objective": "multiclass", "num_class": 3, "verbose": -1}
        booster = lightgbm.train(options, lightgbm.Dataset(*probabilities(300, 1, classes=3)), 5)
        with refused("Pass classes="):
            mc.ConformalClassifier(booster).calibrate(X, np.array(labels)[codes])

    def test_classes_override_default_column_names(self):
        P, y = probabilities(300, 0)
        classifier = mc.ConformalClassifier(lambda X: pd.DataFrame(X), classes=[3, 2, 1, 0])
        assert np.array_equal(classifier.calibrate(P, 3 - y).predict(P), 3 - P.argmax(axis=1))

    def test_an_assumed_order_that_the_labels_refute(self):
        with refused("lowest in that class's own rows"):
            mc.ConformalClassifier(mc.Column("p")).calibrate({"p": self.P[:, 0]}, self.codes)
        classifier = mc.ConformalClassifier(mc.Column("p")).calibrate(
            {"p": self.P[:, 1]}, self.codes
        )
        assert classifier.assumptions.set_index("premise")["status"]["class order"] == "assumed"

    def test_from_the_command_line(self, cli):
        pd.DataFrame(self.P, columns=["a", "b"]).assign(y=self.churn).to_csv("t.csv", index=False)
        flags = ["t.csv", "--target", "y", "--model", "column:b,a", "--no-plots", "--register", "m"]
        assert "--classes" in cli("calibrate", *flags, status=2).stderr
        cli("calibrate", *flags, "--classes", "stay,churn")
        assert mc.load_model("models:/m/1").predict({"a": [0.9], "b": [0.1]}) == ["churn"]


@pytest.mark.parametrize(
    "form",
    [lambda P: np.log(P) + 7 * P[:, :1], np.log, lambda P: 100 * P],
    ids=["logits", "logs", "%"],
)
def test_other_scales_become_probabilities(form):
    P, y = probabilities(400, 0)
    assert mc.ConformalClassifier(form).calibrate(P, y).predict_proba(P) == pytest.approx(P)
    assert mc.auto_calibrate(form, P, y).predict_proba(P) == pytest.approx(P)


def test_one_logit_is_that_of_the_second_class():
    P, y = probabilities(400, 0, classes=2)
    classifier = mc.ConformalClassifier(lambda P: np.log(P[:, 1] / P[:, 0])).calibrate(P, y)
    assert classifier.predict_proba(P) == pytest.approx(P)


def test_hard_labels_are_no_probabilities():
    P, y = probabilities(400, 0, classes=2)
    with refused("labels, not probabilities"):
        mc.ConformalClassifier(lambda P: P.argmax(axis=1) * 1.0).calibrate(P, y)
    train = xgboost.DMatrix(*probabilities(400, 1, classes=2))
    hard, soft = (
        xgboost.train({"objective": f"multi:{name}", "num_class": 2}, train, 5)
        for name in ("softmax", "softprob")
    )
    classifier = mc.ConformalClassifier(hard).calibrate(P, y)
    assert classifier.predict_proba(P) == pytest.approx(soft.inplace_predict(P), abs=1e-6)


@pytest.mark.parametrize("cv", [None, 3])
def test_the_prediction_is_the_models_own_label(cv, tmp_path):
    (X, y), train = probabilities(400, 0, classes=2), probabilities(400, 1, classes=2)
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.2).fit(*train)
    classifier = mc.ConformalClassifier(model, cv=cv).fit(X, y)
    assert np.mean(classifier.predict(X) == model.predict(X)) >= (0.95 if cv else 1)
    mc.save_model(classifier, tmp_path / "m")
    served = mlflow.pyfunc.load_model(tmp_path / "m").predict(X)
    assert np.array_equal(served["prediction"], classifier.predict(X))


def test_scores_that_the_models_labels_refute():
    class Reversed(LogisticRegression):
        def predict_proba(self, X):
            return super().predict_proba(X)[:, ::-1]

    (X, y), train = probabilities(400, 0, classes=3), probabilities(400, 1, classes=3)
    with refused("not in the order of its classes_"):
        mc.ConformalClassifier(Reversed().fit(*train)).calibrate(X, y)
    pairs = SVC(decision_function_shape="ovo").fit(*train)
    likeliest = mc.ConformalClassifier(pairs).calibrate(X, y).predict_proba(X).argmax(axis=1)
    assert np.mean(likeliest == pairs.predict(X)) > 0.97


@pytest.mark.parametrize("form", ["regressor", "classifier", "wrapped", "uri", "folds"])
def test_catboost_gets_its_columns_by_name(form, tmp_path):
    X, y = curved(600, 0)
    X = pd.DataFrame(X, columns=list("abcd")).assign(kind=np.where(X[:, 3] > 0.5, "u", "v"))
    kind, predictor = catboost.CatBoostRegressor, mc.ConformalRegressor
    if form in ("classifier", "wrapped"):
        kind, predictor, y = catboost.CatBoostClassifier, mc.ConformalClassifier, (y > 15) * 1
    model = kind(**CATBOOST, cat_features=("kind",))
    model = (CalibratedClassifierCV(model, cv=2) if form == "wrapped" else model).fit(
        X[:300], y[:300]
    )
    if form == "uri":
        mlflow.catboost.save_model(model, tmp_path / "m", pip_requirements=[])
    backwards = X.iloc[:, ::-1]
    fitted = predictor(
        tmp_path / "m" if form == "uri" else model, cv=3 if form == "folds" else None
    )
    found = fitted.fit(backwards[300:], y[300:]).predict(backwards)
    assert np.abs(found - np.ravel(model.predict(X))).mean() < (1 if form == "folds" else 1e-9)


class TestText:
    def test_a_logged_pipeline_from_the_command_line(self, cli):
        model = make_pipeline(TfidfVectorizer(), Ridge()).fit(*reviews(200, 0))
        mlflow.sklearn.save_model(
            model, "m", serialization_format="cloudpickle", pip_requirements=[]
        )
        texts, y = reviews(300, 1)
        pd.DataFrame({"id": range(300), "review": texts, "y": y}).to_csv("t.csv", index=False)
        cli("calibrate", "t.csv", "--target", "y", "--model", "m", "--register", "m", "--no-plots")
        cli("predict", "models:/m/1", "t.csv", "-o", "out.csv")
        assert pd.read_csv("out.csv")["prediction"].to_numpy() == pytest.approx(
            model.predict(texts)
        )

    def test_neighbours_use_the_pipelines_features_or_are_refused(self):
        search = GridSearchCV(make_pipeline(TfidfVectorizer(), Ridge()), {}, cv=2)
        search.fit(*reviews(200, 0))
        predictor = mc.ConformalRegressor(search, difficulty="knn").calibrate(*reviews(300, 1))
        assert np.diff(predictor.predict_interval(reviews(20, 2)[0])).std() > 0.1
        with refused("free text"):
            mc.ConformalRegressor(search.predict, difficulty="knn").calibrate(*reviews(300, 1))


class TestFolds:
    X, y = curved(150, 0)

    def test_fit_parameters_reach_each_fold(self):
        spoilt = np.arange(150) % 3 == 0
        predictor = mc.ConformalRegressor(LinearRegression(), cv=KFold(2))
        predictor.fit(self.X, self.X[:, 0] + 100 * spoilt, sample_weight=~spoilt * 1.0)
        assert predictor.predict(self.X) == pytest.approx(self.X[:, 0])

    def test_what_cross_val_predict_takes(self, tmp_path):
        class ReturnsNothing(LinearRegression):
            def fit(self, X, y):
                super().fit(X, y)

        X, y, splits = self.X, self.y, list(KFold(3).split(self.X))
        expected = mc.ConformalRegressor(SVR(kernel="linear"), cv=splits).fit(X, y).predict(X)
        kernel = mc.ConformalRegressor(SVR(kernel="precomputed"), cv=iter(splits)).fit(X @ X.T, y)
        mc.save_model(kernel, tmp_path / "m")
        assert mc.load_model(tmp_path / "m").predict(X @ X.T) == pytest.approx(expected, abs=0.01)
        for model in (ReturnsNothing(), StackingRegressor([("ridge", Ridge())])):
            assert mc.ConformalRegressor(model, cv=3).fit(X, y).guarantee == "1-2eps"

    def test_a_model_that_lost_its_settings_is_refused(self, tmp_path):
        model = xgboost.XGBRegressor(n_estimators=7).fit(self.X, self.y)
        mlflow.xgboost.save_model(model, tmp_path / "m", pip_requirements=[])
        for spec in (tmp_path / "m", mlflow.xgboost.load_model(tmp_path / "m")):
            with refused("without the settings"):
                mc.ConformalRegressor(spec, cv=3).fit(self.X, self.y)

    def test_class_weights_and_monotonic_constraints(self):
        (X, y), (X_new, y_new) = curved(1000, 0), curved(3000, 1)
        forest = RandomForestClassifier(30, class_weight="balanced", random_state=0)
        classifier = mc.ConformalClassifier(forest, cv="oob").fit(X, y > 19)
        assert mc.evaluate(classifier, X_new, y_new > 19).metrics["coverage_90"] > 0.88
        forest = RandomForestRegressor(5, monotonic_cst=[0, 0, 1, 0]).fit(X, y)
        predictor = mc.ConformalRegressor(forest).calibrate(X_new, y_new)
        assert predictor.predict(X) == pytest.approx(forest.predict(X))


class Mean:
    """A model of no known library, which learns in place."""

    def __init__(self, size):
        self.state = {"weights": np.zeros(size)}

    def fit(self, X, y):
        self.state["weights"][:] = y.mean()
        return self

    def predict(self, X):
        return X[:, 0] + self.state["weights"][0]


class TestAModelThatChanges:
    @pytest.mark.parametrize("size", [1, 100_000])
    @pytest.mark.parametrize("form", ["object", "method", "closure"])
    def test_is_noticed_by_its_answers(self, form, size):
        (X, y), model = curved(200, 0), Mean(size).fit(*curved(99, 1))
        spec = {"object": model, "method": model.predict, "closure": lambda X: model.predict(X)}
        predictor = mc.ConformalRegressor(spec[form]).calibrate(X, y)
        before = predictor.predict_interval(X)
        model.state = {"weights": model.state["weights"].copy()}
        assert np.array_equal(predictor.predict_interval(X), before)
        model.fit(X, y + 5)
        with refused("fitted again after calibration"):
            predictor.predict_interval(X)

    def test_also_inside_a_search(self):
        (X, y), search = curved(200, 0), GridSearchCV(Ridge(), {}, cv=2).fit(*curved(99, 1))
        predictor = mc.ConformalRegressor(search).calibrate(X, y)
        search.best_estimator_.fit(X, y)
        with refused("fitted again after calibration"):
            predictor.predict(X)

    def test_random_answers_are_no_change(self):
        rng, (X, y) = np.random.default_rng(0), curved(200, 0)
        predictor = mc.ConformalRegressor(lambda X: rng.normal(size=len(X))).calibrate(X, y)
        assert np.isfinite(predictor.predict_interval(X)).all()

    @pytest.mark.parametrize(
        "model", [RandomForestRegressor(5), lightgbm.LGBMRegressor(verbose=-1)]
    )
    def test_nor_is_a_trip_through_joblib(self, model, tmp_path):
        X, y = curved(200, 0)
        predictor = mc.ConformalRegressor(model.fit(*curved(99, 1)), difficulty="knn").calibrate(
            X, y
        )
        joblib.dump(predictor, tmp_path / "predictor")
        loaded = joblib.load(tmp_path / "predictor")
        assert np.array_equal(loaded.predict_interval(X), predictor.predict_interval(X))
        assert loaded.calibration_id == predictor.calibration_id


def test_probabilities_that_are_the_input_are_left_as_they_are():
    P, y = probabilities(99, 0)
    assert np.array_equal(mc.ConformalClassifier(identity).calibrate(P, y).predict_proba(P), P)
