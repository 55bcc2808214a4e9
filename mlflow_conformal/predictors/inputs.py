"""What a predictor remembers of its calibration input."""

from typing import Any

from mlflow_conformal.core.table import Schema
from mlflow_conformal.predictors.members import Member


def schema_to_keep(schema: Schema, member: Member, data: Any) -> Schema:
    """The schema to save, given the fitted ``member`` and calibration rows."""
    return schema
