"""What a model keeps of its input's values, and how later input gets the same form."""

import io
from datetime import UTC, datetime

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from synthetic import gaussian

import mlflow_conformal as mc
from mlflow_conformal.core.parts import restore
from mlflow_conformal.flavor.serving import ServedPredictor, ServingOptions
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.fingerprints import fingerprints
from mlflow_conformal.inputs.table import Schema


def refused(message):
    return pytest.raises(mc.ConformalError, match=message)


def served(predictor):
    return ServedPredictor(predictor, ServingOptions(0.9))


def customers(n, seed):
    X, y = gaussian(n, seed)
    return X.assign(
        account=[f"{123456 + i:08d}" for i in range(n)],
        name=[f"Person{i}" + " " * (i % 2) for i in range(n)],
        email=pd.Categorical([f"user{i}@example.com" for i in range(n)]),
        zone=pd.Categorical(np.resize(["a", "b", "c"], n), ["c", "a", "b"]),
    ), y


def dropping():
    return make_pipeline(make_column_transformer(("passthrough", ["h"])), LinearRegression())


@pytest.mark.parametrize(
    "make",
    [
        lambda: mc.ConformalRegressor(lambda X: X["h"], mondrian=mc.Groups("zone")),
        lambda: mc.ConformalRegressor(dropping().fit(*customers(50, 1)), difficulty="knn"),
        lambda: mc.ConformalRegressor(dropping(), cv=3),
        lambda: mc.ConformalRegressor(mc.Column("h"), difficulty=lambda X: X["email"].isna() + 1),
    ],
    ids=["function", "pipeline", "cv", "column"],
)
def test_values_that_nothing_reads_are_not_saved(make, tmp_path):
    X, y = customers(300, 0)
    predictor = make().fit(X, y)
    mc.save_model(predictor, tmp_path / "m")
    saved = b"".join(path.read_bytes() for path in tmp_path.glob("m/data/*/*"))
    assert not [text for text in (b"00123", b"Person", b"@example") if text in saved]
    assert predictor.schema.disclosures() == []
    reply = mlflow.pyfunc.load_model(tmp_path / "m").predict(X)
    assert np.array_equal(reply[["lower", "upper"]], predictor.predict_interval(X))


@pytest.mark.parametrize(
    "use",
    [
        lambda zone: zone.cat.codes,
        lambda zone: zone == "b",
        lambda zone: pd.get_dummies(zone).to_numpy() @ [1, 2, 4],
        lambda zone: np.full(len(zone), len(zone.cat.categories)),
    ],
    ids=["codes", "values", "dummies", "count"],
)
@pytest.mark.parametrize("user", ["model", "difficulty"])
def test_levels_that_are_read_are_kept(use, user):
    X, y = customers(300, 0)
    options = {"model": mc.Column("h"), user: lambda X: use(X["zone"]) + 1.0}
    predictor = mc.ConformalRegressor(**options).calibrate(X, y)
    assert predictor.schema.disclosures() == ["the 3 levels of column 'zone'"]
    alone = predictor.predict_interval(X[1:2].astype({"zone": object}))
    assert np.array_equal(alone, predictor.predict_interval(X)[1:2])


def test_levels_are_kept_for_one_rare_value_and_for_codes_that_only_neighbours_see():
    X, y = customers(1000, 0)
    rare = mc.ConformalRegressor(lambda X: X["email"] == "user777@example.com").calibrate(X, y)
    assert rare.schema.disclosures() == ["the 1,000 levels of column 'email'"]
    codes = FunctionTransformer(lambda X: np.column_stack([X["h"], X["zone"].cat.codes]))
    model = make_pipeline(codes, LinearRegression()).fit(*customers(50, 1))
    model[-1].coef_[1] = 0
    near = mc.ConformalRegressor(model, difficulty="knn").calibrate(X, y)
    assert near.schema.disclosures() == ["the 3 levels of column 'zone'"]


def test_without_categoricals_the_model_runs_once():
    calls = []
    mc.ConformalRegressor(lambda X: calls.append(1) or X["h"]).calibrate(*gaussian(50, 0))
    assert calls == [1]


@pytest.mark.parametrize(
    "levels",
    [
        ["x", "007"],
        [3, 70],
        [0.5, 2.0],
        [False, True],
        pd.to_datetime(["2024-01-01", "2024-07-01"]),
        pd.to_datetime(["2024-01-01", "2024-07-01"]).tz_localize("Europe/Oslo"),
        pd.interval_range(0, 2),
    ],
    ids=["text", "whole", "float", "boolean", "time", "zoned", "interval"],
)
def test_a_categorical_without_levels_keeps_its_values_and_fingerprints(levels):
    X = pd.DataFrame({"c": pd.Categorical.from_codes([1, 0, -1], levels)})
    full = Schema.of(X)
    bare = full.with_columns([full.types["c"].without_levels()])
    for rows in (X, X[:2], X[2:], X[:2].astype(object)):
        assert bare.read(rows).data()["c"].dtype == "category"
        y = np.zeros(len(rows))
        assert np.array_equal(*(fingerprints(schema.read(rows), y) for schema in (full, bare)))


