"""The commands, and the MLproject that wraps them."""

import io
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from synthetic import curved, forecasts, house_model, houses, probabilities

import mlflow_conformal as mc
from mlflow_conformal.cli import project

ROOT = Path(__file__).parents[1]
FORECAST = ["--target", "y", "--model", "column:h"]


def write(name, rows):
    rows[0].assign(y=rows[1]).to_csv(name, index=False)
    return name


def labelled_classes(n, seed):
    P, y = probabilities(n, seed, classes=3)
    return pd.DataFrame(P, columns=["a", "b", "c"]), np.array(["None", "=1+1", "007"])[y]


def test_calibrate_predict_and_inspect_a_mixed_table(cli):
    X, y = houses(1200, 0)
    X.insert(0, "id", [f"{i:05d}x" for i in range(1200)])
    flags = [
        "--difficulty",
        "knn",
        "--mondrian",
        "column:zone",
        "--groups",
        "garden",
        "--confidence",
        0.8,
        "--confidence",
        0.95,
    ]
    facts = json.loads(
        cli(
            "calibrate",
            write("houses.csv", (X, y)),
            "--target",
            "y",
            "--register",
            "m",
            "--json",
            *flags,
        ).stdout
    )
    assert facts["model_uri"] == "models:/m/1"
    assert facts["metrics"]["coverage_95"] == pytest.approx(0.95, abs=0.05)
    X, _ = houses(50, 1)
    X.assign(id=[f"{i:03d}" for i in range(50)]).to_csv("new.csv", index=False)
    printed = cli(
        "predict",
        "models:/m/1",
        "new.csv",
        "--keep",
        "id",
        "--keep",
        "code",
        "--quantile",
        0.1,
        "--threshold",
        200,
    )
    answers = pd.read_csv(io.StringIO(printed.stdout), dtype={"id": str, "code": str})
    assert list(answers)[:8] == [
        "id",
        "code",
        "prediction",
        "lower",
        "upper",
        "quantile_0.1",
        "p_below_200",
        "p_above_200",
    ]
    assert answers["id"].tolist() == [f"{i:03d}" for i in range(50)]
    assert answers[["lower", "upper"]].to_numpy() == pytest.approx(
        mc.load_model("models:/m/1").predict_interval(X, 0.8)
    )
    assert "the features of 600 training rows" in cli("inspect", "models:/m/1").stdout
    assert len(json.loads(cli("inspect", "models:/m/1", "--json").stdout)["categories"]) == 3


def test_text_labels_stay_text_and_never_become_formulas(cli):
    cli(
        "calibrate",
        write("t.csv", labelled_classes(600, 0)),
        "--target",
        "y",
        "--mondrian",
        "class",
        "--register",
        "m",
        "--no-plots",
    )
    write("new.csv", labelled_classes(900, 1))
    for name in ("out.csv", "out.tsv.gz", "out.parquet", "out.jsonl"):
        cli("predict", "models:/m/1", "new.csv", "--keep", "y", "--output", name)
    text, exact = (
        pd.read_csv("out.csv", dtype=str, keep_default_na=False),
        pd.read_parquet("out.parquet"),
    )
    assert set(exact["prediction"]) == {"None", "=1+1", "007"}
    assert set(text["prediction"]) == set(text["y"]) == {"None", "'=1+1", "007"}
    assert not text.stack().str.match("[=+@]").any()
    assert pd.read_csv("out.tsv.gz", sep="\t", dtype=str, keep_default_na=False).equals(text)
    assert pd.read_json("out.jsonl", lines=True)["in_set_007"].equals(exact["in_set_007"])
    assert exact["prediction_set"].str.contains("007").equals(exact["in_set_007"])
    assert "pass" in cli("promote", "models:/m/1", "new.csv").stdout


