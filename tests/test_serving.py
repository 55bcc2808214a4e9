"""The unmodified ``mlflow models serve``, over HTTP on this machine."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from packaging.version import Version
from synthetic import house_model, houses

import mlflow_conformal as mc
from mlflow_conformal.cli.server import serving

pytestmark = pytest.mark.xdist_group("serving")
X, Y = houses(600, 1)
X["country"] = np.where(np.arange(600) < 3, "FR", np.where(np.arange(600) % 2, "NO", "SE"))
X["code"] = X["code"].replace("A1", "NA")


@pytest.fixture(scope="module")
def predictor():
    options = {"difficulty": "variance", "mondrian": mc.Groups("country")}
    return mc.ConformalRegressor(
        house_model(houses(300, 0)[0].replace("A1", "NA"), houses(300, 0)[1]), **options
    ).calibrate(X, Y)


@contextmanager
def posting(predictor, path):
    mc.save_model(predictor, path)
    with serving(str(path)) as server:

        def send(body, kind="application/json"):
            data = body if isinstance(body, str) else json.dumps(body)
            reply = requests.post(f"{server.url}/invocations", data, headers={"Content-Type": kind})
            parsed = json.loads(
                reply.text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON")
            )
            return parsed["predictions"] if reply.ok else (reply.status_code, parsed["message"])

        yield send


@pytest.fixture(scope="module")
def post(predictor, tmp_path_factory):
    with posting(predictor, tmp_path_factory.mktemp("served") / "model") as send:
        yield send


def assert_refused(reply, message):
    assert reply[0] == 400
    assert message in reply[1]


def records(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))


def test_every_format_and_batch_gives_the_local_answer(post, predictor):
    rows = X[3:80].query("code != 'NA'")
    split = json.loads(
        rows.iloc[:, ::-1].to_json(orient="split", date_format="iso", double_precision=15)
    )
    replies = [
        post({"dataframe_records": records(rows)}),
        post({"dataframe_split": split}),
        post(rows.to_csv(index=False), "text/csv"),
        [post({"dataframe_records": [row]})[0] for row in records(rows)],
        [post(rows[i : i + 1].to_csv(index=False), "text/csv")[0] for i in range(len(rows))],
    ]
    if Version(mlflow.__version__).release < (3, 19):  # No signature keeps CSV's 007 as text.
        assert_refused(replies[2], "JSON strings")
        del replies[4], replies[2]
    for reply in replies:
        assert reply == replies[0]
    assert [[row["lower"], row["upper"]] for row in replies[0]] == predictor.predict_interval(
        rows
    ).tolist()
    assert [row["category"] for row in replies[0]] == rows["country"].tolist()


def test_unbounded_rows_are_null_and_say_why(post):
    rows = records(X[:3].assign(country=["SE", "FR", "se"]))
    reply = post(
        {"dataframe_records": rows, "params": {"quantiles": [0.05, 0.5], "thresholds": [200]}}
    )
    assert [row["status"] for row in reply] == ["ok", "unbounded", "unseen_category"]
    assert [(row["lower"], row["upper"]) == (None, None) for row in reply] == [False, True, True]
    assert [row["quantiles"].count(None) for row in reply] == [0, 1, 2]
    assert (reply[2]["p_below"], reply[2]["p_above"]) == ([1], [1])
    assert list(reply[0]) == list(post({"dataframe_records": rows})[0])


def test_values_are_passed_on_as_meant(post, predictor):
    [row] = records(X[9:10])
    for sent, meant in [
        ({"rooms": 1.7}, {"rooms": 1.7}),
        ({"rooms": None}, {"rooms": np.nan}),
        ({"garden": "false"}, {"garden": False}),
    ]:
        [reply] = post({"dataframe_records": [row | sent]})
        assert reply["prediction"] == pytest.approx(
            predictor.model.predict(X[9:10].assign(**meant))[0]
        )


def test_the_word_na_and_a_gap_are_never_taken_for_each_other(post, predictor):
    rows = X[3:5]
    word, gap = rows.assign(code=["NA", "007"]), rows.assign(code=[None, "007"])
    assert predictor.predict(word)[0] != predictor.predict(gap)[0]
    for sent, meant in [(word, word), (gap[:1], gap[:1]), (gap.fillna({"code": "<NA>"}), gap)]:
        reply = post({"dataframe_records": records(sent)})
        assert [row["prediction"] for row in reply] == predictor.predict(meant).tolist()
    for sent in (word, word[:1]):
        assert_refused(post(sent.to_csv(index=False), "text/csv"), "'code' is missing in 1 row, or")
    reply = post({"dataframe_records": records(gap)})
    if reply[0] == 400:  # With pandas 3, MLflow gives us this request as it gives the CSV one.
        assert_refused(reply, "with '<NA>' for a value")
    else:
        assert [row["prediction"] for row in reply] == predictor.predict(gap).tolist()


class TestNumbersAndTimes:
    @pytest.fixture(scope="class")
    @staticmethod
    def post(tmp_path_factory):
        rows = houses(60, 0)[0][["rooms", "area"]].assign(
            at=pd.date_range("2024-01-01", periods=60, freq="h", tz="America/New_York"),
            age=np.linspace(0, 9, 60),
        )
        predictor = mc.ConformalRegressor(lambda X: X["at"].dt.hour).calibrate(rows, range(60))
        with posting(predictor, tmp_path_factory.mktemp("served") / "model") as send:
            yield send

    def test_a_time_needs_its_zone_alone_and_in_a_batch(self, post):
        def ask(*times):
            rows = [{"rooms": 1, "area": 2.5, "at": time, "age": 0.5} for time in times]
            return post({"dataframe_records": rows})

        reply = ask("2024-01-02T00:00Z", "2024-01-02 01:00:00+01", "2024-01-01T19:00-0500")
        assert [row["prediction"] for row in reply] == [19] * 3
        for others in ([], ["2024-01-02T00:00Z"]):
            assert_refused(ask("2024-01-02T00:00", *others), "needs a time zone, but has none in 1")

    @pytest.mark.parametrize("n", [1, 2, 3])
    @pytest.mark.parametrize(
        ("header", "row"),
        [
            ("rooms,area,at,age", "{},50.5,2024-01-02T00:00Z,3.5"),
            ("area,rooms,age,at,unused", "{}.5,2,3.5,2024-01-02T00:00Z,7"),
            ("id,at,age,area,rooms", "{},2024-01-02T00:00Z,3.5,50.5,2"),
        ],
    )
    def test_csv_rows_that_end_in_a_comma(self, post, header, row, n):
        rows = [row.format(i * i + 1) for i in range(n)]
        assert len(post("\n".join([header, *rows]), "text/csv")) == n
        assert len(post(",\n".join([header, *rows, ""]), "text/csv")) == n
        assert post(header + "\n" + ",\n".join([*rows, ""]), "text/csv")[0] == 400


@pytest.mark.parametrize("as_frame", [True, False])
def test_one_text_column_takes_every_request_form(tmp_path, as_frame):
    texts = ["a" * (n % 5 + 1) for n in range(40)]
    predictor = mc.ConformalRegressor(lambda X: [len(text) for text in np.ravel(X)]).calibrate(
        pd.DataFrame({"text": texts}) if as_frame else texts, range(40)
    )
    with posting(predictor, tmp_path / "model") as post:
        for sent in (["a", "bb"], ["bb"], []):
            nested, named = [[text] for text in sent], [{"text": text} for text in sent]
            for form in (sent, nested, named, {"text": sent}) if sent else ({"text": []},):
                for key in ("inputs", "instances"):
                    reply = post({key: form})
                    assert [row["prediction"] for row in reply] == list(map(len, sent)), form
        assert post({"inputs": [["a", "b"], ["c", "d"]]})[0] == 400


def test_zero_rows(post):
    assert post({"dataframe_split": {"columns": list(X), "data": []}}) == []


@pytest.mark.parametrize(
    ("change", "params", "message"),
    [
        ({}, {"confidence": 90}, "For 90%, pass 0.9"),
        ({}, {"confidence": 1}, "strictly between"),
        ({}, {"alpha": 0.1}, "no param 'alpha'"),
        ({}, {"quantiles": [0.5, None]}, "A quantile must be"),
        ({}, {"thresholds": [None]}, "threshold is missing"),
        ({"garden": "maybe"}, {}, "'garden' is neither true nor false in 1 row"),
        ({"rooms": "three"}, {}, "'rooms' must hold numbers"),
        ({"sold": "01/02/2020"}, {}, "'sold' holds dates"),
        ({"sold": "2020-02-01T00:00+02:00"}, {}, "'sold' had no time zone at calibration"),
        ({"code": 7}, {}, "'code' holds text, and a number in it could be spelt in several"),
        ({"area": 1e300}, {}, "too large"),
    ],
)
def test_bad_requests_get_a_400_with_our_message(post, change, params, message):
    body = {"dataframe_records": [records(X[:1])[0] | change], "params": params}
    assert_refused(post(body), message)


def test_a_missing_column_is_named(post):
    status, text = post({"dataframe_records": records(X[:1].drop(columns="zone"))})
    assert (status, "'zone'" in text) == (400, True)


def test_overlapping_requests_do_not_mix(post):
    bodies = [
        {"dataframe_records": records(X[i : i + 5]), "params": {"confidence": 0.5 + i / 100}}
        for i in range(40)
    ]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(post, bodies)) == [post(body) for body in bodies]


@pytest.mark.parametrize(
    ("name", "target", "flags"),
    [
        ("qsar_biodeg.csv", "experimental_class", ["--mondrian", "class"]),
        (
            "bank8FM.csv",
            "rej",
            ["--mondrian", "prediction:5", "--nonconformity", "signed", "--min", 0],
        ),
        (
            "ames_housing.csv",
            "SalePrice",
            ["--difficulty", "variance", "--drop", "Order", "--drop", "PID"],
        ),
    ],
)
@pytest.mark.slow
def test_real_tables_from_the_command_line_to_http(cli, real_table, name, target, flags):
    features, y = real_table(name, target)
    n = len(y) // 4
    features[n:].assign(**{target: y[n:]}).to_csv("table.csv", index=False)
    cli("calibrate", "table.csv", "--target", target, "--register", "m", "--no-plots", *flags)
    with serving("models:/m/1") as server:
        reply = pd.DataFrame(server.ask({"dataframe_records": records(features[:n])}))
    if "lower" in reply:
        covered = (reply["lower"] <= y[:n]) & (y[:n] <= reply["upper"])
    else:
        covered = [
            label in kept for label, kept in zip(y[:n], reply["prediction_set"], strict=True)
        ]
    assert np.mean(covered) == pytest.approx(0.9, abs=3 * np.sqrt(0.09 * 2.33 / n))
