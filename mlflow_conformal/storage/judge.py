"""A saved predictor without its model and signals. It can judge answers, and give none."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from mlflow_conformal.core.parts import KINDS, Part, State
from mlflow_conformal.models.base import Model
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.predictors.members import Member
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.storage.codec import Contents
from mlflow_conformal.storage.migrations import FORMAT_VERSION

FILES = ("manifest.json", "arrays.npz")


class _WithoutModels(Contents):
    def restored(self, cls: type[Part], state: State) -> Part:
        if not issubclass(cls, Model | Signal | Member):
            return super().restored(cls, state)
        part: Part = object.__new__(cls)
        part.__dict__.update(state)
        return part


def _needs_code(tree: Any, judging: bool = False) -> bool:
    """Whether a score of the user's own, which is pickled, takes part in judging."""
    if isinstance(tree, list):
        return any(_needs_code(item, judging) for item in tree)
    if not isinstance(tree, dict):
        return False
    if "part" in tree:
        scorer = issubclass(KINDS.get(tree["part"]["kind"], Scorer), Scorer)
        state = tree["part"]["state"]  # Format 1 keeps the score in the predictor itself.
        return any(_needs_code(v, judging or scorer or k == "score_") for k, v in state.items())
    return judging if "object" in tree else _needs_code(list(tree.values()), judging)


def read_judge(folder: Path) -> Predictor | None:
    """The predictor from the ``FILES`` of its folder; None if it cannot do without the others."""
    manifest = json.loads((folder / FILES[0]).read_bytes())
    tree, version = manifest["predictor"], manifest["format_version"]
    if version > FORMAT_VERSION or "part" not in tree or _needs_code(tree):
        return None
    absent: Any = defaultdict(lambda: None)
    with np.load(folder / FILES[1], allow_pickle=False) as file:
        arrays = [file[f"arr_{number}"] for number in range(len(file))]
    predictor: Predictor = _WithoutModels(version, arrays, absent, absent).decode(tree)
    predictor.calibration_.confidence = manifest["options"]["confidence"]
    return predictor
