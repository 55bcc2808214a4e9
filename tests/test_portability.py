"""What a saved model takes along to another machine, and what loading leaves behind."""

import gc
import json
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from synthetic import curved, forecasts, gaussian, houses, plain

import mlflow_conformal as mc
from mlflow_conformal.cli.baseline import baseline
from mlflow_conformal.cli.server import running
from mlflow_conformal.core.checks import as_level
from mlflow_conformal.flavor.connection import require_server
from mlflow_conformal.tasks.regression.task import REGRESSION

ROOT = Path(__file__).parents[1]
ROW = pd.DataFrame({"h": [0.5]})


class Shifted(mc.ConformalRegressor):
    def predict(self, X):
        return super().predict(X) + self.shift


class Doubled(mc.KNNDifficulty, kind="a kind of the user's"):
    def describe(self):
        return f"doubled {mc.Guarantee.__name__}"


def linear(folder):
    model = LinearRegression().fit(*curved(50, 0))
    mlflow.sklearn.save_model(model, folder, pip_requirements=[])
    return folder


def over(uri):
    return mc.ConformalRegressor(uri).calibrate(*curved(50, 1))


def test_no_path_and_no_module_of_ours_is_saved(tmp_path, monkeypatch):
    (tmp_path / "my_module.py").write_text("def one(X):\n    return X[:, 0] * 0 + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    import my_module

    X, y = curved(200, 2)
    other = over(linear(tmp_path / "inner"))
    subclass = Shifted(tmp_path / "inner", difficulty=Doubled()).calibrate(X, y, curved(99, 3))
    subclass.shift = 5
    table, prices = houses(200, 0)
    table = table.drop(columns="floors")
    forest = baseline(table, pd.Series(prices), REGRESSION, 0).fit(table, prices)
    predictors = {
        "local": (other, X),
        "subclass": (subclass, X),
        "closure": (over(lambda X: other.predict(X) * my_module.one(X)), X),
        "method": (over(other.predict), X),
        "baseline": (mc.ConformalRegressor(forest).calibrate(*houses(99, 1)), table),
    }
    for name, (predictor, _) in predictors.items():
        mc.save_model(predictor, tmp_path / name)
        for file in filter(Path.is_file, (tmp_path / name).glob("[cd]*/**/*")):
            banned = [tmp_path, ROOT, tempfile.gettempdir() + "/"]
            banned += ["mlflow_conformal."] if "data" in file.parts[len(tmp_path.parts) :] else []
            assert not [word for word in banned if str(word).encode() in file.read_bytes()], file
    shutil.rmtree(tmp_path / "inner")
    for name, (predictor, rows) in predictors.items():
        loaded = mc.load_model(tmp_path / name)
        assert np.allclose(loaded.predict(rows), predictor.predict(rows)), name
        assert np.allclose(loaded.predict_interval(rows), predictor.predict_interval(rows)), name
    assert len(mc.load_model(tmp_path / "local").calibrate(X, y).calibration_.scores) == 200
    script = f"""import mlflow_conformal as mc
print(*mc.load_model("subclass").predict({X[:1].tolist()}))"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert float(printed) == subclass.predict(X[:1])[0]


def test_code_that_holds_our_internals_is_refused(tmp_path):
    predictor = plain(mondrian=lambda X: X["h"] > float(as_level(0.5)))
    with pytest.raises(mc.ConformalError, match="holds as_level, which is internal"):
        mc.save_model(predictor, tmp_path / "model")


@pytest.mark.xfail(version("mlflow").startswith("3.0."), reason="It merges lines across markers")
def test_a_nested_models_requirements_are_kept_and_all_is_readable(tmp_path):
    inner = linear(tmp_path / "inner")
    for name, text in {
        "requirements.txt": "--extra-index-url https://example.invalid/simple  # ours\n"
        "six==0.1; python_version < '3'\nsix>=1; python_version >= '3'\n"
        "-r more/base.txt\n-c constraints.txt\nwheels/own-1.0-py3-none-any.whl\n-f wheels",
        "more/base.txt": "absent[fast]==2 \\\n  --hash=sha256:00",
        "constraints.txt": "other<3\nnumpy<1",
        "wheels/own-1.0-py3-none-any.whl": "",
    }.items():
        (inner / name).parent.mkdir(exist_ok=True)
        (inner / name).write_text(text)
        (inner / name).chmod(0o600)
    inner.chmod(0o700)
    mc.save_model(over(inner), model := tmp_path / "model")
    lines = (model / "requirements.txt").read_text().splitlines()
    wheels = "./data/conformal/models/0/wheels"
    assert lines[-7:] == [
        "--extra-index-url https://example.invalid/simple",
        'six==0.1; python_version < "3"',
        f'six=={version("six")}; python_version >= "3"',
        "absent[fast]==2",
        f"{wheels}/own-1.0-py3-none-any.whl",
        f"-f {wheels}",
        "-c constraints.txt",
    ]
    assert (model / lines[-3]).exists()
    assert (model / "constraints.txt").read_text() == "other<3"
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    for path in [model, *model.rglob("*")]:
        usual = tmp_path / ("folder" if path.is_dir() else "file")
        assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE(usual.stat().st_mode), path


def test_a_load_from_a_server_leaves_no_copy(store, tmp_path, monkeypatch):
    options = ["--backend-store-uri", mlflow.get_tracking_uri(), "--workers", "1"]
    with running("server", *options, "--artifacts-destination", str(tmp_path / "kept")) as server:
        mlflow.set_tracking_uri(server.url)
        mlflow.set_experiment("remote")
        uri = mc.log_model(over(linear(tmp_path / "inner"))).model_uri
        (temp := tmp_path / "temp").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(temp))
        renewed = mc.load_model(uri).recalibrated(*curved(50, 2))
        gc.collect()
        mc.save_model(renewed, tmp_path / "again")
        del renewed
        mc.load_model(tmp_path / "again")
        mc.load_model(uri, str(tmp_path / "mine"))
        gc.collect()
        assert not list(temp.iterdir())
        assert list(tmp_path.glob("again/MLmodel")) and list(tmp_path.glob("mine/**/MLmodel"))
        next((tmp_path / "kept").rglob("arrays.npz")).write_text("cut")
        with pytest.raises(mc.ConformalError, match="damaged") as damaged:
            mc.load_model(uri)
        with pytest.raises(mc.ConformalError, match="Loading the model") as missing:
            over("models:/absent/1")
        assert not list(temp.iterdir()), (damaged, missing)


@pytest.mark.parametrize("name", ["a#b", "a%20b", "a b?"])
def test_a_local_path_is_no_uri(name, tmp_path):
    (folder := tmp_path / name).mkdir()
    predictor = over(linear(tmp_path / "inner").rename(folder / name))
    mc.save_model(predictor, model := folder / f"{name}2")
    for uri in (model, str(model), model.as_uri()):
        assert mc.load_model(uri).calibration_id == predictor.calibration_id
    assert mc.load_model(model, str(folder / "copy")).calibration_id == predictor.calibration_id


def test_model_config_sets_the_default_level(store, tmp_path, monkeypatch):
    mc.save_model(plain(), tmp_path / "model", 0.95)
    assert mlflow.pyfunc.load_model("model").predict(ROW)["confidence"][0] == 0.95
    model = mlflow.pyfunc.load_model("model", model_config={"confidence": 0.8})
    assert model.predict(ROW)["confidence"][0] == 0.8
    assert model.predict(ROW, {"confidence": 0.95})["confidence"][0] == 0.95
    X, y = gaussian(200, 1)
    result = mlflow.models.evaluate(model, X.assign(y=y), targets="y", model_type="conformal")
    assert "coverage_80" in result.metrics
    for config, message in [({"alpha": 0.2}, "no key 'alpha'"), ({"confidence": 80}, "80")]:
        with pytest.raises(mc.ConformalError, match=message):
            mlflow.pyfunc.load_model("model", model_config=config)
    monkeypatch.setenv("SERVING_MODEL_CONFIG", json.dumps({"confidence": 0.7}))
    with mc.serving("model") as server:
        assert server.ask({"dataframe_records": [{"h": 0.5}]})[0]["confidence"] == 0.7


def test_a_loaded_predictor_keeps_its_level(tmp_path):
    predictor = mc.ConformalRegressor(mc.Column("h")).calibrate(*forecasts(99, 0))
    mc.save_model(predictor, tmp_path / "first", 0.8)
    mc.save_model(mc.load_model(tmp_path / "first").recalibrated(*forecasts(99, 1)), tmp_path / "m")
    assert mlflow.pyfunc.load_model(tmp_path / "m").predict(ROW)["confidence"][0] == 0.8


def test_a_slow_server_is_not_called_unreachable(store):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        mlflow.set_tracking_uri(f"http://127.0.0.1:{silent.getsockname()[1]}")
        require_server()
