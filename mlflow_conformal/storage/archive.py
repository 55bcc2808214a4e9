"""A predictor as a folder: ``manifest.json``, ``arrays.npz``, ``objects.pkl`` and ``models/``."""

import hashlib
import json
import os
import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlflow_conformal.core.errors import ConformalError, blaming
from mlflow_conformal.core.version import __version__
from mlflow_conformal.models.folder import ModelFolder
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.storage import pickles
from mlflow_conformal.storage.codec import Contents
from mlflow_conformal.storage.migrations import FORMAT_VERSION, migrate_pickled

CODE_SWITCH = "MLFLOW_ALLOW_MODEL_CODE_EXECUTION"
PICKLE_SWITCH = "MLFLOW_ALLOW_PICKLE_DESERIALIZATION"

_MANIFEST, _ARRAYS, _OBJECTS, _MODELS = "manifest.json", "arrays.npz", "objects.pkl", "models"


class Needs(NamedTuple):
    """The packages that pickled objects import, and the nested MLflow models."""

    modules: set[str]
    models: list[Path]


def write(
    predictor: ConformalPredictor[Any],
    folder: Path,
    options: dict[str, Any],
    shipped: Sequence[Path] = (),
) -> Needs:
    """Write a predictor, and JSON ``options`` that go with it, to a new folder."""
    contents, modules = Contents(), set[str]()
    tree = contents.encode(predictor)
    folder.mkdir()
    np.savez(folder / _ARRAYS, *contents.arrays)
    if contents.objects:
        modules = pickles.dump(contents.objects, folder / _OBJECTS, shipped)
    # The registry adds a note of the name and version to every model that it hands out.
    skipped = shutil.ignore_patterns("__pycache__", "registered_model_meta")
    for number, nested in enumerate(contents.folders):
        shutil.copytree(nested.path, folder / _MODELS / str(number), ignore=skipped)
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
    (folder / _MANIFEST).write_text(json.dumps(manifest, allow_nan=False) + "\n", encoding="utf-8")
    return Needs(modules, [nested.path for nested in contents.folders])


def read(folder: Path) -> tuple[ConformalPredictor[Any], dict[str, Any]]:
    """The predictor and its options. Every file is verified before any is loaded."""
    manifest = _verified_manifest(folder)
    contents = Contents(manifest["format_version"])
    with np.load(folder / _ARRAYS, allow_pickle=False) as arrays:
        contents.arrays = [arrays[f"arr_{number}"] for number in range(len(arrays))]
    if _OBJECTS in manifest["files"]:
        require_switches(f"pickled objects ({_OBJECTS})", CODE_SWITCH, PICKLE_SWITCH)
        with (folder / _OBJECTS).open("rb") as file, blaming(f"Loading {_OBJECTS}"):
            contents.objects = pickle.load(file)
        migrate_pickled(contents.objects, contents.version, set())
    for number in range(manifest["nested_models"]):
        require_switches("a nested MLflow model", CODE_SWITCH)
        with blaming("Loading the nested MLflow model"):
            contents.folders.append(ModelFolder(folder / _MODELS / str(number)))
    return contents.decode(manifest["predictor"]), manifest["options"]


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


def _verified_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / _MANIFEST).read_bytes())
        version = manifest["format_version"]
    except FileNotFoundError:
        raise _damaged(_MANIFEST, "is missing") from None
    except (ValueError, KeyError, TypeError):
        raise _damaged(_MANIFEST, "cannot be read") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ConformalError(
            f"The model has format_version {version!r}, and mlflow-conformal {__version__} reads "
            f"formats up to {FORMAT_VERSION}. Upgrade the package to load a newer format."
        )
    if manifest.pop("checksum", None) != _hash_json(manifest):
        raise _damaged(_MANIFEST, "was altered")
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file():
            raise _damaged(name, "is missing")
        if _hash_file(folder / name) != expected:
            raise _damaged(name, "was truncated or altered")
    return manifest


def _hash_json(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
