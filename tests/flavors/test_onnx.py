import numpy as np
import onnxruntime
import pandas as pd
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from synthetic import probabilities

import mlflow_conformal as mc

pytestmark = pytest.mark.flavors
PINS = {"pip_requirements": ["onnx", "onnxruntime"]}
ROWS, CODES = probabilities(400, 0, classes=3)
TRAIN = probabilities(400, 1, classes=3)
X = pd.DataFrame(ROWS, columns=["a", "b", "c"])


def converted(model, rows=None, **options):
    inputs = [("rows", FloatTensorType([rows, 3]))]
    return to_onnx(model, initial_types=inputs, options=options or None)


def test_named_inputs_and_maps_of_probabilities(logged, whole_life):
    rows = X.assign(**{"sales-region": np.where(ROWS[:, 0] > 0.3, "north", "south")})
    y = np.array(["low", "high", "mid"])[CODES]
    encoder = make_column_transformer((OneHotEncoder(), [3]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression()).fit(rows, y)
    graph = to_onnx(model, rows[:1].astype(dict.fromkeys("abc", "float32")))
    classifier = mc.ConformalClassifier(logged("onnx", graph, **PINS))
    pins = whole_life(classifier, rows, y, model.predict_proba(rows))
    assert f"onnxruntime=={onnxruntime.__version__}" in pins


@pytest.mark.parametrize(("labels", "maps"), [([3, 1, 20], True), ([0, 1, 2], False)])
def test_from_the_command_line(labels, maps, logged, by_command):
    model = LogisticRegression().fit(TRAIN[0], np.array(labels)[TRAIN[1]])
    uri = logged("onnx", converted(model, zipmap=maps), **PINS)
    classifier = by_command(uri, X, np.array(labels)[CODES])
    assert classifier.classes_.tolist() == sorted(labels)
    assert classifier.predict_proba(X) == pytest.approx(model.predict_proba(ROWS), abs=1e-5)


def test_a_plain_tensor_does_not_name_its_classes(logged):
    labels = np.array(["low", "high", "mid"])
    model = LogisticRegression().fit(TRAIN[0], labels[TRAIN[1]])
    uri = logged("onnx", converted(model, zipmap=False), **PINS)
    with pytest.raises(mc.ConformalError, match="Pass classes="):
        mc.ConformalClassifier(uri).calibrate(ROWS, labels[CODES])
    classifier = mc.ConformalClassifier(uri, classes=sorted(labels)).calibrate(ROWS, labels[CODES])
    assert np.array_equal(classifier.predict(ROWS), model.predict(ROWS))


@pytest.mark.parametrize("rows", [None, 1, 7])
def test_a_regressor_also_with_a_fixed_batch(rows, logged):
    model = Ridge().fit(*TRAIN)
    regressor = mc.ConformalRegressor(logged("onnx", converted(model, rows), **PINS))
    assert regressor.calibrate(X, CODES).predict(X) == pytest.approx(model.predict(ROWS), abs=1e-5)


def test_a_graph_or_a_session_must_be_logged():
    graph = converted(Ridge().fit(*TRAIN))
    for model in (graph, onnxruntime.InferenceSession(graph.SerializeToString())):
        with pytest.raises(mc.ConformalError, match=r"mlflow\.onnx\.log_model"):
            mc.ConformalRegressor(model).calibrate(ROWS, CODES)
