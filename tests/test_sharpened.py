"""The automatic choice for classifiers: sharper probabilities, and rare classes."""

import mlflow
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from synthetic import identity, probabilities

import mlflow_conformal as mc


def sectors(n, seed):
    """Classes that no line separates."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    logits = 4 * np.column_stack([X[:, 0] * X[:, 1], X[:, 0], np.abs(X[:, 2]) - 1, -X[:, 0]])
    return X, np.array(list("abcd"))[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]


def long_tail(n, seed, classes=60):
    """True probabilities of classes of which most are rare, and labels."""
    rng, shares = np.random.default_rng(seed), 1 / np.arange(1, classes + 1) ** 1.3
    y = rng.choice(classes, n, p=shares / shares.sum())
    return softmax(
        np.log(shares) + 3.5 * (rng.normal(size=(n, classes)) + 3.5 * np.eye(classes)[y]), 1
    ), y


def test_sets_shrink_while_the_models_own_answers_stay(tmp_path):
    train, rows, (X, y) = sectors(800, 0), sectors(800, 1), sectors(2000, 2)
    model = LogisticRegression().fit(*train)
    chosen, plain = (
        mc.auto_calibrate(model, *rows, train),
        mc.ConformalClassifier(model).calibrate(*rows),
    )
    ours, standard = (mc.evaluate(one, X, y).metrics for one in (chosen, plain))
    assert chosen.method == {"nonconformity": "sharpened"}
    assert ours["mean_set_size_90"] < 0.7 * standard["mean_set_size_90"]
    assert ours["coverage_90"] == pytest.approx(0.9, abs=0.03)
    assert np.array_equal(chosen.predict_set(X), chosen.predict_p(X) > 0.1)
    mc.save_model(chosen, tmp_path / "m")
    reply = mlflow.pyfunc.load_model(tmp_path / "m").predict(X[:50])
    assert reply["prediction"].tolist() == model.predict(X[:50]).tolist()
    assert [list(p.values()) for p in reply["p_values"]] == chosen.predict_p(X)[:50].tolist()
    assert mc.Stream(chosen).run(X, y).coverage == pytest.approx(0.9, abs=0.025)


def test_true_probabilities_come_to_no_harm():
    train, rows, (P, _) = (probabilities(1500, seed) for seed in range(3))
    sizes = [
        mc.ConformalClassifier(identity, name).calibrate(*rows, train).predict_set(P).sum()
        for name in ("sharpened", "hinge")
    ]
    assert sizes[0] < 1.03 * sizes[1]


def test_sharpening_works_with_folds():
    ours, standard = (
        mc.evaluate(
            mc.ConformalClassifier(LogisticRegression(), name, cv=3).fit(*sectors(600, 0)),
            *sectors(1000, 1),
        ).metrics
        for name in ("sharpened", "hinge")
    )
    assert ours["coverage_90"] > 0.86
    assert ours["mean_set_size_90"] < 0.85 * standard["mean_set_size_90"]


@pytest.mark.parametrize("train", [None, long_tail(600, 0)], ids=["alone", "with train"])
def test_many_rare_classes_share_a_guarantee_by_name(train, tmp_path):
    rows, (P, y), options = long_tail(1000, 1), long_tail(5000, 2), {"classes": range(60)}
    with pytest.warns(mc.UnboundedWarning) as caught:
        chosen = mc.auto_calibrate(identity, *rows, train, per_class=True, **options)
    assert "covered only as one group" in str(caught[0].message)
    assert "rare classes pooled" in chosen.method["mondrian"]
    assert "the rare ones taken together" in str(mc.describe(chosen))
    table = mc.describe(chosen).categories
    assert (table["rows"].sum(), table["category"].iloc[-1]) == (1000, "(rare classes)")
    mc.save_model(chosen, tmp_path / "m")
    report = mc.evaluate(mc.load_model(tmp_path / "m"), P, y)
    assert report.metrics["mean_set_size_90"] < 5
    assert mc.gate(chosen, P, y)
    with pytest.warns(mc.UnboundedWarning):
        strict = mc.auto_calibrate(
            identity, *rows, per_class=True, mondrian=mc.ByClass(), **options
        )
        assert strict.predict_set(P[:99]).sum(axis=1).min() > 30
