"""A task, a score and a difficulty that the package has never heard of."""

import inspect
import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc


class Stock(mc.Predictor):
    """How much to stock so that demand is met, and which rows are sure to be busy."""

    task = "stock"

    def __init__(self, busy=0.0):
        self.busy = busy

    def calibrate(self, X, y):
        self.errors_ = np.sort(np.asarray(y) - np.asarray(X["forecast"]))
        return super().calibrate(X, y)

    def params(self):
        return [*super().params(), mc.Param("spares", many=True)]

    def fields(self):
        return [mc.Field("stock"), mc.Field("busy", bool), mc.Field("padded", per="spare")]

    def answer(self, inputs, request):
        k = int(np.ceil(request.confidence * (len(self.errors_) + 1)))
        forecast = inputs.column("forecast")
        stock = forecast + self.errors_[k - 1]
        padded = stock[:, None] + np.array(request.params["spares"])
        busy = forecast + self.errors_[-k] > self.busy
        return mc.Answers(request, stock=stock, busy=busy, padded=padded)

    def judge(self, answers, y):
        error = 1 - answers.request.confidence
        claims = (
            mc.Claim("service", y > answers.stock, error),
            mc.Claim("precision", y <= self.busy, error, where=answers.busy),
        )
        return mc.Outcomes(claims, mc.Metric("waste", np.maximum(answers.stock - y, 0)))


def demand(rows, seed, shift=0.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"forecast": 3 * rng.normal(size=rows), "shop": rng.choice(["a", "b"], rows)})
    return X, X["forecast"].to_numpy() + rng.normal(size=rows) + shift


@pytest.fixture
def stock():
    return Stock().calibrate(*demand(2000, 0))


def test_it_is_reported_by_its_own_claims(stock):
    X, y = demand(2000, 1)
    report = mc.evaluate(stock, X, y, [0.9, 0.5], groups="shop")
    stocked = X["forecast"] + stock.errors_[1800]
    busy = X["forecast"] + stock.errors_[-1801] > 0
    assert report.metrics["service_90"] == (y <= stocked).mean()
    assert report.metrics["precision_90"] == (y[busy] > 0).mean()
    assert report.metrics["waste_90"] == pytest.approx(np.maximum(stocked - y, 0).mean())
    assert report.groups["precision_90"][1] == (y[busy & (X["shop"] == "a")] > 0).mean()
    assert "service" in repr(report)
    assert report.plot("groups").get_title() == "Service by group"


def test_the_gate_tests_every_claim(stock):
    passed = mc.gate(stock, *demand(2000, 1), champion=Stock().calibrate(*demand(500, 2, 1)))
    assert passed
    assert [reason.split()[0] for reason in passed.reasons] == ["Service", "Precision", "Its"]
    for shift, claim in ((1, "Service"), (-4, "Precision")):
        failed = mc.gate(stock, *demand(2000, 1, shift))
        assert (failed.outcome, failed.reasons[0].split()[0]) == ("fail", claim)
    with pytest.raises(mc.ConformalError, match="calibration"):
        mc.gate(stock, *demand(2000, 0))


def test_it_is_logged_served_promoted_monitored_and_renewed(stock, cli, tmp_path):
    X, y = demand(2000, 1)
    info = mc.log_model(stock, report=mc.evaluate(stock, X, y), registered_model_name="stock")
    model = mlflow.pyfunc.load_model(info.model_uri)
    assert model.metadata.get_output_schema().input_names() == ["stock", "busy", "padded"]
    assert {"confidence", "spares"} <= {p.name for p in model.metadata.get_params_schema().params}
    assert mc.promote("models:/stock/1", X, y).moved
    assert not mc.check("models:/stock@champion", *demand(1000, 3)).alarm
    assert mc.check("models:/stock@champion", *demand(1000, 4, 1)).alarm
    mc.recalibrate("models:/stock@champion", *demand(1000, 4, 1))
    assert mc.promote("models:/stock/2", *demand(2000, 5, 1)).moved
    assert mc.compare({"old": stock, "new": "models:/stock/2"}, X, y).best == "old"
    X.head(3).to_csv("rows.csv", index=False)
    assert cli("predict", info.model_uri, "rows.csv").stdout.startswith('"stock","busy"\n')
    assert "stock" in cli("inspect", info.model_uri).stdout