def test_a_registered_pipeline_is_calibrated_with_its_own_types(cli):
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    X, y = houses(900, 0)
    X = X[["area", "code"]].replace({"A1": "None", "12": " 12"})
    model = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["code"]), remainder="passthrough"),
        RandomForestRegressor(20),
    )
    signature = mlflow.models.infer_signature(X)
    mlflow.sklearn.log_model(
        model.fit(X[:300], y[:300]),
        name="m",
        signature=signature,
        serialization_format="cloudpickle",
        pip_requirements=[],
        registered_model_name="base",
    )
    files = [
        write("cal.csv", (X[300:600].rename(columns=str.upper), y[300:600])),
        "--test",
        write("test.csv", (X[600:], y[600:])),
        "--train",
        write("train.csv", (X[:300], y[:300])),
    ]
    facts = json.loads(
        cli(
            "calibrate",
            *files,
            "--target",
            "y",
            "--model",
            "models:/base/1",
            "--difficulty",
            "model",
            "--json",
            "--no-plots",
        ).stdout
    )
    local = mc.ConformalRegressor(model, difficulty="model").calibrate(
        X[300:600], y[300:600], (X[:300], y[:300])
    )
    loaded = mc.load_model(facts["model_uri"])
    assert np.array_equal(loaded.predict_interval(X), local.predict_interval(X))


@pytest.mark.parametrize(
    ("flags", "guarantee"),
    [
        (["--cv", 3, "--mondrian", "column:region"], "1-2eps"),
        (["--cv", "oob", "--mondrian", "difficulty:3"], "approximate"),
        (["--cv", "enbpi:5", "--model", "linear"], "approximate"),
        (["--cv", "bootstrap:5", "--model", "linear"], "1-2eps"),
        (["--nonconformity", "cqr_leaves", "--weights", "sigma"], "finite-sample"),
        (["--model", "column:h", "--quantile-models", "column:h", "column:sigma"], "finite-sample"),
        (["--shift", "t.csv"], "approximate"),
        (["--auto", "--model", "column:h"], "finite-sample"),
    ],
)
def test_every_method_is_reachable(cli, flags, guarantee):
    from sklearn.linear_model import LinearRegression

    X, y = forecasts(800, 0)
    if "linear" in flags:
        mlflow.sklearn.save_model(
            LinearRegression().fit(X[["h"]], y), "linear", pip_requirements=[]
        )
    facts = json.loads(
        cli(
            "calibrate", write("t.csv", (X, y)), "--target", "y", "--json", "--no-plots", *flags
        ).stdout
    )
    assert facts["guarantee"] == guarantee
    assert facts["metrics"]["coverage_90"] == pytest.approx(0.9, abs=0.08)
    assert (
        len(cli("predict", facts["model_uri"], "t.csv", "--quantile", 0.5).stdout.splitlines())
        == 801
    )
    logged = [entry.path for entry in mlflow.MlflowClient().list_artifacts(facts["run_id"])]
    assert ("auto" in logged) == ("--auto" in flags)


