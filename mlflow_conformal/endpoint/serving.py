"""The object behind an endpoint's ``mlflow.pyfunc``."""

import json
import os
import secrets
import sqlite3
import time
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from mlflow_conformal.core.contracts import CONFIDENCE, Request
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import TableLike
from mlflow_conformal.endpoint import records
from mlflow_conformal.endpoint.following import Holder, Live, Repeated, Trouble
from mlflow_conformal.endpoint.inbox import Inbox
from mlflow_conformal.endpoint.records import ADDED_FIELDS, ANSWER_ID, VERSION, Record
from mlflow_conformal.endpoint.spool import Spool, drain
from mlflow_conformal.flavor.loading import configured_level
from mlflow_conformal.flavor.replies import as_frame
from mlflow_conformal.flavor.serving import RequestError
from mlflow_conformal.inputs.table import as_data, column_of
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.shipping.code import take_off_path
from mlflow_conformal.storage.migrations import FORMAT_VERSION

_SECONDS_A_LOOK, _SECONDS_A_DELIVERY = 1, 2


class Endpoint:
    """Answers with whichever version holds an alias, and records what it answered."""

    def __init__(
        self,
        model_uri: str,
        key: Sequence[str],
        record: bool,
        params: Sequence[str],
        confidence: float | None = None,
    ) -> None:
        self._key, self._confidence = key, confidence
        self._holder = Holder(model_uri, params, record)
        self._inbox = Inbox(model_uri, create=True) if record else None
        if self._inbox is not None:
            self._inbox.declare(key)
        self._unrecorded = Trouble(
            "Recording answers",
            lambda: "They are served with a null answer_id, and get no feedback.",
        )
        self._start()

    @classmethod
    def load(cls, file: Path, settings: dict[str, Any], config: dict[str, Any]) -> Self:
        """The endpoint whose ``settings`` were saved in ``file``."""
        take_off_path(file.absolute().parent.with_name("code"))
        if settings.pop("format_version") > FORMAT_VERSION:
            raise ConformalError(
                "A newer mlflow-conformal saved this endpoint. Upgrade the package."
            )
        return cls(**settings, confidence=configured_level(config))

    def _start(self) -> None:
        """Begin what a process cannot inherit by a fork."""
        self._token = secrets.token_hex(6)
        self._requests = count(1)
        holder = self._holder
        stuck = Trouble(
            "Following the alias", lambda: f"Version {holder.live.version.version} keeps answering."
        )
        jobs = [Repeated(holder.follow, _SECONDS_A_LOOK, stuck)]
        if self._inbox is not None:
            self._spool, folder = Spool(self._inbox), self._inbox.folder
            waiting = Trouble("Sending answers to MLflow", lambda: f"They wait in {folder}.")
            jobs += [Repeated(partial(drain, self._inbox), _SECONDS_A_DELIVERY, waiting, True)]
        for job in jobs:
            weakref.finalize(self, job.stop)
        self._process = os.getpid()

    def get_raw_model(self) -> Predictor:
        """The live version's predictor, for ``PyFuncModel.get_raw_model``."""
        return self._holder.live.loaded.predictor

    def predict(self, model_input: TableLike, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Answer a request."""
        if self._process != os.getpid():
            self._start()
        live, params = self._holder.live, params or {}
        if self._confidence is not None and params.get(CONFIDENCE.name) is None:
            params = params | {CONFIDENCE.name: self._confidence}
        rows, keys = self._without_keys(model_input, live.loaded.predictor)
        X, request, reply = live.loaded.served.answered(rows, params)
        n = len(next(iter(reply.values())))
        prefix = f"a{self._token}-{next(self._requests)}-"
        reply[ANSWER_ID] = np.array([f"{prefix}{row}" for row in range(n)], object)
        if self._inbox is not None and n and not self._recorded(live, request, reply | keys):
            reply[ANSWER_ID][:] = None
        reply[VERSION] = np.full(n, str(live.version.version), object)
        return as_frame([*live.loaded.served.fields, *ADDED_FIELDS], reply, X)

    def _without_keys(
        self, model_input: TableLike, predictor: Predictor
    ) -> tuple[TableLike, Record]:
        """The rows as the model needs them, and the key's columns as text."""
        if not self._key:
            return model_input, {}
        try:
            data, keys = as_data(model_input), {}
            for name in self._key if data.shape[0] else ():
                if name not in getattr(data, "columns", ()):
                    raise ConformalError(f"The input lacks the column {name!r}, which is the key.")
                keys[name] = records.key_text(column_of(data, name), name)
        except ConformalError as error:
            raise RequestError.invalid_parameter_value(str(error)) from error
        return (data if predictor.schema.columns else data.drop(columns=list(keys))), keys

    def _recorded(self, live: Live, request: Request, record: Record) -> bool:
        scalars = {name: one for name, one in request.params.items() if not isinstance(one, list)}
        shared = {
            VERSION: str(live.version.version),
            records.CALIBRATION: live.loaded.predictor.calibration_id,
            records.SERVED_AT: time.time_ns(),
            records.LEVEL: float(request.confidence),
            records.PARAMS: json.dumps(scalars),
        }
        try:
            self._spool.add(shared, {k: one for k, one in record.items() if k not in shared})
        except (sqlite3.Error, OverflowError) as error:
            self._unrecorded.failed(error)
            return False
        self._unrecorded.over()
        return True
