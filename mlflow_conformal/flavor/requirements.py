"""What a fresh environment must install. This package is not among it: models carry its source."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from mlflow_conformal.storage.archive import Needs

# What answering a request imports, by module.
_SERVING = {
    "mlflow": "mlflow",
    "cloudpickle": "cloudpickle",
    "joblib": "joblib",
    "lazy_loader": "lazy-loader",
    "numba": "numba",
    "numpy": "numpy",
    "pandas": "pandas",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
}
_distributions = cache(metadata.packages_distributions)


def _name(line: str) -> str:
    try:
        return canonicalize_name(Requirement(line).name)
    except InvalidRequirement:
        return line


def _pinned(line: str) -> str:
    """The installed version, which is the one that made the calibration scores."""
    try:
        return f"{_name(line)}=={Version(metadata.version(_name(line))).public}"
    except metadata.PackageNotFoundError:
        return line


def requirements(needs: Needs, extra: Sequence[str]) -> list[str]:
    """Pins for serving, for the pickled objects and for nested models, then the user's own."""
    lines = list(_SERVING.values())
    for module in sorted(needs.modules - _SERVING.keys() - sys.stdlib_module_names):
        lines += _distributions().get(module, ())
    for model in needs.models:
        listed = model / "requirements.txt"
        nested = listed.read_text(encoding="utf-8").splitlines() if listed.exists() else []
        lines += [line for line in map(str.strip, nested) if line and line[0] not in "#-"]
    plain = {_name(line): line if "@" in line or "[" in line else _pinned(line) for line in lines}
    plain.pop("mlflow-conformal", None)
    return list((plain | {_name(line): line for line in extra}).values())
