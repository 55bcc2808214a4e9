"""Fresh environments, outside the checkout. These need a package index: ``make test-install``."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import mlflow
import pytest
from sklearn.ensemble import RandomForestRegressor
from synthetic import curved
from uv import find_uv_bin

import mlflow_conformal as mc
from mlflow_conformal.cli.server import serving

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command, cwd=None, **env):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | env, text=True, capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def environment(folder, *requirements, python=sys.executable):
    """The scripts folder of a new environment."""
    run(find_uv_bin(), "venv", "--seed", "--python", python, folder)
    run(find_uv_bin(), "pip", "install", "--compile-bytecode", "--python", folder, *requirements)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(find_uv_bin(), "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture
def saved(tmp_path):
    """A saved model, a request, and the upper end that it must get."""
    X, y = curved(300, 0)
    predictor = mc.ConformalRegressor(
        RandomForestRegressor(9).fit(*curved(99, 1)), difficulty="knn"
    ).calibrate(X, y)
    mc.save_model(predictor, tmp_path / "model")
    return tmp_path / "model", {"inputs": X[:1].tolist()}, predictor.predict_interval(X[:1])[0, 1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs(tmp_path, wheel, source):
    scripts = environment(tmp_path / "env", wheel if source == "wheel" else f"git+file://{ROOT}")
    assert '"p_above"' in run(scripts / "mlflow-conformal", "demo", cwd=tmp_path)
    assert list((tmp_path / "env").glob("lib/*/site-packages/mlflow_conformal/py.typed"))


@pytest.mark.parametrize("manager", ["uv", "virtualenv"])
def test_a_model_serves_where_this_package_is_absent(tmp_path, saved, monkeypatch, manager):
    if manager == "virtualenv" and not shutil.which("pyenv"):
        pytest.skip("MLflow's virtualenv manager needs pyenv")
    path, request, upper = saved
    scripts = environment(tmp_path / "host", f"mlflow=={mlflow.__version__}", "uv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_ENV_ROOT", str(tmp_path / "envs"))
    monkeypatch.setattr(sys, "executable", str(scripts / "python"))
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(scripts))
    with serving(str(path), "--env-manager", manager, seconds=900) as server:
        assert server.ask(request)[0]["upper"] == upper
    assert list((tmp_path / "envs").glob("*/lib/*/site-packages/numba"))
    assert not list((tmp_path / "envs").glob("*/lib/*/site-packages/mlflow_conformal*"))


def test_the_dockerfiles_install_step(tmp_path, saved):
    path, request, upper = saved
    run(
        sys.executable,
        "-m",
        "mlflow",
        "models",
        "generate-dockerfile",
        "-m",
        path,
        "-d",
        tmp_path / "image",
    )
    dockerfile = (tmp_path / "image" / "Dockerfile").read_text()
    copied = tmp_path / "image" / re.search(r"COPY (\S+) /opt/ml/model", dockerfile)[1]
    step = re.search(r'RUN python -c "(.*_install_pyfunc_deps.*)"', dockerfile)[1]
    scripts = environment(tmp_path / "env", f"mlflow=={mlflow.__version__}")
    (tmp_path / "workdir").mkdir()
    answer = "import mlflow; model = mlflow.pyfunc.load_model('/opt/ml/model')\n"
    answer += f"print(model.predict({request['inputs']})['upper'][0])"
    printed = [
        run(
            scripts / "python",
            "-c",
            code.replace("/opt/ml/model", str(copied)),
            cwd=tmp_path / "workdir",
            PATH=f"{scripts}:{os.environ['PATH']}",
        )
        for code in (step, answer)
    ]
    assert float(printed[1]) == upper


@pytest.mark.skipif(not shutil.which("conda"), reason="needs conda")
def test_mlflow_run_builds_its_conda_environment(store, tmp_path):
    run(
        sys.executable,
        "-m",
        "mlflow",
        "run",
        ROOT,
        "--env-manager",
        "conda",
        CONDA_ENVS_PATH=str(tmp_path / "envs"),
        CONDA_EXE=shutil.which("conda"),  # Otherwise MLflow takes any `activate` on the PATH.
    )
    assert mlflow.search_runs()["metrics.coverage_90"][0] > 0.8


# MLflow 3.0 does not cap SQLAlchemy and Starlette, and fails with their newer releases.
OLDEST = [
    line.split(",")[0].replace(">=", "~=") + ".0"
    for line in PROJECT["dependencies"]
    if line.startswith(("mlflow", "scikit-learn", "pandas"))
]


@pytest.mark.parametrize(
    ("python", "pins"),
    [("3.11", [*OLDEST, "sqlalchemy<2.1", "starlette<1"]), ("3.12", []), ("3.13", [])],
    ids=["oldest", "3.12", "3.13"],
)
def test_the_suite_passes_on(tmp_path, wheel, python, pins):
    scripts = environment(tmp_path / "env", f"{wheel}[test]", *pins, python=python)
    run(scripts / "pytest", "-q", "-n", 2, "-p", "no:cacheprovider", ROOT / "tests", cwd=tmp_path)
