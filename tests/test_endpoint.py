"""An endpoint follows its alias and records its answers, on the stock server and in process."""

import gc
import logging
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from loops import URI, endpoint, live, rows

import mlflow_conformal as mc
from mlflow_conformal.cli import server as servers
from mlflow_conformal.endpoint import spool
from mlflow_conformal.endpoint.following import Repeated
from mlflow_conformal.endpoint.inbox import Inbox


def soon(condition, seconds=30):
    """Times are measured in the benchmarks. This only waits."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def recorded(folder="mlruns"):
    files = Path(folder).glob("**/answers/*/*.parquet")
    return pd.concat([pd.DataFrame({"answer_id": []}), *map(pd.read_parquet, files)])


def request(X):
    return {"dataframe_records": X.to_dict("records")}


def test_it_answers_as_its_version_and_records_no_features(store):
    live()
    X, _ = rows(50, 1)
    X = X.assign(secret="jo@example.com").set_axis(range(100, 150))
    params = {"confidence": 0.8, "quantiles": [0.1, 0.5]}
    model = endpoint(key="order")
    reply = model.predict(X, params)
    own = mlflow.pyfunc.load_model("models:/price/1").predict(X, params)
    pd.testing.assert_frame_equal(reply.drop(columns=["model_version", "answer_id"]), own)
    assert set(reply["model_version"]) == {"1"} and reply["answer_id"].nunique() == 50
    assert len(model.predict(X[:0])) == 0
    soon(lambda: len(recorded()) == 50)
    table = recorded()
    assert table["order"].tolist() == X["order"].astype(str).tolist()
    assert table["upper"].tolist() == reply["upper"].tolist()
    assert table["quantiles"].map(list).tolist() == reply["quantiles"].tolist()
    assert not {"h", "secret"} & set(table)
    configured = mlflow.pyfunc.load_model("endpoint", model_config={"confidence": 0.7})
    assert set(configured.predict(X)["confidence"]) == {0.7}


def test_bad_requests_and_settings_are_refused(store):
    live()
    model, (X, _) = endpoint(key="order"), rows(3, 1)
    for bad, params, message in [
        (X.drop(columns="order"), {}, "lacks the column 'order'"),
        (X.assign(order=[1, None, 3]), {}, "names no row"),
        (X.assign(order=2.0**60), {}, "as text"),
        (X, {"alpha": 0.1}, "confidence"),
    ]:
        with pytest.raises(mlflow.MlflowException, match=message):
            model.predict(bad, params)
    for uri, options, message in [
        ("models:/price@other", {}, "no alias 'other'"),
        ("endpoint", {}, "not a registered version"),
        (URI, {"key": "lower"}, "cannot be a key"),
        (URI, {"key": "order", "record": False}, "no use"),
    ]:
        with pytest.raises(mc.ConformalError, match=message):
            mc.save_endpoint(uri, "other", **options)
    assert not Path("other").exists()


def test_a_model_of_arrays_does_not_see_the_key(store):
    X, y = rows(200, 0)
    live(mc.ConformalRegressor(lambda a: a.sum(axis=1)).calibrate(X[["h"]].to_numpy(), y))
    info = mc.log_endpoint(URI, key="order", registered_model_name="price-endpoint")
    reply = mlflow.pyfunc.load_model(info.model_uri).predict(X[["order", "h"]])
    assert reply["prediction"].tolist() == X["h"].tolist()


def test_a_version_that_cannot_be_loaded_changes_nothing(store, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mlflow"), "propagate", True)
    live()
    model, (X, _) = endpoint(record=False), rows(1, 1)
    live()
    [arrays] = Path(store.get_model_version_download_uri("price", "2")).rglob("arrays.npz")
    content = arrays.read_bytes()
    arrays.write_bytes(b"")
    store.set_registered_model_alias("price", "champion", "1")
    soon(lambda: model.predict(X)["model_version"][0] == "1")
    store.set_registered_model_alias("price", "champion", "2")
    soon(lambda: "Version 1 keeps answering. The cause: Version 2 cannot be" in caplog.text)
    assert model.predict(X)["model_version"][0] == "1"
    arrays.write_bytes(content)
    soon(lambda: model.predict(X)["model_version"][0] == "2")
    assert not Path(os.environ["MLFLOW_CONFORMAL_HOME"]).exists()


def test_a_full_spool_answers_without_an_id(store, monkeypatch):
    monkeypatch.setattr(spool, "LIMIT_BYTES", 200_000)
    live()
    model, inbox = endpoint(), Inbox(URI)
    with closing(sqlite3.connect(inbox.folder / "draining.db", 60)) as outage:
        outage.execute("BEGIN EXCLUSIVE")
        reply = pd.concat([model.predict(rows(100, seed)[0]) for seed in range(40)])
    kept = reply.dropna(subset="answer_id")
    assert 500 < len(kept) < 4000 and reply["upper"].notna().all()
    assert mc.feedback(URI, kept, "prediction").matched == len(kept)
    assert model.predict(rows(1, 0)[0])["answer_id"].notna().all()


def test_its_threads_end_with_it(store):
    live()
    before, model = set(threading.enumerate()), endpoint()
    # MLflow's download pools have threads too, which end whenever it lets go of them.
    own = [one for one in set(threading.enumerate()) - before if isinstance(one, Repeated)]
    assert len(own) == 2
    model.predict(rows(5, 1)[0])
    del model

    def ended():
        gc.collect()
        return not any(thread.is_alive() for thread in own)

    soon(ended)
    assert len(recorded()) == 5


def test_workers_switch_without_a_failure_and_answers_outlive_an_outage_and_a_kill(
    tmp_path, monkeypatch, empty_database
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    port, own_port = servers.free_port(), servers.free_port()
    database = f"sqlite:///{shutil.copy(empty_database, tmp_path)}"
    log = (tmp_path / "log").open("w")

    def start(command, env, url):
        started.append(subprocess.Popen(command, env=env, stderr=log, start_new_session=True))
        soon(lambda: servers._is_healthy(url), 120)
        return started[-1]

    def kill(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    url, started = f"http://127.0.0.1:{port}", []
    tracking = servers.mlflow_command(
        "server", "--backend-store-uri", database, "--port", str(port), "--workers", "1"
    )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    mlflow.set_tracking_uri(url)
    server, (X, y), replies = servers.Server(f"http://127.0.0.1:{own_port}", 0), rows(9000, 1), []

    def ask(_=None):
        replies.extend(server.ask(request(X[len(replies) :][:1])))
        return replies[-1]["model_version"]

    try:
        first = start(*tracking, url)
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("served"))
        live()
        serve = ["serve", URI, "--port", str(own_port), "--workers", "2"]
        ours = start([sys.executable, "-m", "mlflow_conformal", *serve], os.environ, server.url)
        soon(lambda: (tmp_path / "log").read_text().count("Serving version 1") == 2)
        assert ask() == "1"
        live()
        with ThreadPoolExecutor(4) as clients:
            soon(lambda: set(clients.map(ask, range(20))) == {"2"})
        soon(lambda: len(recorded("mlartifacts")) >= len(replies))
        kill(first)
        assert {ask() for _ in range(10)} == {"2"}
        soon(lambda: "They wait in" in (tmp_path / "log").read_text())
        soon(lambda: "Version 2 keeps answering" in (tmp_path / "log").read_text())
        ask()
        kill(ours)
        start(*tracking, url)
        served = pd.DataFrame(replies)
        result = mc.feedback(URI, served, served["prediction"] + (y - X["h"])[: len(served)])
        assert (result.matched, result.answers, result.waiting) == (len(served), len(served), 0)
        assert [one.uri for one in result.checks] == ["models:/price/1", "models:/price/2"]
        assert np.isfinite(result.history["coverage"]).all()
    finally:
        for process in started:
            kill(process)
        log.close()
        mlflow.set_tracking_uri(database)
