"""From the ``model`` argument to its adapter."""

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import fresh
from mlflow_conformal.core.types import Estimator
from mlflow_conformal.models.base import Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.pyfunc import mlflow_model
from mlflow_conformal.models.simple import FunctionModel


def as_model(spec: Estimator) -> Model:
    """The unbound adapter of an estimator, a function, a URI or a `Column`."""
    if isinstance(spec, Model):
        return fresh(spec)
    if isinstance(spec, str) or hasattr(spec, "__fspath__"):
        return mlflow_model(str(spec))
    if hasattr(spec, "_as_model"):
        return as_model(spec._as_model())
    if any(hasattr(spec, name) for name in ("predict", "predict_proba", "fit")):
        return EstimatorModel(spec)
    if callable(spec):
        return FunctionModel(spec)
    raise ConformalError(
        "model must be a fitted estimator, a function, an MLflow model URI or a Column, "
        f"not {type(spec).__name__}."
    )
