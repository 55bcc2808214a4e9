import os
import shutil
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
os.environ["MPLBACKEND"] = "Agg"
# Test processes share the cores, and OpenMP's idle threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import settings

from mlflow_conformal.cli.main import main

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("CONFORMAL_DATA", ROOT.parent / "shared" / "data"))


@pytest.fixture(autouse=True)
def seeded():
    """Estimators without a seed of their own draw from NumPy's global generator."""
    np.random.seed(0)  # noqa: NPY002


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_CONFORMAL_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def data_path():
    """The path of a real table; the test is skipped without it."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"{name} is not in {DATA}; set CONFORMAL_DATA")
        return DATA / name

    return find


@pytest.fixture(scope="session")
def real_table(data_path):
    """A real table, shuffled, as features and target."""

    def read(name, target):
        table = pd.read_csv(data_path(name)).sample(frac=1, random_state=0)
        return table.drop(columns=target), table[target].to_numpy()

    return read


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Migrating a new database takes seconds, so tests copy this one."""
    folder = tmp_path_factory.mktemp("empty")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
    return folder / "mlflow.db"


@pytest.fixture
def store_uri(tmp_path, empty_database):
    """A new SQLite store; or the emptied database that ``CONFORMAL_STORE`` names."""
    uri = os.environ.get("CONFORMAL_STORE")
    if uri is None:
        return f"sqlite:///{shutil.copy(empty_database, tmp_path)}"
    client = mlflow.MlflowClient(uri)
    for model in client.search_registered_models():
        client.delete_registered_model(model.name)
    if experiment := client.get_experiment_by_name("test"):
        client.rename_experiment(experiment.experiment_id, f"test {experiment.experiment_id}")
    return uri


@pytest.fixture
def store(tmp_path, monkeypatch, store_uri):
    """A client of that store, in a new working directory."""
    monkeypatch.chdir(tmp_path)
    uri = store_uri
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    mlflow.set_tracking_uri(uri)
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("test", str(tmp_path / "mlruns")))
    yield mlflow.MlflowClient()
    mlflow.end_run()


@pytest.fixture
def cli(store):
    """Run a command in this process, and check its exit status."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run
