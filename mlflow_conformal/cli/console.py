"""Results go to standard output, and progress to standard error."""

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import printable


def _strict(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return _strict(value.to_dict("records"))
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class Console:
    """Where a command writes."""

    out: TextIO
    as_json: bool = False

    def show(self, *parts: object, **facts: object) -> None:
        """Print the result: its ``parts`` for a person, or its ``facts`` as JSON."""
        text = json.dumps(_strict(facts)) if self.as_json else "\n\n".join(map(str, parts))
        print(text, file=self.out, flush=True)

    def note(self, text: str) -> None:
        """Say what is going on."""
        print(printable(text), file=sys.stderr, flush=True)

    def error(self, text: str) -> None:
        """Say why the command stops."""
        for line in f"Error: {text}".splitlines():
            self.note(line)

    @contextmanager
    def step(self, doing: str) -> Iterator[None]:
        """Announce some work, and say how long it took if that was long."""
        self.note(f"{doing} …")
        start = time.perf_counter()
        yield
        if (seconds := time.perf_counter() - start) > 5:
            self.note(f"  done in {seconds:.0f} s")
