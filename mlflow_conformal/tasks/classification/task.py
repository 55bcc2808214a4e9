"""The methods and the default model of classification."""

from fractions import Fraction

import pandas as pd

from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import refuse_rows
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.tasks.classification.predictor import ConformalClassifier
from mlflow_conformal.tasks.classification.scores import CLASS_SCORES, SHARPENED
from mlflow_conformal.tasks.task import Options, Task

_CELLS_A_TREE = 200_000
_SHARPENED: Options = {"nonconformity": SHARPENED}


def _candidates(has_votes: bool, level: Fraction, rows: int) -> dict[str, Options]:
    named = {f"nonconformity={name}": {"nonconformity": name} for name in CLASS_SCORES}
    return {
        f"nonconformity={SHARPENED}": _SHARPENED,
        "standard": named.pop("nonconformity=hinge"),
    } | named


def _encode(y: pd.Series, title: str, to_learn: bool) -> Array:
    refuse_rows(y.isna().to_numpy(), f"{title} is missing", "Label or remove those rows.")
    classes = Categories.of(y.to_numpy())
    if to_learn:
        classes.refuse_identifier(title)
        names = pd.Series([label for label in classes.names if len(label) > 1], dtype=object)
        if alike := names[names.str.casefold().duplicated(keep=False)].tolist():
            raise ConformalError(
                f"{title} spells a label in several ways: {listing(alike)}. Use one."
            )
    return classes.codes


def _forest(X: pd.DataFrame, y: pd.Series, options: Options) -> Estimator:
    from sklearn.ensemble import RandomForestClassifier

    # Leaves grow with the classes, so that the saved forest stays small.
    leaf = max(options["min_samples_leaf"], len(X) * y.nunique() // _CELLS_A_TREE)
    return RandomForestClassifier(**options | {"min_samples_leaf": leaf})


CLASSIFICATION = Task(
    ConformalClassifier, _candidates, lambda *_: {}, _SHARPENED, "label", _encode, _forest
)
