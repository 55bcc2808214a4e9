"""The ``demo`` command: the whole path from a fitted model to a served guarantee."""

import json
import shlex
import shutil
import sysconfig
import time

import mlflow
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.model_selection import train_test_split

from mlflow_conformal.cli.console import Console
from mlflow_conformal.cli.main import DEFAULT_STORE
from mlflow_conformal.cli.server import serving
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import PerRow, TableLike
from mlflow_conformal.endpoint.feedback import feedback
from mlflow_conformal.endpoint.renewal import renew
from mlflow_conformal.endpoint.saving import log_endpoint
from mlflow_conformal.evaluation.report import evaluate
from mlflow_conformal.flavor.connection import require_server
from mlflow_conformal.lifecycle.tracking import log_model
from mlflow_conformal.signals.base import Column
from mlflow_conformal.tasks.classification.partitions import ByClass
from mlflow_conformal.tasks.classification.predictor import ConformalClassifier
from mlflow_conformal.tasks.regression.predictor import ConformalRegressor


def demo(console: Console) -> None:
    """Serve a classifier and a regressor, and then an endpoint that renews itself."""
    require_server()
    mlflow.set_experiment("conformal-demo")
    cancer = load_breast_cancer(as_frame=True)
    diabetes = load_diabetes(as_frame=True, scaled=False)
    X = cancer.data[["mean radius", "mean texture", "mean smoothness", "mean concavity"]]
    classifier = ConformalClassifier(RandomForestClassifier(random_state=0), mondrian=ByClass())
    _show(console, "demo-tumours", classifier, X, cancer.target_names[cancer.target], {})
    forest = RandomForestRegressor(min_samples_leaf=3, random_state=0)
    regressor = ConformalRegressor(forest, difficulty="variance", bounds=(0, None))
    _show(
        console,
        "demo-diabetes",
        regressor,
        diabetes.data,
        diabetes.target,
        {"quantiles": [0.5], "thresholds": [300]},
    )
    _close_the_loop(console)
    ours = shutil.which("mlflow", path=sysconfig.get_path("scripts")) or "mlflow"
    command = "mlflow" if shutil.which("mlflow") == ours else shlex.quote(ours)
    how = "open your tracking server's page."
    if not mlflow.get_tracking_uri().startswith(("http", "databricks")):
        store = (
            "$MLFLOW_TRACKING_URI" if mlflow.get_tracking_uri() != DEFAULT_STORE else DEFAULT_STORE
        )
        how = f"run\n  {command} ui --backend-store-uri {store}\nand open http://127.0.0.1:5000"
    console.show(f"\nTo see the runs, plots and models in the MLflow UI, {how}")


def _close_the_loop(console: Console) -> None:
    """One turn: demand jumps, late labels raise the alarm, and the server switches by itself."""
    rng, name = np.random.default_rng(0), "demo-demand"

    def orders(n: int, growth: float) -> pd.DataFrame:
        forecast = rng.uniform(50, 150, n).round()
        return pd.DataFrame({"forecast": forecast, "demand": rng.normal(growth * forecast, 10)})

    def serve_orders() -> pd.DataFrame:
        table = orders(1500, growth=1.2)
        reply = pd.DataFrame(server.ask({"dataframe_split": table[["forecast"]].to_dict("split")}))
        covered = table["demand"].between(reply["lower"], reply["upper"]).mean()
        console.show(
            f"Version {reply['model_version'][0]} served 1,500 orders, and covered {covered:.0%}."
        )
        return reply.assign(demand=table["demand"])

    console.note(f"\N{BLACK RIGHT-POINTING TRIANGLE} {name}: demand is 20% above the forecast")
    predictor = ConformalRegressor(Column("forecast")).calibrate(orders(2000, 1), "demand")
    first, uri = log_model(predictor, registered_model_name=name), f"models:/{name}@champion"
    mlflow.MlflowClient().set_registered_model_alias(
        name, "champion", str(first.registered_model_version)
    )
    console.note(f"Starting: mlflow-conformal serve {uri}")
    with serving(log_endpoint(uri).model_uri) as server:
        console.show(feedback(uri, serve_orders(), "demand"), renewal := renew(uri))
        deadline = time.monotonic() + 30
        while server.ask({"inputs": [[100]]})[0]["model_version"] != renewal.version:
            if time.monotonic() > deadline:
                raise ConformalError("The server did not follow the alias.")
            time.sleep(0.2)
        serve_orders()
    console.note("Stopped the server.")


def _show(
    console: Console,
    name: str,
    predictor: ConformalRegressor | ConformalClassifier,
    X: TableLike,
    y: PerRow,
    params: dict[str, list[float]],
) -> None:
    X_train, X_rest, y_train, y_rest = train_test_split(X, y, train_size=0.4, random_state=0)
    X_cal, X_test, y_cal, y_test = train_test_split(X_rest, y_rest, train_size=0.5, random_state=0)
    with console.step(
        f"\N{BLACK RIGHT-POINTING TRIANGLE} {name}: training, calibrating and registering"
    ):
        predictor.model.fit(X_train, y_train)
        report = evaluate(predictor.calibrate(X_cal, y_cal), X_test, y_test)
        info = log_model(predictor, report=report, registered_model_name=name)
    console.show(f"\n{report}\n")
    uri = f"models:/{name}/{info.registered_model_version}"
    request = {
        "dataframe_records": X_test.head(1).to_dict("records"),
        "params": {"confidence": 0.9} | params,
    }
    console.note(f"Starting: mlflow models serve -m {uri} --env-manager local")
    with serving(uri) as server:
        [reply] = server.ask(request)
    console.show(f"Request: {json.dumps(request)}\nReply:   {json.dumps(reply)}")
    console.note("Stopped the server.")
