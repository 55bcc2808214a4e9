"""An MLflow model that follows an alias, and the loop from its answers to a renewed version."""

import json
from pathlib import Path
from typing import Any

FLAVOR_NAME = "conformal_endpoint"


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Any:
    """MLflow's entry point. Saved endpoints name this module, so it stays here."""
    from mlflow_conformal.endpoint.serving import Endpoint

    return Endpoint.load(Path(path), json.loads(Path(path).read_bytes()), model_config or {})