def test_the_life_of_a_model_and_its_exit_statuses(cli):
    write("old.csv", forecasts(3000, 0))
    Path("variants.yaml").write_text(
        "plain:\nby region: {mondrian: 'column:region', difficulty: 'column:sigma'}\n"
    )
    compared = cli(
        "compare",
        "old.csv",
        *FORECAST,
        "--variants",
        "variants.yaml",
        "--variant",
        "nonconformity=signed",
        "--register",
        "m",
        "--json",
    )
    assert json.loads(compared.stdout)["best"] == "by region"
    cli("promote", "models:/m/1", "old.csv", status=2)
    cli("promote", "models:/m/1", write("few.csv", forecasts(15, 1)), status=3)
    assert (
        "dry run"
        in cli("promote", "models:/m/1", write("test.csv", forecasts(4000, 2)), "--dry-run").stdout
    )
    assert json.loads(
        cli("promote", "models:/m/1", "test.csv", "--groups", "region", "--json").stdout
    )["moved"]
    cli("check", "models:/m@champion", "test.csv")
    assert (
        "ALARM"
        in cli(
            "check", "models:/m@champion", write("new.csv", forecasts(1500, 3, noise=2)), status=1
        ).stdout
    )
    cli("promote", "models:/m/1", "new.csv", "--alias", "other", status=1)
    assert "models:/m/2" in cli("recalibrate", "models:/m@champion", "new.csv").stdout
    write("later.csv", forecasts(1500, 4, noise=2))
    assert (
        "Best: models:/m/2"
        in cli(
            "compare",
            "later.csv",
            "--target",
            "y",
            "--variant",
            "models:/m/1",
            "--variant",
            "models:/m/2",
        ).stdout
    )
    cli("promote", "models:/m/2", "later.csv")
    assert "raised an alarm" in cli("rollback", "m", status=2).stderr
    cli("rollback", "m", "--force")
    assert "rollback" in cli("inspect", "models:/m@champion").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "regoin"], "Did you mean 'region'?"),
        (["--target", "y", "--confidence", 90], "pass 0.9"),
        (["--target", "y", "--mondrian", "bins"], "--mondrian takes"),
        (["--target", "y", "--mondrian", "column:h"], "identifier"),
        (["--target", "y", "--task", "classification"], "identifier"),
        (["--target", "y", "--model", "models:/none/1"], "models:/none/1"),
        (["--target", "y", "--train", "t.csv"], "also used for training"),
        (["--target", "y", "--test", "t.csv"], "were also used for"),
        (["--target", "y", "--groups", "y"], "identifier"),
        (["--target", "y", "--drop", "y"], "--drop"),
        (["--target", "region", "--task", "regression"], "holds numbers"),
        (["--target", "y", "--cv", 3, "--mondrian", "prediction:2"], "unsound"),
    ],
)
def test_bad_input_exits_with_2_and_registers_nothing(cli, store, flags, message):
    result = cli(
        "calibrate", write("t.csv", forecasts(200, 0)), "--register", "m", *flags, status=2
    )
    assert message in result.stderr
    assert not result.stdout
    assert not store.search_registered_models()


def test_predict_streams_and_never_leaves_half_a_file(cli, monkeypatch):
    monkeypatch.setattr("mlflow_conformal.files.text._BLOCK_BYTES", 32_000)
    X, y = houses(300, 1)
    predictor = mc.ConformalRegressor(house_model(*houses(100, 0))).calibrate(X, y)
    mc.save_model(predictor, "model")
    cli("predict", "model", write("t.csv", (X, y)), "--output", "out.parquet", "--keep", "street")
    before = pd.read_parquet("out.parquet")
    assert before["prediction"].to_numpy() == pytest.approx(predictor.predict(X))
    X["area"] = [*X["area"][:-1], "big"]
    assert (
        "first in line 301: 'big'"
        in cli("predict", "model", write("t.csv", (X, y)), "-o", "out.parquet", status=2).stderr
    )
    assert pd.read_parquet("out.parquet").equals(before)
    assert not list(Path().glob(".writing*"))
    cli("predict", "model", "t.csv", "-o", "t.csv", status=2)
    assert cli("predict", "model", write("t.csv", (X[:0], y[:0]))).stdout.count("\n") == 1


def test_every_format_gives_one_answer_and_keeps_identifiers(cli):
    X, y = houses(400, 0)
    X = X[["area", "street"]].fillna("None").assign(limit=y)
    flags = ["--target", "y", "--threshold-column", "limit", "--register", "m", "--no-plots"]
    cli("calibrate", write("t.csv", (X, y)), *flags)
    assert mc.load_model("models:/m/1").schema.names == ["area", "street"]
    X.to_parquet("t.parquet")
    X.to_json("t.jsonl", orient="records", lines=True, double_precision=15)
    answers = [
        pd.read_csv(io.StringIO(cli("predict", "models:/m/1", f"t.{end}").stdout))
        for end in ("csv", "parquet", "jsonl")
    ]
    answers.append(mlflow.pyfunc.load_model("models:/m/1").predict(X))
    assert all(one["upper"].to_numpy() == pytest.approx(answers[0]["upper"]) for one in answers)
    ids = [9007199254740993, None, "a", [1]]
    Path("ids.jsonl").write_text(
        "".join(json.dumps(X.iloc[0].to_dict() | {"id": one}) + "\n" for one in ids)
    )
    cli(
        "predict",
        "models:/m/1",
        "ids.jsonl",
        "--keep",
        "id",
        "--keep",
        "STREET",
        "-o",
        "out.parquet",
    )
    assert pd.read_parquet("out.parquet")["id"].fillna("").tolist() == [
        "9007199254740993",
        "",
        "a",
        "[1]",
    ]


