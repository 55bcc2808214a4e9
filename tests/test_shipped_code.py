"""Each model runs the code that it was saved with, and the installed release runs them all."""

import gc
import importlib
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
import joblib
import mlflow
import numpy as np
import pandas as pd
import pytest
from synthetic import plain
from test_released import source  # noqa: F401
from uv import find_uv_bin

import mlflow_conformal as mc

ROOT = Path(__file__).parents[1]
ROW = pd.DataFrame({"h": [1.0]})
SOURCES = {
    "pricing.py": """
import rates.base
from sklearn.base import BaseEstimator

def early(X):
    return X["h"] * rates.base.RATE

def late(X):
    from rates import late
    return X["h"] * late.rate()

def by_name(X):
    import importlib
    return X["h"] * importlib.import_module("rates.late").rate()

class Pricer(BaseEstimator):
    fitted_ = True
    def fit(self, X, y):
        return self
    def predict(self, X):
        return late(X)
""",
    "rates/__init__.py": "",
    "rates/base.py": "RATE = {rate}",
    "rates/late.py": "def rate():\n    from .base import RATE\n    return RATE",
    "script.py": """
import mlflow

class Script(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        import pricing
        return pricing.late(model_input)

mlflow.models.set_model(Script())
""",
}


def rows(seed, size=300):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"h": rng.uniform(0, 10, size)})
    return X, 2 * X["h"] + rng.normal(size=size)


@contextmanager
def project(folder, rate):
    """The user's own ``pricing``, imported, and its ``code_paths``."""
    (folder / "rates").mkdir(parents=True)
    for name, text in SOURCES.items():
        (folder / name).write_text(text.replace("{rate}", str(rate)))
    sys.path.insert(0, str(folder))
    try:
        yield importlib.import_module("pricing"), [f"{folder}/pricing.py", f"{folder}/rates"]
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.startswith(("pricing", "rates"))]:
            del sys.modules[name]


def importing_inside(X):
    import pricing

    return pricing.late(X)


def through_a_package():
    import rates.late

    return lambda X: X["h"] * rates.late.rate()


def nested(flavor, folder, paths, **model):
    flavor.save_model(path=folder, code_paths=paths, pip_requirements=[], **model)
    return str(folder)


class Wrapper(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return importing_inside(model_input)


MODELS = {
    "function": lambda pricing, *_: pricing.early,
    "late import": lambda pricing, *_: pricing.late,
    "import_module": lambda pricing, *_: pricing.by_name,
    "estimator": lambda pricing, *_: pricing.Pricer(),
    "by value": lambda *_: importing_inside,
    "submodule": lambda *_: through_a_package(),
    "nested estimator": lambda pricing, folder, paths: nested(
        mlflow.sklearn, folder, paths, sk_model=pricing.Pricer(), serialization_format="cloudpickle"
    ),
    "nested pyfunc": lambda _, folder, paths: nested(
        mlflow.pyfunc, folder, paths, python_model=Wrapper()
    ),
    "nested script": lambda _, folder, paths: nested(
        mlflow.pyfunc, folder, paths, python_model=str(Path(paths[0]).with_name("script.py"))
    ),
}


def save(folder, rate, kind="late import", write=mc.save_model, **options):
    path = sys.path[:]
    with project(folder / "project", rate) as (pricing, paths):
        model = MODELS[kind](pricing, folder / "inner", paths)
        predictor = mc.ConformalRegressor(model).calibrate(*rows(0))
        options["code_paths"] = None if kind.startswith("nested") else paths
        write(predictor, *([] if write is mc.log_model else [folder / "model"]), **options)
    sys.path[:] = path  # MLflow's own flavours leave their code there.
    shutil.rmtree(folder / "project")
    return folder / "model"


def python(script, *path, cwd="/"):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    return subprocess.check_output([sys.executable, "-c", script], cwd=cwd, env=env, text=True)


@pytest.mark.parametrize("kind", MODELS)
def test_each_version_runs_its_own_code_and_is_saved_again_with_it(kind, tmp_path):
    folders = [save(tmp_path / str(n), rate, kind) for n, rate in enumerate([2, 3, 3])]
    with project(tmp_path / "mine", 7) as (mine, _):
        direct = [mc.load_model(folder) for folder in folders]
        served = [mlflow.pyfunc.load_model(folder) for folder in folders]
        assert [one.predict(ROW)[0] for one in direct] == [2, 3, 3]
        assert [one.predict(ROW)["prediction"][0] for one in served] == [2, 3, 3]
        mc.save_model(direct[0].recalibrated(*rows(1)), tmp_path / "again")
        assert mc.load_model(tmp_path / "again").predict(ROW)[0] == 2
        assert not [entry for entry in sys.path if entry.startswith(str(tmp_path / "0"))]
        assert sys.modules["pricing"] is mine
        assert mine.late(ROW)[0] == 7
    assert not list(folders[0].rglob("__pycache__"))


@pytest.mark.parametrize("kind", ["late import", "nested script"])
def test_threads_do_not_mix_versions(kind, tmp_path):
    models = [mc.load_model(save(tmp_path / str(rate), rate, kind)) for rate in (2, 3)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda one: one.predict(ROW)[0], models * 60)) == [2, 3] * 60


def test_promote_and_recalibrate_use_each_versions_code(store, tmp_path):
    for rate in (2, 3):
        save(tmp_path / str(rate), rate, write=mc.log_model, registered_model_name="m")
    assert mc.promote("models:/m/1", *rows(1, 2000), tolerance=0.06).moved
    assert not mc.promote("models:/m/2", *rows(2, 2000), tolerance=0.06).moved
    assert mc.load_model(mc.recalibrate("models:/m/2", *rows(3)).model_uri).predict(ROW)[0] == 3


