"""Nothing is lost or counted twice: under races, crashes, renaming and each store's own rules."""

import multiprocessing
import re
import shutil
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
from synthetic import forecasts, gaussian, plain
from test_lifecycle import TEST, champion, register

import mlflow_conformal as mc
from mlflow_conformal.lifecycle import moves, tags, tracking

FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["mlflow", "mlflow_conformal.lifecycle.registry", "matplotlib.figure"])


def call_together(uri, barrier, name, arguments):
    mlflow.set_tracking_uri(uri)
    mlflow.MlflowClient().get_registered_model("m")
    barrier.wait()
    try:
        return getattr(getattr(mc, name)(*arguments), "counted", True)
    except moves.AliasMovedError:
        return False


def at_once(name, calls):
    with FORK.Manager() as manager, FORK.Pool(len(calls)) as pool:
        shared = mlflow.get_tracking_uri(), manager.Barrier(len(calls)), name
        return pool.starmap(call_together, [(*shared, call) for call in calls], 1)


def test_eight_first_checks_at_once_lose_no_row_and_no_alarm(store):
    uri, (X, y) = register(plain()), gaussian(700, 1)
    overlapping = [
        (uri, X[start : start + 200], y[start : start + 200]) for start in range(0, 600, 100)
    ]
    at_once("check", [*overlapping, overlapping[0], (uri, *gaussian(300, 2, noise=3))])
    assert store.get_model_version("m", "1").tags["conformal.last_check"] == "alarm"
    after = mc.check(uri, *gaussian(50, 3))
    assert (after.alarm, after.history["rows"].sum()) == (True, 700 + 300 + 50)


def test_rollbacks_at_once_take_one_step_for_each_that_succeeds(store):
    for seed in range(5):
        mc.promote(register(plain(seed=seed)), *TEST, margin=1)
    steps = sum(at_once("rollback", [("m",)] * 3))
    assert int(champion()) == 5 - steps < 5
    assert [move.version for move in mc.history("m")[5:]] == list("432")[:steps]


WRITES = ["create_run", "log_batch", "set_model_version_tag", "log_artifact", "set_tag"]


@pytest.mark.parametrize("step", range(1, 9))
def test_a_check_that_dies_at_any_write_can_be_repeated(store, monkeypatch, step):
    uri, batch, steps = register(plain()), gaussian(300, 1, noise=3), iter(range(1, 99))

    def dying(real):
        def write(*arguments, **options):
            if next(steps) != step:
                return real(*arguments, **options)
            if real.__name__ == "log_artifact":  # Half of the file arrives.
                Path(arguments[2]).write_bytes(Path(arguments[2]).read_bytes()[:100])
                real(*arguments, **options)
            return sys.exit()

        return write

    with monkeypatch.context() as patch:
        for name in WRITES:
            patch.setattr(mlflow.MlflowClient, name, dying(getattr(mlflow.MlflowClient, name)))
        with pytest.raises(SystemExit):
            mc.check(uri, *batch)
    again = mc.check(uri, *batch)
    assert (again.alarm, again.history["rows"].tolist()) == (True, [300])
    assert store.get_model_version("m", "1").tags["conformal.last_check"] == "alarm"


def test_checkpoints_change_no_result(store):
    uri = register(plain())
    for seed in range(1, 13):
        result = mc.check(uri, *gaussian(30, seed))
    artifacts = store.get_run(result.run_id).info.artifact_uri.removeprefix("file://")
    assert mc.check(uri, *gaussian(30, 2)).counted == 0
    shutil.rmtree(Path(artifacts, "checkpoints"))
    assert mc.check(uri, *gaussian(30, 3)).history.equals(result.history)


def test_an_alarm_outlasts_renaming_and_its_run_but_a_copy_has_its_own_monitor(store):
    first = mc.check(register(plain()), *gaussian(300, 1, noise=3))
    store.rename_registered_model("m", "n")
    renamed = mc.check("models:/n/1", *gaussian(50, 2))
    assert (renamed.alarm, renamed.history["rows"].tolist()) == (True, [300, 50])
    store.copy_model_version("models:/n/1", "copy")
    assert mc.check("models:/copy/1", *gaussian(40, 4)).history["rows"].tolist() == [40]
    store.delete_run(first.run_id)
    anew = mc.check("models:/n/1", *gaussian(60, 3))
    assert (anew.alarm, anew.history["rows"].tolist()) == (True, [60])
    assert "Coverage overall has fallen" in repr(anew)


def test_a_second_tracking_store_and_an_imported_folder(
    store, tmp_path, empty_database, monkeypatch
):
    info = mc.log_model(plain(), registered_model_name="m")
    mc.check("models:/m/1", *gaussian(50, 1))
    folder = mlflow.artifacts.download_artifacts(info.model_uri, dst_path=str(tmp_path / "copy"))
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", mlflow.get_tracking_uri())
    mlflow.set_tracking_uri(f"sqlite:///{shutil.copy(empty_database, tmp_path / 'other.db')}")
    mlflow.set_experiment("other")
    store.create_model_version("m", folder)
    for uri in ("models:/m/1", "models:/m/2"):
        assert mc.promote(uri, *TEST).moved
        assert mc.check(uri, *gaussian(60, 2)).counted == 60


def test_letter_case_and_accents(store):
    X, y = forecasts(800, 1)
    X["region"] = np.resize(["north", "North", "Malmo", "Malmö", "Tromsø", "Tromso"], 800)
    info = mc.log_model(plain(), report=mc.evaluate(plain(), X, y, groups="region"), plots=False)
    assert sum(key.startswith("group/") for key in store.get_run(info.run_id).data.metrics) == 6
    mc.promote(register(plain()), *TEST)
    wide = mc.promote(register(plain(noise=2)), *TEST, alias="Champion")
    assert int(champion()) == 1
    assert wide.moved != mlflow.get_tracking_uri().startswith("mysql")


@pytest.mark.parametrize("name", ["a@b", "what?", "a#b", " "])
def test_a_name_that_no_uri_finds_is_refused_first(store, name):
    with pytest.raises(mc.ConformalError, match="needs a name without"):
        mc.log_model(plain(), registered_model_name=name)
    assert mlflow.search_runs().empty


def test_the_rules_of_unity_catalog(store, monkeypatch):
    for module in (tags, moves, tracking):
        monkeypatch.setattr(module, "on_unity_catalog", lambda: True)
    real = mlflow.MlflowClient.get_registered_model

    def without_latest(client, name):
        model = real(client, name)
        model.latest_versions = []
        return model

    monkeypatch.setattr(mlflow.MlflowClient, "get_registered_model", without_latest)
    array = mc.ConformalRegressor(mc.Column(0)).calibrate(TEST[0].to_numpy(), TEST[1])
    assert mc.log_model(array, registered_model_name="array").signature.inputs
    for seed in range(2):
        mc.promote(register(plain(seed=seed)), *TEST, alias="in-use")
    assert mc.check("models:/m/latest", *gaussian(300, 1, noise=3)).uri == "models:/m/2"
    for number in range(60):
        trail = [str(version) for version in range(1000, 1200)]
        moves.move(real(store, "m"), "in-use", "promote", str(1 + number % 2), trail)
        for held in (real(store, "m").tags, store.get_model_version("m", "2").tags):
            assert len(held) <= 50
            assert all(len(v) <= 1000 and not re.search(r"[.,\-=/:]", k) for k, v in held.items())
    assert [move.version for move in mc.history("m", "in-use")] == ["1", "2"] * 31
