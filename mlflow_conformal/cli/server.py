"""Run one of MLflow's own servers on this machine for the length of a ``with`` block."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import mlflow
import requests

from mlflow_conformal.core.errors import ConformalError

_HOST = "127.0.0.1"


class Server(NamedTuple):
    """A running server."""

    url: str
    pid: int

    def ask(self, request: dict[str, Any]) -> Any:
        """The predictions for a JSON request."""
        reply = _direct().post(f"{self.url}/invocations", json=request, timeout=60)
        if not reply.ok:
            raise ConformalError(f"The server answered {reply.status_code}: {reply.text}")
        return reply.json()["predictions"]


def _direct() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # A proxy cannot reach this machine's own port.
    return session


def free_port() -> int:
    """A port that nothing listens on."""
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def mlflow_command(*arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command ``mlflow ARGUMENTS``, and an environment in which it has this process's store."""
    # MLflow starts uvicorn by name, which must be this environment's.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    env = os.environ | {"PATH": path, "MLFLOW_TRACKING_URI": mlflow.get_tracking_uri()}
    if mlflow.get_registry_uri() != mlflow.get_tracking_uri():
        env["MLFLOW_REGISTRY_URI"] = mlflow.get_registry_uri()
    return [sys.executable, "-m", "mlflow", *arguments], env


@contextmanager
def running(*arguments: str, seconds: float = 120) -> Iterator[Server]:
    """Start ``mlflow ARGUMENTS`` on a free port, wait until it is healthy, and stop it after."""
    port = free_port()
    command, env = mlflow_command(*arguments, "--host", _HOST, "--port", str(port))
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)
        try:
            url, deadline = f"http://{_HOST}:{port}", time.monotonic() + seconds
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise ConformalError(
                        f"The server did not start:\n{log.read()[-3000:].decode(errors='replace')}"
                    )
                time.sleep(0.1)
            yield Server(url, process.pid)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return _direct().get(f"{url}/health", timeout=5).ok
    except requests.RequestException:
        return False


def serving(model_uri: str, *options: str, seconds: float = 120) -> AbstractContextManager[Server]:
    """Run ``mlflow models serve`` on a free port of this machine, in this environment.

    Parameters
    ----------
    model_uri : str
        The model.
    *options : str
        Further flags, which may name another ``--env-manager``.
    seconds : float, default=120
        How long to wait for the server to start.

    Returns
    -------
    context manager
        It gives an object with the ``url`` and ``ask(request)``, and stops the server after.

    Examples
    --------
    >>> mc.save_model(predictor, "served")
    >>> with mc.serving("served") as server:
    ...     server.ask({"dataframe_records": [{"h": 15.0}]})[0]["prediction"]
    15.0
    """
    return running(
        "models", "serve", "-m", model_uri, "--env-manager", "local", *options, seconds=seconds
    )