def test_two_modules_of_one_name_are_refused_by_name(tmp_path):
    first = mc.load_model(save(tmp_path / "2", 2))
    assert importlib.import_module("rates.base").RATE == 2  # As after any load by MLflow.
    assert pickle.loads(cloudpickle.dumps(first)).predict(ROW)[0] == 2
    second = mc.load_model(save(tmp_path / "3", 3))
    with pytest.raises(ImportError, match="2 loaded models ship a module 'rates'"):
        importlib.import_module("rates")
    both = mc.ConformalRegressor(first.model, difficulty=second.model).calibrate(*rows(1))
    with pytest.raises(mc.ConformalError, match="two different modules named 'rates'"):
        mc.save_model(both, tmp_path / "both")


def test_a_lone_models_code_is_last_on_the_path_for_workers(tmp_path):
    gc.collect()
    model = mlflow.pyfunc.load_model(folder := save(tmp_path, 2))
    assert sys.path.index(str(folder / "code")) == len(sys.path) - 1
    del model
    gc.collect()
    assert str(folder / "code") not in sys.path


def test_a_pickle_holds_the_underlying_mlflow_model(tmp_path):
    with project(tmp_path / "project", 2) as (pricing, paths):
        uri = MODELS["nested script"](pricing, tmp_path / "inner", paths)
    first, second = (mc.ConformalRegressor(uri).calibrate(*rows(0)) for _ in range(2))
    assert (
        len({pickle.dumps(one.calibration_.members.first.model.folder) for one in (first, second)})
        == 1
    )
    joblib.dump(first, tmp_path / "predictor.joblib")
    del first, second
    gc.collect()
    for name in ("project", "inner"):
        shutil.rmtree(tmp_path / name)
    (tmp_path / "temp").mkdir()
    script = """
import joblib, tempfile, mlflow_conformal as mc
tempfile.tempdir = "temp"
mc.save_model(joblib.load("predictor.joblib"), "model")
print(mc.load_model("model").predict({"h": [1.0]})[0])"""
    assert float(python(script, ROOT, cwd=tmp_path)) == 2
    assert not list((tmp_path / "temp").iterdir())


def test_the_installed_release_runs_a_model_of_format_1(source, tmp_path):  # noqa: F811
    for rate in (2, 3):
        with project(tmp_path / str(rate), rate):
            pass
    write = """
import sys, pandas, mlflow_conformal as mc
for rate in "23":
    sys.path.insert(0, rate)
    import pricing
    predictor = mc.ConformalRegressor(pricing.late)
    predictor.calibrate(pandas.DataFrame({"h": range(40)}), range(40))
    mc.save_model(predictor, "old" + rate, 0.8, code_paths=[rate + "/pricing.py", rate + "/rates"])
    for name in [name for name in sys.modules if name.startswith(("pricing", "rates"))]:
        del sys.modules[name]"""
    python(write, source, cwd=tmp_path)
    read = f"""
import site; site.addsitedir({str(ROOT / "mlflow_conformal/flavor/startup")!r})
import mlflow, pandas
models = [mlflow.pyfunc.load_model(name) for name in ("old2", "old3")]
import mlflow_conformal as mc
mc.save_model(models[0].get_raw_model(), "new")
for model in [*models, mlflow.pyfunc.load_model("new")]:
    print(*model.predict(pandas.DataFrame({{"h": [1]}})).loc[0, ["prediction", "confidence"]])"""
    assert python(read, ROOT, cwd=tmp_path).split() == ["2.0", "0.8", "3.0", "0.8", "2.0", "0.8"]
    assert (tmp_path / "new/code/mlflow_conformal/storage/migrations.py").exists()


def test_the_bundled_copy_serves_where_none_is_installed(tmp_path):
    mc.save_model(plain(), tmp_path / "model")
    script = f"""
import os, site, sys; site.addsitedir({str(ROOT / "mlflow_conformal/flavor/startup")!r})
import mlflow, pandas
sys.path[:] = [one for one in sys.path if not os.path.isdir(one + "/mlflow_conformal")]
print(mlflow.pyfunc.load_model("model").predict(pandas.DataFrame({{"h": [0.5]}}))["status"][0])
print(sys.modules["mlflow_conformal"].__file__)"""
    if Path(mc.__file__).parents[1] != ROOT:
        pytest.skip("the package cannot be hidden where it lies among the libraries")
    status, file = python(script, cwd=tmp_path).splitlines()
    assert status == "ok"
    assert "model/code/mlflow_conformal" in file


@pytest.mark.install
@pytest.mark.parametrize("how", [[], ["--editable"]], ids=["wheel", "editable"])
def test_an_install_brings_the_hook(how, tmp_path):
    mc.save_model(plain(), tmp_path / "model")
    env = tmp_path / "env"
    subprocess.run([find_uv_bin(), "venv", "--python", sys.executable, env], check=True)
    install = [find_uv_bin(), "pip", "install", "--python", env, "--no-deps", *how, ROOT]
    subprocess.run(install, check=True)
    script = "import sys, importlib.util; sys.path.insert(0, 'model/code')\n"
    script += "print(importlib.util.find_spec('mlflow_conformal').origin)"
    found = subprocess.check_output([env / "bin/python", "-Ic", script], cwd=tmp_path, text=True)
    assert Path(found).is_relative_to(ROOT if how else env)
