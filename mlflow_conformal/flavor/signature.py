"""The signature of a saved predictor."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlflow
import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array, Map
from packaging.version import Version

from mlflow_conformal.core.contracts import Field, Param
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.predictors.base import Predictor

# MLflow checks each named column in each request, which past this width outweighs the model.
_NARROW = 16
# Older releases refuse CSV under AnyType, and can mix up rows if only some columns have it.
_ANY_TYPE_WORKS = Version(mlflow.__version__).release >= (3, 19)
_TYPES = {bool: DataType.boolean, int: DataType.long, float: DataType.double}


def signature_of(
    predictor: Predictor,
    columns: Mapping[str, str],
    input_schema: bool | None,
) -> ModelSignature:
    """Inputs where they help, the reply's columns, and the params, which ``columns`` may feed."""
    inputs = _inputs(predictor, columns, input_schema)
    return ModelSignature(
        inputs, output_schema(predictor.fields()), param_schema(predictor.params())
    )


def output_schema(fields: Sequence[Field]) -> Schema:
    """The reply's columns."""
    return Schema([ColSpec(_output_type(f), f.name, not f.nullable) for f in fields])


def param_schema(params: Sequence[Param]) -> ParamSchema:
    """The params, and the likely slips for them."""
    specs = [
        ParamSpec(one.name, _type(one.dtype), one.read(None), (-1,) if one.many else None)
        for one in params
    ]
    slips = [ParamSpec(slip, DataType.double, None) for param in params for slip in param.slips]
    return ParamSchema(specs + slips)


def _inputs(predictor: Predictor, columns: Mapping[str, str], wanted: bool | None) -> Any:
    schema = predictor.schema
    for name in columns:
        if schema.columns is None or all(param.name != name for param in predictor.params()):
            option = f"{name.removesuffix('s')}_column"
            raise ConformalError(f"{option} needs a regressor that was calibrated on a DataFrame.")
    if schema.columns is None:
        dtype = np.dtype(str if schema.dtype == "object" else np.float64)
        return Schema([TensorSpec(dtype, (-1, *schema.shape))]) if wanted else None
    types = {str(column.name): _input_type(column) for column in schema.columns}
    for column in columns.values():
        types.setdefault(column, AnyType())
    sound = _ANY_TYPE_WORKS or AnyType() not in types.values()
    if wanted is None:
        # Only a declaration keeps a CSV request's codes, such as 007, from becoming numbers.
        wide = len(schema.names) > _NARROW and not any(one.coded for one in schema.columns)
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


def _type(dtype: type) -> DataType:
    return _TYPES.get(dtype, DataType.string)


def _output_type(field: Field) -> DataType | Array | Map:
    if field.labels is None:
        return _type(field.dtype) if field.per is None else Array(_type(field.dtype))
    label = type(field.labels.tolist()[0])
    return Array(_type(label)) if field.dtype is bool else Map(_type(field.dtype))
