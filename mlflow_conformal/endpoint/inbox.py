"""The run that holds an alias's answers, and how endpoints hand files to its reader.

Endpoints write to the folder that a tag names. The reader moves the tag on before it lists a
folder, and an endpoint that finds the tag moved after writing writes again. So the reader never
lists a folder twice, and misses nothing.
"""

import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

import mlflow
import pyarrow as pa
import pyarrow.parquet as pq
from mlflow.entities.model_registry import ModelVersion

from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.flavor.connection import require_reachable
from mlflow_conformal.lifecycle.journal import fetch, run_beside, stated_size, store
from mlflow_conformal.lifecycle.lease import exclusively
from mlflow_conformal.lifecycle.runs import PREFIX, RunLog, key_part, retried
from mlflow_conformal.lifecycle.tags import tag_key
from mlflow_conformal.lifecycle.versions import (
    alias_in,
    as_stored,
    registered_model,
    require_version,
    unless_missing,
)

HOME_VARIABLE = "MLFLOW_CONFORMAL_HOME"
_FOLDER, _KEY = f"{PREFIX}.inbox", f"{PREFIX}.key."


def home() -> Path:
    """Where this machine keeps spools and caches."""
    return Path(os.environ.get(HOME_VARIABLE) or Path.home() / ".mlflow-conformal").absolute()


class Inbox:
    """The answers that were served under one URI. It stays with the store that it was opened in."""

    def __init__(self, model_uri: str, create: bool = False) -> None:
        version, alias = require_version(model_uri), alias_in(model_uri)
        self.name, self.client = str(version.name), mlflow.MlflowClient()
        self.alias = alias and as_stored(registered_model(self.name), alias)
        self.channel = self.alias or f"v{version.version}"
        run_id = self._find_run()
        if run_id is None and not create:
            raise ConformalError(
                f"No endpoint records the answers of {model_uri} in this store. Start one with "
                "`mlflow-conformal serve`, or judge rows that have their features with `check`."
            )
        self.run_id = run_id or self._new_run(version)
        self.folder = home() / self.run_id
        self._root = self.client.get_run(self.run_id).info.artifact_uri

    def _find_run(self) -> str | None:
        run_id = registered_model(self.name).tags.get(tag_key(f"answers.{self.channel}"))
        run = unless_missing(self.client.get_run, run_id) if run_id else None
        if run is not None and run.info.lifecycle_stage != "active":
            raise ConformalError(
                f"The run {run_id} holds the recorded answers of {self.name!r}, and was deleted. "
                "Restore it, or purge it with `mlflow gc` to start anew."
            )
        return None if run is None else str(run_id)

    def _new_run(self, version: ModelVersion) -> str:
        with exclusively(self.name, self.channel):
            if (run_id := self._find_run()) is None:
                run_id = run_beside(version, f"answers {self.name}@{self.channel}", {})
                RunLog(run_id).note(
                    "The answers that were served. Keep this run: feedback reads it."
                )
                key = tag_key(f"answers.{self.channel}")
                self.client.set_registered_model_tag(self.name, key, run_id)
        return run_id

    def tags(self) -> dict[str, str]:
        """The run's tags as they are now."""
        return dict(self.client.get_run(self.run_id).data.tags)

    def set_tag(self, key: str, value: object) -> None:
        """Write a tag of the run."""
        retried(lambda: self.client.set_tag(self.run_id, key, str(value)))

    def keys(self) -> list[list[str]]:
        """The columns of each key that endpoints have recorded under."""
        return [json.loads(value) for key, value in self.tags().items() if key.startswith(_KEY)]

    def declare(self, key: Sequence[str]) -> None:
        """Say that labels may name these columns."""
        if key and list(key) not in self.keys():
            self.set_tag(_KEY + key_part(",".join(key)), json.dumps(list(key)))

    def store(self, table: pa.Table, folder: str) -> str:
        """Add a Parquet file. Gives its path."""
        pq.write_table(table, content := pa.BufferOutputStream(), compression="zstd")
        stem = secrets.token_hex(8)
        return store(self.client, self.run_id, folder, stem, "parquet", bytes(content.getvalue()))

    def read(self, path: str, columns: Sequence[str] | None = None) -> pa.Table:
        """A Parquet file, or those of some columns that it has."""
        return pq.ParquetFile(pa.BufferReader(self.fetch(path))).read(columns)

    def fetch(self, path: str) -> bytes:
        """Any file of the run."""
        return fetch(self._root, path)

    def deliver(self, tables: Sequence[pa.Table]) -> None:
        """Hand answers to the reader."""
        require_reachable(self.client.tracking_uri)
        written = None
        while written != (number := self._open_folder()):
            for table in tables:
                self.store(table, f"answers/{number:06d}")
            written = number

    def _open_folder(self) -> int:
        return int(self.tags().get(_FOLDER, 0))

    def collect(self, start: int) -> tuple[list[str], int]:
        """The whole files from the folder ``start`` on, and where to start next time."""
        self.set_tag(_FOLDER, end := self._open_folder() + 1)
        listed = (
            self.client.list_artifacts(self.run_id, f"answers/{n:06d}") for n in range(start, end)
        )
        return [
            file.path
            for files in listed
            for file in files
            if (size := stated_size(file.path)) and file.file_size in (None, size)
        ], end
