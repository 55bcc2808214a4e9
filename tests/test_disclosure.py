"""What a saved predictor gives away, and what identifies it."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression
from synthetic import curved, gaussian, plain

import mlflow_conformal as mc
from mlflow_conformal.inputs.fingerprints import fingerprints
from mlflow_conformal.inputs.used_rows import Sketch, UsedRows


@pytest.fixture
def saved(tmp_path):
    def save(predictor):
        mc.save_model(predictor, tmp_path / "m")
        return b"".join(path.read_bytes() for path in tmp_path.glob("m/data/conformal/*"))

    return save


def test_no_rows_hash_is_saved_and_yet_reuse_is_refused(saved, tmp_path):
    (X, y), fresh = gaussian(2000, 0), gaussian(2000, 1)
    predictor = plain()
    content, prints = saved(predictor), fingerprints(predictor.schema.read(X), y)
    assert not any(one.tobytes() in content for one in prints[:200])
    loaded = mc.load_model(tmp_path / "m")
    [sketch] = loaded.calibration_.rows.sketches
    others = fingerprints(predictor.schema.read(fresh[0]), fresh[1])
    assert sketch.passes(others, 2000)[0] == pytest.approx(500, abs=80)
    mixed = pd.concat([X[:300], fresh[0][:1200]]), np.append(y[:300], fresh[1][:1200])
    for rows in [(X, y), (X[:30], y[:30]), mixed]:
        with pytest.raises(mc.ConformalError, match="also used for calibration"):
            mc.gate(loaded, *rows)
    assert mc.gate(loaded, *fresh)


@pytest.mark.parametrize("distinct", [4, 60, 1500, 30_000, 10**9])
@pytest.mark.parametrize(("old", "new"), [(20, 2000), (1000, 500), (2000, 20)])
def test_ordinary_duplicates_are_no_reuse(distinct, old, new):
    for rng in map(np.random.default_rng, range(100)):
        prints = pd.util.hash_array(rng.zipf(1.1, old + new) % distinct)
        assert UsedRows(sketches=(Sketch.of(prints[:old]),)).count_among(prints[old:])[0] == 0


def test_the_automatic_choice_stores_no_rows_and_keeps_its_level(saved, tmp_path):
    (X, y), rows = curved(400, 0), curved(400, 1)
    predictor = mc.auto_calibrate(LinearRegression().fit(X, y), *rows, (X, y), confidence=0.99)
    assert "features" not in " ".join(mc.describe(predictor).discloses)
    assert b"Nystroem" not in saved(predictor)
    assert not predictor.candidates["method"].str.contains("KNN").any()
    assert mlflow.pyfunc.load_model(tmp_path / "m").predict(X[:1])["confidence"][0] == 0.99


def test_our_own_learners_save_no_text(saved):
    X, y = gaussian(600, 0)
    X["mail"] = [f"user{row % 8}@example.org" for row in range(600)]
    assert b"example.org" not in saved(mc.auto_calibrate(mc.Column("h"), X, y))


def test_equal_scores_do_not_make_one_calibration_id():
    X, y = gaussian(99, 0)
    X["copy"] = X["h"]
    ids = [
        mc.ConformalRegressor(model, bounds=bounds).calibrate(X, y).calibration_id
        for model, bounds in [
            (mc.Column("h"), None),
            (mc.Column("h"), (-99, None)),
            (mc.Column("copy"), None),
            (lambda X: X["h"], None),
            (lambda X: X["h"].clip(-99, 99), None),
        ]
    ]
    assert len(set(ids)) == 5


def test_our_own_fits_are_not_autologged(store):
    train, rows = curved(200, 0), curved(200, 1)
    forest = RandomForestRegressor(10).fit(*train)
    mlflow.sklearn.autolog(log_models=False, silent=True)
    try:
        mc.auto_calibrate(forest, *rows, train)
        mc.ConformalRegressor(LinearRegression(), cv=3).fit(*rows)
        assert mlflow.search_runs().empty
        LinearRegression().fit(*rows)
        assert len(mlflow.search_runs()) == 1
    finally:
        mlflow.sklearn.autolog(disable=True)
