"""A quick answer when the tracking server is down. MLflow itself retries for minutes."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import mlflow
import requests

from mlflow_conformal.core.errors import ConformalError

# Only connecting counts. A server that accepts is up, however long it then takes to answer.
_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 5, 1
_SQLITE = "sqlite:///"


def _create_database(file: Path) -> None:
    """Give a new store its tables before it gets its name: MLflow's own first runs would race."""
    if not file.exists():
        with suppress(OSError), TemporaryDirectory(dir=file.parent, prefix=".") as folder:
            draft = Path(folder, file.name).absolute()
            mlflow.MlflowClient(f"{_SQLITE}{draft}")
            file.hardlink_to(draft)


def require_server() -> None:
    """Make sure that the tracking and registry URIs lead to a store."""
    uris = dict.fromkeys([mlflow.get_tracking_uri(), mlflow.get_registry_uri()])
    for uri in uris:
        if uri.startswith(_SQLITE) and not urlsplit(uri).query and ":memory:" not in uri:
            _create_database(Path(uri.removeprefix(_SQLITE)))
    require_reachable(*uris)


def server_address(uri: str) -> str | None:
    """An HTTP server's URL without any password, so that it can be shown; None for other stores."""
    parts = urlsplit(uri)
    if parts.scheme not in ("http", "https"):
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def require_reachable(*uris: str) -> None:
    """Raise if a URI is an HTTP server that accepts no connection."""
    for uri in uris:
        if (address := server_address(uri)) is None:
            continue
        try:
            # A server that fails this handshake is up; MLflow may hold the certificates for it.
            with suppress(requests.exceptions.SSLError, requests.ReadTimeout):
                requests.get(
                    f"{uri.rstrip('/')}/health",
                    timeout=(_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER),
                    allow_redirects=False,
                    stream=True,
                ).close()
        except requests.RequestException as error:
            raise ConformalError(
                f"Cannot reach the MLflow server at {address} "
                f"({type(error).__name__}). Start it, or correct MLFLOW_TRACKING_URI."
            ) from None
