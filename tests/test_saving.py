"""Saving, loading, and the pyfunc in this process."""

import json
import os
import pickletools
import subprocess
import sys
import threading

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression
from synthetic import curved, forecasts, house_model, houses, plain, probabilities

import mlflow_conformal as mc

DATA = "data/conformal"


@pytest.fixture
def served(tmp_path):
    def save_and_load(predictor, **options):
        mc.save_model(predictor, tmp_path / "model", **options)
        return mlflow.pyfunc.load_model(tmp_path / "model")

    return save_and_load


@pytest.fixture
def pickled(tmp_path):
    model = LinearRegression().fit(*curved(50, 0))
    mc.save_model(mc.ConformalRegressor(model).calibrate(*curved(50, 1)), tmp_path / "pickled")
    return tmp_path / "pickled"


@pytest.mark.parametrize(
    "options",
    [
        {"difficulty": "knn", "mondrian": mc.Groups("zone", 5), "bounds": (0, None)},
        {"difficulty": "model", "mondrian": mc.Bins("difficulty", 2), "nonconformity": "relative"},
        {"nonconformity": "cqr", "weights": mc.DensityRatio(houses(80, 5)[0])},
        {"nonconformity": "cqr_leaves", "difficulty": "variance"},
        {"nonconformity": "cqr_residuals"},
        {"nonconformity": "distribution", "bounds": (-50, None)},
    ],
    ids=["knn", "model", "weights", "leaves", "residuals", "distribution"],
)
def test_every_part_survives_and_none_of_ours_is_pickled(options, served, tmp_path):
    train, (X, y) = houses(200, 0), houses(300, 1)
    predictor = mc.ConformalRegressor(house_model(*train), **options).calibrate(X, y, train)
    reply = served(predictor).predict(X, {"quantiles": [0.3], "thresholds": [200]})
    distribution = predictor.predict_distribution(X)
    assert np.array_equal(reply[["lower", "upper"]], predictor.predict_interval(X))
    assert np.array_equal(np.ravel(reply["quantiles"].tolist()), distribution.quantile(0.3))
    assert np.array_equal(np.ravel(reply["p_above"].tolist()), distribution.p_above(200))
    assert set(reply["calibration_id"]) == {predictor.calibration_id}
    assert (
        mc.describe(mc.load_model(tmp_path / "model")).settings == mc.describe(predictor).settings
    )
    words = [
        word
        for _, word, _ in pickletools.genops(
            (tmp_path / "model" / DATA / "objects.pkl").read_bytes()
        )
    ]
    assert not [word for word in words if str(word).startswith("mlflow_conformal")]


@pytest.mark.parametrize("labels", [["<=50K", ">50K"], [False, True], [3, 70]])
def test_replies_keep_the_labels_type(labels, served):
    X, codes = probabilities(400, 0, classes=2)
    y = np.array(labels)[codes]
    classifier = mc.ConformalClassifier(
        RandomForestClassifier(9).fit(X[:99], y[:99]), "raps"
    ).calibrate(X[99:], y[99:])
    model = served(classifier, confidence=0.95)
    [row] = model.predict(X[:1]).to_dict("records")
    assert list(row) == model.metadata.get_output_schema().input_names()
    assert {type(label) for label in [row["prediction"], *row["prediction_set"]]} == {
        type(labels[0])
    }
    assert row["p_values"] == dict(
        zip(map(str, labels), classifier.predict_p(X[:1])[0], strict=True)
    )
    assert (row["confidence"], row["category"], row["status"]) == (0.95, None, "ok")
    assert "empty" in set(model.predict(X, {"confidence": 0.05})["status"])
    assert (
        len({p[str(labels[0])] for p in model.predict(X[[0] * 9], {"smoothing": True})["p_values"]})
        == 9
    )
    assert model.predict(X[:0]).shape == (0, 8)
    assert "quantiles" not in {param.name for param in model.metadata.get_params_schema().params}


