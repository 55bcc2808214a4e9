"""Models that earlier releases saved must open whole. Never regenerate ``golden/``."""

import json
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import mlflow_conformal as mc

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
        found.pop("probabilities", None)  # Added since, as the last field.
        assert list(found) == list(wanted)
        assert found == {name: pytest.approx(value, abs=1e-10) for name, value in wanted.items()}
    with pytest.raises(mc.ConformalError, match=r"12 of the 12 test rows"):
        mc.gate(mc.load_model(folder), pd.DataFrame(expected["calibration_rows"]), "y")


def test_a_parameter_that_is_added_later_takes_its_default(monkeypatch):
    def longer(self, column, min_size=None, added="default"): ...

    monkeypatch.setattr(mc.Groups, "__init__", longer)
    assert mc.load_model(GOLDEN / "format-1" / "regressor").mondrian.added == "default"