def test_a_boosted_model_gets_its_categories(cli):
    import lightgbm

    X, y = houses(900, 0)
    X = X[["area", "street"]].astype({"street": "category"})
    model = lightgbm.LGBMRegressor(n_estimators=20, n_jobs=1, verbose=-1).fit(X[:300], y[:300])
    mlflow.lightgbm.save_model(model, "boosted", pip_requirements=[])
    cli(
        "calibrate",
        write("t.csv", (X[300:], y[300:])),
        "--target",
        "y",
        "--model",
        "boosted",
        "--register",
        "m",
        "--no-plots",
    )
    answers = pd.read_csv(io.StringIO(cli("predict", "models:/m/1", "t.csv").stdout))
    assert answers["prediction"].to_numpy() == pytest.approx(model.predict(X[300:]))


@pytest.mark.slow
def test_the_demo(cli, store):
    printed = cli("demo").stdout
    assert all(
        word in printed for word in ['"prediction_set"', '"p_above"', "ui --backend-store-uri"]
    )
    assert len(store.search_registered_models()) == 3


@pytest.mark.parametrize("own_table", [False, True])
@pytest.mark.slow
def test_mlflow_run(store, own_table):
    parameters = [
        f"data={write('my table.csv', forecasts(300, 0))}",
        "target=y",
        "register=m",
        "mondrian=column:region",
        "min-size=9",
    ]
    command = [
        "mlflow",
        "run",
        str(ROOT),
        "--env-manager",
        "local",
        *(f"-P{p}" for p in parameters if own_table),
    ]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run([sys.executable, "-m", *command], check=True, env=os.environ | {"PATH": path})
    [run] = mlflow.search_runs(output_format="list")
    assert run.data.metrics["coverage_90"] == pytest.approx(0.9, abs=0.1)
    assert len(store.search_registered_models()) == own_table


def test_every_entry_point_is_a_valid_command_line(tmp_path):
    from mlflow_conformal.cli.main import main

    (tmp_path / "t.csv").touch()
    for entry in yaml.safe_load((ROOT / "MLproject").read_text())["entry_points"].values():
        values = {
            name: spec["default"] if isinstance(spec, dict) else "x"
            for name, spec in entry["parameters"].items()
        }
        values |= dict.fromkeys(["data", "labels"], tmp_path / "t.csv") | {"target": "y"}
        values |= dict.fromkeys(["force", "dry_run", "renew"], "true")
        name, *words = entry["command"].format(**values).split()[3:]
        parsed = main.commands[name].make_context(name, project.arguments(words)).params
        assert entry["parameters"].keys() <= parsed.keys()


@pytest.mark.parametrize(
    ("estimator", "votes"),
    [
        (GradientBoostingRegressor(n_estimators=10), False),
        (make_pipeline(StandardScaler(), RandomForestRegressor(10)), True),
    ],
)
def test_compare_tries_the_variance_only_of_models_with_votes(cli, estimator, votes):
    X, y = curved(800, 0)
    X = pd.DataFrame(X).add_prefix("x")
    mlflow.sklearn.save_model(
        estimator.fit(X[:200], y[:200]),
        "given",
        serialization_format="cloudpickle",
        pip_requirements=[],
    )
    X.assign(y=y)[200:].to_csv("rows.csv", index=False)
    result = cli("compare", "rows.csv", "--target", "y", "--model", "./given", "--json")
    names = [line["name"] for line in json.loads(result.stdout)["table"]]
    assert ("difficulty=variance" in names) == votes


def test_two_first_runs_share_a_new_store(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
    pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["h", "y"]).to_csv(
        tmp_path / "rows.csv", index=False
    )
    command = "-m mlflow_conformal calibrate rows.csv --target y --model column:h --no-plots"
    runs = [subprocess.Popen([sys.executable, *command.split()], cwd=tmp_path) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert {path.name for path in tmp_path.iterdir()} == {"rows.csv", "mlflow.db", "mlruns"}
