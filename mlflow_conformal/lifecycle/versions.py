"""Find registered versions."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import mlflow
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from mlflow_conformal.core.errors import ConformalError, as_conformal_error, listing
from mlflow_conformal.flavor.connection import require_server

_REGISTERED = re.compile(
    r"models:/(?P<name>[^/]+?)(?:/(?P<version>\d+|latest)|@(?P<alias>[\w-]+))/?"
)
T = TypeVar("T")


def unless_missing(get: Callable[..., T], *names: str) -> T | None:
    """What the store has under these names, if anything."""
    try:
        return get(*names)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
            raise
        return None


def require_usable_name(name: str | None) -> None:
    """Refuse a name for a registered model that no URI could find."""
    if name is not None and (not name.strip() or set("/:@?#") & set(name)):
        raise ConformalError(f"A registered model needs a name without / : @ ? or #, not {name!r}.")


def uri_of(version: ModelVersion) -> str:
    """A URI that stays on this version, whatever happens to aliases."""
    return f"models:/{version.name}/{version.version}"


def registered_model(name: str) -> RegisteredModel:
    """The registered model, with its aliases and tags as they are now."""
    require_server()
    with as_conformal_error(f"Looking up the registered model {name!r}"):
        return mlflow.MlflowClient().get_registered_model(name)


def as_stored(model: RegisteredModel, alias: str) -> str:
    """The alias in the spelling that it already has, in a store that ignores letter case."""
    twins = [one for one in model.aliases if one.casefold() == alias.casefold()]
    if twins and alias not in twins:
        with suppress(MlflowException):
            mlflow.MlflowClient().get_model_version_by_alias(model.name, alias)
            return str(twins[0])
    return alias


def alias_in(uri: str) -> str | None:
    """The alias that a URI of the registry names, if any."""
    match = _REGISTERED.fullmatch(str(uri))
    return match["alias"] if match else None


def holder(model: RegisteredModel, alias: str) -> str | None:
    """The number of the version that has the alias."""
    alias = as_stored(model, alias)
    return str(model.aliases[alias]) if alias in model.aliases else None


def require_holder(model: RegisteredModel, alias: str) -> str:
    """Like ``holder``, but a missing alias is an error."""
    number = holder(model, alias)
    if number is None:
        others = (
            f"Its aliases are {listing(model.aliases)}."
            if model.aliases
            else "Promote a version first."
        )
        raise ConformalError(f"The model {model.name!r} has no alias {alias!r}. {others}")
    return number


def find_version(uri: str) -> ModelVersion | None:
    """The version that a URI means now; None if it is not a URI of the registry."""
    match = _REGISTERED.fullmatch(str(uri))
    if match is None:
        return None
    model, number = registered_model(match["name"]), match["version"]
    client = mlflow.MlflowClient()
    if match["alias"]:
        number = require_holder(model, match["alias"])
    elif number == "latest":
        # Unity Catalog never fills latest_versions.
        versions = model.latest_versions or client.search_model_versions(f"name={model.name!r}")
        number = max((int(version.version) for version in versions), default=1)
    with as_conformal_error(f"Looking up {uri}"):
        return client.get_model_version(model.name, str(number))


def require_version(uri: str) -> ModelVersion:
    """Like ``find_version``, but other URIs are an error."""
    version = find_version(uri)
    if version is None:
        raise ConformalError(
            f"{uri!r} is not a registered version, such as models:/price/4 or "
            "models:/price@champion. Log the model with registered_model_name."
        )
    return version
