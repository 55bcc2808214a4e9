"""What following an alias and recording cost, and how feedback grows with the history."""

import os
import shutil
import time
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import psutil
import requests
from sklearn.ensemble import RandomForestRegressor

import mlflow_conformal as mc
from benchmarks.timing import header, row

_rng = np.random.default_rng(0)


def _rows(n: int) -> tuple[pd.DataFrame, np.ndarray]:
    X = pd.DataFrame(_rng.normal(size=(n, 8)), columns=list("abcdefgh"))
    return X, X["a"].to_numpy() + _rng.normal(size=n)


def _register(name: str, model: object) -> str:
    info = mc.log_model(
        mc.ConformalRegressor(model).calibrate(*_rows(2000)), registered_model_name=name
    )
    mlflow.MlflowClient().set_registered_model_alias(name, "live", info.registered_model_version)
    return f"models:/{name}@live"


def _recording() -> None:
    """The two servers are asked in turn, so that they meet the same machine."""
    uri, body = _register("free", mc.Column("a")), {"dataframe_records": [{"a": 1.0, "id": 7}]}
    mc.save_endpoint(uri, "silent", record=False)
    mc.save_endpoint(uri, "recording", key="id")
    header("One row, of a model that costs nothing", "Silent, ms", "Recording, ms", "Added")
    frame, session = pd.DataFrame(body["dataframe_records"]), requests.Session()
    session.trust_env = False
    with mc.serving("silent") as silent, mc.serving("recording") as recording:
        ways = {
            "HTTP": [
                lambda url=one.url: session.post(f"{url}/invocations", json=body).raise_for_status()
                for one in (silent, recording)
            ],
            "pyfunc": [
                lambda model=model: model.predict(frame)
                for model in map(mlflow.pyfunc.load_model, ("silent", "recording"))
            ],
        }
        for way, calls in ways.items():
            times = np.zeros((3000, 2))
            for turn, which in np.ndindex(times.shape):
                start = time.perf_counter()
                calls[which]()
                times[turn, which] = 1000 * (time.perf_counter() - start)
            without, with_it = np.median(times, axis=0).tolist()
            row(way, without, with_it, f"{with_it / without - 1:.0%}")


def _switches() -> None:
    forest = RandomForestRegressor(100, random_state=0).fit(*_rows(2000))
    uri, _ = (_register("forest", forest) for _ in range(2))
    mc.save_endpoint(uri, "following")
    body, waits = {"inputs": [[0.0] * 8]}, []
    (temporary := Path("temporary").absolute()).mkdir()
    os.environ["TMPDIR"] = str(temporary)
    header("Switches", "Longest wait, s", "Memory of two workers, MB", "Temporary files, MB")
    with mc.serving("following", "--workers", "2") as server:
        del os.environ["TMPDIR"]
        for switch in range(1, 51):
            version, start = str(2 - switch % 2), time.perf_counter()
            mlflow.MlflowClient().set_registered_model_alias("forest", "live", version)
            stale = start
            while time.perf_counter() < stale + 1:  # Until a second has had only the new one.
                if server.ask(body)[0]["model_version"] != version:
                    stale = time.perf_counter()
                time.sleep(0.02)
            waits.append(stale - start)
            if switch in (5, 25, 50):
                memory = sum(p.memory_info().rss for p in psutil.Process(server.pid).children(True))
                disk = sum(one.stat().st_size for one in temporary.rglob("*") if one.is_file())
                row(switch, max(waits), memory / 1e6, disk / 1e6)


def _feedback() -> None:
    header("Recorded answers", "First call, s", "1,000 more labels, s", "On a new machine, s")
    for size in (100_000, 1_000_000):
        uri = _register(f"history{size}", mc.Column("a"))
        mc.save_endpoint(uri, f"of{size}", key="id")
        X, y = _rows(size)
        X["id"], model, times = np.arange(size), mlflow.pyfunc.load_model(f"of{size}"), []
        for start in range(0, size, 10_000):
            model.predict(X[start : start + 10_000])
        del model
        for call, some in enumerate(_rng.permutation(size)[:7000].reshape(7, -1)):
            if call == 6:
                shutil.rmtree(os.environ["MLFLOW_CONFORMAL_HOME"])
            start = time.perf_counter()
            assert mc.feedback(uri, X.iloc[some], y[some]).counted == 1000
            times.append(time.perf_counter() - start)
        row(f"{size:,}", times[0], float(np.median(times[1:6])), times[6])


def run() -> None:
    os.environ["MLFLOW_CONFORMAL_HOME"] = str(Path("home").absolute())
    for section in (_recording, _switches, _feedback):
        section()
        print()
