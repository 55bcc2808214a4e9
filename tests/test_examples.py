"""The examples reproduce their tutorials, here with fewer trees."""

import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def example(store, monkeypatch):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name))

    return run


def test_qsar(example, data_path):
    results = example("qsar.py", data_path("qsar_biodeg.csv"), "--trees", 100, "--splits", 4)[
        "results"
    ]
    means = pd.DataFrame(results).groupby("method").mean()
    assert means["error_90"].tolist() == pytest.approx([0.1] * 3, abs=0.04)
    assert means.loc["standard", "size_90"] == pytest.approx(1.08, abs=0.08)
    assert means.loc["class-conditional", "RB_error_90"] < means.loc["standard", "RB_error_90"]


def test_lipophilicity(example, data_path):
    pytest.importorskip("rdkit")
    found = example("lipophilicity.py", data_path("Lipophilicity.csv"), "--trees", 30)
    [[lower, upper]] = found["predictors"]["standard"].predict_interval(found["X_test"][:1])
    assert upper - lower == pytest.approx(3.05, abs=0.25)


def test_uninformative_difficulty(example):
    widest = {
        (randomness, name): most
        for randomness, name, *_, most in example("uninformative_difficulty.py")["results"]
    }
    assert widest[1, "normalized"] > 8 * widest[1, "standard"]
    assert widest[1, "Mondrian"] < 1.3 * widest[1, "standard"]


def test_bank(example, data_path):
    results = example("bank.py", data_path("bank8FM.csv"), "--trees", 40)["results"]
    assert results["5 bins"]["crps"] < 0.96 * results["split"]["crps"]


def test_bike_drift(example, data_path, store):
    assert example("bike_drift.py", data_path("bike_sharing_hour.csv"))["result"].alarm
    assert str(store.get_model_version_by_alias("bikes", "champion").version) == "2"


def test_bike_loop(example, data_path):
    found = example("bike_loop.py", data_path("bike_sharing_hour.csv"), "--days", 14)
    assert found["served"]["model_version"].nunique() > 1
    assert found["covered"]["served"].mean() > found["covered"]["static"].mean()


def test_registered_pipeline(example, capsys):
    assert example("registered_pipeline.py")["decision"].moved
    assert "'status': 'ok'" in capsys.readouterr().out


def test_order_stock(example):
    found = example("order_stock.py")
    cost = found["results"]["cost"]
    assert cost["a quantile for each row"] < 0.8 * cost["the forecast"]
    assert cost["the best number of cases"] < 0.95 * cost["the forecast, in cases of 6"]
    assert found["foreseen"] == pytest.approx(cost["the best number of cases"], rel=0.1)


def test_approve_or_refer(example, data_path):
    found = example("approve_or_refer.py", data_path("adult.csv.gz"))
    metrics = found["promotion"].report.metrics
    assert found["promotion"].moved
    assert metrics["precision_90"] > 0.89
    assert metrics["npv_90"] > 0.965
    assert 0.2 < (found["actions"] == "refer").mean() < 0.45
