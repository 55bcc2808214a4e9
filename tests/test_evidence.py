"""Rows count for what they are worth, in the gate and in the monitor."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from synthetic import forecasts, gaussian, plain
from test_evaluation import noise_for
from test_lifecycle import TEST, register

import mlflow_conformal as mc
from mlflow_conformal.evaluation.drift import Monitor
from mlflow_conformal.evaluation.evidence import Evidence
from mlflow_conformal.evaluation.units import block_length


def dependent(form, seed, coverage, rows=1000):
    rng = np.random.default_rng(seed)
    X, noise = pd.DataFrame({"h": rng.normal(size=rows)}), rng.normal(size=rows + 500)
    if form == "sequence":
        noise = signal.lfilter([0.2], [1, -0.98], noise)
    if form == "entities":
        X["patient"] = rng.integers(20, size=rows)
        noise = noise[X["patient"]]
    X["y"] = X["h"] + noise_for(coverage) * noise[-rows:]
    return pd.concat([X[:20]] * (rows // 20)) if form == "copies" else X


def customers(month):
    """The same features each month, with new outcomes."""
    p = np.random.default_rng(0).beta(0.5, 2, 1000)
    return pd.DataFrame({"p": p, "y": np.random.default_rng(month + 1).random(1000) < p})


def watched(predictor, batches, **options):
    monitor = Monitor()
    for name, batch in enumerate(batches):
        evidence = Evidence.of(mc.evaluate(predictor, batch, "y", **options).evaluation)
        monitor.add(str(name), Evidence.from_bytes(evidence.to_bytes()))
        monitor = Monitor.from_bytes(monitor.to_bytes())
    return monitor


@given(st.integers(0, 10**6), st.integers(30, 400), st.floats(0, 1))
def test_one_change_of_level_is_rarely_taken_for_a_long_memory(seed, calm, shift):
    errors = np.random.default_rng(seed).normal(size=10 * calm + 300)
    errors[-300:] += shift
    assert block_length(errors) < 25


class TestGate:
    def test_refuted_coverage_fails_though_it_is_above_the_floor(self):
        h = np.arange(10_000.0)
        decision = mc.gate(
            plain(), {"h": h}, h + 9 * (np.random.default_rng(0).random(10_000) > 0.862)
        )
        assert (decision.outcome, "refutes 90%" in decision.reasons[0]) == ("fail", True)

    @pytest.mark.parametrize("form", ["sequence", "entities", "copies"])
    def test_dependent_rows_neither_pass_a_bad_model_nor_fail_a_good_one(self, form):
        predictor = plain()
        for coverage, wrong in ((0.8, "pass"), (0.9, "fail")):
            found = [
                mc.gate(predictor, dependent(form, s, coverage), "y").outcome for s in range(40)
            ]
            assert found.count(wrong) <= 2

    def test_attempts_pool_their_rows_and_a_retry_gains_nothing(self, store):
        uri, (X, y) = register(plain()), gaussian(1500, 7)
        first, again = (mc.promote(uri, X[:60], y[:60]) for _ in range(2))
        assert (first.outcome, first.reasons) == ("inconclusive", again.reasons)
        overlapping = mc.promote(uri, X[30:100], y[30:100], dry_run=True)
        assert "on 100 rows" in overlapping.reasons[0]
        assert "on 1,500 rows" in mc.promote(uri, X[60:], y[60:]).reasons[0]
        assert mc.promote(uri, *gaussian(40, 8, noise=3), alias="other").outcome == "fail"

    def test_a_small_group_is_listed_and_a_large_one_must_be_shown(self):
        h = np.arange(4000.0)
        small, missed = np.where(h % 50 == 0, "few", "many"), np.random.default_rng(0).random(4000)
        decision = mc.gate(plain(), {"h": h}, h + 9 * (missed < 0.1), groups=small)
        assert decision
        assert "'few'" in decision.reasons[1]
        assert decision.reasons[1].endswith("on 80 rows, too few to judge.")
        large = np.where(h % 8 == 0, "weak", "rest")
        missed = (missed < 0.1) & (large == "rest")
        missed[np.random.default_rng(1).choice(np.flatnonzero(large == "weak"), 64, False)] = True
        assert mc.gate(plain(), {"h": h}, h + 9 * missed, groups=large).outcome == "inconclusive"

    def test_a_pass_names_the_weakest_class_and_group_within_it(self):
        old, new = (customers(m).assign(p=lambda t, m=m: t["p"] * (1 - m / 1e3)) for m in (0, 1))
        for table in (old, new):
            table["sex"] = np.where(table["p"] < 0.15, "f", "m")
        predictor = mc.ConformalClassifier(mc.Column("p"), mondrian=mc.Groups("sex"))
        decision = mc.gate(predictor.calibrate(old, "y"), new, "y")
        assert decision
        assert "weakest class is 'True'" in decision.reasons[1]
        assert "weakest group within a class is 'True, f'" in decision.reasons[2]
        cross = decision.report.groups.set_index("group").loc["True, f"]
        assert cross["rows"] == (new["y"] & (new["sex"] == "f")).sum()

    def test_a_better_challenger_is_called_so(self):
        assert mc.gate(plain(), *TEST, champion=plain(noise=2)).reasons[-1].endswith("% better.")

    def test_rounded_calibration_rows_are_refused(self):
        X, y = gaussian(2000, 0)
        with pytest.raises(mc.ConformalError, match="used for calibration"):
            mc.gate(plain(), X.round(5), y.round(5))

    def test_the_rows_that_chose_a_predictor_are_refused(self, cli):
        for name, seed in (("rows.csv", 0), ("test.csv", 1)):
            X, y = forecasts(1000, seed)
            X.assign(y=y).to_csv(name, index=False)
        flags = "--target", "y", "--model", "column:h", "--test", "test.csv", "--register", "m"
        cli("compare", "rows.csv", *flags)
        assert "used for choosing it" in cli("promote", "models:/m/1", "test.csv", status=2).stderr


class TestMonitor:
    @pytest.mark.parametrize("form", ["sequence", "entities", "copies"])
    def test_dependent_rows_raise_few_false_alarms(self, form):
        predictor = plain()
        runs = ([dependent(form, 9 * s + n, 0.9) for n in range(3)] for s in range(30))
        assert sum(bool(watched(predictor, batches).alarms) for batches in runs) <= 2

    def test_a_panel_with_new_outcomes_counts_whole(self, store):
        uri = register(mc.ConformalClassifier(mc.Column("p")).calibrate(customers(0), "y"))
        checks = [mc.check(uri, customers(month), "y") for month in (1, 2, 3, 2)]
        assert [(one.counted, one.alarm) for one in checks] == [(1000, False)] * 3 + [(0, False)]
        assert mc.gate(mc.load_model(uri), customers(4), "y")
        with pytest.raises(mc.ConformalError, match="used for calibration"):
            mc.check(uri, customers(0), "y")

    def test_a_repeat_is_known_by_batch_or_by_entity_and_time(self, store):
        uri, (X, y) = register(plain()), gaussian(40, 1)
        assert [mc.check(uri, X[:5], y[:5], batch_id=name).counted for name in "aba"] == [5, 5, 0]
        X = X.assign(shop=np.arange(40) % 20, day=pd.Timestamp("2024-05-01"))
        X.loc[20:, "day"] += pd.Timedelta(days=1)
        mc.check(uri, X[:20], y[:20], time="day", entity="shop")
        later = mc.check(uri, X, y + 0.01, time="day", entity="shop")
        assert (later.counted, later.history["end"].iloc[-1]) == (20, pd.Timestamp("2024-05-02"))

    def test_it_names_the_category_or_requested_group(self, cli):
        by_region = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("region"))
        uri, (X, y) = register(by_region.calibrate(*forecasts(3000, 0))), forecasts(900, 1)
        X["shop"] = np.arange(900) % 30
        X.assign(y=y + 50 * (X["shop"] == 7)).to_csv("rows.csv", index=False)
        said = cli(
            "check", uri, "rows.csv", "--target", "y", "--groups", "shop", "--json", status=1
        )
        assert json.loads(said.stdout)["alarms"] == ["Coverage in shop '7'"]
        X, y = forecasts(900, 2)
        assert (
            "Coverage in category 'north'"
            in mc.check(uri, X, y + 50 * (X["region"] == "north")).alarms
        )

    @pytest.mark.parametrize("options", [{}, {"time": "day"}])
    def test_a_table_of_few_distinct_rows_grows(self, options):
        rng = np.random.default_rng(0)
        p = rng.choice([0.1, 0.3, 0.6, 0.9], 4000)
        table = pd.DataFrame({"p": p, "y": rng.random(4000) < p, "day": 1})
        predictor = mc.ConformalClassifier(mc.Column("p")).calibrate(table[2000:], "y")
        batches = table[:500], table[:600], table[300:700], table[700:1700]
        history = watched(predictor, batches, **options).history
        assert [line.rows for line in history.values()] == [500, 100, 100, 1000]

    def test_another_declaration_counts_no_row_twice(self, store):
        uri, (X, y) = register(plain()), gaussian(100, 1)
        X = X.assign(t=range(100), e=range(100))
        ways = [{"time": "t"}, {"time": "t", "entity": "e"}, {}]
        assert [mc.check(uri, X, y, **way).counted for way in ways] == [100, 0, 0]
        assert all("on 100 rows" in mc.promote(uri, X, y, **way).reasons[0] for way in ways)

    def test_one_huge_entity_does_not_silence_it(self):
        rng, customer = np.random.default_rng(0), np.maximum(np.arange(1000) // 4, 75)

        def batch():
            h = rng.normal(size=1000)
            noise = np.where(customer == 75, rng.normal(size=1000), rng.normal(size=250)[customer])
            return pd.DataFrame({"h": h, "customer_id": customer, "y": h + 1.4 * noise})

        assert watched(plain(), [batch() for _ in range(4)]).alarms

    def test_a_late_fall_within_a_long_batch(self):
        X, y = gaussian(20_500, 1)
        y[-500:] = X["h"][-500:] + (y - X["h"])[-500:] * noise_for(0.4)
        assert watched(plain(), [X.assign(y=y, t=range(20_500)).sample(frac=1)], time="t").alarms

    def test_one_missed_row(self, store):
        assert mc.check(register(plain()), {"h": [0.0]}, [9.0]).history["coverage"].tolist() == [0]

    def test_an_alias_has_one_history(self, store):
        for seed in (0, 1):
            mc.promote(register(plain(seed=seed)), *TEST)
            check = mc.check("models:/m@champion", *gaussian(50, 9 + seed), batch_id=f"$day {seed}")
        assert check.history[["version", "batch"]].to_numpy().tolist() == [
            ["1", "$day 0"],
            ["2", "$day 1"],
        ]
        assert [label.get_text() for label in check.plot().get_xticklabels()] == [
            r"\$day 0",
            r"\$day 1",
        ]
