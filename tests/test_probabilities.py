"""Venn-Abers probabilities equal their definition, and are judged as scikit-learn would."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.isotonic import isotonic_regression
from sklearn.metrics import log_loss
from synthetic import probabilities

import mlflow_conformal as mc


def definition(scores, labels, score):
    """Fit again with the new row under each label."""
    _, places, sizes = np.unique([*scores, score], return_inverse=True, return_counts=True)
    means = (np.bincount(places, [*labels, label]) / sizes for label in (0, 1))
    return [isotonic_regression(one, sample_weight=sizes)[places[-1]] for one in means]


def overconfident(n, seed, classes=2):
    P, y = probabilities(n, seed, classes=classes)
    return special.softmax(3 * np.log(P), axis=1), y


def calibrated(X, y, **options):
    return mc.VennAbers(mc.Column(list(range(X.shape[1]))), **options).calibrate(X, y)


@given(st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=30))
def test_binary_bounds_equal_the_definition_also_on_ties(rows):
    scores, labels = np.array(rows).T
    scores, new = scores / 13, np.arange(1, 26) / 26
    predictor = mc.VennAbers(mc.Column("p"), classes=[0, 1])
    predictor.calibrate({"p": scores}, labels, independent=True)
    expected = np.array([definition(scores, labels, score) for score in new])
    bounds, (lower, upper) = predictor.predict_bounds({"p": new}), expected.T
    assert bounds[:, 1] == pytest.approx(expected)
    assert bounds[:, 0] == pytest.approx(1 - expected[:, ::-1])
    assert predictor.predict_proba({"p": new})[:, 1] == pytest.approx(upper / (1 - lower + upper))


def test_each_of_several_classes_is_calibrated_against_the_rest():
    (X, y), (X_new, _) = overconfident(300, 0, 4), overconfident(12, 1, 4)
    predictor = calibrated(X, y)
    expected = np.array(
        [[definition(X[:, k], y == k, p) for k, p in enumerate(row)] for row in X_new]
    )
    assert predictor.predict_bounds(X_new) == pytest.approx(expected)
    merged = expected[..., 1] / (1 - expected[..., 0] + expected[..., 1])
    assert predictor.predict_proba(X_new) == pytest.approx(merged / merged.sum(1, keepdims=True))
    assert predictor.predict_bounds(X_new[:0]).shape == (0, 4, 2)


def test_categories_are_calibrated_apart_and_an_unseen_one_says_nothing():
    X, y = overconfident(600, 0)
    rows = {"p": X[:, 1], "shop": np.repeat(["a", "b"], 300)}
    by_shop = mc.VennAbers(mc.Column("p"), mc.Groups("shop")).calibrate(rows, y)
    alone = mc.VennAbers(mc.Column("p")).calibrate({"p": X[300:, 1]}, y[300:])
    bounds = by_shop.predict_bounds({"p": [0.7, 0.7], "shop": ["b", "c"]})
    assert np.array_equal(bounds[0], alone.predict_bounds({"p": [0.7]})[0])
    assert bounds[1].tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("classes", [2, 5])
def test_the_report_has_the_scoring_rules_and_the_gate_catches_overconfidence(classes):
    predictor, (X, y) = (
        calibrated(*overconfident(3000, 0, classes)),
        overconfident(4000, 1, classes),
    )
    decision, p = mc.gate(predictor, X, y), predictor.predict_proba(X)
    assert decision, decision
    metrics = decision.report.metrics
    assert metrics["log_loss"] == pytest.approx(log_loss(y, p))
    assert metrics["log_loss"] < 0.85 * metrics["model_log_loss"]
    squares = (p - np.eye(classes)[y]) ** 2
    assert metrics["brier_score"] == pytest.approx(
        squares[:, int(classes == 2) :].sum(axis=1).mean()
    )
    assert metrics["coverage_90"] == pytest.approx(0.9, abs=0.02)
    assert repr(decision.report).startswith("The true class lay within the likeliest 90% of")
    assert decision.report.plot().get_title() == "Reliability"
    noisy = np.where(np.arange(4000) % 5, y, np.roll(y, 1))
    assert mc.gate(predictor, X, noisy).outcome == "fail"


def test_an_entity_counts_once():
    X, y = overconfident(200, 0)
    twice = mc.VennAbers(mc.Column([0, 1]))
    twice.calibrate(np.repeat(X, 2, axis=0), np.repeat(y, 2), entity=np.arange(400) // 2)
    assert np.array_equal(twice.predict_bounds(X), calibrated(X, y).predict_bounds(X))
