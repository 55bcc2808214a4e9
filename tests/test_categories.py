"""Crossed categories, and a level for each class."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge

import mlflow_conformal as mc
from mlflow_conformal.core.categories import joined

MODEL = mc.Column("p_fraud")


def payments(n, seed=0):
    """The model is overconfident about women, and more so in the north."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"sex": rng.choice(["f", "m"], n), "zone": rng.integers(2, size=n)})
    logit = rng.normal(-1.5, 2, n)
    X["p_fraud"] = 1 / (1 + np.exp(-logit))
    true = 1 / (1 + np.exp(-logit / (1 + (X["sex"] == "f") * (1 + X["zone"]))))
    return X, np.where(rng.random(n) < true, "fraud", "fine")


def sets_of(mondrian, X, y, X_new, confidence=0.9, **declared):
    predictor = mc.ConformalClassifier(MODEL, mondrian=mondrian).calibrate(X, y, **declared)
    return predictor.predict_set(X_new, confidence)


@pytest.mark.parametrize("entity", [None, np.arange(3000) // 3])
def test_group_by_class_is_by_class_within_each_group(entity):
    (X, y), (X_new, _) = payments(3000), payments(500, 1)
    crossed = sets_of([mc.Groups("sex"), mc.ByClass()], X, y, X_new, entity=entity)
    for sex in "fm":
        old, new = (X["sex"] == sex).to_numpy(), X_new["sex"] == sex
        own = None if entity is None else entity[old]
        alone = sets_of(mc.ByClass(), X[old], y[old], X_new[new], entity=own)
        assert np.array_equal(crossed[new], alone)


def test_several_columns_equal_their_joined_values():
    (X, y), (X_new, _) = payments(2000), payments(500, 1)
    expected = sets_of(lambda X: X["sex"] + X["zone"].astype(str), X, y, X_new)
    for mondrian in (mc.Groups(["sex", "zone"]), [mc.Groups("sex"), mc.Column("zone")]):
        assert np.array_equal(sets_of(mondrian, X, y, X_new), expected)


@given(st.lists(st.tuples(*[st.text('a, "\\', max_size=4)] * 2), unique=True))
def test_different_combinations_have_different_names(pairs):
    assert len({joined(*pair) for pair in pairs}) == len(pairs)


def test_a_regressor_crosses_groups_with_bins_and_is_saved_and_recalibrated(tmp_path):
    X, _ = payments(4000)
    y = np.random.default_rng(0).normal(size=4000) * np.where(X["sex"] == "f", 5, 1)
    mondrian = [mc.Groups(["sex", "zone"]), mc.Bins("knn", 2)]
    model = Ridge().fit(X[["p_fraud"]][:500], y[:500])
    predictor = mc.ConformalRegressor(model, mondrian=mondrian).calibrate(X[500:2500], y[500:2500])
    assert mc.describe(predictor).categories["category"][0] == '"f, 0", bin 1'
    before = predictor.predict_interval(X[2500:])
    widths = np.diff(before)[:, 0]
    assert widths[X["sex"][2500:] == "f"].min() > 3 * widths[X["sex"][2500:] == "m"].max()
    predictor.recalibrated(X[2500:], y[2500:])
    mc.save_model(predictor, tmp_path / "model", pip_requirements=[])
    assert np.array_equal(mc.load_model(tmp_path / "model").predict_interval(X[2500:]), before)


@pytest.mark.parametrize("others", [[], [mc.Groups("sex")]])
@pytest.mark.parametrize("entity", [None, np.arange(4000) // 2])
def test_each_class_gets_the_sets_of_its_own_level(others, entity):
    (X, y), (X_new, _) = payments(4000), payments(500, 1)
    found = sets_of([*others, mc.ByClass({"fraud": 0.99})], X, y, X_new, 0.8, entity=entity)
    for column, level in enumerate([0.8, 0.99]):
        plain = sets_of([*others, mc.ByClass()], X, y, X_new, level, entity=entity)
        assert np.array_equal(found[:, column], plain[:, column])


@pytest.fixture(scope="module")
def careful():
    mondrian = [mc.Groups("sex"), mc.ByClass({"fraud": 0.99})]
    return mc.ConformalClassifier(MODEL, mondrian=mondrian).calibrate(*payments(8000))


def test_the_gate_holds_each_class_to_its_level(careful):
    X, y = payments(20_000, 1)
    decision = mc.gate(careful, X, y)
    assert decision, decision
    assert decision.report.metrics["coverage_at_99_90"] == pytest.approx(0.99, abs=0.005)
    pairs = decision.report.groups.query("grouping == 'class and category'")
    assert pairs["group"].tolist() == ["fine, f", "fraud, f", "fine, m", "fraud, m"]
    X.loc[np.flatnonzero(y == "fraud")[::25], "p_fraud"] *= 1e-4
    assert mc.gate(careful, X, y).reasons[0].startswith("Coverage at 99 overall is 95.")


def test_an_unseen_group_keeps_every_class(careful, tmp_path):
    mc.save_model(careful, tmp_path / "model", pip_requirements=[])
    rows = pd.DataFrame({"sex": ["m", "x"], "p_fraud": [0.999, 0.999]})
    reply = mlflow.pyfunc.load_model(tmp_path / "model").predict(rows)
    assert reply["prediction_set"].tolist() == [["fraud"], ["fine", "fraud"]]
    assert reply["status"].tolist() == ["ok", "unseen_category"]
    assert reply["category"].tolist() == ["m", "x"]
    assert reply["probabilities"][0] == pytest.approx({"fine": 0.001, "fraud": 0.999})


def test_a_stream_and_a_window_keep_crossed_categories_and_levels(careful):
    X, y = payments(3000, 2)
    X.loc[X.index % 3 == 0, "sex"] = "x"
    stream = mc.Stream(careful)
    result = stream.run(X, y)
    assert np.array_equal(result.levels, np.where(y == "fraud", 0.99, 0.9))
    assert result.covered[y == "fine"].mean() == pytest.approx(0.9, abs=0.03)
    windowed, X_new = careful.recalibrated(X, y, window=20_000), payments(300, 3)[0]
    assert np.array_equal(windowed.predict_set(X_new), stream.predictor.predict_set(X_new))
    with pytest.raises(mc.ConformalError, match="excludes levels in ByClass"):
        mc.Stream(careful, adapt="auto").run(X, y)


@pytest.mark.parametrize("rows", [150, 2000])
def test_group_by_class_with_folds(rows):
    (X, y), (X_new, y_new) = payments(rows), payments(3000, 1)
    mondrian = [mc.Groups("sex"), mc.ByClass()]
    predictor = mc.ConformalClassifier(LogisticRegression(), mondrian=mondrian, cv=3).fit(X, y)
    assert mc.evaluate(predictor, X_new, y_new).metrics["worst_group_coverage_90"] > 0.78


def test_a_class_with_too_few_rows_for_its_level_is_named():
    predictor = mc.ConformalClassifier(MODEL, mondrian=mc.ByClass({"fraud": 0.99}))
    with pytest.warns(mc.UnboundedWarning, match="99% confidence needs at least 99 .* 'fraud' has"):
        predictor.calibrate(*payments(100))
    with pytest.warns(mc.UnboundedWarning, match="99% confidence needs"):
        assert predictor.predict_set(payments(9)[0])[:, 1].all()


@pytest.mark.parametrize(
    ("mondrian", "message"),
    [
        (mc.ByClass({"Fraud": 0.99}), "Did you mean 'fraud'"),
        (mc.ByClass({"fraud": 99}), "pass 0.99"),
        (mc.ByClass(0.99), "levels by label"),
        ([mc.ByClass(), mc.ByClass()], "one ByClass"),
        (mc.Groups([]), "one or more columns"),
        (mc.Groups(["sex", "p_fraud"]), "identifier"),
        (["sex", mc.ByClass()], "'sex' cannot serve as mondrian"),
    ],
)
def test_bad_categories(mondrian, message):
    with pytest.raises(mc.ConformalError, match=message):
        mc.ConformalClassifier(MODEL, mondrian=mondrian).calibrate(*payments(200))


def test_the_report_says_how_often_single_labels_are_right(careful):
    X, y = payments(1000, 1)
    sets = careful.predict_set(X)
    single = sets.sum(axis=1) == 1
    right = careful.classes_[sets.argmax(axis=1)] == y
    report = mc.evaluate(careful, X, y)
    assert report.metrics["singleton_accuracy_90"] == right[single].mean()
    women = report.groups.query("group == 'f'")["singleton_accuracy_90"].item()
    assert women == pytest.approx(right[single & (X["sex"] == "f")].mean())


def test_a_classifier_refuses_several_targets(careful):
    X, y = payments(50)
    both = np.stack([y, y], axis=1)
    with pytest.raises(mc.ConformalError, match=r"shape is \(50, 2\)"):
        mc.ConformalClassifier(MODEL).calibrate(X, both)
    with pytest.raises(mc.ConformalError, match="one target"):
        mc.evaluate(careful, X, pd.DataFrame(both, columns=["a", "b"]))
