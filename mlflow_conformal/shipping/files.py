"""The files of an MLflow model on this machine. Temporary ones go with their last user."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self, TypeAlias
from urllib.parse import urlsplit
from urllib.request import url2pathname

# Each file's bytes by its relative path; None stands for a folder.
Content: TypeAlias = dict[str, bytes | None]

# No part of a model: caches, which hold paths, and the note that a registry adds to each download.
_LITTER = ("__pycache__", "registered_model_meta")


def local_path(uri: str) -> Path | None:
    """The path that ``uri`` names, if it is one. MLflow would decode a ``%20`` in it."""
    if uri.startswith("file:"):
        return Path(url2pathname(uri.removeprefix("file:").removeprefix("//localhost")))
    return Path(uri).absolute() if not urlsplit(uri).scheme or Path(uri).exists() else None


def copy_tree(source: Path, target: Path) -> None:
    """Copy a model's folder."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(*_LITTER), dirs_exist_ok=True)


def content_of(*paths: Path) -> Content:
    """These files and folders, and all that is in them, in a fixed order."""
    return {
        file.relative_to(path.parent).as_posix(): file.read_bytes() if file.is_file() else None
        for path in sorted(paths)
        for file in _walk(path)
    }


def _walk(path: Path) -> Iterator[Path]:
    if path.name not in _LITTER:
        yield path
        for child in sorted(path.iterdir()) if path.is_dir() else ():
            yield from _walk(child)


class Files:
    """A folder. Whatever reads it later must hold on to this object."""

    def __init__(self, path: Path, within: "Files | None" = None) -> None:
        self.path = path
        self._within = within
        self._remove: Callable[[], object] = lambda: None

    @classmethod
    def temporary(cls, fill: Callable[[Path], Path | None]) -> Self:
        """A new folder, or the one inside it that ``fill`` gives."""
        files = cls(Path(tempfile.mkdtemp(prefix="mlflow-conformal-")))
        files._remove = weakref.finalize(files, _remove, files.path, os.getpid())
        with files.unless_failing():
            files.path = fill(files.path) or files.path
        return files

    @classmethod
    def fetch(cls, uri: str, target: str | None = None) -> Self:
        """A copy of the model at ``uri``, which is temporary unless ``target`` is given."""

        def download(home: Path) -> Path:
            import mlflow

            if (source := local_path(uri)) is None:
                return Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(home)))
            if not (source / "MLmodel").is_file():  # Before copying what may be a whole disk.
                raise FileNotFoundError(f"{source} holds no MLmodel file.")
            copy = home / source.resolve().name
            if copy.resolve() != source.resolve():
                copy_tree(source, copy)
            return copy

        return cls.temporary(download) if target is None else cls(download(Path(target).absolute()))

    @classmethod
    def holding(cls, content: Content) -> Self:
        """The inverse of `content_of`."""

        def write(home: Path) -> None:
            for name, data in content.items():
                if data is None:
                    (home / name).mkdir()
                else:
                    (home / name).write_bytes(data)

        return cls.temporary(write)

    @contextmanager
    def unless_failing(self) -> Iterator[Self]:
        """Remove a temporary folder on a failure, whose traceback could keep it for long."""
        try:
            yield self
        except BaseException:
            self._remove()
            raise


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares the folder with its parent.
        shutil.rmtree(path, ignore_errors=True)