def test_per_row_thresholds_come_first(served):
    X, y = forecasts(200, 0)
    predictor = mc.ConformalRegressor(mc.Column("h")).calibrate(X, y)
    reply = served(predictor, threshold_column="limit").predict(
        X.assign(limit=y), {"thresholds": [50]}
    )
    distribution = predictor.predict_distribution(X)
    assert (
        reply["p_below"].tolist()
        == np.column_stack([distribution.cdf(y), distribution.cdf(50)]).tolist()
    )


def test_per_row_quantile_levels_come_first(served):
    X, y = forecasts(200, 0)
    predictor, levels = mc.ConformalRegressor(mc.Column("h")).calibrate(X, y), np.arange(200) / 250
    model, distribution = (
        served(predictor, quantile_column="service"),
        predictor.predict_distribution(X),
    )
    reply = model.predict(X.assign(service=levels + 0.1), {"quantiles": [0.5]})
    expected = [distribution.quantile(levels + 0.1), distribution.median()]
    assert reply["quantiles"].tolist() == np.column_stack(expected).tolist()
    assert len(model.predict(X.assign(service=0.5)[:0])) == 0
    with pytest.raises(mc.ConformalError, match="strictly between 0 and 1 in 1 row"):
        model.predict(X.assign(service=levels))
    with pytest.raises(mc.ConformalError, match="quantile_column needs a regressor"):
        mc.save_model(
            mc.ConformalRegressor(mc.Column(0)).calibrate(y[:, None], y), "m2", quantile_column="p"
        )


def test_limits_on_a_request(served):
    model = served(plain())
    with pytest.raises(mc.ConformalError, match="Too many thresholds: 1,001"):
        model.predict(pd.DataFrame({"h": [0.5]}), {"thresholds": [1.0] * 1001})
    with pytest.raises(mc.ConformalError, match="Too many cells"):
        model.predict(pd.DataFrame({"h": np.full(30_000, 0.5)}), {"quantiles": [0.5] * 1000})


def test_a_wide_numeric_table_takes_every_request_form(served):
    X, y = curved(300, 0, width=40)
    X = pd.DataFrame(X).add_prefix("x")
    predictor = mc.ConformalRegressor(RandomForestRegressor(5).fit(X[:99], y[:99])).calibrate(
        X[99:], y[99:]
    )
    model = served(predictor)
    assert model.metadata.get_input_schema() is None
    for form in (X.to_numpy(), X.iloc[:, ::-1], X.to_dict("list"), X.astype(str)):
        assert np.array_equal(
            model.predict(form)[["lower", "upper"]], predictor.predict_interval(X)
        )
    with pytest.raises(mc.ConformalError, match="'x3' must hold numbers"):
        model.predict(X.assign(x3="many"))


