"""The version that an alias points to, kept loaded; and jobs that go on beside the requests."""

import gc
import logging
import threading
from collections.abc import Callable, Collection
from time import monotonic
from typing import NamedTuple

import mlflow
from mlflow.entities.model_registry import ModelVersion

from mlflow_conformal.core.errors import ConformalError, listing, printable
from mlflow_conformal.flavor.connection import require_reachable
from mlflow_conformal.flavor.loading import Loaded, load
from mlflow_conformal.lifecycle.versions import alias_in, require_version, uri_of

# Under MLflow's own logger, so that it shows in the server's log.
LOG = logging.getLogger("mlflow.conformal")
_SECONDS_TO_RETRY, _SECONDS_TO_REMIND = (2, 60), 60


class Trouble:
    """Says in the log that something fails, once a minute, and when it works again."""

    def __init__(self, job: str, consequence: Callable[[], str]) -> None:
        self._job, self._consequence = job, consequence
        self._said: tuple[str, float] | None = None

    def failed(self, error: Exception) -> None:
        """Note a failure."""
        text, said = printable(error)[:500], self._said
        if said is None or said[0] != text or monotonic() - said[1] > _SECONDS_TO_REMIND:
            LOG.warning("%s failed. %s The cause: %s", self._job, self._consequence(), text)
            self._said = text, monotonic()

    def over(self) -> None:
        """Note a success."""
        if self._said is not None:
            LOG.info("%s works again.", self._job)
            self._said = None


class Repeated(threading.Thread):
    """Runs a job every few seconds whatever it raises, and if it ``finishes`` at the end too."""

    def __init__(
        self, job: Callable[[], None], seconds: float, trouble: Trouble, finishes: bool = False
    ) -> None:
        super().__init__(daemon=True)
        self._job, self._seconds, self._trouble, self._finishes = job, seconds, trouble, finishes
        self._stopping = threading.Event()
        self.start()

    def run(self) -> None:
        stopping = False
        while not stopping:
            if (stopping := self._stopping.wait(self._seconds)) and not self._finishes:
                return
            try:
                self._job()
                self._trouble.over()
            except Exception as error:
                self._trouble.failed(error)

    def stop(self) -> None:
        """End it, and give a last run some seconds."""
        self._stopping.set()
        if self._finishes and threading.current_thread() is not self:
            self.join(5)


class Live(NamedTuple):
    """A version, loaded."""

    version: ModelVersion
    loaded: Loaded


class Holder:
    """``live`` is replaced whole, so a request that has read it is answered by one version."""

    def __init__(self, model_uri: str, params: Collection[str], recorded: bool) -> None:
        self._uri, self._params, self._recorded = model_uri, params, recorded
        self._stores, self._client = _stores(), mlflow.MlflowClient()
        self._failure: tuple[tuple[str, int], Exception, float, float] | None = None
        self.live = self._load(require_version(model_uri))

    def _load(self, version: ModelVersion) -> Live:
        loaded = load(uri_of(version))
        if unknown := [one.name for one in loaded.served.params if one.name not in self._params]:
            raise ConformalError(
                f"It takes params that this endpoint's signature lacks: {listing(unknown)}. "
                "Save the endpoint again."
            )
        loaded.served.recorded = self._recorded
        LOG.info("Serving version %s of %s.", version.version, printable(self._uri))
        return Live(version, loaded)

    def follow(self) -> None:
        """Switch to the alias's holder, if that is another version."""
        alias = alias_in(self._uri)
        if alias is None or _stores() != self._stores:  # The process may have turned to another.
            return
        require_reachable(self._stores[1])
        version = self._client.get_model_version_by_alias(self.live.version.name, alias)
        if _identity(version) == _identity(self.live.version):
            return
        pause: float = _SECONDS_TO_RETRY[0]
        if self._failure is not None and self._failure[0] == _identity(version):
            _, error, when, pause = self._failure
            if monotonic() < when + pause:
                raise error.with_traceback(None)
            pause = min(2 * pause, _SECONDS_TO_RETRY[1])
        try:
            self.live, self._failure = self._load(version), None
        except Exception as cause:
            error = ConformalError(f"Version {version.version} cannot be loaded. {cause}")
            self._failure = _identity(version), error, monotonic(), pause
            raise error from None
        gc.collect()  # The old version and its download may be held by cycles.


def _stores() -> tuple[str, str]:
    return mlflow.get_tracking_uri(), mlflow.get_registry_uri()


def _identity(version: ModelVersion) -> tuple[str, int]:
    return str(version.version), version.creation_timestamp
