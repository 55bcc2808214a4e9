"""What a release stored opens, whole, in this one.

The release itself is taken from Git and run, so its pickles fit the libraries that are installed.
"""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from synthetic import gaussian

import mlflow_conformal as mc

pytestmark = pytest.mark.xdist_group("released")
TESTS = Path(__file__).parent
FORMAT_1 = "b5342e6"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The files of the release."""
    folder = tmp_path_factory.mktemp("source")
    command = ["git", "archive", "--output", folder / "release.tar", FORMAT_1]
    if subprocess.run(command, cwd=TESTS.parent, capture_output=True).returncode:
        pytest.skip(f"commit {FORMAT_1} is not in this clone")
    subprocess.run(["tar", "xf", "release.tar"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def stored(source, tmp_path_factory, empty_database):
    """The folder that the release filled."""
    folder = tmp_path_factory.mktemp("stored")
    shutil.copy(empty_database, folder)
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(source), str(source / "tests")]),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        "MLFLOW_EXPERIMENT_ID": "0",
    }
    command = [sys.executable, TESTS / "golden" / "write_format_1.py"]
    assert str(source) in subprocess.check_output(command, cwd=folder, env=env, text=True)
    return folder


@pytest.fixture(scope="module")
def expected(stored):
    return pickle.loads((stored / "expected.pkl").read_bytes())


@pytest.fixture
def registry(store, stored, monkeypatch):
    uri = f"sqlite:///{stored}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    mlflow.set_tracking_uri(uri)
    mlflow.set_experiment(experiment_id="0")


def assert_same_reply(folder, case):
    reply = mlflow.pyfunc.load_model(folder).predict(*case["request"])
    for found, wanted in zip(*(r.to_dict("records") for r in (reply, case["reply"])), strict=True):
        for name, value in wanted.items():
            assert found[name] == pytest.approx(value, abs=1e-10), (folder.name, name)


def test_the_models_hold_every_kind_of_part(stored, expected):
    manifests = "".join(path.read_text() for path in stored.glob("models/*/data/*/manifest.json"))
    assert set(re.findall(r'"part": {"kind": "(\w+)"', manifests)) == expected["kinds"]
    assert len(expected["kinds"]) == 39


def test_each_model_gives_its_answers_and_knows_its_rows(stored, expected):
    for name, case in expected["models"].items():
        assert_same_reply(stored / "models" / name, case)
        predictor = mc.load_model(stored / "models" / name)
        assert predictor.predict(case["request"][0]) == pytest.approx(case["prediction"]), name
        assert case["settings"].items() <= mc.describe(predictor).settings.items()
        with pytest.raises(mc.ConformalError, match="also used for"):
            mc.gate(predictor, *case["calibration_rows"])


def test_saving_one_again_changes_no_answer(stored, expected, tmp_path):
    for name, case in expected["models"].items():
        if name != "subclass":
            mc.save_model(mc.load_model(stored / "models" / name), tmp_path / name)
            assert_same_reply(tmp_path / name, case)


def test_the_history_of_an_alias_goes_on(registry, expected):
    moves = [(m.action, m.version, m.previous, m.run_id, m.time) for m in mc.history("m")]
    assert moves == expected["moves"]
    assert len(moves) == 4
    with pytest.raises(mc.ConformalError, match="raised an alarm"):
        mc.rollback("m")
    assert mc.rollback("m", force=True).version == "1"


def test_monitors_go_on(registry, expected):
    assert mc.check("models:/m/1", *gaussian(50, 20)).alarm
    assert mc.check("models:/m/2", *gaussian(300, 11)).counted == 0
    check = mc.check("models:/m/2", *gaussian(100, 21))
    assert not check.alarm
    assert np.array_equal(check.history["rows"], [300, 200, 100])
    pd.testing.assert_frame_equal(check.history[:2][list(expected["history"])], expected["history"])


def test_the_releases_manual_still_runs(source, store):
    for page in [source / "README.md", *sorted(source.glob("docs/*.md"))]:
        snippets = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        exec(compile("\n".join(snippets), page.name, "exec"), {})
    assert str(store.get_model_version_by_alias("yield", "champion").version) == "1"
