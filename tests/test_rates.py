"""A controller's rates hold as often as it says, and it decides as much as they allow."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import make_multilabel_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from synthetic import probabilities

import mlflow_conformal as mc
from mlflow_conformal.tasks.risk.rules import Rows, rates_to_prove
from mlflow_conformal.tasks.risk.thresholds import expected_recall_threshold, recall_threshold

P = mc.Column("p")
GRID = (np.arange(4000) + 0.5) / 4000
# The true chance of a positive, given the score. Only the first is what the model says.
TRUTHS = {
    "calibrated": lambda p: p,
    "just under the rate everywhere": lambda p: np.full(len(p), 0.799),
    "in waves around the rate": lambda p: 0.8 - 0.19 * np.sin(60 * (1 - p)),
    "sure of the wrong rows": lambda p: np.where(p > 0.97, 0.5, 0.1 + 0.85 * (p > 0.7)),
}


def scored(n, seed=0):
    rng = np.random.default_rng(seed)
    p = rng.uniform(size=n)
    return pd.DataFrame({"p": p, "sex": rng.choice(["f", "m"], n)}), rng.uniform(size=n) < p


def true_rates(accepted, rejected, chance):
    right = np.where(accepted, chance, 1 - chance)
    rows = {"precision": accepted, "npv": rejected, "accuracy": accepted | rejected}
    rates = {name: right[at].mean() if at.any() else 1 for name, at in rows.items()}
    return rates | {"recall": chance[~rejected].sum() / chance.sum()}


def failures(rates, truth, n, digits=9, runs=1000):
    """How often a rule breaks any of the rates, for scores that are spread evenly."""
    rng, tests, chance, failed = np.random.default_rng(0), rates_to_prove(rates), truth(GRID), 0
    scores = GRID.round(digits)
    for rows in rng.integers(len(GRID), size=(runs, n)):
        sample = Rows(scores[rows], rng.random(n) < chance[rows], rng.random(n))
        rule = sample.rule(tests, 0.1 / len(tests))
        assert not ((scores > rule.above) & (scores < rule.below)).any()
        found = true_rates(scores > rule.above, scores < rule.below, chance)
        failed += any(found[name] < rate for name, rate in rates.items())
    return failed / runs


@pytest.mark.parametrize("truth", TRUTHS)
@pytest.mark.parametrize("digits", [1, 9])
def test_precision_fails_no_more_often_than_stated(truth, digits):
    assert failures({"precision": 0.8}, TRUTHS[truth], 500, digits) < 0.12


@pytest.mark.parametrize(
    "rates",
    [
        {"recall": 0.9},
        {"npv": 0.85},
        {"precision": 0.78, "npv": 0.75},
        {"precision": 0.85, "recall": 0.9, "npv": 0.8},
        {"accuracy": 0.85, "precision": 0.8, "recall": 0.9},
    ],
    ids="+".join,
)
def test_rates_hold_together_and_use_their_risk(rates):
    assert 0.005 < failures(rates, TRUTHS["calibrated"], 600, runs=600) < 0.125


@pytest.mark.filterwarnings("ignore")
def test_rates_hold_in_all_groups_at_once_and_for_new_entities():
    failed = 0
    for seed in range(150):
        X, y = scored(500, seed)
        copies = np.repeat(np.arange(500), 3)
        controller = mc.RiskController(P, precision=0.8, mondrian=mc.Groups("sex"))
        controller.calibrate(X.iloc[copies], y[copies], entity=copies)
        # Above t, an even spread of calibrated scores has the precision (1 + t) / 2.
        failed += mc.describe(controller).categories["accepts_above"].min() < 0.6
    assert 2 < failed < 22


@pytest.mark.parametrize(
    ("shares", "chances", "least", "most"),
    [
        ([0.3, 0.7], [0.85, 0.05], 0.93, 1),
        ([0.001, 0.3, 0.699], [0.9, 0.85, 0.05], 0.9, 1),
        # In these, no threshold has the precision.
        ([0.3, 0.7], [0.799, 0.05], 0.05, 0.125),
        ([0.002, 0.3, 0.698], [0, 0.805, 0.05], 0.03, 0.125),
        ([0.02, 0.005, 0.02, 0.955], [0.799, 0, 0.998, 0.799], 0.005, 0.125),
    ],
)
def test_blocks_of_ties_are_tested_whole(shares, chances, least, most):
    rng, proven = np.random.default_rng(0), 0
    for grades in rng.choice(len(shares), (600, 2000), p=shares):
        rows = Rows(
            0.85 - grades / 5, rng.random(2000) < np.take(chances, grades), rng.random(2000)
        )
        proven += not rows.rule({"precision": 0.8}, 0.1).unproven
    assert least <= proven / 600 <= most


@pytest.mark.parametrize("predictor", [mc.RiskController(P, precision=0.8), mc.VennAbers(P)])
def test_drift_in_the_positive_rate_shows_and_sorting_does_not(predictor):
    X, y = scored(4000)
    rows = X.assign(y=y, day=pd.date_range("2020", periods=4000, freq="h"))
    for keys in (["y"], ["p"], ["y", "p"], ["sex", "p"]):
        assert predictor.calibrate(rows.sort_values(keys), "y").guarantee == "finite-sample"
    rows["y"] = np.random.default_rng(1).random(4000) < X["p"] + np.linspace(0.2, -0.2, 4000)
    for table in (rows, rows.drop(columns="day"), rows.sort_values("p")):
        with pytest.warns(mc.PremiseWarning, match="recalibrate often"):
            assert predictor.calibrate(table, "y").guarantee == "approximate"


def test_accuracy_of_several_classes():
    (X, y), (X_new, y_new) = probabilities(3000, 0, classes=5), probabilities(30_000, 1, classes=5)
    controller = mc.RiskController(mc.Column(list(range(5))), accuracy=0.85).calibrate(X, y)
    decisions = controller.decide(X_new)
    made = pd.notna(decisions)
    assert 0.845 < (decisions == y_new)[made].mean() < 0.885
    assert X_new.max(axis=1)[made].min() > X_new.max(axis=1)[~made].max()
    one = mc.RiskController(mc.Column(list(range(5))), precision=0.8, positive=3).calibrate(X, y)
    assert set(one.decide(X_new)) == {3, None}


@given(st.integers(1, 200), st.sampled_from([0.5, 0.9, 0.95]))
def test_the_recall_threshold_is_the_highest_safe_order_statistic(n, rate):
    rank = max(recall_threshold(np.arange(1.0, n + 1), rate, 0.1), 0)
    assert rank == 0 or stats.beta.sf(1 - rate, rank, n + 1 - rank) <= 0.1 + 1e-12
    assert rank == n or stats.beta.sf(1 - rate, rank + 1, n - rank) > 0.1


def test_what_each_rate_decides():
    X, y = scored(3000)

    def decide(**rates):
        return mc.RiskController(P, **rates).calibrate(X, y).decide({"p": [0.99, 0.5, 0.01]})

    assert decide(precision=0.9).tolist() == [True, None, None]
    assert decide(npv=0.9).tolist() == [None, None, False]
    assert decide(recall=0.9).tolist() == [True, True, False]
    assert decide(precision=0.9, recall=0.9).tolist() == [True, None, False]
    assert decide(precision=0.9, positive=False).tolist() == [None, None, False]


def test_a_model_that_is_never_wrong_refers_nothing():
    y = np.arange(400) % 2
    controller = mc.RiskController(P, precision=0.9, npv=0.9, recall=0.9)
    controller.calibrate({"p": 0.1 + 0.8 * y}, y, independent=True)
    assert controller.decide({"p": [0.1, 0.4, 0.6, 0.9]}).tolist() == [0, 0, 1, 1]
    assert "negative predictive value is at least 90%" in repr(mc.describe(controller))


def test_rounding_in_the_model_moves_no_tied_rows():
    X, y = scored(3000)
    X["p"] = X["p"].round(1) * 0.9 + 0.05
    controller = mc.RiskController(P, precision=0.85, recall=0.9).calibrate(X, y, independent=True)
    decisions = [controller.decide({"p": X["p"] * (1 + e)}).tolist() for e in (0, 1e-7, -1e-7)]
    assert decisions[0] == decisions[1] == decisions[2]


def test_confidence_is_the_chance_that_the_rates_hold():
    (X, y), (X_new, y_new) = scored(2000), scored(5000, 1)
    usual, careful = (
        mc.RiskController(P, precision=0.8, confidence=one).calibrate(X, y) for one in (0.9, 0.999)
    )
    assert np.array_equal(usual.decide(X_new, confidence=0.999), careful.decide(X_new))
    assert pd.notna(careful.decide(X_new)).sum() < pd.notna(usual.decide(X_new)).sum()
    decision = mc.gate(careful, X_new, y_new)
    assert "at least 70.0% with 95% confidence" in decision.reasons[0]
    accepted = pd.notna(careful.decide(X_new))
    assert decision.report.metrics["precision_99.9"] == y_new[accepted].mean()
    assert "With 99.9% probability, precision is at least 80%" in repr(decision.report)


def test_without_a_threshold_it_says_what_would_do():
    X, y = scored(150)
    with pytest.warns(mc.UnboundedWarning, match="No threshold shows 95% precision") as caught:
        controller = mc.RiskController(P, precision=0.95).calibrate(X, y)
    assert set(controller.decide(X)) == {None}
    assert mc.gate(controller, *scored(500, 1)).outcome == "fail"
    message = str(caught[0].message)
    rate = int(message.partition("These show ")[2].partition("%")[0]) / 100
    assert True in set(mc.RiskController(P, precision=rate).calibrate(X, y).decide(X))
    with pytest.warns(mc.UnboundedWarning, match="needs 230 positive calibration rows"):
        mc.RiskController(P, recall=0.99).calibrate(X, y)
    with pytest.warns(mc.UnboundedWarning, match="takes a better model"):
        mc.RiskController(P, precision=0.9).calibrate(X, y & (np.arange(150) % 2 == 0))


def test_a_champion_sets_a_bar_only_with_the_same_promise():
    (X, y), (X_new, y_new) = scored(4000), scored(8000, 1)
    strict, loose = (mc.RiskController(P, precision=one).calibrate(X, y) for one in (0.9, 0.7))
    assert mc.gate(strict, X_new, y_new, champion=loose)
    timid = mc.RiskController(P, precision=0.7).calibrate(X[:80], y[:80])
    assert "Keep the champion" in mc.gate(timid, X_new, y_new, champion=loose).reasons[0]


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, (0, 1), "Name a rate"),
        ({"precision": 90}, (0, 1), "precision must be .* pass 0.9"),
        ({"npv": 0.9, "classes": ["no", "yes"]}, ("no", "yes"), "which of 'no', 'yes' is the pos"),
        ({"recall": 0.9, "positive": 2}, (0, 1), "positive names 2, which is no class"),
        ({"recall": 0.9, "mondrian": mc.ByClass()}, (0, 1), "cannot serve as mondrian"),
    ],
)
def test_bad_arguments(options, labels, message):
    X, y = scored(100)
    with pytest.raises(mc.ConformalError, match=message):
        mc.RiskController(P, **options).calibrate(X, np.array(labels)[y.astype(int)])


def test_unsound_uses_are_refused():
    X, y = scored(1000)
    noisy = np.c_[X["p"], np.random.default_rng(1).random((1000, 4))]
    forest = RandomForestClassifier(30, random_state=0).fit(noisy, y)
    for predictor in (mc.RiskController(forest, precision=0.8), mc.VennAbers(forest)):
        with pytest.raises(mc.ConformalError, match="was trained on"):
            predictor.calibrate(noisy, y)
    controller = mc.RiskController(P, precision=0.8).calibrate(X, y, time=np.arange(1000))
    assert controller.guarantee == "approximate"
    with pytest.raises(mc.ConformalError, match="also used for calibration"):
        mc.gate(controller, X, y)
    with pytest.raises(mc.ConformalError, match="stream"):
        mc.Stream(controller)
    with pytest.raises(mc.ConformalError, match="no one negative class"):
        mc.RiskController(mc.Column([0, 1, 2]), npv=0.9, positive=1).calibrate(
            *probabilities(100, 0, classes=3)
        )


class TestSetsOfLabels:
    X, Y = make_multilabel_classification(3000, n_classes=6, random_state=0)

    @given(st.integers(0, 999), st.integers(2, 25), st.sampled_from([0.5, 0.8, 0.9]))
    def test_left_out_rows_have_the_recall_on_average(self, seed, n, rate):
        rng = np.random.default_rng(seed)
        scores = rng.integers(8, size=(n, 4)) / 8
        scores[:, 1:][rng.random((n, 3)) < 0.5] = np.nan
        thresholds = [expected_recall_threshold(np.delete(scores, i, 0), rate) for i in range(n)]
        found = (scores >= np.c_[thresholds]).sum(axis=1) / (scores >= 0).sum(axis=1)
        assert found.mean() >= rate - 1e-9

    @pytest.mark.parametrize(
        "model",
        [
            RandomForestClassifier(30, random_state=0),
            make_pipeline(StandardScaler(), MultiOutputClassifier(LogisticRegression())),
            OneVsRestClassifier(LinearSVC()),
        ],
    )
    def test_scikit_learns_models(self, model):
        X, Y = self.X, self.Y
        controller = mc.RiskController(model.fit(X[:800], Y[:800]), recall=0.9)
        sets = controller.calibrate(X[800:1800], Y[800:1800]).decide(X[1800:])
        true = Y[1800:][some := Y[1800:].any(axis=1)]
        recall = ((sets[some] & true).sum(axis=1) / true.sum(axis=1)).mean()
        assert recall == pytest.approx(0.9, abs=0.03)
        assert sets.mean() < 0.7
        decision = mc.gate(controller, X[1800:], Y[1800:])
        assert decision, decision
        assert decision.report.metrics["recall_90"] == pytest.approx(recall)
        assert "in expectation" in repr(decision.report)
        assert mc.gate(controller, X[1800:], Y[1800:, ::-1]).outcome == "fail"

    @pytest.mark.parametrize("first_cut", [0.5, 2.5], ids=["common", "rare"])
    @pytest.mark.parametrize(
        "wrap",
        [
            lambda forest: forest,
            MultiOutputClassifier,
            OneVsRestClassifier,
            lambda forest: ClassifierChain(forest, order=[1, 2, 0]),
            lambda _: KNeighborsClassifier(weights="distance"),
        ],
    )
    def test_only_training_rows_are_refused(self, wrap, first_cut):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(1200, 4))
        Y = X[:, :3] + 0.7 * rng.normal(size=(1200, 3)) > [first_cut, 0.5, 0.5]
        model = wrap(RandomForestClassifier(20, random_state=0)).fit(X[:600], Y[:600])
        controller = mc.RiskController(model, recall=0.9)
        with pytest.raises(mc.ConformalError, match="was trained on"):
            controller.calibrate(X[:600], Y[:600])
        assert (
            "no sign of training" in controller.calibrate(X[600:], Y[600:]).assumptions.to_string()
        )

    def test_a_label_may_be_absent_from_training(self):
        X, Y = self.X, self.Y * [0, 1, 1, 1, 1, 1]
        forest = RandomForestClassifier(20, random_state=0).fit(X[:600], Y[:600])
        controller = mc.RiskController(forest, recall=0.9).calibrate(X[600:], Y[600:])
        assert not controller.decide(X)[:, 0].all()

    def test_labels_that_contradict_the_model_are_refused(self):
        X, Y = self.X[:1000], self.Y[:1000]
        model = MultiOutputClassifier(LogisticRegression()).fit(self.X[2000:], self.Y[2000:])
        controller = mc.RiskController(model, recall=0.9)
        assert "cannot show" in controller.calibrate(X, Y).assumptions.to_string()
        with pytest.raises(mc.ConformalError, match="of '0', '1' fits '1', '0' far better"):
            controller.calibrate(X, Y[:, [1, 0, 2, 3, 4, 5]])
        with pytest.raises(mc.ConformalError, match="'5' is lowest in that label's own rows"):
            controller.calibrate(X, np.c_[Y[:, :5], 1 - Y[:, 5]])
        with pytest.raises(mc.ConformalError, match="contradict the order"):
            mc.RiskController(model.estimators_[0], recall=0.9).calibrate(X, Y[:, :1] == [1, 0])

    @pytest.mark.parametrize(
        ("kind", "message"), [("probabilities", "not hold prob"), ("values", "for a regressor")]
    )
    def test_logits_are_not_taken_for_another_kind(self, kind, message):
        model = mc.Output(lambda X: X[:, :6] - 2, kind)
        with pytest.raises(mc.ConformalError, match=message):
            mc.RiskController(model, recall=0.9).calibrate(self.X, self.Y)

    def test_labels_are_matched_by_name(self):
        rng = np.random.default_rng(0)
        rows = pd.DataFrame(rng.random((900, 2)), columns=["p_cat", "p_dog"])
        rows[["cat", "dog"]] = rng.random((900, 2)) < rows.to_numpy()
        controller = mc.RiskController(mc.Column(["p_cat", "p_dog"]), recall=0.8)
        controller.calibrate(rows[:600], ["dog", "cat"])
        assert controller.decide({"p_cat": [0.9], "p_dog": [0.1]}).tolist() == [[False, True]]
        new = rows[600:]
        one, other = (
            mc.evaluate(controller, new, y) for y in (["dog", "cat"], new[["cat", "dog"]])
        )
        assert one.metrics == other.metrics
        with pytest.raises(mc.ConformalError, match="columns of calibration, 'dog', 'cat'"):
            mc.evaluate(controller, new, new[["cat", "p_dog"]])
        with pytest.raises(mc.ConformalError, match="takes no confidence"):
            controller.decide(new, confidence=0.99)

    @pytest.mark.parametrize(
        ("options", "factor", "message"),
        [
            ({"precision": 0.9}, 1, "only recall"),
            ({"recall": 0.9, "confidence": 0.99}, 1, "in expectation"),
            ({"recall": 0.9}, 2, "neither true nor false"),
        ],
    )
    def test_bad_arguments(self, options, factor, message):
        controller = mc.RiskController(lambda X: X[:, :6] / 20, **options)
        with pytest.raises(mc.ConformalError, match=message):
            controller.calibrate(self.X, factor * self.Y)
