"""A real local Spark gives the answers of one process."""

import os
import shutil
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from synthetic import forecasts, probabilities

import mlflow_conformal as mc

pyspark = pytest.importorskip("pyspark")
pytestmark = [
    pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java"),
    pytest.mark.xdist_group("spark"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(scope="module")
def spark():
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "250",
    }
    session = pyspark.sql.SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    yield session
    session.stop()


def regression(n, seed):
    X, y = forecasts(n, seed)
    return X.assign(y=y)


def classification(n, seed, labels=("a", "b", "c")):
    P, y = probabilities(n, seed, classes=3)
    return pd.DataFrame(P).add_prefix("p").assign(y=np.array(labels)[y])


def regressor(**options):
    train = regression(300, 0)
    forest = RandomForestRegressor(20, random_state=0).fit(train[["h", "sigma"]], train["y"])
    return mc.ConformalRegressor(forest, **options)


def classifier(labels=("a", "b", "c"), **options):
    train = classification(300, 0, labels)
    return mc.ConformalClassifier(
        RandomForestClassifier(20, random_state=0).fit(train.drop(columns="y"), train["y"]),
        **options,
    )


def through_udf(spark, predictor, rows, path, params):
    mc.save_model(predictor, path)
    udf = mlflow.pyfunc.spark_udf(spark, str(path), env_manager="local", params=params)
    answers = [
        row.out.asDict() for row in spark.createDataFrame(rows).select(udf().alias("out")).collect()
    ]
    assert answers == mlflow.pyfunc.load_model(path).predict(rows, params).to_dict("records")
    return answers


def test_udf_of_a_regressor_with_null_ends(spark, tmp_path):
    predictor = regressor(difficulty="variance", mondrian=mc.Groups("region")).calibrate(
        regression(600, 1), "y"
    )
    rows = regression(600, 2)
    rows.loc[[0, *range(300, 600)], "region"] = "west"
    answers = through_udf(
        spark, predictor, rows, tmp_path / "m", {"quantiles": [0.1, 0.9999], "thresholds": [50.0]}
    )
    assert (answers[0]["lower"], answers[0]["status"], answers[1]["quantiles"][1]) == (
        None,
        "unseen_category",
        None,
    )


@pytest.mark.parametrize("labels", [("a", "b", "c"), (1, 5, 9)])
def test_udf_of_a_classifier_with_empty_sets(spark, tmp_path, labels):
    predictor = classifier(labels).calibrate(classification(600, 1, labels), "y")
    answers = through_udf(
        spark, predictor, classification(300, 2, labels), tmp_path / "m", {"confidence": 0.4}
    )
    assert {len(row["prediction_set"]) for row in answers} == {0, 1}


@pytest.mark.parametrize(
    ("make", "rows", "options"),
    [
        (regressor, regression, {"difficulty": "variance", "mondrian": mc.Bins("prediction", 3)}),
        (classifier, classification, {"mondrian": mc.ByClass()}),
    ],
)
def test_calibrate_and_evaluate(spark, make, rows, options):
    calibration, test = rows(900, 1), rows(700, 2).assign(side=np.arange(700) % 2)
    local = make(**options).calibrate(calibration, "y")
    spread = make(**options).calibrate(spark.createDataFrame(calibration), "y")
    assert spread.calibration_id == local.calibration_id
    expected, found = (
        mc.evaluate(spread, form, "y", groups="side")
        for form in (test, spark.createDataFrame(test))
    )
    pd.testing.assert_frame_equal(found.groups, expected.groups)
    assert found.metrics["ks_statistic"] == pytest.approx(
        expected.metrics["ks_statistic"], abs=0.05
    )


def test_learning_rows_are_set_apart_and_errors_come_back_as_ours(spark):
    frame = spark.createDataFrame(regression(900, 1))
    assert 550 < len(regressor(difficulty="knn").calibrate(frame, "y").ledger) < 650
    with pytest.raises(mc.ConformalError, match="outside bounds"):
        regressor(bounds=(50, None)).calibrate(frame, "y")
