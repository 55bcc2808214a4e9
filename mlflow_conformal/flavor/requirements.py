"""What a fresh environment must install. This package is not among it: models carry its source."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from mlflow_conformal.flavor.requirement_files import read_lines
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


def _parsed(line: str) -> Requirement | None:
    """None for an option, a path or a URL. A wheel's path stands for its name and version."""
    with suppress(InvalidWheelFilename):
        name, version, _, _ = parse_wheel_filename(line.rpartition("/")[2])
        return Requirement(f"{name}=={version}")
    with suppress(InvalidRequirement):
        return Requirement(line)
    return None


def _name(line: str) -> str:
    wanted = _parsed(line)
    return line if wanted is None else canonicalize_name(wanted.name)


def _installed(line: str) -> Version | None:
    """The version here of what a line names, unless its marker rules this machine out."""
    wanted = _parsed(line)
    if wanted is not None and (wanted.marker is None or wanted.marker.evaluate()):
        with suppress(metadata.PackageNotFoundError):
            return Version(metadata.version(wanted.name))
    return None


def _pinned(line: str) -> str:
    """The installed version, which is the one that made the calibration scores."""
    wanted, version = _parsed(line), _installed(line)
    if wanted is None or version is None or wanted.url or line.endswith(".whl"):
        return line
    # A build such as 2.1+cpu is on no public index, so it stays only where it was asked for.
    if wanted.specifier != f"=={version}":
        wanted.specifier = SpecifierSet(f"=={version.public}")
    wanted.name = _name(line)
    return str(wanted)


def _key(line: str) -> tuple[str, str]:
    return _name(line), str(getattr(_parsed(line), "marker", None))


def _admits_installed(constraint: str) -> bool:
    wanted, version = _parsed(constraint), _installed(constraint)
    return wanted is None or version is None or wanted.specifier.contains(version, prereleases=True)


def requirements(needs: Needs, extra: Sequence[str], root: Path) -> list[str]:
    """Pins for serving, for the pickled objects and for nested models, then the user's own.

    ``root`` is laid out as the saved model will be. Constraints are left there for MLflow to read.
    """
    lines, constraints = list(_SERVING.values()), list[str]()
    for module in sorted(needs.modules - _SERVING.keys() - sys.stdlib_module_names):
        lines += _distributions().get(module, ())
    for model in needs.models:
        for line, constrains in read_lines(model / "requirements.txt", root):
            (constraints if constrains else lines).append(line)
    overruled = {"mlflow-conformal", *map(_name, extra)}
    pins = {_key(line): _pinned(line) for line in lines if _name(line) not in overruled}
    result = [*pins.values(), *extra]
    if constraints := [
        c for c in constraints if _admits_installed(c) and _name(c) not in overruled
    ]:
        (root / "constraints.txt").write_text("\n".join(constraints), encoding="utf-8")
        result.append(f"-c {root / 'constraints.txt'}")
    return result
