"""Files that belong to a version, and are only ever added.

MLflow has no locks. So nothing here is overwritten: writers that start a journal at once each
register a run under a tag of its own, and readers take the files of all those runs together.
"""

import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from time import time_ns
from typing import NamedTuple

import mlflow
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from mlflow_conformal.core.checks import suffix
from mlflow_conformal.lifecycle import tags
from mlflow_conformal.lifecycle.runs import PREFIX, RunLog
from mlflow_conformal.lifecycle.versions import unless_missing, uri_of

ATTEMPTS = "attempts"


def fetch(root: str, path: str) -> bytes:
    """A file under a run's artifact URI. By its id, MLflow would search the store for each one."""
    with tempfile.TemporaryDirectory() as local:
        copy = mlflow.artifacts.download_artifacts(f"{root}/{path}", dst_path=local)
        return Path(copy).read_bytes()


def store(
    client: mlflow.MlflowClient, run_id: str, folder: str, stem: str, extension: str, content: bytes
) -> str:
    """Add a file whose name states its size, so that a partial copy shows. Gives its path."""
    with tempfile.TemporaryDirectory() as local:
        file = Path(local, f"{stem}.{len(content)}b.{extension}")
        file.write_bytes(content)
        client.log_artifact(run_id, str(file), folder)
    return f"{folder}/{file.name}"


def stated_size(path: str) -> int | None:
    """The bytes that `store` meant a file to have; format 1 does not say."""
    found = re.search(r"\.(\d+)b\.\w+$", path)
    return int(found[1]) if found else None


def run_beside(version: ModelVersion, name: str, tags: dict[str, str]) -> str:
    """The id of a new, finished run, in the version's own experiment if that is still there."""
    client = mlflow.MlflowClient()
    with suppress(MlflowException):
        experiment = client.get_run(version.run_id or "").info.experiment_id
        run_id = str(client.create_run(experiment, tags=tags, run_name=name).info.run_id)
        client.set_terminated(run_id)
        return run_id
    with mlflow.start_run(run_name=name, tags=tags, nested=True) as run:
        return str(run.info.run_id)


class Entry(NamedTuple):
    """A whole file. Entries sort in the order in which they count."""

    path: str
    run_id: str

    @property
    def name(self) -> str:
        """What it was added as."""
        return self.path.split("-", 2)[2].rsplit(".", 1 + (self.size is not None))[0]

    @property
    def size(self) -> int | None:
        """The bytes that its name states."""
        return stated_size(self.path)


class Journal:
    """The files that a version has for one ``purpose`` at one level."""

    def __init__(self, version: ModelVersion, purpose: str, level: Fraction) -> None:
        self.version, self._purpose, self.level = version, purpose, level
        self._client = mlflow.MlflowClient()
        self._tag = f"{purpose}.{suffix(level)}"
        self.run_ids: list[str] = []
        self._roots: dict[str, str] = {}
        self._find_runs()

    def refresh(self) -> None:
        """Find the runs that others have registered since."""
        self.version = tags.reread(self.version)
        self._find_runs()

    def _find_runs(self) -> None:
        own, created = tags.tag_key(f"{self._tag}.run."), self.version.creation_timestamp
        for key, value in self.version.tags.items():
            run_id, _, owner = value.partition(" ")
            if (
                not (key.startswith(own) or key == tags.tag_key(self._tag))
                or run_id in self.run_ids
            ):
                continue
            # The run may be gone, or in another tracking store. A copied version inherits tags.
            run = unless_missing(self._client.get_run, run_id)
            if run is not None and run.info.lifecycle_stage == "active":
                subject = run.data.tags.get(f"{PREFIX}.monitors", "").partition(" at ")[0]
                of_format_1 = subject == uri_of(self.version) or run.info.start_time >= created
                if owner == str(created) if owner else of_format_1:
                    self._roots[run_id] = run.info.artifact_uri
                    self.run_ids = sorted(self._roots)

    def start(self, params: Mapping[str, object]) -> str:
        """The id of the run to write to, which is made if there is none."""
        if not self.run_ids:
            self.refresh()
        if not self.run_ids:
            log = RunLog(self._new_run())
            log.params({**params, "uri": uri_of(self.version), "confidence": float(self.level)})
            value = f"{log.run_id} {self.version.creation_timestamp}"
            tags.set_tag(self.version, f"{self._tag}.run.{log.run_id[:8]}", value)
            self.refresh()
        return self.run_ids[0]

    def _new_run(self) -> str:
        version = self.version
        name = f"{self._purpose} {version.name} v{version.version}"
        about = {f"{PREFIX}.{self._purpose}s": f"{uri_of(version)} at {suffix(self.level)}%"}
        return run_beside(version, name, about)

    def entries(self, folder: str) -> list[Entry]:
        """The files of a folder, but for those whose writing is unfinished or was cut short."""
        found = [
            (Entry(file.path, run_id), file.file_size)
            for run_id in self.run_ids
            for file in self._client.list_artifacts(run_id, folder)
            if re.match(rf"{folder}/\d+-\d+-", file.path)
        ]
        return sorted(entry for entry, size in found if size is None or entry.size in (None, size))

    def add(self, folder: str, number: int, name: str, extension: str, content: bytes) -> Entry:
        """Store a file, which sorts by its ``number`` and then by its time."""
        stem, run_id = f"{number:06d}-{time_ns()}-{name}", self.run_ids[0]
        return Entry(store(self._client, run_id, folder, stem, extension, content), run_id)

    def params(self, entry: Entry) -> dict[str, str]:
        """Those that a file's run was started with."""
        params = self._client.get_run(entry.run_id).data.params
        return {key.removeprefix(f"{PREFIX}."): value for key, value in params.items()}

    def read(self, entry: Entry) -> bytes:
        """A file's content."""
        return fetch(self._roots[entry.run_id], entry.path)
