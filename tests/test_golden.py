"""Models that earlier releases saved must open whole. Never regenerate ``golden/``."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression
from synthetic import curved, identity, probabilities

import mlflow_conformal as mc
from mlflow_conformal.core.parts import Part
from mlflow_conformal.storage.codec import Contents

GOLDEN = Path(__file__).parent / "golden"


@pytest.mark.parametrize(
    "folder", sorted(GOLDEN.glob("format-*/*/")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_a_golden_model_gives_its_answers_and_knows_its_rows(folder):
    expected = json.loads((folder / "expected.json").read_text())
    reply = mlflow.pyfunc.load_model(folder).predict(
        pd.DataFrame(expected["request"]), expected["params"]
    )
    for found, wanted in zip(reply.to_dict("records"), expected["reply"], strict=True):
        assert list(found) == list(wanted)
        assert found == {name: pytest.approx(value, abs=1e-10) for name, value in wanted.items()}
    with pytest.raises(mc.ConformalError, match=r"12 of the 12 test rows"):
        mc.gate(mc.load_model(folder), pd.DataFrame(expected["calibration_rows"]), "y")


def saved_names(folder):
    """What each kind of part saves, from predictors that use them all."""
    train, rows, classes = curved(120, 0), curved(120, 1), probabilities(60, 0)
    forest = RandomForestRegressor(40).fit(*train)
    mlflow.sklearn.save_model(LinearRegression().fit(*train), folder / "a", pip_requirements=[])
    mlflow.pyfunc.save_model(folder / "b", python_model=lambda X: X[:, 0], pip_requirements=[])
    quantiles = mc.CQR(str(folder / "a"), str(folder / "b"))
    options = [
        {"nonconformity": "cqr", "difficulty": "variance", "mondrian": mc.Bins("prediction", 2)},
        {"nonconformity": "cqr_leaves", "difficulty": "model", "mondrian": lambda X: X[:, 0] > 0.5},
        {
            "nonconformity": "cqr_residuals",
            "difficulty": "knn",
            "weights": mc.DensityRatio(train[0]),
        },
        {"nonconformity": quantiles, "difficulty": mc.Column(0)},
    ]
    predictors = [mc.ConformalRegressor(forest, **one).calibrate(*rows, train) for one in options]
    predictors.append(mc.ConformalRegressor(LinearRegression(), cv=mc.Bootstrap(3)).fit(*rows))
    predictors.append(mc.ConformalRegressor(mc.Column("h")).calibrate({"h": rows[1]}, rows[1]))
    for score in ["hinge", "margin", "aps", "raps", "saps", "top_k", np.negative]:
        predictors.append(mc.ConformalClassifier(identity, score, mc.ByClass()).calibrate(*classes))
    contents, names = Contents(), {}
    contents.encode(predictors)
    for part in contents.parts:
        names[part.kind_name] = sorted({*names.get(part.kind_name, ()), *part.state()})
    return dict(sorted(names.items()))


@pytest.mark.filterwarnings("ignore")
def test_the_names_in_the_format_do_not_change(tmp_path):
    names = saved_names(tmp_path)
    assert names.keys() == Part.kinds.keys()
    assert names == json.loads((GOLDEN / "names.json").read_text())
