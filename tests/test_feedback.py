"""Labels find their answers, each once, and renew a version that needs it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loops import URI, endpoint, live, rows
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge

import mlflow_conformal as mc
from mlflow_conformal.cli.project import arguments
from mlflow_conformal.endpoint import records
from mlflow_conformal.endpoint.inbox import Inbox
from mlflow_conformal.endpoint.index import Index
from mlflow_conformal.endpoint.ledger import Ledger
from mlflow_conformal.lifecycle import lease


def covered(reply, y):
    return ((reply["lower"] <= y) & (y <= reply["upper"])).mean()


def counts(result):
    return result.matched, result.repeated, result.unmatched, result.conflicting, result.waiting


def test_labels_in_any_order_in_parts_and_twice(store):
    live()
    (X, y), model = rows(600, 1), endpoint(key="order")
    reply, labels = model.predict(X), X[["order"]].assign(y=y).sample(frac=1, random_state=0)
    later, y_later = rows(50, 2)
    early = later[["order"]].assign(y=y_later)
    assert counts(mc.feedback(URI, pd.concat([labels[:200], early]), "y")) == (200, 0, 50, 0, 400)
    again = mc.feedback(URI, labels[:200].astype({"order": float}), "y")
    assert (counts(again), again.counted, again.report) == ((0, 200, 0, 0, 400), 0, None)
    assert "400 of the 600 recorded answers still wait" in str(again)
    assert counts(mc.feedback(URI, labels[:10].assign(y=0.0), "y")) == (0, 0, 0, 10, 400)
    result = mc.feedback(URI, reply[::-1], y[::-1])
    assert counts(result) == (400, 200, 0, 0, 0)
    history = result.history
    assert np.average(history["coverage"], weights=history["rows"]) == pytest.approx(
        covered(reply, y)
    )
    model.predict(later)
    shutil.rmtree(Inbox(URI).folder / "index")  # As on another machine.
    assert counts(mc.feedback(URI, labels[:0], "y")) == (50, 0, 0, 0, 0)


def test_a_key_names_one_outcome(store):
    live()
    X, y = rows(100, 1)
    X["hour"] = pd.date_range("2024-01-01", periods=100, freq="h")
    model = endpoint(key=["shop", "hour"])
    for _ in range(2):
        model.predict(X.assign(hour=X["hour"].map(pd.Timestamp.isoformat)))
    result = mc.feedback(URI, X.set_index("hour"), y)
    assert (result.counted, result.answers, result.waiting) == (100, 200, 0)
    model.predict(X.assign(h=0.0))
    assert counts(mc.feedback(URI, X, y)) == (0, 0, 0, 100, 100)
    for labels, target, message in [
        (pd.concat([X, X]), [*y, *y + 1], "contradict"),
        (X[["h"]], y, "'answer_id' or 'shop' and 'hour'"),
        (X, [np.nan, *y[1:]], "y is missing"),
    ]:
        with pytest.raises(mc.ConformalError, match=message):
            mc.feedback(URI, labels, target)


def test_what_was_served_is_judged_without_the_model(store):
    X, y = rows(3000, 0)
    labels = np.where(y > 15, "high", "low")
    fitted = LogisticRegression().fit(X[["h"]][:1000], labels[:1000])
    predictor = mc.ConformalClassifier(fitted, "aps", mc.Groups("shop"))
    live(predictor.calibrate(X[1000:2000], labels[1000:2000]))
    model, X, labels = endpoint(), X[2000:], labels[2000:]
    asked = [{"smoothing": True, "confidence": 0.8}, {"confidence": 0.8}, {}]
    reply = pd.concat([model.predict(X[n::3], one) for n, one in enumerate(asked)]).sort_index()
    next(Path("mlruns").rglob("objects.pkl")).unlink()
    with pytest.raises(mc.ConformalError, match="does not know"):
        mc.feedback(URI, reply, np.where(labels == "low", "small", labels))
    result = mc.feedback(URI, reply, labels)
    right = pd.Series([a in b for a, b in zip(labels, reply["prediction_set"], strict=True)])
    expected = right.groupby(reply["confidence"].to_numpy()).mean()
    assert result.checks[0].report.metrics["coverage_80"] == pytest.approx(expected[0.8])
    assert result.report.metrics["coverage_90"] == pytest.approx(expected[0.9])
    assert {"a", "b"} < set(result.report.groups["group"]) and "Guarantee" in str(result.report)


@pytest.mark.parametrize("kind", ["folds", "own score"])
def test_other_methods_are_judged_too(store, kind):
    class Plain(mc.RegressionScore):
        def score(self, prediction, difficulty, y):
            return y - prediction

        def inverse(self, prediction, difficulty, score):
            return prediction + score

    X, y = rows(400, 0)
    options = {"cv": 4} if kind == "folds" else {"nonconformity": Plain()}
    live(mc.ConformalRegressor(Ridge().fit(X[["h"]], X["h"]), **options).fit(X[["h"]], y))
    X, y = rows(400, 1, noise=3)
    result = mc.feedback(URI, reply := endpoint().predict(X), y)
    assert result.alarm and result.report.metrics["coverage_90"] == covered(reply, y)
    renewal = mc.renew(URI)
    assert renewal.moved == (kind != "folds") and (renewal or "CV+" in renewal.reasons[0])


def test_renewal_waits_for_a_reason_and_can_be_rolled_back(store):
    live(metadata={"target": "y"}, confidence=0.9)
    mc.save_endpoint(URI, "endpoint")

    def turn(n, seed, noise):
        X, y = rows(n, seed, noise)
        reply = mlflow.pyfunc.load_model("endpoint").predict(X)
        return mc.feedback(URI, reply, y), covered(reply, y)

    turn(60, 1, 1)
    assert mc.renew(URI).rows_needed == 40
    turn(1000, 2, 1)
    calm = mc.renew(URI)
    assert (calm.outcome, calm.moved) == ("pass", False) and "has not alarmed" in str(calm)
    assert turn(1500, 3, 3)[0].alarm
    assert not mc.renew(URI, dry_run=True) and len(store.search_model_versions()) == 1
    assert mc.renew(URI).version == "2"
    assert mc.renew(URI).rows_needed == 100
    result, coverage = turn(2000, 4, 3)
    assert not result.alarm and 0.87 < coverage < 0.98
    assert result.history["version"].tolist() == ["1", "1", "1", "2"]
    assert mc.load_model(URI).guarantee == "long-run"
    assert not turn(2000, 5, 0.5)[0].alarm
    assert "clearly less efficient" in str(mc.renew(URI))
    assert [move.action for move in mc.history("price")] == ["renew", "renew"]
    assert mc.rollback("price").version == "2"


def test_a_replay_that_fails_moves_nothing(store):
    live()
    X, y = rows(400, 1, noise=np.geomspace(1, 1e100, 400))
    assert mc.feedback(URI, endpoint().predict(X), y).alarm
    result = mc.renew(URI)
    assert (result.outcome, result.moved, result.version) == ("fail", False, "1")


def test_renewing_does_not_hide_a_group_that_fails(store):
    live()
    X, y = rows(3000, 1)
    X["rare"] = np.arange(3000) % 13 == 5
    X = X.sample(frac=1, random_state=0)
    y = y[X.index] + 20 * X["rare"] * np.sign(y[X.index] - X["h"])
    endpoint(key="order").predict(X)
    assert mc.feedback(URI, X, y, groups="rare").alarm
    assert "rare 'True'" in mc.renew(URI).reasons[-1]


def test_a_feedback_that_dies_can_be_repeated(store, monkeypatch):
    live()
    X, y = rows(300, 1)
    reply = endpoint().predict(X)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Ledger, "commit", lambda _: 1 / 0)
        mc.feedback(URI, reply[:200], y[:200])
    store.set_registered_model_tag("price", "conformal.busy.champion.dead", "1")
    monkeypatch.setattr(lease, "_SECONDS_TO_EXPIRE", 0.3)
    result = mc.feedback(URI, reply, y)
    assert (result.matched, result.waiting, result.history["rows"].sum()) == (300, 0, 300)


def test_two_schedulers_at_once_renew_once(cli, store):
    live(metadata={"target": "price"})
    X, y = rows(1200, 1, noise=3)
    X["order"] = X["order"].map("00{}".format)
    endpoint(key="order").predict(X)
    pd.DataFrame({"Order": X["order"], "Price": y}).to_csv("labels.csv", sep=";", index=False)
    words = arguments([f"--uri={URI}", "--labels=labels.csv", "--target=", "--renew=true"])
    command = [sys.executable, "-m", "mlflow_conformal", "feedback", *words, "--json"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    facts = [json.loads(one.communicate()[0]) for one in both]
    assert sorted(one["matched"] for one in facts) == [0, 1200]
    assert sorted(one["renewal"]["moved"] for one in facts) == [False, True]
    assert [one.returncode for one in both] == [0, 0]
    assert "had come before" in cli("feedback", URI, "labels.csv").stdout
    assert "No endpoint" in cli("feedback", "models:/price/1", "labels.csv", status=2).stderr


def test_the_index_is_a_multimap_across_merges(store):
    live()
    index, rng, pairs = Index(Inbox(URI, create=True), []), np.random.default_rng(0), []
    for _ in range(70):
        new = rng.integers(2**64 - 500, 2**64, (2, 9), np.uint64)
        index.add(*new)
        index.save()
        pairs += new.T.tolist()
    index.tidy()
    asked = rng.integers(2**64 - 500, 2**64, 300, np.uint64)
    positions, numbers = index.find(asked)
    expected = [(at, b) for at, key in enumerate(asked.tolist()) for a, b in pairs if a == key]
    assert sorted(zip(positions.tolist(), numbers.tolist(), strict=True)) == sorted(expected)
    assert [tier for _, tier in index.files] == [2, *[0] * 6]


@settings(max_examples=25)
@given(
    st.integers(1, 5), st.lists(st.integers(0, 3), max_size=2), st.sampled_from(["f8", "i8", "?"])
)
def test_records_survive_a_table(n, shape, dtype):
    values = np.arange(n * np.prod(shape, dtype=int)).astype(dtype).reshape(n, *shape)
    record = {"a": values, "b": np.array([None, 1, 2, 3, 4][:n], object)}
    back = records.to_record(records.to_table(record))
    assert back["b"].tolist() == record["b"].tolist()
    assert 0 in shape[:1] or np.array_equal(back["a"], values)


@pytest.mark.parametrize("key", [None, "order"])
def test_retries_under_new_ids_count_once(store, key):
    live()
    X, y = rows(10, 1)
    y[:3] += 9
    reply = endpoint(key=key).predict(pd.concat([X] * 20, ignore_index=True))
    reply.loc[0, "answer_id"] = None
    result = mc.feedback(URI, reply, np.tile(y, 20))
    assert (result.counted, result.unmatched, result.alarm) == (10, 1, False)


def test_odd_keys_and_early_labels_block_nothing(store):
    live()
    model, (X, y) = endpoint(key="order"), rows(3, 1)
    X["order"] = pd.Series(["ab\ud83d", "b", "c"], dtype=object)
    with pytest.raises(mc.ConformalError, match="infinite"):
        mc.feedback(URI, X, [np.inf, 1, 2])
    model.predict(X)
    assert mc.feedback(URI, X, y).matched == 3


def test_a_grouping_of_some_calls_makes_no_group_of_the_others(store):
    live()
    X, y = rows(900, 1, noise=3)
    endpoint(key="order").predict(X)
    mc.feedback(URI, X[:60], y[:60])
    mc.feedback(URI, X, y, groups="shop")
    groups = mc.renew(URI, dry_run=True).evidence.groups("shop")
    assert (groups.codes < 0).sum() == 60


def test_renewal_waits_for_slow_labels_and_then_learns_from_all_kinds(store, monkeypatch):
    live()
    clock = SimpleNamespace(time_ns=lambda: day * 86_400 * 10**9)
    monkeypatch.setattr("mlflow_conformal.endpoint.serving.time", clock)
    mc.save_endpoint(URI, "endpoint", key="order")
    model, pending, outcomes = mlflow.pyfunc.load_model("endpoint"), pd.DataFrame(), []
    for day in range(3):
        X, y = rows(1000, day + 1, noise=3)
        model.predict(X)
        pending = pd.concat([pending, X.assign(y=y, due=day + (y > X["h"] - 2))])
        mc.feedback(URI, pending[pending["due"] == day], "y")
        outcomes.append(mc.renew(URI))
    assert [one.moved for one in outcomes] == [False, False, True]
    assert "Labels are still coming" in str(outcomes[0])
    X, y = rows(2000, 9, noise=3)
    assert covered(mlflow.pyfunc.load_model("endpoint").predict(X), y) > 0.86


def test_renewal_does_not_wait_for_the_labels_of_later_requests(store):
    live()
    (X, y), model = rows(1000, 1, noise=3), endpoint()
    reply = model.predict(X)
    model.predict(rows(1000, 2)[0])
    assert mc.feedback(URI, reply, y).waiting == 1000 and mc.renew(URI).moved


def by_shop(seed, factor):
    """Rows in the order of their shops, of which the last is the quietest."""
    return rows(2000, seed, np.repeat(factor * np.geomspace(8, 1, 10), 200))


def a_request_for_each_shop(X):
    model = mlflow.pyfunc.load_model("endpoint")
    return pd.concat(model.predict(X[start : start + 200]) for start in range(0, len(X), 200))


def test_a_request_for_each_shop_renews_only_after_drift_and_for_all_shops(store):
    live(mc.ConformalRegressor(mc.Column("h")).calibrate(*by_shop(0, 1), independent=True))
    mc.save_endpoint(URI, "endpoint")
    for seed, factor in [(1, 1), (2, 3)]:
        X, y = by_shop(seed, factor)
        mc.feedback(URI, a_request_for_each_shop(X), y)
        assert mc.renew(URI).moved == (factor > 1)
    X, y = by_shop(3, 3)
    assert covered(a_request_for_each_shop(X), y) > 0.87


def test_a_classifier_that_falls_short_is_renewed_although_its_shops_hide_the_alarm(store):
    def day(seed, sharpness):
        rng = np.random.default_rng(seed)
        logits = rng.normal(size=(2000, 4)) * np.repeat([0.7, 1, 2, 3, 5], 400)[:, None]
        y = (sharpness * logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        return pd.DataFrame(softmax(logits, axis=1), columns=list("0123")), y

    live(mc.ConformalClassifier(mc.Column(list("0123"))).calibrate(*day(0, 1), independent=True))
    mc.save_endpoint(URI, "endpoint")
    for X, y in (day(1, 1), day(2, 0.5)):
        assert not mc.feedback(URI, a_request_for_each_shop(X), y).alarm
    assert "Version 1 falls short" in str(renewal := mc.renew(URI)) and renewal.moved


def test_the_order_within_a_request_hides_no_fall(store):
    live(mc.ConformalRegressor(mc.Column("h")).calibrate(*by_shop(0, 1), independent=True))
    X, y = by_shop(1, 2)
    result = mc.feedback(URI, endpoint().predict(X), y)
    assert result.alarm and result.history["units"].item() == 2000


def test_renewals_widen_until_a_shared_daily_error_is_covered(store):
    live()
    mc.save_endpoint(URI, "endpoint")
    rates = []
    for day in range(8):
        X, y = rows(400, day + 1)
        y = y + 3 * (-1) ** day
        rates.append(covered(reply := mlflow.pyfunc.load_model("endpoint").predict(X), y))
        mc.feedback(URI, reply, y)
        mc.renew(URI)
    assert max(rates[:2]) < 0.3 and np.mean(rates[-4:]) > 0.8
