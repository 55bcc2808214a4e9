"""A saved predictor without its model and signals. It can judge answers, and give none."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from mlflow_conformal.core.parts import KINDS, Part, State
from mlflow_conformal.models.base import Model
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.predictors.members import Member
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.storage.archive import ARRAYS, MANIFEST, read_arrays
from mlflow_conformal.storage.codec import Contents
from mlflow_conformal.storage.migrations import FORMAT_VERSION

FILES = (MANIFEST, ARRAYS)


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
    manifest = json.loads((folder / MANIFEST).read_bytes())
    tree, version = manifest["predictor"], manifest["format_version"]
    if version > FORMAT_VERSION or "part" not in tree or _needs_code(tree):
        return None
    absent: Any = defaultdict(lambda: None)
    predictor: Predictor = _WithoutModels(version, read_arrays(folder), absent, absent).decode(tree)
    predictor.calibration_.confidence = manifest["options"]["confidence"]
    return predictor
