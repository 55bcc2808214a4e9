"""The signature of a saved predictor."""

from typing import Any

import mlflow
import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array, Map
from packaging.version import Version

from mlflow_conformal.core.columns import ColumnType
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.flavor.replies import MISTAKES
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.predictors.classifier import ConformalClassifier

# MLflow checks each named column in each request, which past this width outweighs the model.
_NARROW = 16
# Older releases refuse CSV under AnyType, and can mix up rows if only some columns have it.
_ANY_TYPE_WORKS = Version(mlflow.__version__).release >= (3, 19)
_LABEL_TYPES = {bool: DataType.boolean, int: DataType.long, float: DataType.double}


def signature_of(
    predictor: ConformalPredictor[Any],
    threshold_column: str | None,
    input_schema: bool | None,
) -> ModelSignature:
    """Inputs where they help, the reply's columns, and the params."""
    params = [
        # MLflow fills in defaults, so one here could not be told from a request's own level.
        ParamSpec("confidence", DataType.double, None),
        ParamSpec("quantiles", DataType.double, [], (-1,)),
        ParamSpec("thresholds", DataType.double, [], (-1,)),
        ParamSpec("smoothing", DataType.boolean, False),
        *(ParamSpec(name, DataType.double, None) for name in MISTAKES),
    ]
    inputs = _inputs(predictor, threshold_column, input_schema)
    return ModelSignature(inputs, _outputs(predictor), ParamSchema(params))


def _inputs(
    predictor: ConformalPredictor[Any], threshold_column: str | None, wanted: bool | None
) -> Any:
    schema = predictor.schema
    if threshold_column is not None and (schema.columns is None or predictor.task != "regression"):
        raise ConformalError(
            "threshold_column needs a regressor that was calibrated on a DataFrame."
        )
    if schema.columns is None:
        return Schema([TensorSpec(np.dtype(np.float64), (-1, *schema.shape))]) if wanted else None
    types = {str(column.name): _input_type(column) for column in schema.columns}
    if threshold_column is not None:
        types.setdefault(threshold_column, AnyType())
    sound = _ANY_TYPE_WORKS or AnyType() not in types.values()
    if wanted is None:
        wide = len(schema.numeric) == len(schema.names) > _NARROW
        wanted = sound and not wide and all(isinstance(name, str) for name in schema.names)
    specs: list[Any] = [ColSpec(kind if sound else AnyType(), name) for name, kind in types.items()]
    return Schema(specs) if wanted else None


def _input_type(column: ColumnType) -> Any:
    """A type only where MLflow's casts do no harm. Other columns are left to our own checks.

    Its ``long`` reads 1.7 as 1, its ``boolean`` reads "false" as true, and its ``string`` refuses
    a lone gap. But only ``string`` keeps a CSV request's ``007`` from becoming 7.
    """
    if column.kind == "float" and column.dtype in ("float32", "float64"):
        return DataType.double
    return DataType.string if column.coded else AnyType()


def _outputs(predictor: ConformalPredictor[Any]) -> Schema:
    number, text = DataType.double, DataType.string
    types: dict[str, Any] = dict.fromkeys(["prediction", "lower", "upper"], number)
    types |= dict.fromkeys(["quantiles", "p_below", "p_above"], Array(number))
    if isinstance(predictor, ConformalClassifier):
        label = _LABEL_TYPES.get(type(predictor.classes_.tolist()[0]), text)
        types = {"prediction": label, "prediction_set": Array(label), "p_values": Map(number)}
    types |= {"confidence": number, "category": text, "status": text, "calibration_id": text}
    nullable = ("lower", "upper", "category")
    return Schema(
        [ColSpec(kind, name, required=name not in nullable) for name, kind in types.items()]
    )
