"""Say what a long job is doing. A short one stays silent."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PATIENCE = 1.0
_logger = logging.getLogger("mlflow_conformal")
_job: ContextVar[tuple[str, float] | None] = ContextVar("job", default=None)


@contextmanager
def with_progress(name: str) -> Iterator[None]:
    """Show the steps that begin after the job's first second."""
    token = _job.set((name, time.monotonic()))
    try:
        yield
    finally:
        _job.reset(token)


def step(doing: str) -> None:
    """Announce a step on standard error, unless the package's logger has a level above INFO."""
    if (job := _job.get()) is not None and _logger.level <= logging.INFO:
        name, seconds = job[0], time.monotonic() - job[1]
        if seconds >= _PATIENCE:
            print(f"{name}, {seconds:.0f} s: {doing} …", file=sys.stderr, flush=True)
