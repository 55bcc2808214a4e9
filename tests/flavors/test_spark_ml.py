import os
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from mlflow.models import infer_signature
from pyspark.ml import Pipeline
from pyspark.ml.classification import LinearSVC, LogisticRegression
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.regression import LinearRegression
from pyspark.sql import SparkSession
from scipy import special
from synthetic import probabilities

import mlflow_conformal as mc

pytestmark = pytest.mark.flavors
PINS = {"pip_requirements": ["pyspark"]}
ROWS, CODES = probabilities(300, 0, classes=3)
X = pd.DataFrame(ROWS, columns=["a", "b", "c"]).assign(region=np.where(ROWS[:, 0] > 0.3, "N", "S"))


@pytest.fixture(scope="module")
def spark():
    os.environ["PYSPARK_PYTHON"] = sys.executable
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    session = builder.config("spark.driver.host", "127.0.0.1").getOrCreate()
    yield session
    session.stop()


def fitted(spark, y, *stages, invalid="keep"):
    """A pipeline, and what it makes of X."""
    features = [
        StringIndexer(inputCol="region", outputCol="code", handleInvalid=invalid),
        VectorAssembler(inputCols=["a", "b", "c", "code"], outputCol="features"),
    ]
    frame = spark.createDataFrame(X.assign(y=y))
    model = Pipeline(stages=[*features, *stages]).fit(frame)
    return model, pd.DataFrame([row.asDict() for row in model.transform(frame).collect()])


def indexed(spark, y):
    indexer = StringIndexer(inputCol="y", outputCol="label")
    model, own = fitted(spark, y, indexer, LogisticRegression(maxIter=10))
    return model, np.array([vector.toArray() for vector in own["probability"]])


def test_probabilities_with_the_indexers_labels(spark, logged, whole_life):
    y = np.array(["low", "high", "mid"])[CODES]
    model, P = indexed(spark, y)
    classifier = mc.ConformalClassifier(logged("spark", model, **PINS))
    whole_life(classifier, X, y, P)
    assert classifier.classes_.tolist() == model.stages[2].labels
    assert classifier.predict_set(X[:1].assign(region=None)).shape == (1, 3)


def test_numbers_that_the_indexer_reorders_from_the_command_line(spark, logged, by_command):
    y = (CODES > 0).astype(float)
    model, P = indexed(spark, y)
    classifier = by_command(logged("spark", model, signature=infer_signature(X), **PINS), X, y)
    assert classifier.classes_.tolist() == [1, 0]
    assert classifier.predict_proba(X) == pytest.approx(P)


def test_margins(spark, logged):
    y = (CODES > 0).astype(int)
    model, own = fitted(spark, y, LinearSVC(labelCol="y", maxIter=5))
    margins = np.array([vector.toArray() for vector in own["rawPrediction"]])
    classifier = mc.ConformalClassifier(logged("spark", model, **PINS)).calibrate(X, y)
    assert classifier.predict_proba(X) == pytest.approx(special.softmax(margins, axis=1))


def test_a_regressor_that_skips_rows(spark, logged):
    last = LinearRegression(labelCol="y", predictionCol="amount", regParam=0.1)
    model, own = fitted(spark, CODES, last, invalid="skip")
    regressor = mc.ConformalRegressor(logged("spark", model, **PINS)).calibrate(X, CODES)
    assert regressor.predict(X) == pytest.approx(own["amount"].to_numpy())
    with pytest.raises(mc.ConformalError, match="answered 1 of 2 rows"):
        regressor.predict(X[:2].assign(region=["N", "W"]))
    with pytest.raises(mc.ConformalError, match=r"mlflow\.spark\.log_model"):
        mc.ConformalRegressor(model).calibrate(X, CODES)


def test_a_bare_model_on_vectors(spark, logged):
    rows = [(Vectors.dense(row), int(code)) for row, code in zip(ROWS, CODES, strict=True)]
    model = LogisticRegression(maxIter=5).fit(spark.createDataFrame(rows, ["features", "label"]))
    P = np.array([model.predictProbability(vector).toArray() for vector, _ in rows[:9]])
    uri = logged("spark", model, **PINS)
    for form in (np.asarray, lambda rows: {"features": rows}):
        classifier = mc.ConformalClassifier(uri).calibrate(form(ROWS), CODES)
        assert classifier.predict_proba(form(ROWS[:9])) == pytest.approx(P)


def test_a_logged_network_in_spark(spark, logged, tmp_path):
    example = ROWS[:2].astype("float32")
    uri = logged("pytorch", torch.nn.Linear(3, 1), input_example=example, pip_requirements=[])
    frame = spark.createDataFrame(X.drop(columns="region").assign(y=CODES))
    regressor = mc.ConformalRegressor(uri).calibrate(frame, "y")
    mc.save_model(regressor, tmp_path / "saved")
    udf = mlflow.pyfunc.spark_udf(spark, str(tmp_path / "saved"))
    upper = [row[0] for row in frame.select(udf("a", "b", "c")["upper"]).collect()]
    assert upper == pytest.approx(regressor.predict_interval(X)[:, 1], abs=1e-5)
