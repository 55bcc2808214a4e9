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
    pytest.mark.slow,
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


@pytest.mark.parametrize("labels", [("a", "b", "c"), (False, True, True)])
def test_udf_of_a_controller_with_referred_rows(spark, tmp_path, labels):
    controller = mc.RiskController(classifier(labels).model, accuracy=0.85)
    controller.calibrate(spark.createDataFrame(classification(900, 1, labels)), "y")
    rows = classification(300, 2, labels)
    mc.save_model(controller, tmp_path / "m", pip_requirements=[])
    udf = mlflow.pyfunc.spark_udf(spark, str(tmp_path / "m"), params={"confidence": 0.8})
    answers = [row.out for row in spark.createDataFrame(rows).select(udf().alias("out")).collect()]
    expected = controller.decide(rows, 0.8)
    assert set(expected) == {None, *labels}
    assert [row.referred for row in answers] == pd.isna(expected).tolist()
    null = "None" if isinstance(labels[0], str) else None  # MLflow spells it out among text.
    assert all(
        row.decision in (one, null if one is None else one)
        for row, one in zip(answers, expected, strict=True)
    )


def test_udf_of_probabilities_and_of_sets_of_labels(spark, tmp_path):
    rows = classification(600, 1)
    calibrated = mc.VennAbers(classifier().model).calibrate(rows, "y")
    [first, *_] = through_udf(spark, calibrated, rows[:50], tmp_path / "p", None)
    assert first["lower"]["a"] < first["upper"]["a"]
    tagged = rows.assign(a=rows["y"] == "a", b=rows["y"] == "b")
    controller = mc.RiskController(mc.Column(["p0", "p1"]), recall=0.9)
    controller.calibrate(spark.createDataFrame(tagged), ["a", "b"])
    answers = through_udf(spark, controller, rows[:50], tmp_path / "s", None)
    assert {tuple(row["decision"]) for row in answers} == {(), ("a",), ("b",), ("a", "b")}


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
    assert 550 < len(regressor(difficulty="knn").calibrate(frame, "y").calibration_.scores) < 650
    with pytest.raises(mc.ConformalError, match="outside bounds"):
        regressor(bounds=(50, None)).calibrate(frame, "y")


def test_an_instant_has_one_hour_in_every_session_and_request(spark, tmp_path):
    def frame(start, zone):
        spark.conf.set("spark.sql.session.timeZone", zone)
        return spark.range(start, start + 48, numPartitions=1).selectExpr(
            "timestamp_seconds(1704153600 + 3600 * id) as at", "double((19 + id) % 24) as y"
        )

    def hour(X):
        return (X["at"] - pd.Timestamp("2024-01-01")).dt.components["hours"]

    try:
        predictor = mc.ConformalRegressor(hour).calibrate(frame(0, "America/New_York"), "y")
        mc.save_model(predictor, tmp_path / "m")
        udf = mlflow.pyfunc.spark_udf(spark, str(tmp_path / "m"), env_manager="local")
        for zone in ("America/New_York", "Asia/Tokyo", None):
            rows = frame(48, zone or "UTC")
            if zone is None:
                spark.conf.unset("spark.sql.session.timeZone")
            assert mc.evaluate(predictor, rows, "y").metrics["coverage_90"] == 1
            answers = rows.select("y", udf().alias("out")).collect()
            assert [row.out.prediction for row in answers] == [row.y for row in answers], zone
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    times = ["2024-01-02T00:00Z", "2024-01-02T09:00+09:00", "2024-01-01T19:00"]
    with mc.serving(str(tmp_path / "m")) as server:
        assert [row["prediction"] for row in server.ask({"inputs": times})] == [19] * 3


def test_a_null_in_spark_is_a_gap_where_na_is_a_value(spark, tmp_path):
    rows = pd.DataFrame({"h": 0.5, "g": ["NA", "EU", None] * 20})
    predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("g"))
    mc.save_model(predictor.calibrate(rows, range(60)), tmp_path / "m")
    udf = mlflow.pyfunc.spark_udf(spark, str(tmp_path / "m"), env_manager="local")
    frame = spark.createDataFrame([(0.5, "EU"), (0.5, None)], "h double, g string").coalesce(1)
    assert [row[0].category for row in frame.select(udf()).collect()] == ["EU", "(missing)"]
