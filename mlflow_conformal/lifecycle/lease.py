"""One process at a time, with nothing but a registered model's tags to agree by.

A process writes a tag and then looks for others. Of two that do so at once, at least one sees the
other and withdraws. The holder keeps changing its tag, so one that stands still was left by a
process that died. No clocks are compared.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep

import mlflow
from mlflow.exceptions import MlflowException

from mlflow_conformal.lifecycle.tags import tag_key

_SECONDS_A_BEAT, _SECONDS_TO_EXPIRE = 2, 20


@contextmanager
def exclusively(name: str, purpose: str) -> Iterator[None]:
    """Wait until no other process is in such a block, for this registered model and purpose."""
    client, prefix = mlflow.MlflowClient(), tag_key(f"busy.{purpose}.")
    own, first_seen = prefix + secrets.token_hex(4), dict[tuple[str, str], float]()

    def beat() -> None:
        client.set_registered_model_tag(name, own, secrets.token_hex(4))

    def remove(key: str) -> None:
        with suppress(MlflowException):
            client.delete_registered_model_tag(name, key)

    def is_taken() -> bool:
        tags = client.get_registered_model(name).tags
        others = [(key, tags[key]) for key in tags if key.startswith(prefix) and key != own]
        for other in others:
            if monotonic() - first_seen.setdefault(other, monotonic()) > _SECONDS_TO_EXPIRE:
                remove(other[0])
        return bool(others)

    def keep_beating() -> None:
        while not done.wait(_SECONDS_A_BEAT):
            with suppress(MlflowException):
                beat()

    while True:
        if not is_taken():
            beat()
            if not is_taken():
                break
            remove(own)
        sleep(0.1 + secrets.randbelow(300) / 1000)
    done = threading.Event()
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        remove(own)
