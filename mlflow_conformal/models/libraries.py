"""What can be read off the estimators of scikit-learn, LightGBM, XGBoost and CatBoost."""

import json
from typing import Any

import numpy as np
from scipy import special
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import Array, Estimator, TableLike

# Modules whose estimators keep to scikit-learn's conventions for fitted state.
LIBRARIES = ("sklearn.", "lightgbm.sk", "xgboost.sk")
# Modules whose classifiers predict the class of the largest probability or margin.
_LIKELIEST = (
    "sklearn.ensemble._forest",
    "sklearn.ensemble._gb",
    "sklearn.ensemble._hist",
    "sklearn.linear_model",
    "sklearn.naive_bayes",
    "sklearn.neural_network",
    "sklearn.tree",
    "lightgbm.",
    "xgboost.",
)


def _module(estimator: Estimator) -> str:
    return type(estimator).__module__


def plain_name(estimator: Estimator, library: str) -> str | None:
    """The name of its class, if that is the library's own and no method was replaced."""
    replaced = {"transform", "predict", "predict_proba"}.intersection(
        getattr(estimator, "__dict__", ())
    )
    own = _module(estimator).startswith(f"{library}.") and not replaced
    return type(estimator).__name__ if own else None


def split_pipeline(estimator: Estimator, searches: bool = True) -> tuple[list[Any], Any]:
    """The transformers and the last step of a plain Pipeline, also of the best in ``searches``."""
    if type(estimator) is FrozenEstimator:
        return split_pipeline(estimator.estimator, searches)
    if searches and _module(estimator).startswith("sklearn.model_selection._search"):
        return split_pipeline(getattr(estimator, "best_estimator_", estimator.estimator))
    if type(estimator) is not Pipeline:
        return [], estimator
    *head, last = [step for _, step in estimator.steps]
    more, final = split_pipeline(last, searches)
    return [step for step in head if step not in (None, "passthrough")] + more, final


def is_fitted(estimator: Estimator) -> bool:
    """False only for an estimator of a known library that says it is not fitted."""
    final = split_pipeline(estimator)[1]
    if _module(final).startswith("catboost"):
        return bool(final.is_fitted())
    if not _module(final).startswith(LIBRARIES):
        return True
    try:
        check_is_fitted(final)
    except NotFittedError:
        return False
    return True


def own_classes(estimator: Estimator) -> Array | None:
    """A fitted classifier's labels. CatBoost's regressors have an empty list of them."""
    classes = getattr(estimator, "classes_", None)
    if classes is None or len(classes) == 0:
        return None
    # Of several labels, one that never varied has fewer classes than the others.
    ragged = isinstance(classes, list) and len({np.shape(one) for one in classes}) > 1
    return np.asarray(classes, object if ragged else None)


def predicts_likeliest(estimator: Estimator) -> bool:
    """Whether a classifier is known to have no thresholds or costs of its own."""
    return _module(estimator).startswith(_LIKELIEST)


def predicts_several(estimator: Estimator) -> bool:
    """Whether it is a forest of several targets, or has one member for each target."""
    return _module(estimator) == "sklearn.multioutput" or getattr(estimator, "n_outputs_", 1) != 1


def is_pairwise(estimator: Estimator) -> bool:
    """Whether the input is a precomputed kernel or distances, with a column for each row."""
    return _module(estimator).startswith("sklearn.") and get_tags(estimator).input_tags.pairwise


def reads_text(steps: list[Estimator]) -> bool:
    """Whether these transformers take a sequence of texts, not a table."""
    for step in steps:
        if isinstance(step, Pipeline | FeatureUnion):
            inner = step.steps if isinstance(step, Pipeline) else step.transformer_list
            return reads_text([one for _, one in inner])
        if type(step) is not FunctionTransformer or hasattr(step, "n_features_in_"):
            return _module(step).endswith("feature_extraction.text") and hasattr(step, "analyzer")
    return False


def booster_prediction_type(estimator: Estimator) -> str | None:
    """What to ask of XGBoost's own Booster, which under ``multi:softmax`` answers with labels."""
    if not hasattr(estimator, "inplace_predict"):
        return None
    objective = json.loads(estimator.save_config())["learner"]["objective"]["name"]
    return "margin" if objective == "multi:softmax" else "value"


def booster_answer(booster: Estimator, X: TableLike, prediction_type: str | None = None) -> Any:
    """Its probabilities, or else its predictions."""
    if prediction_type := prediction_type or booster_prediction_type(booster):
        # XGBoost's own Booster takes arrays only this way.
        output = booster.inplace_predict(X, predict_type=prediction_type)
        return output if prediction_type == "value" else special.softmax(output, axis=1)
    return getattr(booster, "predict_proba", booster.predict)(X)


def unfitted_copy(estimator: Estimator) -> Estimator:
    """An estimator with the same settings."""
    if type(estimator) is FrozenEstimator:
        raise ConformalError("A FrozenEstimator cannot be fitted on folds. Unwrap it.")
    if _module(estimator).startswith("catboost"):  # It copies its lists, which clone forbids.
        return type(estimator)(**estimator.get_params())
    if _module(estimator).startswith("xgboost") and is_fitted(estimator):
        rounds = estimator.get_booster().num_boosted_rounds()
        if estimator.n_estimators is None and rounds != estimator.get_num_boosting_rounds():
            raise settings_lost(f"This {type(estimator).__name__}")
    return clone(estimator)


def settings_lost(model: str) -> ConformalError:
    """The error for an estimator that was read from its library's own file."""
    return ConformalError(
        f"{model} was saved without the settings that it was trained with, so copies fitted on "
        "folds would be other models. Pass the estimator with its settings, or drop cv."
    )
