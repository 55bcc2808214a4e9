"""The methods that are worth trying for several targets."""

from dataclasses import replace
from fractions import Fraction

from mlflow_conformal.tasks.regression.task import REGRESSION
from mlflow_conformal.tasks.task import Options

_LEARNT = {"difficulty": "model"}


def _candidates(has_votes: bool, level: Fraction, rows: int) -> dict[str, Options]:
    return {"standard": {}, "difficulty=model": _LEARNT}


SEVERAL_TARGETS = replace(
    REGRESSION, candidates=_candidates, simplest=lambda *_: {}, widest=_LEARNT
)