@pytest.mark.parametrize(
    ("texts", "sent", "meant"),
    [
        (["00123", "45678", "n/a"], [7, 12.0], ["00007", "00012"]),
        (["007", "1234"], [7, 4321], ["007", "4321"]),
        (["0", "12", "0.5", "A1"], [7, 1.5], ["7", "1.5"]),
        (["true", "false", "maybe"], [True], ["true"]),
        (["007", "12"], [7], None),
        (["1.50", "2.25"], [1.5], None),
        (["007", "012"], [1.5], None),
        (["12345678901234567891"], [1.2345678901234567e19], None),
    ],
)
def test_a_number_in_a_text_column_is_spelt_by_its_format_or_refused(texts, sent, meant):
    text = ColumnType.of("c", pd.Series(texts))
    for kind in (text, ColumnType.of("c", pd.Series(texts, dtype="category")).without_levels()):
        assert kind.disclosure() is None
        if meant is None:
            with refused("Send the column as JSON strings"):
                kind.conform(pd.Series(sent, dtype=object))
        else:
            assert kind.conform(pd.Series(sent, dtype=object)).tolist() == meant


def test_the_values_that_format_1_kept_are_used_and_disclosed():
    state = {"name": "c", "kind": "text", "dtype": "object", "fragile": ["NA", "007", "WD "]}
    schema = Schema([restore(ColumnType, state)])
    assert schema.read({"c": [7, 12]}).column("c").tolist() == ["007", "12"]
    assert schema.disclosures() == ["2 values of column 'c'"]


@pytest.mark.parametrize("dtype", [None, "category"])
def test_times_with_and_without_zones_are_not_mixed(dtype):
    times = pd.Series(pd.to_datetime(["2024-01-01 09:00", "2024-07-01 09:00"]))
    bare, zoned = (
        ColumnType.of("t", pd.Series(column, dtype=dtype))
        for column in (times, times.dt.tz_localize("Europe/Oslo"))
    )
    local, instant = datetime(2024, 7, 1, 9), datetime(2024, 7, 1, 7, tzinfo=UTC)
    for kind, good, bad in [(bare, local, instant), (zoned, instant, local)]:
        for spell in (lambda time: time, datetime.isoformat):
            found = kind.conform(pd.Series([spell(good), None]))
            assert (found[0].hour, pd.isna(found[1])) == (9, True)
            assert dtype is None or found.cat.codes.tolist() == [1, -1]
            for sent in ([bad], [good, bad], [bad, None, good]):
                with refused("time zone.* in 1 row"):
                    kind.conform(pd.Series([time and spell(time) for time in sent]))


@pytest.mark.parametrize("seen", [["NA", "EU"], ["NA", "EU", None]])
def test_a_gap_that_may_be_a_lost_word_is_refused_only_if_it_matters(seen):
    X, y = gaussian(60, 0)
    X["g"] = np.resize(np.array(seen, object), 60)
    request = pd.read_csv(io.StringIO("h,g\n0.5,NA\n0.5,EU"))
    reads = served(mc.ConformalRegressor(lambda X: X["g"] == "NA").calibrate(X, y))
    with refused("'g' is missing in 1 row, or held 'NA'"):
        reads.predict(request)
    assert reads.predict(X)["prediction"].tolist() == (X["g"] == "NA").tolist()
    ignores = served(mc.ConformalRegressor(lambda X: X["h"]).calibrate(X, y))
    assert len(ignores.predict(request)) == 2


@pytest.mark.parametrize("first", [[1.5, 2.5], [30, 41], ["x", "y"]])
@pytest.mark.parametrize("rows", [1, 2])
def test_shifted_columns_are_refused(first, rows):
    last = ["u", "v"] if first[0] == "x" else [5.5, 6.5]
    X = pd.DataFrame({"a": first, "b": last, "c": last})
    model = served(mc.ConformalRegressor(lambda X: np.zeros(len(X))).calibrate(X, [0, 1]))
    body = X[:rows].to_csv(index=False, header=False).replace("\n", ",\n")
    for complete in (True, None):  # Format 1 does not know.
        model.predictor.schema.types["c"].complete = complete
        with refused("end in a comma"):
            model.predict(pd.read_csv(io.StringIO("a,b,c\n" + body)))


def test_the_reply_has_the_index_of_the_input(tmp_path):
    X, y = gaussian(60, 0)
    X = X.assign(rooms=np.arange(60) % 4, income=X["h"].where(X["h"] > 0))[["rooms", "h", "income"]]
    mc.save_model(mc.ConformalRegressor(lambda X: X["h"]).calibrate(X, y), tmp_path / "m")
    model, blank = mlflow.pyfunc.load_model(tmp_path / "m"), X[X["income"].isna()]
    for rows in [
        X.sample(frac=1, random_state=0),
        X.iloc[[5, 5, 2]],
        X.set_index(["rooms", "h"], drop=False),
        blank,
        blank[:1],
        blank.set_axis([f"id{i}" for i in blank.index]),
        blank.set_index("h", drop=False),
    ]:
        pd.testing.assert_series_equal(
            model.predict(rows)["prediction"], rows["h"], check_names=False
        )
