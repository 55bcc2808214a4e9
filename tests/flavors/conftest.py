"""Models of the real libraries, which ``make test-flavors`` installs."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc


def rows_of(X, rows):
    return {k: v[rows] for k, v in X.items()} if isinstance(X, dict) else X[rows]


def request_of(X):
    if isinstance(X, pd.DataFrame):
        return {"dataframe_records": json.loads(X.to_json(orient="records", date_format="iso"))}
    return {"inputs": {k: v.tolist() for k, v in X.items()} if isinstance(X, dict) else X.tolist()}


@pytest.fixture
def whole_life(tmp_path):
    """Calibrate on half the rows, recalibrate a saved copy on the rest, and serve that.

    ``expected`` holds the library's own predictions or probabilities.
    """

    def run(predictor, X, y, expected, tolerance=1e-4):
        def assert_same(found, rows=slice(None)):
            np.testing.assert_allclose(found, np.asarray(expected)[rows], tolerance, tolerance)

        def output(one, rows):
            return getattr(one, "predict_proba", one.predict)(rows)

        old, new = slice(0, len(y) // 2), slice(len(y) // 2, None)
        assert_same(output(predictor.calibrate(rows_of(X, old), y[old]), X))
        mc.save_model(predictor, tmp_path / "first")
        renewed = mc.load_model(tmp_path / "first").recalibrated(rows_of(X, new), y[new])
        assert renewed.calibration_id != predictor.calibration_id
        mc.save_model(renewed, tmp_path / "renewed")
        with mc.serving(str(tmp_path / "renewed")) as server:
            for rows in (slice(0, 1), slice(0, 7)):
                reply = pd.DataFrame(server.ask(request_of(rows_of(X, rows))))
                if hasattr(renewed, "predict_set"):
                    sets = renewed.predict_set(rows_of(X, rows))
                    wanted = [renewed.classes_[one].tolist() for one in sets]
                    assert reply["prediction_set"].tolist() == wanted
                else:
                    assert_same(reply["prediction"], rows)
        return (tmp_path / "renewed" / "requirements.txt").read_text().splitlines()

    return run


@pytest.fixture
def by_command(cli, tmp_path):
    """Calibrate the model at a URI on a file, predict for that file, and give the predictor."""

    def run(uri, X, y, *flags):
        X.assign(target=y).to_csv("rows.csv", index=False)
        options = ["--model", uri, "--no-plots", "--register", "m", *flags]
        cli("calibrate", "rows.csv", "--target", "target", *options)
        cli("predict", "models:/m/1", "rows.csv", "--output", "answers.csv")
        assert len(pd.read_csv("answers.csv")) == len(X)
        return mc.load_model("models:/m/1")

    return run


@pytest.fixture
def logged(tmp_path):
    """Save a model in one of MLflow's flavours, and give its path."""

    def save(flavor, model, **options):
        path = str(tmp_path / f"{flavor}-{len(list(tmp_path.iterdir()))}")
        getattr(mlflow, flavor).save_model(model, path, **options)
        return path

    return save
