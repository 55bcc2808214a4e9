"""A map from hashes to numbers, in sorted files that are only ever added.

A look-up searches copies on this machine's disk without reading them, so it takes as long for a
million entries as for a thousand. Eight files of one tier are merged into one of the next.
"""

import secrets

import numpy as np

from mlflow_conformal.core.types import Array
from mlflow_conformal.endpoint.inbox import Inbox

_FILES_A_TIER, _LARGEST_MERGE = 8, 20_000_000


class Index:
    """``files`` are pairs of a name and a tier, oldest first. A hash may have several numbers."""

    def __init__(self, inbox: Inbox, files: list[tuple[str, int]]) -> None:
        self._inbox = inbox
        self.files = list(files)
        self._cache = inbox.folder / "index"
        self._cache.mkdir(0o700, parents=True, exist_ok=True)
        self._new: list[Array] = []

    def _open(self, name: str) -> Array:
        if not (file := self._cache / name).exists():
            (partial := file.with_suffix(".part")).write_bytes(self._inbox.fetch(f"index/{name}"))
            partial.replace(file)
        return np.asarray(np.load(file, mmap_mode="r"))

    def add(self, hashes: Array, numbers: Array) -> None:
        """Enter pairs. They last once they are saved."""
        if len(hashes):
            self._new.append(_sorted(np.array([hashes, numbers.astype(np.uint64)])))

    def find(self, hashes: Array) -> tuple[Array, Array]:
        """Each match's position in ``hashes``, and its number."""
        order, found = np.argsort(hashes), [np.zeros((2, 0), np.uint64)]
        for keys, numbers in [*(self._open(name) for name, _ in self.files), *self._new]:
            first, end = (np.searchsorted(keys, hashes[order], side) for side in ("left", "right"))
            sizes = end - first
            places = np.repeat(end - sizes.cumsum(), sizes) + np.arange(sizes.sum())
            found.append(np.array([np.repeat(order, sizes).astype(np.uint64), numbers[places]]))
        positions, numbers = np.hstack(found)
        return positions.astype(np.intp), numbers

    def save(self) -> None:
        """Store the new pairs, and update ``files``."""
        parts, self._new, tier = self._new, [], 0
        while parts:
            peers = [name for name, own in self.files[1 - _FILES_A_TIER :] if own == tier]
            more = [self._open(name) for name in peers] if len(peers) == _FILES_A_TIER - 1 else []
            if not more or sum(one.shape[1] for one in parts + more) > _LARGEST_MERGE:
                file = self._cache / f"{secrets.token_hex(8)}.npy"
                np.save(file, _sorted(np.hstack(parts)))
                self._inbox.client.log_artifact(self._inbox.run_id, str(file), "index")
                self.files.append((file.name, tier))
                return
            parts = parts + more
            self.files = self.files[: -len(peers)]
            tier = tier + 1

    def tidy(self) -> None:
        """Remove the copies of files that were merged, or never committed."""
        for file in set(self._cache.glob("*.npy")) - {self._cache / name for name, _ in self.files}:
            file.unlink(missing_ok=True)


def _sorted(pairs: Array) -> Array:
    return np.asarray(np.take(pairs, np.argsort(pairs[0]), axis=1))