def test_a_class_of_a_script_travels_with_the_model(tmp_path):
    script = f"{inspect.getsource(Stock)}\n{inspect.getsource(demand)}\n"
    header = "import numpy as np, pandas as pd, mlflow_conformal as mc\n"
    save = "mc.save_model(Stock().calibrate(*demand(2000, 0)), 'model')"
    subprocess.run([sys.executable, "-c", header + script + save], cwd=tmp_path, check=True)
    request = {"dataframe_records": [{"forecast": 5.0, "shop": "a"}], "params": {"spares": [1.0]}}
    with mc.serving(str(tmp_path / "model")) as server:
        [reply] = server.ask(request)
    expected = 5 + Stock().calibrate(*demand(2000, 0)).errors_[1800]
    assert reply == {"stock": expected, "busy": True, "padded": [expected + 1]}


class Abstaining(mc.Predictor):
    task = "abstention"

    def __init__(self, least=1.0):
        self.least = least

    def params(self):
        return [*super().params(), mc.Param("shout", bool, False)]

    def fields(self):
        return [mc.Field("label", str, nullable=True)]

    def answer(self, inputs, request):
        forecast = inputs.column("forecast")
        labels = np.where(forecast > 0, "UP" if request.params["shout"] else "up", "down")
        return mc.Answers(request, label=np.where(abs(forecast) > self.least, labels, None))

    def judge(self, answers, y):
        answered = pd.notna(answers.label)
        claim = mc.Claim("accuracy", answers.label != y, 0.1, answered)
        return mc.Outcomes((claim,), mc.Metric("abstentions", ~answered))


def test_a_task_with_text_labels(cli):
    def labelled(seed):
        X, y = demand(500, seed)
        return X.assign(y=np.where(y > 0, "up", "down"))

    predictor = Abstaining().calibrate(labelled(0), "y")
    assert predictor.calibration_id != Abstaining(2).calibrate(labelled(0), "y").calibration_id
    report = mc.evaluate(predictor, labelled(1), "y")
    info = mc.log_model(predictor, report=report, registered_model_name="m")
    request = pd.DataFrame({"forecast": [0.0, 5.0], "shop": "a"})
    assert mlflow.pyfunc.load_model(info.model_uri).predict(request)["label"].tolist() == [
        None,
        "up",
    ]
    labelled(2).to_csv("rows.csv", index=False)
    assert "no alarm" in cli("check", "models:/m/1", "rows.csv", "--target", "y").stdout
    assert '"UP"' in cli("predict", "models:/m/1", "rows.csv", "--param", "shout=true").stdout


def test_slips_do_not_pass_the_gate(stock):
    X, y = demand(1000, 1)
    with pytest.raises(mc.ConformalError, match="y is missing"):
        mc.gate(stock, X, np.where(y > 0, np.nan, y))
    with pytest.raises(mc.ConformalError, match="where of 'service' must be booleans"):
        mc.Claim("service", y > 0, 0.1, where=(y > 0).astype(int))
    stock.errors_[-500:] = np.inf
    assert "only by being unbounded" in mc.gate(stock, X, y).reasons[0]


def test_judging_does_not_call_the_model():
    calls = []

    def model(X):
        calls.append(len(X))
        return X["forecast"]

    predictor, (X, y) = mc.ConformalRegressor(model).calibrate(*demand(500, 0)), demand(300, 1)
    answers = predictor.answer(predictor.schema.read(X), mc.Request.of(predictor.params(), {}, 0.9))
    before = len(calls)
    [claim] = predictor.judge(answers, y).claims
    assert len(calls) == before
    lower, upper = predictor.predict_interval(X).T
    assert claim.rate == ((lower <= y) & (y <= upper)).mean()
