"""Write params, datasets, metrics, tables and figures to one run."""

import hashlib
import json
import re
import textwrap
import time
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, TypeVar

import mlflow
import pandas as pd
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param
from mlflow.exceptions import MlflowException

from mlflow_conformal.flavor.connection import require_server

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")
PREFIX = "conformal"
_LONGEST_PARAM = 500
_LONGEST_NOTE = 4500
_NOTE = "mlflow.note.content"
_LIGATURES = str.maketrans({"ø": "o", "æ": "ae", "œ": "oe", "ł": "l", "đ": "d", "ð": "d", "ı": "i"})


def key_part(text: str) -> str:
    """Any text as part of a metric key. Text that must change gets a hash, so none collide."""
    slug = re.sub(r"[^\w-]+", "_", text)[:60]
    return slug if slug == text != "" else f"{slug}.{_short_hash(text)}"


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def _folded(key: str) -> str:
    plain = unicodedata.normalize("NFKD", key.casefold().translate(_LIGATURES))
    return "".join(letter for letter in plain if not unicodedata.combining(letter))


def as_params(values: Mapping[str, object]) -> dict[str, str]:
    """Values under our prefix, short enough for any store."""
    return {f"{PREFIX}.{name}": str(value)[:_LONGEST_PARAM] for name, value in values.items()}


def as_markdown(*parts: object) -> str:
    """Text for a description in the UI. As an indented block, none of it is read as markup."""
    return textwrap.indent("\n\n".join(map(str, parts)), "    ")[:_LONGEST_NOTE]


class RunLog:
    """One run, and the logged model that its metrics belong to."""

    def __init__(self, run_id: str, model_id: str | None = None) -> None:
        self.client = mlflow.MlflowClient()
        self.run_id = run_id
        self.model_id = model_id

    def params(self, values: Mapping[str, object]) -> None:
        """Log params. They cannot change, so those of a second model in the run get a number."""
        taken = self.client.get_run(self.run_id).data.params
        params = as_params(values)
        for number in count(2):
            if all(taken.get(key, value) == value for key, value in params.items()):
                break
            params = as_params({f"{number}.{name}": value for name, value in values.items()})
        self.client.log_batch(self.run_id, params=[Param(*pair) for pair in params.items()])

    def note(self, *parts: object, replace: bool = False) -> None:
        """Show a result on the run's first page, unless it has a description already."""
        if replace or _NOTE not in self.client.get_run(self.run_id).data.tags:
            self.client.set_tag(self.run_id, _NOTE, as_markdown(*parts))

    def dataset(self, context: str, digest: str, rows: int) -> Dataset:
        """Record some rows by their digest and number. The rows themselves are not logged."""
        profile = json.dumps({"num_rows": rows})
        dataset = Dataset(context, digest, "code", '{"tags": {}}', profile=profile)
        inputs = [DatasetInput(dataset, [InputTag("mlflow.data.context", context)])]
        retried(lambda: self.client.log_inputs(self.run_id, inputs))
        return dataset

    def metrics(
        self, values: Mapping[str, float], dataset: Dataset | None = None, step: int = 0
    ) -> None:
        """Log metrics on the run and on the model."""
        links = {"model_id": self.model_id, "run_id": self.run_id}
        if dataset is not None:
            links |= {"dataset_name": dataset.name, "dataset_digest": dataset.digest}
        now = time.time_ns() // 10**6
        taken = self.client.get_run(self.run_id).data.metrics
        spellings = {_folded(key): key for key in taken}

        def distinct(key: str) -> str:
            """MySQL takes keys that differ only in case or accents for one."""
            folder, _, name = key.rpartition("/")
            first = spellings.setdefault(_folded(key), key)
            return key if key == first else f"{folder}.{_short_hash(folder)}/{name}"

        self.client.log_batch(
            self.run_id, [Metric(distinct(k), v, now, step, **links) for k, v in values.items()]
        )

    def free_folder(self, name: str) -> str:
        """An artifact folder that is not in use, since tables append and figures overwrite."""
        taken = {entry.path for entry in self.client.list_artifacts(self.run_id)}
        return next(
            one for n in count(1) if (one := name if n == 1 else f"{name}-{n}") not in taken
        )

    def table(self, table: pd.DataFrame, path: str) -> None:
        """Log a table that the UI can show and sort."""
        self.client.log_table(self.run_id, table, path)

    def figure(self, draw: Callable[["Axes"], object], path: str) -> None:
        """Log what ``draw(ax)`` draws."""
        from mlflow_conformal.evaluation.plots import blank

        draw(ax := blank())
        self.client.log_figure(self.run_id, ax.figure, path)


@contextmanager
def in_run(name: str, child: bool = False) -> Iterator[str]:
    """The id of the active run. A new one is started if there is none, or for a ``child``."""
    require_server()
    active = mlflow.active_run()
    if active is not None and not child:
        yield active.info.run_id
    else:
        with mlflow.start_run(run_name=name, nested=active is not None) as run:
            yield run.info.run_id


def retried(write: Callable[[], T]) -> T:
    """Repeat a write that failed, as one does when another process adds the same key at once."""
    for seconds in (0.05, 0.2, 0.5):
        try:
            return write()
        except MlflowException:
            time.sleep(seconds)
    return write()
