"""A predictor as a folder: ``manifest.json``, ``arrays.npz``, ``objects.pkl`` and ``models/``."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlflow_conformal.core.errors import ConformalError, as_conformal_error
from mlflow_conformal.core.parts import State
from mlflow_conformal.core.types import Array
from mlflow_conformal.core.version import __version__
from mlflow_conformal.models.folder import ModelFolder
from mlflow_conformal.predictors.base import Predictor
from mlflow_conformal.shipping.code import Code
from mlflow_conformal.shipping.files import Files, copy_tree
from mlflow_conformal.storage import pickles, references
from mlflow_conformal.storage.codec import Contents
from mlflow_conformal.storage.migrations import FORMAT_VERSION, migrate_pickled

CODE_SWITCH = "MLFLOW_ALLOW_MODEL_CODE_EXECUTION"
PICKLE_SWITCH = "MLFLOW_ALLOW_PICKLE_DESERIALIZATION"

MANIFEST, ARRAYS, _OBJECTS, _MODELS = "manifest.json", "arrays.npz", "objects.pkl", "models"


class Needs(NamedTuple):
    """The packages that pickled objects import, the nested MLflow models, and code to ship."""

    modules: set[str]
    models: list[Path]
    code: list[Path]


def write(
    predictor: Predictor,
    folder: Path,
    options: State,
    shipped: Sequence[Path] = (),
) -> Needs:
    """Write a predictor, and JSON ``options`` that go with it, to a new folder."""
    contents = Contents()
    tree = contents.encode(predictor)
    folder.mkdir()
    np.savez(folder / ARRAYS, *contents.arrays)
    modules, codes = set[str](), set[Code]()
    if contents.objects:
        modules, codes = pickles.dump(contents, folder / _OBJECTS, shipped)
    models = [folder / _MODELS / str(number) for number in range(len(contents.folders))]
    for nested, target in zip(contents.folders, models, strict=True):
        copy_tree(nested.path, target)
    codes |= {nested.outer for nested in contents.folders if nested.outer}
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "options": options,
        "files": {path.relative_to(folder).as_posix(): _hash_file(path) for path in files},
        "nested_models": len(contents.folders),
        "predictor": tree,
    }
    manifest["checksum"] = _hash_json(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, allow_nan=False) + "\n", encoding="utf-8")
    return Needs(modules, models, [*shipped, *(path for code in codes for path in code.paths)])


def read(folder: Path, code: Code) -> tuple[Predictor, State]:
    """The predictor and its options. Every file is verified before any is loaded."""
    manifest = _verified_manifest(folder)
    contents = Contents(manifest["format_version"])
    contents.arrays = read_arrays(folder)
    if _OBJECTS in manifest["files"]:
        require_switches(f"pickled objects ({_OBJECTS})", CODE_SWITCH, PICKLE_SWITCH)
    with code.loading():
        for number in range(manifest["nested_models"]):
            require_switches("a nested MLflow model", CODE_SWITCH)
            with as_conformal_error("Loading the nested MLflow model"):
                files = Files(folder / _MODELS / str(number), code.files)
                contents.folders.append(ModelFolder(files, code))
        if _OBJECTS in manifest["files"]:
            with (folder / _OBJECTS).open("rb") as file, as_conformal_error(f"Loading {_OBJECTS}"):
                contents.objects = references.Unpickler(file, contents).load()
    if contents.version == 1:
        migrate_pickled(contents.objects, set())
    return contents.decode(manifest["predictor"]), manifest["options"]


def read_arrays(folder: Path) -> list[Array]:
    """The arrays that the manifest points to."""
    with np.load(folder / ARRAYS, allow_pickle=False) as arrays:
        return [arrays[f"arr_{number}"] for number in range(len(arrays))]


def require_switches(what: str, *switches: str) -> None:
    """Raise if one of MLflow's switches forbids loading ``what``."""
    for switch in switches:
        if os.environ.get(switch, "true").strip().lower() not in ("true", "1"):
            raise ConformalError(
                f"This model holds {what}, which can run code, and {switch} forbids that. "
                "Set it to true if you trust the model."
            )


def _damaged(name: str, fault: str) -> ConformalError:
    return ConformalError(f"The saved model is damaged: {name} {fault}. Copy or log it again.")


def _verified_manifest(folder: Path) -> State:
    try:
        manifest: State = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
    except FileNotFoundError:
        raise _damaged(MANIFEST, "is missing") from None
    except (ValueError, KeyError, TypeError):
        raise _damaged(MANIFEST, "cannot be read") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ConformalError(
            f"The model has format_version {version!r}, and mlflow-conformal {__version__} reads "
            f"formats up to {FORMAT_VERSION}. Upgrade the package, or serve the model in an "
            "environment of its own, as with --env-manager uv."
        )
    if manifest.pop("checksum", None) != _hash_json(manifest):
        raise _damaged(MANIFEST, "was altered")
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file():
            raise _damaged(name, "is missing")
        if _hash_file(folder / name) != expected:
            raise _damaged(name, "was truncated or altered")
    return manifest


def _hash_json(manifest: State) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
