"""Write a predictor as an MLflow model."""

import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlflow
from mlflow.models import Model

from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.contracts import CONFIDENCE
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.types import TableLike
from mlflow_conformal.flavor import FLAVOR_NAME
from mlflow_conformal.flavor.requirements import requirements
from mlflow_conformal.flavor.serving import ServingOptions
from mlflow_conformal.flavor.signature import signature_of
from mlflow_conformal.predictors.base import Predictor, as_predictor
from mlflow_conformal.shipping.code import digest
from mlflow_conformal.storage import archive
from mlflow_conformal.storage.migrations import FORMAT_VERSION

PACKAGE = Path(__file__).parents[1]
DATA = f"data/{FLAVOR_NAME}"
# MLflow copies these from the working directory, and uv would then ignore our requirements.
_UV_FILES = ("uv.lock", "pyproject.toml", ".python-version")


def save_model(
    predictor: Predictor,
    path: str | os.PathLike[str],
    confidence: float | None = None,
    threshold_column: str | None = None,
    *,
    quantile_column: str | None = None,
    input_schema: bool | None = None,
    input_example: TableLike = None,
    code_paths: Sequence[str | os.PathLike[str]] | None = None,
    pip_requirements: Sequence[str] | None = None,
    extra_pip_requirements: Sequence[str] | None = None,
    metadata: dict[str, Any] | None = None,
    mlflow_model: Model | None = None,
) -> None:
    """Save a calibrated predictor to a new folder, whole or not at all.

    Parameters
    ----------
    predictor : Predictor
        A calibrated predictor.
    path : str or path
        A folder that is empty or does not exist.
    confidence : float, optional
        The level of requests that name none: 0.9, or that at which the predictor was served, or
        for which `auto_calibrate` chose the method or a stream adapted it.
    threshold_column : str, optional
        An input column of per-row thresholds, answered first in ``p_below`` and ``p_above``.
    quantile_column : str, optional
        An input column of per-row quantile levels, answered first in ``quantiles``.
    input_schema : bool, optional
        Whether the signature declares the input. By default it does, except for arrays and for
        more than 16 columns, which are served faster without.
    input_example, code_paths, pip_requirements, extra_pip_requirements, metadata, mlflow_model
        As in MLflow's own flavours. Requirements are lists of strings.

    Examples
    --------
    >>> mc.save_model(predictor, "cautious", confidence=0.99)
    >>> float(mc.describe(mc.load_model("cautious")).confidence)
    0.99
    """
    default = as_predictor(predictor).calibration_.confidence
    if isinstance(pip_requirements, str) or isinstance(extra_pip_requirements, str):
        raise ConformalError("Give requirements as a list of strings, such as ['rdkit==2024.9.6'].")
    options = ServingOptions(
        float(as_level(default if confidence is None else confidence)),
        threshold_column,
        input_schema,
        None if pip_requirements is None else list(pip_requirements),
        list(extra_pip_requirements or ()),
        quantile_column,
    )
    shipped = [Path(one) for one in code_paths or ()]
    model = Model() if mlflow_model is None else mlflow_model
    model.signature = signature_of(predictor, options.columns, input_schema)
    model.add_flavor(
        FLAVOR_NAME,
        data=DATA,
        format_version=FORMAT_VERSION,
        task=predictor.task,
        guarantee=predictor.guarantee.value,
        calibration_id=predictor.calibration_id,
    )
    with staged(path) as (staging, whole):
        data = staging / DATA
        data.parent.mkdir()
        needs = archive.write(predictor, data, asdict(options), shipped)
        extra = options.extra_pip_requirements
        mlflow.pyfunc.save_model(
            str(whole),
            loader_module=f"{PACKAGE.name}.flavor",
            data_path=str(data),
            code_paths=[str(one) for one in _once_each([PACKAGE, *needs.code])],
            pip_requirements=requirements(needs, extra, staging)
            if pip_requirements is None
            else [*pip_requirements, *extra],
            # MLflow drops keys that are not declared, so the likely slips are, to be refused.
            model_config={"confidence": options.confidence} | dict.fromkeys(CONFIDENCE.slips),
            input_example=input_example,
            metadata=metadata,
            mlflow_model=model,
        )


@contextmanager
def staged(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """A scratch folder, and where to save a model that moves to ``path`` once it is whole."""
    target = Path(path).absolute()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise ConformalError(f"{path} exists and is not empty. Save to a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as staging:
        yield Path(staging), (whole := Path(staging, "model"))
        for name in _UV_FILES:
            (whole / name).unlink(missing_ok=True)
        _open_up(whole)
        if target.exists():
            target.rmdir()
        whole.rename(target)


def _once_each(paths: list[Path]) -> list[Path]:
    """One path for each name, since all of them go into one folder."""
    first: dict[str, Path] = {}
    for path in paths:
        other = first.setdefault(path.name, path)
        if other != path and digest(other) != digest(path):
            raise ConformalError(
                f"The model would ship two different modules named {path.name!r}. A loaded "
                "predictor brings its own code along: rename one, or leave it out of code_paths."
            )
    return list(first.values())


def _open_up(folder: Path) -> None:
    """Give copied files the modes of new ones. Many come from private temporary folders."""
    usual = stat.S_IMODE(folder.stat().st_mode)
    for path in folder.rglob("*"):
        runs = path.stat().st_mode & stat.S_IXUSR
        path.chmod(usual if path.is_dir() else usual & (0o777 if runs else 0o666))