def test_lambdas_and_the_users_modules_load_in_a_fresh_process(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "my_scale.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "src" / "my_rules.py").write_text(
        "import my_scale\ndef hard(X):\n    return my_scale.double(X['sigma'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "src")
    import my_rules

    X, y = forecasts(300, 0)
    predictor = mc.ConformalRegressor(
        mc.Column("h"), difficulty=my_rules.hard, mondrian=lambda X: X["h"] > 50
    )
    mc.save_model(predictor.calibrate(X, y), tmp_path / "model")
    script = f"""
import mlflow, pandas, mlflow_conformal
model = mlflow.pyfunc.load_model({str(tmp_path / "model")!r})
print(model.predict(pandas.DataFrame({X[:1].to_dict("list")}))["upper"][0])"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd="/", text=True)
    assert float(printed) == predictor.predict_interval(X[:1])[0, 1]


def test_requirements_are_pinned_and_never_name_this_package(tmp_path):
    import lightgbm

    model = lightgbm.LGBMRegressor(n_estimators=2, verbose=-1).fit(*curved(50, 0))
    predictor = mc.ConformalRegressor(model).calibrate(*curved(50, 1))
    mc.save_model(predictor, tmp_path / "m", extra_pip_requirements=["six>=1"])
    lines = (tmp_path / "m" / "requirements.txt").read_text().split()
    assert {f"lightgbm=={lightgbm.__version__}", f"numpy=={np.__version__}", "six>=1"} <= set(lines)
    assert not [line for line in lines if "conformal" in line or "pytest" in line]
    assert (tmp_path / "m" / "code" / "mlflow_conformal" / "__init__.pyi").exists()


def test_saving_is_all_or_nothing(tmp_path):
    lock = threading.Lock()
    predictor = plain(mondrian=lambda X: X["h"] > lock.locked())
    with pytest.raises(mc.ConformalError, match="cannot pickle"):
        mc.save_model(predictor, tmp_path / "model")
    assert os.listdir(tmp_path) == []  # noqa: PTH208
    mc.save_model(plain(), tmp_path / "model")
    with pytest.raises(mc.ConformalError, match="not empty"):
        mc.save_model(plain(50), tmp_path / "model")
    assert len(mc.load_model(tmp_path / "model").calibration_.scores) == 2000


@pytest.mark.parametrize("name", ["manifest.json", "arrays.npz", "objects.pkl"])
@pytest.mark.parametrize("harm", ["delete", "truncate", "alter"])
def test_damage_is_refused_by_name(pickled, name, harm):
    file = pickled / DATA / name
    content = file.read_bytes()
    file.unlink()
    if harm != "delete":
        altered = (
            content.replace(b"0.9", b"0.8")
            if name.endswith("json")
            else content[:-9] + b"x" + content[-8:]
        )
        file.write_bytes(content[:-20] if harm == "truncate" else altered)
    for load in (mc.load_model, mlflow.pyfunc.load_model):
        with pytest.raises(mc.ConformalError, match=f"damaged: {name}"):
            load(pickled)


def test_a_newer_format_is_refused(pickled):
    (pickled / DATA / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(mc.ConformalError, match="format_version 99"):
        mc.load_model(pickled)


@pytest.mark.parametrize(
    "switch", ["MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "MLFLOW_ALLOW_MODEL_CODE_EXECUTION"]
)
def test_mlflows_switches_stop_pickles_but_not_plain_data(pickled, tmp_path, monkeypatch, switch):
    mc.save_model(plain(), tmp_path / "plain")
    monkeypatch.setenv(switch, "False")
    with pytest.raises(mc.ConformalError, match=switch):
        mc.load_model(pickled)
    assert mc.load_model(tmp_path / "plain").calibration_id == plain().calibration_id


def test_text_in_any_dtype_and_a_lone_gap(served):
    X, y = houses(300, 1)
    X.loc[::7, "code"] = np.nan
    predictor = mc.ConformalRegressor(house_model(X[:100], y[:100])).calibrate(X[100:], y[100:])
    model, gap = served(predictor), int(np.flatnonzero(X["street"].isna() & X["code"].notna())[0])
    arrow = X.assign(**X[["street", "code"]].convert_dtypes(dtype_backend="pyarrow"))
    shuffled = X.sample(frac=1, random_state=0)
    assert np.array_equal(model.predict(shuffled)["prediction"], predictor.predict(shuffled))
    for form in (arrow, X.astype({"street": "category"})):
        assert np.array_equal(model.predict(form)["prediction"], predictor.predict(X))
    assert (
        model.predict(X[gap : gap + 1].assign(street=np.nan))["prediction"][gap]
        == predictor.predict(X)[gap]
    )


def test_a_missing_category_is_not_taken_for_the_word_na(served):
    rows = pd.DataFrame({"h": 0.5, "g": ["NA", "EU"] * 30})
    predictor = mc.ConformalRegressor(mc.Column("h"), mondrian=mc.Groups("g")).calibrate(
        rows, range(60)
    )
    assert served(predictor).predict(rows[:2].assign(g=["NA", None]))["status"].tolist() == [
        "ok",
        "unseen_category",
    ]
