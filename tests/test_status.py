"""Descriptions, the status and its page say what is live and whether it holds."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loops import URI, live, rows

import mlflow_conformal as mc
from mlflow_conformal.lifecycle import moves
from mlflow_conformal.lifecycle.descriptions import as_text, with_lead

HOSTILE = "<img src=x onerror=alert(1)> [a](http://127.0.0.1/) *b* $c$"


def labelled(n, seed, noise=1.0):
    X, y = rows(n, seed, noise)
    return X.assign(shop=X["shop"].replace("b", HOSTILE)), pd.Series(y, name="price")


def register():
    predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("shop"))
    report = mc.evaluate(predictor.calibrate(*labelled(2000, 0)), *labelled(2000, 1))
    mc.log_model(predictor, report=report, registered_model_name="price", plots=False)
    return report


def test_descriptions_lead_with_the_state_and_keep_the_users_text(store):
    def descriptions():
        return store.get_registered_model("price").description, store.get_model_version(
            "price", "1"
        ).description

    register()
    assert descriptions()[0].startswith("**No version is live.**")
    store.update_registered_model("price", f"Mine above.\n\n{descriptions()[0]}\n\nMine below.")
    mc.promote("models:/price/1", *labelled(2000, 2))
    for text in descriptions():
        assert text.startswith("**Version 1 is not yet checked in use.")
        assert "9 in 10 values of price fall inside their interval, in each shop." in text
    result = mc.check(URI, *labelled(1000, 3, noise=3))
    for text in descriptions():
        assert text.startswith("**ALARM: version 1") and text.count("**Promise.**") == 1
        assert f"/runs/{result.run_id})" in text and "coverage was 4" in text
    assert "Mine above." in descriptions()[0] and descriptions()[0].endswith("Mine below.")
    assert store.get_run(result.run_id).info.status == "FAILED"
    assert "status.html" in [one.path for one in store.list_artifacts(result.run_id)]


def test_status_prints_the_same_and_writes_one_page(cli, store):
    register()
    assert "No version of price is live" in cli("status", "price").stdout
    mc.promote("models:/price/1", *labelled(2000, 2))
    register()
    assert not mc.promote("models:/price/2", *labelled(2000, 4, noise=2))
    mc.check(URI, *labelled(500, 5))
    assert "has raised no alarm" in cli("status", "price").stdout
    X, y = labelled(1000, 3)
    mc.check(URI, X, y + 3 * (X["shop"] == HOSTILE))
    printed = cli("status", "price", "--html", "page.html", status=1).stdout
    assert printed.startswith("ALARM") and "Did not promote version 2" in printed
    page = Path("page.html").read_text()
    assert "<img src=x" not in page and page.count("src=") - page.count("src=x") == 1
    groups = page.partition("Weakest groups")[2]
    assert groups.index("&lt;img") < groups.index("<td>a</td>") and "<td>shop</td>" in groups
    assert mc.status("price").history["alarm"].tolist() == [False, True]
    assert "no alias" not in cli("status", "absent", status=2).stderr


def test_other_levels_failed_gates_and_moves_by_hand_are_told_truly(store):
    register()
    mc.promote("models:/price/1", *labelled(2000, 2))
    mc.check(URI, *labelled(500, 5), confidence=0.5)
    assert mc.status("price").live["state"].tolist() == ["not yet checked in use"]
    mc.promote("models:/price/1", *labelled(2000, 6, noise=2), alias="staging")
    assert 'class="state alarm"' in mc.status("price").to_html()
    mc.check(URI, *labelled(500, 7, noise=2), confidence=0.99)
    assert "too low at the 99% level" in str(mc.status("price"))
    register()
    store.set_registered_model_alias("price", "champion", "2")
    mc.status("price", html="page.html")
    assert "It is live" not in store.get_model_version("price", "1").description
    store.delete_model_version("price", "2")
    assert "Promoted version 1" in str(mc.status("price"))


def test_a_holder_of_another_flavour_is_named_as_such(store):
    mlflow.pyfunc.log_model(
        name="plain",
        python_model=lambda model_input: model_input,
        registered_model_name="price",
        pip_requirements=[],
    )
    store.set_registered_model_alias("price", "champion", "1")
    assert "promises nothing" in str(mc.status("price", html="page.html"))


def test_a_report_opens_plainly_and_lists_groups_worst_first(store):
    report = register()
    lines = str(report).splitlines()
    assert "values of price fell inside their interval, typically 3.3 wide." in lines[0]
    assert report.metrics["rmse"] == pytest.approx(report.metrics["mse"] ** 0.5)
    assert " mae " in str(report) and "unbounded rate" not in str(report)
    X, y = labelled(1000, 3)
    worse = str(mc.evaluate(report.predictor, X, y + 2 * (X["shop"] == "a"))).splitlines()
    assert worse[-2].split()[:2] == ["shop", "a"] and " to " in worse[-2]
    result = mc.compare({"only": report.predictor}, X, y)
    assert (
        store.get_run(result.run_id).data.metrics["coverage_90"] == result.table["coverage_90"][0]
    )


@given(
    st.text("ab \n[]#", max_size=20), st.lists(st.text("xy", min_size=1), min_size=1, max_size=3)
)
def test_a_lead_replaces_only_itself(own, lead):
    once = with_lead(own, ["old"])
    assert with_lead(once, lead) == with_lead(own, lead)
    assert with_lead(once, lead).endswith(own.strip("\n"))


def test_users_text_is_no_markup_and_leaves_room():
    assert not set("<>[]*") & set(as_text(HOSTILE)) and "://" not in as_text(HOSTILE)
    assert as_text("sale_price at 12:30") == "sale_price at 12:30"
    assert with_lead("x" * 4990, ["lead"]) == "x" * 4990


@given(
    st.sampled_from([None, "7"]),
    st.lists(st.sampled_from("123")),
    st.sampled_from([None, "a1"]),
    st.booleans(),
)
def test_a_move_reads_back_from_its_sentence(previous, trail, run_id, done):
    move = moves.Move("promote", "12", previous, trail, run_id, "2027-01-02T10:00:00+00:00", done)
    assert moves._read(str(move)) == move


def test_a_rate_that_no_row_is_about_is_called_unknown(store):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"p": rng.random(3000)})
    y = rng.random(3000) < X["p"]
    controller = mc.RiskController(mc.Column("p"), precision=0.8).calibrate(X[:2000], y[:2000])
    mc.log_model(controller, registered_model_name="price")
    low = (X["p"] < 0.4) & (X.index >= 2000)
    assert mc.promote("models:/price/1", X[low], y[low]).outcome == "inconclusive"
    texts = [
        mc.check("models:/price/1", X[low], y[low]),
        mc.evaluate(controller, X[low], y[low]).summary,
    ]
    texts.append(store.get_model_version("price", "1").description)
    assert "is unknown" in str(texts[0]) and not any("nan" in str(text) for text in texts)


def test_each_rate_of_a_controller_is_stated(store):
    def loans(n, seed):
        rng = np.random.default_rng(seed)
        p = rng.beta(0.4, 0.4, n)
        return pd.DataFrame({"p": p}), (rng.random(n) < p).astype(int)

    controller = mc.RiskController(mc.Column("p"), precision=0.9, npv=0.8)
    live(controller.calibrate(*loans(2000, 0)))
    outcomes = mc.check(URI, *loans(500, 1)).report.evaluation.outcomes
    precision, npv = (claim.rate for claim in outcomes.claims)
    for text in (str(mc.status("price")), store.get_registered_model("price").description):
        assert f"precision was {precision:.1%}" in text
        assert f"Negative predictive value overall is {npv:.1%} on the latest" in text


def test_an_alarm_quotes_the_rows_that_fell_and_not_the_calm_ones(store):
    live()
    mc.check(URI, *rows(5000, 1, noise=0.8))
    rate = mc.check(URI, *rows(200, 2, noise=3)).report.evaluation.claim.rate
    expected = f"Coverage overall is too low: {rate:.1%} on 200 rows checked on"
    assert expected in str(mc.status("price"))
    mc.check(URI, *rows(5000, 3, noise=0.5))
    assert expected in store.get_registered_model("price").description


def test_a_bad_batch_of_too_few_units_to_alarm_is_not_shown_as_calm(store):
    live()
    X, y = rows(600, 1)
    assert not mc.check(URI, X, y + 20, entity=np.arange(600) % 3).alarm
    status = mc.status("price")
    assert "last check fell short" in str(status) and "count as 3 units" in str(status)
    assert 'class="state doubt"' in status.to_html()
    mc.check(URI, *rows(10, 2))
    assert mc.status("price").live["state"].tolist() == ["no alarm"]


@pytest.mark.filterwarnings("ignore::mlflow_conformal.UnboundedWarning")
def test_answers_that_say_nothing_are_named(store):
    live(mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("shop")).calibrate(*rows(500, 0)))
    X, y = rows(500, 1)
    mc.check(URI, X.assign(shop="new"), y)
    assert "100.0% of its rows are covered only by being unbounded" in str(mc.status("price"))
    coins = pd.DataFrame({"p": np.linspace(0, 1, 100)}), np.arange(100) % 2
    live(mc.RiskController(mc.Column("p"), precision=0.99).calibrate(*coins))
    assert "No threshold shows 99% precision" in str(mc.status("price"))
