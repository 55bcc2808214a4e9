"""The unmodified ``mlflow models serve``, over HTTP on this machine."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import requests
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


@pytest.fixture(scope="module")
def post(predictor, tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model"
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


def records(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))


def test_every_format_and_batch_gives_the_local_answer(post, predictor):
    rows = X[3:60]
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
        ({"area": 1e300}, {}, "too large"),
    ],
)
def test_bad_requests_get_a_400_with_our_message(post, change, params, message):
    status, text = post({"dataframe_records": [records(X[:1])[0] | change], "params": params})
    assert status == 400
    assert message in text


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
