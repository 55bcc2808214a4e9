"""The MLflow flavour: saving, loading, the signature and serving."""

from pathlib import Path
from typing import Any

FLAVOR_NAME = "conformal"


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Any:
    """MLflow's entry point. Saved models name this module, so it stays here."""
    from mlflow_conformal.flavor.loading import load_for_pyfunc

    return load_for_pyfunc(Path(path), model_config or {})
