"""The methods and the default model of regression."""

from fractions import Fraction

import pandas as pd

from mlflow_conformal.core.checks import as_finite
from mlflow_conformal.core.types import Estimator
from mlflow_conformal.ranking.split import rows_needed
from mlflow_conformal.signals.mondrian import Bins
from mlflow_conformal.tasks.regression.predictor import ConformalRegressor
from mlflow_conformal.tasks.task import Options, Task

_MISSES_A_BIN = 10
_SIGNED: Options = {"nonconformity": "signed"}


def _candidates(has_votes: bool, level: Fraction, rows: int) -> dict[str, Options]:
    found: dict[str, Options] = {
        "nonconformity=distribution": {"nonconformity": "distribution"},
        "nonconformity=signed": _SIGNED,
    }
    if has_votes:
        found["difficulty=variance"] = {"difficulty": "variance"}
        found["nonconformity=signed,difficulty=variance"] = _SIGNED | {"difficulty": "variance"}
    if (n_bins := min(10, int(rows * (1 - level) / _MISSES_A_BIN))) > 1:
        binned = _SIGNED | {"mondrian": Bins("prediction", n_bins)}
        found[f"nonconformity=signed,mondrian=prediction:{n_bins}"] = binned
    return found | {"standard": {}}


def _simplest(level: Fraction, rows: int) -> Options:
    """Two tails need twice the rows of one."""
    return _SIGNED if rows >= rows_needed((1 + level) / 2) else {}


def _forest(X: pd.DataFrame, y: pd.Series, options: Options) -> Estimator:
    from sklearn.ensemble import RandomForestRegressor

    return RandomForestRegressor(max_features=1.0 if X.shape[1] <= 12 else 0.33, **options)


REGRESSION = Task(
    ConformalRegressor,
    _candidates,
    _simplest,
    {"nonconformity": "distribution"},
    "float",
    lambda y, title, _: as_finite(y, title),
    _forest,
)
