"""What the automatic choice and the command line need to know of a built-in task."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any, Generic, TypeAlias, TypeVar

import pandas as pd

from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.predictors.conformal import ConformalPredictor

P = TypeVar("P", bound=ConformalPredictor[Any], covariant=True)
# Arguments of a predictor's constructor.
Options: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Task(Generic[P]):
    """A task's predictor, and how to get one from a table.

    Attributes
    ----------
    candidates
        From whether the model has votes, the level and the number of calibration rows, to the
        methods worth trying, by name, the likeliest to win first.
    simplest
        From the level and the number of calibration rows, to the method for too few to learn from.
    widest
        A method that reads every column that any candidate may need.
    target_kind
        How a file's target column is read.
    encode
        From a table's targets, their title and whether a model is to learn them, to checked
        floats or the codes of labels.
    forest
        From the training table, its targets and scikit-learn's options, to an unfitted forest.
    """

    predictor: type[P]
    candidates: Callable[[bool, Fraction, int], dict[str, Options]]
    simplest: Callable[[Fraction, int], Options]
    widest: Options
    target_kind: str
    encode: Callable[[pd.Series, str, bool], Array]
    forest: Callable[[pd.DataFrame, pd.Series, Options], Estimator]

    def takes(self, option: str) -> bool:
        """Whether the predictor's constructor has this parameter."""
        return any(field.name == option for field in fields(self.predictor))
