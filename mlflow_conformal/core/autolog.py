"""Keep MLflow's autologging away from the models that this package fits for itself."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# MLflow's switch is one for the process and does not nest, so the last caller to leave resets it.
_lock, _switch, _callers = threading.Lock(), ExitStack(), set[object]()


@contextmanager
def without_autologging() -> Iterator[None]:
    """Fits in this block, or in a function that it decorates, log nothing."""
    if "mlflow" not in sys.modules:
        yield
        return
    from mlflow.utils.autologging_utils import disable_autologging

    caller = object()
    with _lock:
        if not _callers:
            _switch.enter_context(disable_autologging())
        _callers.add(caller)
    try:
        yield
    finally:
        with _lock:
            _callers.remove(caller)
            if not _callers:
                _switch.close()
