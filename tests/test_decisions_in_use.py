"""Controllers and probabilities go through the registry, an endpoint and the commands."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest
from loops import URI, endpoint, live
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import MultiOutputClassifier

import mlflow_conformal as mc

pytestmark = pytest.mark.filterwarnings("ignore")


def loans(n, seed, sharpness=3.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n)})
    X["sex"] = rng.choice(["f", "m"], n)
    good, big = (rng.logistic(size=n) < sharpness * X[name] for name in "xz")
    return X.assign(y=np.where(good, "good", "bad"), good=good, big=big)


def fitted(target):
    rows = loans(300, 0)
    return LogisticRegression().fit(rows[["x", "z"]], rows[target])


def label_sets():
    rows = loans(300, 0)
    model = MultiOutputClassifier(LogisticRegression()).fit(rows[["x", "z"]], rows[["good", "big"]])
    return mc.RiskController(model, recall=0.9, mondrian=mc.Groups("sex"))


def controller(**options):
    return mc.RiskController(fitted("y"), 0.9, npv=0.9, positive="good", **options)


CASES = {
    "rates": (lambda: controller(confidence=0.95, mondrian=mc.Groups("sex")), "y", "precision_95"),
    "probabilities": (lambda: mc.VennAbers(fitted("y"), mc.Groups("sex")), "y", "log_loss"),
    "label sets": (label_sets, ["good", "big"], "recall_90"),
}


@pytest.mark.parametrize("case", CASES)
def test_logged_promoted_monitored_and_recalibrated(store, case):
    make, target, key = CASES[case]
    predictor, test = make().calibrate(loans(3000, 1), target), loans(3000, 2)
    report = mc.evaluate(predictor, test, target)
    mc.log_model(predictor, report=report, registered_model_name="price", plots=False)
    promotion = mc.promote("models:/price/1", test, target)
    assert promotion.moved, promotion
    assert promotion.report.metrics[key] == report.metrics[key]
    assert not mc.check(URI, loans(2000, 3), target).alarm
    assert mc.check(URI, loans(2000, 4, sharpness=0.5), target).alarm
    mc.recalibrate(URI, loans(1000, 5), target, window=3500)
    renewed = mc.load_model("models:/price/2")
    assert mc.describe(renewed).settings["calibration_rows"] == "3500"
    assert mc.compare({"old": predictor, "new": renewed}, loans(2000, 6), target, log=False).best


@pytest.mark.parametrize("case", CASES)
def test_recorded_answers_are_judged_without_the_model(store, case, monkeypatch):
    make, target, key = CASES[case]
    predictor, rows = make().calibrate(loans(3000, 1), target), loans(800, 2)
    live(predictor)
    reply = endpoint().predict(rows[["x", "z", "sex"]])
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    result = mc.feedback(URI, rows.assign(answer_id=reply["answer_id"]), target)
    assert result.report.metrics[key] == pytest.approx(
        mc.evaluate(predictor, rows, target).metrics[key]
    )


def test_a_served_controller_takes_a_confidence_and_refers_unseen_groups(tmp_path):
    predictor = controller(mondrian=mc.Groups("sex")).calibrate(loans(3000, 1), "y")
    mc.save_model(predictor, tmp_path / "model", pip_requirements=[])
    served, rows = mlflow.pyfunc.load_model(tmp_path / "model"), loans(500, 2)
    rows.loc[0, "sex"] = "x"
    reply = served.predict(rows, {"confidence": 0.999})
    assert reply["decision"].tolist() == predictor.decide(rows, 0.999).tolist()
    assert reply["decision"].count() < served.predict(rows)["decision"].count()
    assert reply.loc[0, ["decision", "status"]].tolist() == [None, "unseen_category"]


@pytest.fixture
def calibrate(cli):
    loans(4000, 1).drop(columns="good").to_csv("loans.csv", index=False)
    loans(4000, 1).drop(columns="y").to_csv("tags.csv", index=False)

    def run(*flags, data="loans.csv", status=0):
        target = [] if "--target" in flags else ["--target", "y"]
        rest = ["--independent", "--no-plots", "--json", "--register", "m"]
        result = cli("calibrate", data, *target, *flags, *rest, status=status)
        return result.stderr if status else json.loads(result.stdout)

    return run


def test_rates_from_the_command_line(cli, calibrate):
    flags = ["--precision", 0.85, "--npv", 0.85, "--positive", "good", "--confidence", 0.95]
    assert calibrate(*flags, "--mondrian", "column:sex")["metrics"]["precision_95"] > 0.83
    loans(2000, 2).to_csv("new.csv", index=False)
    cli("predict", "models:/m/1", "new.csv", "-o", "answers.parquet")
    answers = pd.read_parquet("answers.parquet")
    assert set(answers["decision"].fillna("")) == {"good", "bad", ""}
    assert answers["referred"].equals(answers["decision"].isna())
    assert answers.loc[answers["decision"] == "good", "probability_good"].mean() > 0.8
    cli("promote", "models:/m/1", "new.csv")
    variants = [f"--variant=accuracy=0.9,mondrian={one}" for one in ("column:sex", "prediction:2")]
    ranked = cli("compare", "loans.csv", "--target", "y", "--independent", *variants).stdout
    assert "referred_or_wrong_rate_90" in ranked


def test_probabilities_and_sets_of_labels_from_the_command_line(cli, calibrate):
    assert calibrate("--venn-abers")["metrics"]["brier_score"] < 0.15
    facts = calibrate("--target", "good", "--target", "big", "--recall", 0.9, data="tags.csv")
    assert facts["metrics"]["recall_90"] == pytest.approx(0.9, abs=0.04)
    loans(2000, 2).to_csv("new.csv", index=False)
    cli("check", "models:/m/2", "new.csv")
    assert "decision,decision_good,decision_big" in cli(
        "predict", "models:/m/2", "new.csv"
    ).stdout.replace('"', "")


def test_crossed_categories_and_class_levels_from_the_command_line(calibrate):
    calibrate("--mondrian", "column:sex+column:big", "--class-confidence", "bad=0.98")
    method = mc.load_model("models:/m/1").method["mondrian"]
    assert method == "Groups(['sex', 'big']) × ByClass({'bad': 0.98})"


def test_a_models_output_is_explained_by_flags(calibrate):
    flags = ["--model", "column:x", "--classes", "bad,good", "--output-kind", "logits"]
    calibrate(*flags, "--venn-abers")
    assert mc.load_model("models:/m/1").predict({"x": [-3.0, 3.0]}).tolist() == ["bad", "good"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--precision", 0.9], "--positive"),
        (["--precision", 0.9, "--venn-abers"], "--precision excludes --venn-abers"),
        (["--venn-abers", "--cv", 3], "--venn-abers excludes --cv"),
        (["--positive", "good"], "--positive goes with"),
        (["--class-confidence", "0.99"], "fraud=0.99"),
        (["--output-kind", "logits"], "go with --model"),
        (["--target", "x", "--task", "regression", "--npv", 0.9], "need classes"),
        (["--target", "y", "--target", "big", "--venn-abers"], "one target"),
    ],
)
def test_flags_that_do_not_go_together(calibrate, flags, message):
    assert message in calibrate(*flags, status=2)
