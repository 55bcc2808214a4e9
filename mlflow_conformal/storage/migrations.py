"""Bring the parts of older formats up to date. Nothing else in the package knows of them.

A new constructor parameter needs no step here, since a restored part takes its default. A step is
for state whose name or meaning changed, and must keep the old model's answers.
"""

import hashlib
import re
from collections.abc import Callable

import numpy as np

from mlflow_conformal.core.parts import KINDS, Part, State, kind_of, restore
from mlflow_conformal.inputs.used_rows import UsedRows
from mlflow_conformal.models.encoding import text_hash
from mlflow_conformal.predictors.conformal_calibration import ConformalCalibration
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.tasks.classification.partitions import ByClass, ByRow
from mlflow_conformal.tasks.classification.scorer import ClassScorer
from mlflow_conformal.tasks.regression.scorer import RegressionScorer
from mlflow_conformal.tasks.regression.scores import SCORES

FORMAT_VERSION = 2


def _ledger(state: State) -> State:
    """What now belongs to the predictor's calibration travels up to it under ``of_predictor``."""
    digest, rows = hashlib.sha256(repr(state["names"]).encode()), state["rows"]
    for values in (*state["scores"].values(), *rows.values(), *(state["adapted"] or ())):
        digest.update(np.ascontiguousarray(values).data)
    used = {"rows": UsedRows(rows["fingerprint"]), "training_rows": UsedRows(state["spent"])}
    return {name: state[name] for name in ("scores", "names", "adapted")} | {
        "codes": rows["code"],
        "weights": rows.get("weight"),
        "held_out_by": rows.get("judges"),
        "of_predictor": used | {"id": digest.hexdigest()[:8]},
    }


def _predictor(state: State, scorer: Scorer) -> State:
    scores = state["ledger_"]
    calibration = ConformalCalibration(
        state["schema_"],
        guarantee=state["guarantee_"],
        scorer=scorer,
        members=state["members_"],
        scores=scores,
        seed=state["seed_"],
        candidates=state.get("candidates_"),
        **scores.__dict__.pop("of_predictor"),
    )
    ours = "(schema|guarantee|members|ledger|seed|candidates|score|bounds|classes|by_class)_"
    kept = {name: value for name, value in state.items() if not re.fullmatch(ours, name)}
    return kept | {"calibration_": calibration}


def _regressor(state: State) -> State:
    return _predictor(state, RegressionScorer(SCORES[state["score_"]](), state["bounds_"]))


def _classifier(state: State) -> State:
    partition = ByClass() if state["by_class_"] else ByRow()
    return _predictor(state, ClassScorer(state["score_"], partition, state["classes_"]))


def _encoder(state: State) -> State:
    """It kept text as it was. A long hash tells the same values apart."""
    levels = {place: list(map(text_hash, names)) for place, names in state["levels_"].items()}
    return state | {"levels_": levels, "modulus": 2**32}


def _band(state: State) -> State:
    """Its predictor's distributions lay around the prediction, whatever the band."""
    return state | {"cushion_": None}


# By the format that they start from, and the kind of part.
_STEPS: dict[int, dict[str, Callable[[State], State]]] = {
    1: {
        "aps": lambda state: state | {"own_share": 1.0},
        "classifier": _classifier,
        "encoder": _encoder,
        "ledger": _ledger,
        "regressor": _regressor,
        **dict.fromkeys(["cqr", "leaf_quantiles", "residual_quantiles", "tree_quantiles"], _band),
    },
}


def migrated(kind: str, state: State, version: int) -> State:
    """The state of a part that was saved in format ``version``, as the present format has it."""
    for older in range(version, FORMAT_VERSION):
        state = _STEPS[older].get(kind, dict)(state)
    return state


class _Derived:
    """Stands in for an object that format 1 pickled, and that is built anew after loading."""

    def __init__(self, *_: object) -> None: ...


def class_of_format_1(name: str) -> type:
    """The class for one of ours that a pickle names: format 1 pickled a user's subclass whole."""
    return {"Ledger": KINDS["ledger"], **{one.__name__: one for one in KINDS.values()}}.get(
        name, _Derived
    )


def migrate_pickled(value: object, done: set[int]) -> None:
    """Migrate, in place, the parts that format 1 pickled."""
    if id(value) in done or not isinstance(value, Part | list | tuple | dict):
        return
    done.add(id(value))
    inner = value.__dict__ if isinstance(value, Part) else value
    for item in inner.values() if isinstance(inner, dict) else inner:
        migrate_pickled(item, done)
    if isinstance(value, Part):
        kind = next((kind_of(c) for c in type(value).__mro__ if c in KINDS.values()), "")
        state = migrated(kind, dict(value.__dict__), 1)
        value.__dict__.clear()
        restore(KINDS.get(kind, Part), state, into=value)
