"""Our tags in the registry, spelt as the store demands."""

import re

import mlflow
from mlflow.entities.model_registry import ModelVersion

from mlflow_conformal.lifecycle.runs import PREFIX, retried

_LONGEST_VALUE = 500


def on_unity_catalog() -> bool:
    """Whether the registry is Databricks' Unity Catalog."""
    return str(mlflow.get_registry_uri()).startswith("databricks-uc")


def tag_key(name: str) -> str:
    """The key of our tag ``name``."""
    key = f"{PREFIX}.{name}"
    return re.sub(r"[.,\-=/:]", "_", key) if on_unity_catalog() else key


def tag(version: ModelVersion, name: str) -> str | None:
    """The value of our tag, as it was when ``version`` was read."""
    value: str | None = version.tags.get(tag_key(name))
    return value


def set_tag(version: ModelVersion, name: str, value: object) -> None:
    """Write our tag."""
    client, text = mlflow.MlflowClient(), str(value)[:_LONGEST_VALUE]
    retried(
        lambda: client.set_model_version_tag(
            version.name, str(version.version), tag_key(name), text
        )
    )


def alarms_of(version: ModelVersion) -> dict[str, str]:
    """What alarmed first, by the level in percent."""
    prefix, tags = tag_key("alarm."), version.tags
    own = (key for key in tags if key.startswith(prefix))
    return {key.removeprefix(prefix).replace("_", "."): tags[key] for key in own}


def has_alarmed(version: ModelVersion) -> bool:
    """Whether any check of the version has raised an alarm."""
    return bool(alarms_of(version)) or tag(version, "last_check") == "alarm"


def reread(version: ModelVersion) -> ModelVersion:
    """The version with its tags as they are now."""
    return mlflow.MlflowClient().get_model_version(version.name, str(version.version))
