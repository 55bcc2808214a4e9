"""`Output`, and answers that are tables, dicts or tuples. No deep-learning library is needed."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from synthetic import probabilities

import mlflow_conformal as mc

P, CODES = probabilities(300, 0, classes=3)
LABELS = np.array(["low", "high", "mid"])
X = pd.DataFrame(P, columns=["a", "b", "c"])
Y = P[:, 0] + np.random.default_rng(0).normal(size=300)


def refused(message):
    return pytest.raises(mc.ConformalError, match=message)


@pytest.mark.parametrize("batch_size", [None, 70])
@pytest.mark.parametrize(
    ("function", "column"),
    [
        (lambda X: X, "a"),
        (lambda X: X, 0),
        (lambda X: X.to_numpy()[:, ::-1], -1),
        (lambda X: X.to_numpy(), "0"),
        (lambda X: X.to_dict("list"), "a"),
        (lambda X: X.to_dict("records"), "a"),
        (lambda X: (X["b"], X["a"]), 1),
        (lambda X: {"variable": X[["a"]].to_numpy()}, None),
        (lambda X: X.assign(ds="today", yhat=X["a"]), None),
    ],
)
def test_a_regressors_part_of_an_answer(function, column, batch_size):
    regressor = mc.ConformalRegressor(mc.Output(function, column=column, batch_size=batch_size))
    assert np.array_equal(regressor.calibrate(X, Y).predict(X), X["a"])


def maps(P):
    return [dict(zip(LABELS, row, strict=True)) for row in P]


@pytest.mark.parametrize("batch_size", [None, 70])
@pytest.mark.parametrize(
    ("function", "column", "named"),
    [
        (maps, None, True),
        (lambda P: {"output_label": P.argmax(1), "output_probability": maps(P)}, None, True),
        (lambda P: pd.DataFrame({"label": P.argmax(1), "scores": maps(P)}), "scores", True),
        (lambda P: dict(zip(LABELS, P.T, strict=True)), None, True),
        (lambda P: pd.DataFrame(P, columns=LABELS).assign(id=1), LABELS.tolist(), True),
        (lambda P: {"label": P.argmax(1), "probabilities": P}, None, False),
        (lambda P: pd.DataFrame({"prediction": 0, "probability": list(P)}), None, False),
        (lambda P: {"logits": np.log(P), "loss": 0.5}, None, False),
        (lambda P: np.c_[P[:, :1], P], [1, 2, 3], False),
    ],
)
def test_a_classifiers_part_of_an_answer(function, column, named, batch_size):
    model = mc.Output(function, column=column, batch_size=batch_size)
    classifier = mc.ConformalClassifier(model).calibrate(P, LABELS[CODES] if named else CODES)
    assert classifier.predict_proba(P) == pytest.approx(P)
    assert classifier.classes_.tolist() == (LABELS.tolist() if named else [0, 1, 2])


def test_one_column_of_a_table_tells_its_class():
    model = mc.Output(lambda X: X.rename(columns={"a": "p_churn"}), column="p_churn")
    classifier = mc.ConformalClassifier(model).calibrate(X, np.where(CODES == 0, "churn", "stay"))
    assert classifier.predict_proba(X)[:, 0] == pytest.approx(P[:, 0])


@pytest.mark.parametrize("model", [mc.Output(lambda P: P, "logits"), lambda P: {"logits": P}])
def test_logits_that_look_like_probabilities(model):
    classifier = mc.ConformalClassifier(model).calibrate(P, CODES)
    assert classifier.predict_proba(P) == pytest.approx(special.softmax(P, axis=1))


def test_a_regressors_logits_become_rates():
    forest = RandomForestRegressor(3).fit(X + 1, Y)
    regressor = mc.ConformalRegressor(mc.Output(forest, "logits")).calibrate(X, Y, unseen=True)
    assert regressor.predict(X) == pytest.approx(special.expit(forest.predict(X)))


def test_a_squeezed_answer_to_one_row():
    classifier = mc.ConformalClassifier(np.squeeze).calibrate(P, CODES)
    assert classifier.predict_proba(P[:1]) == pytest.approx(P[:1])
    regressor = mc.ConformalRegressor(np.squeeze).calibrate(P[:, :1], Y)
    assert regressor.predict(P[:1, :1]) == P[0, 0]


def test_no_batch_is_larger_than_asked():
    sizes = []

    def model(rows):
        sizes.append(len(rows))
        return rows

    mc.auto_calibrate(mc.Output(model, batch_size=7), P, CODES).predict_set(P)
    assert max(sizes) == 7


class Table(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return model_input.assign(low=model_input["a"] - 1, high=model_input["a"] + 1)


def test_outputs_of_one_uri_stay_apart_when_saved_and_compared(tmp_path, store):
    uri = str(tmp_path / "table")
    mlflow.pyfunc.save_model(uri, python_model=Table(), pip_requirements=[])
    good, bad = (
        mc.ConformalRegressor(mc.Output(uri, column=name)).calibrate(X[:150], Y[:150])
        for name in ("a", "high")
    )
    mc.save_model(bad, tmp_path / "saved")
    assert uri not in (tmp_path / "saved/data/conformal/manifest.json").read_text()
    loaded = mc.load_model(tmp_path / "saved")
    assert loaded.calibrate(X, Y).predict(X) == pytest.approx(P[:, 0] + 1)
    assert good.calibration_.members.first.model.identity() != (
        bad.calibration_.members.first.model.identity()
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mc.Output(np.copy, kind="logit"), "Did you mean 'logits'"),
        (mc.Output(np.copy, kind="values"), "is for a regressor"),
        (mc.Output(np.log, kind="probabilities"), "does not hold probabilities"),
        (mc.Output(np.copy, batch_size=0), "batch_size must be"),
        (mc.Output(np.copy, column=[]), "column must be"),
        (mc.Output(np.copy, column=[0, 0]), "column must be"),
        (mc.Output(np.copy, column=3), "no output 3"),
        (mc.Output(maps, column="hihg"), "Did you mean 'high'"),
        (mc.Output(mc.Output(np.copy)), "cannot hold another"),
        (mc.Output(LogisticRegression().fit(P, CODES), column=0), "says what its output is"),
        (lambda P: {"first": P, "second": P}, "outputs 'first', 'second'. Choose"),
    ],
)
def test_bad_outputs_of_a_classifier(model, message):
    with refused(message):
        mc.ConformalClassifier(model).calibrate(P, CODES)


def test_bad_outputs_of_a_regressor():
    with refused(r"columns 'a', 'b', 'c', and y has 1 column. Choose with Output"):
        mc.ConformalRegressor(lambda X: X).calibrate(X, Y)
    with refused("excludes an Output's choices"):
        mc.ConformalRegressor(mc.Output(Ridge(), column=0), cv=3).fit(X, Y)


class TestRowOrder:
    @staticmethod
    def panel(keys):
        days, shops = np.transpose(keys)
        rows = pd.DataFrame({"day": pd.to_datetime(days, unit="D"), "shop": shops})
        return rows.assign(level=np.arange(len(keys), dtype=float))

    @given(
        st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=12),
        st.sampled_from([["day"], ["shop", "day"], ["day", "shop"]]),
    )
    def test_a_sorted_table_is_put_back(self, keys, by):
        def forecast(rows):
            return rows.sort_values(by, kind="stable", ignore_index=True)

        rows = self.panel(keys)
        regressor = mc.ConformalRegressor(mc.Output(forecast, column="level"))
        with pytest.warns(mc.UnboundedWarning):
            regressor.calibrate(rows[:3], [0] * len(rows[:3]))
        assert np.array_equal(regressor.predict(rows), rows["level"])

    def test_sorted_numbers_are_refused_even_on_sorted_rows(self):
        rows = self.panel([(day, 0) for day in range(300)])
        with refused("sorts its rows"):
            mc.ConformalRegressor(lambda X: X.sort_values("day")["level"]).calibrate(rows, Y)


class TestColumnsOfArrays:
    @staticmethod
    def regressor():
        return mc.ConformalRegressor(lambda X: np.stack(X["tokens"]).sum(axis=1))

    def test_lists_in_a_request_become_the_arrays_of_calibration(self, tmp_path):
        tokens = np.random.default_rng(0).integers(9, size=(300, 4))
        mc.save_model(self.regressor().calibrate({"tokens": tokens}, Y), tmp_path / "m")
        served = mlflow.pyfunc.load_model(tmp_path / "m")
        assert served.predict(pd.DataFrame({"tokens": [[1, 2, 3, 4]]}))["prediction"].item() == 10
        with refused("must hold numbers of type int64"):
            served.predict(pd.DataFrame({"tokens": [[1, 2, 3, 4.5]]}))

    def test_difficulty_reads_their_elements(self):
        found = []
        for form in (np.asarray, lambda P: {"tokens": P}):
            model = mc.ConformalRegressor(
                lambda X: np.zeros(len(X)), difficulty="knn", random_state=0
            )
            found.append(model.calibrate(form(P), Y).predict_interval(form(P)))
            assert model.predict_interval(form(P[:0])).shape == (0, 2)
        assert found[0] == pytest.approx(found[1])

    def test_long_arrays_are_told_apart_by_their_middles(self):
        tokens, y = np.zeros((200, 2000), int), np.zeros(100)
        tokens[:, 1000] = np.arange(200)
        regressor = self.regressor().calibrate({"tokens": tokens[:100]}, y, independent=True)
        assert (
            len(regressor.recalibrated({"tokens": tokens[100:]}, y, window=200).calibration_) == 200
        )
        with refused("100 of the 100 test rows"):
            mc.gate(regressor, {"tokens": tokens[:100]}, y, independent=True)
