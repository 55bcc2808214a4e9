"""The methods and the default model of regression."""

from fractions import Fraction

import pandas as pd

from mlflow_conformal.core.checks import as_finite
from mlflow_conformal.core.types import Estimator
from mlflow_conformal.signals.mondrian import Bins
from mlflow_conformal.signals.quantiles import TreeQuantiles
from mlflow_conformal.signals.residuals import ResidualQuantiles
from mlflow_conformal.tasks.regression.predictor import ConformalRegressor
from mlflow_conformal.tasks.task import Options, Task

_MISSES_A_BIN = 10


def _candidates(has_votes: bool, level: Fraction, rows: int) -> dict[str, Options]:
    coverage, n_bins = float(level), min(10, int(rows * (1 - level) / _MISSES_A_BIN))
    found: dict[str, Options] = {
        "nonconformity=cqr_residuals": {"nonconformity": ResidualQuantiles(coverage)},
        "cqr_residuals, no shift": {"nonconformity": ResidualQuantiles(coverage, shift=False)},
        "standard": {},
        "nonconformity=signed": {"nonconformity": "signed"},
        "difficulty=model": {"difficulty": "model"},
    }
    if n_bins > 1:
        binned = {"nonconformity": "signed", "mondrian": Bins("prediction", n_bins)}
        found[f"nonconformity=signed,mondrian=prediction:{n_bins}"] = binned
    if has_votes:
        found["difficulty=variance"] = {"difficulty": "variance"}
        found["nonconformity=cqr"] = {"nonconformity": TreeQuantiles(coverage)}
    if has_votes and n_bins > 1:
        found[f"mondrian=difficulty:{n_bins}"] = {"mondrian": Bins("variance", n_bins)}
    return found


def _forest(X: pd.DataFrame, y: pd.Series, options: Options) -> Estimator:
    from sklearn.ensemble import RandomForestRegressor

    return RandomForestRegressor(max_features=1.0 if X.shape[1] <= 12 else 0.33, **options)


REGRESSION = Task(
    ConformalRegressor,
    _candidates,
    {"difficulty": "model"},
    "float",
    lambda y, title, _: as_finite(y, title),
    _forest,
)
