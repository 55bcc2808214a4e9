"""From the ``model`` argument to its adapter."""

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import fresh
from mlflow_conformal.core.types import Estimator
from mlflow_conformal.models.base import Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.modules import is_module
from mlflow_conformal.models.output import Output
from mlflow_conformal.models.pyfunc import mlflow_model
from mlflow_conformal.models.runners.adapters import RunnerModel, runner_for
from mlflow_conformal.models.simple import FunctionModel


def as_model(spec: Estimator) -> Model:
    """The unbound adapter of an estimator, a function, a URI, a `Column` or an `Output`."""
    if isinstance(spec, Output):
        selection, model = spec._selection(), as_model(spec.model)
        model.selection_ = selection
        return model
    if isinstance(spec, Model):
        model = fresh(spec)
        if spec.selection_ is not Model.selection_:
            model.selection_ = spec.selection_
        return model
    if isinstance(spec, str) or hasattr(spec, "__fspath__"):
        return mlflow_model(str(spec))
    if hasattr(spec, "_as_model"):
        return as_model(spec._as_model())
    predicts = hasattr(spec, "predict") or hasattr(spec, "predict_proba")
    # A module with a predict of its own has said how it is to be called.
    if runner_for(spec) is not None and not (predicts and is_module(spec)):
        return RunnerModel(spec)
    if predicts or hasattr(spec, "fit"):
        return EstimatorModel(spec)
    if callable(spec):
        return FunctionModel(spec)
    raise ConformalError(
        "model must be a fitted estimator, a function, an MLflow model URI or a Column, "
        f"not {type(spec).__name__}."
    )
