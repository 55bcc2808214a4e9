"""Measure this package beside crepes and MAPIE: ``python -m benchmarks [SECTION …]``."""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
