"""Requests to the stock server: our flavour against crepes in a ``PythonModel``."""

import http.client
import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import mlflow
import numpy as np
import pandas as pd

import mlflow_conformal as mc
from benchmarks.models import crepes_variance, same_centres_and_order
from benchmarks.problems import features, forest
from benchmarks.timing import race, race_header, row, timed
from mlflow_conformal.cli.server import Server, serving


def client(server: Server, body: dict[str, Any]) -> Callable[[], list[list[float]]]:
    """A function that posts one request on a kept connection, and gives the intervals."""
    connection, text = (
        http.client.HTTPConnection(server.url.removeprefix("http://")),
        json.dumps(body),
    )

    def post() -> list[list[float]]:
        connection.request(
            "POST", "/invocations", text.encode(), {"Content-Type": "application/json"}
        )
        return [
            [r["lower"], r["upper"]] for r in json.load(connection.getresponse())["predictions"]
        ]

    return post


def save_ours(width: int, rows: int) -> tuple[str, pd.DataFrame]:
    """Save the forest with variance difficulty. Gives its folder, and rows to send."""
    X, y = features(1000, 1, width)
    frame = pd.DataFrame(X).add_prefix("x")
    predictor = mc.ConformalRegressor(forest(width, rows), difficulty="variance").calibrate(
        frame, y
    )
    folder = tempfile.mkdtemp(dir=".")
    mc.save_model(predictor, folder)
    return folder, frame


def _save_glue(name: str, intervals: Callable[[Any], Any]) -> str:
    class Glue(mlflow.pyfunc.PythonModel):
        # MLflow would act on type hints.
        def predict(self, context, model_input, params=None):  # noqa: ANN001, ANN202
            return pd.DataFrame(intervals(model_input), columns=["lower", "upper"])

    mlflow.pyfunc.save_model(name, python_model=Glue(), pip_requirements=[])
    return name


def run() -> None:
    """Print the table."""
    race_header()
    for width, rows, goals in [
        (8, 4000, {1: 15, 100: 5}),
        (41, 1000, {1: 10}),
        (1024, 1000, {1: 10}),
    ]:
        folder, frame = save_ours(width, rows)
        peer = crepes_variance(1, *features(1000, 1, width), width, rows)
        # Without a signature the glue is at its fastest.
        glue = _save_glue(
            f"glue{width}", lambda X, peer=peer: peer.predict_int(np.asarray(X), confidence=0.9)
        )
        with ExitStack() as stack:
            ours, theirs = (stack.enter_context(serving(path)) for path in (folder, glue))
            for n, goal in goals.items():
                split = {"dataframe_split": frame[:n].to_dict("split", index=False)}
                bare = {"inputs": frame[:n].to_numpy().tolist()}
                form, body = ("dataframe_split", split) if width == 8 else ("inputs", bare)
                work = f"{n} × {width:,} columns as `{form}`"
                race(
                    work,
                    client(ours, body),
                    [("crepes", client(theirs, bare))],
                    goal,
                    same_centres_and_order,
                )
    with serving(_save_glue("empty", lambda _: [[0, 1]])) as empty:
        row("A model that does nothing", "", "", timed(client(empty, {"inputs": [[0]]}))[0], "", "")
