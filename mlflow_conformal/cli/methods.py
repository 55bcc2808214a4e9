"""A conformal method, as flags and variant files spell it."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import yaml
from sklearn.model_selection import LeaveOneOut

from mlflow_conformal.cli.tables import Flags
from mlflow_conformal.core.errors import ConformalError, as_conformal_error, suggestion
from mlflow_conformal.files.reading import Reader
from mlflow_conformal.predictors.bootstrap import Bootstrap
from mlflow_conformal.predictors.resampling import Folds
from mlflow_conformal.signals.base import Column, SignalLike
from mlflow_conformal.signals.difficulty import KNNDifficulty
from mlflow_conformal.signals.mondrian import Bins, Groups
from mlflow_conformal.signals.quantiles import CQR
from mlflow_conformal.tasks.classification.partitions import ByClass
from mlflow_conformal.tasks.inference import BuiltIn
from mlflow_conformal.tasks.task import Options

_COLUMN = "column:"


def column_or(spec: str) -> Column | str:
    """A `Column` for ``column:NAME``; anything else as it is."""
    return Column(spec.removeprefix(_COLUMN)) if spec.startswith(_COLUMN) else spec


def model_of(spec: str, path: Path, file_options: Flags) -> Column | str:
    """Like ``column_or``, but commas separate a classifier's columns, unless one is so named."""
    name = spec.removeprefix(_COLUMN)
    if name == spec or "," not in name or name in next(Reader(**file_options).chunks(path)).columns:
        return column_or(spec)
    return Column([*name.split(",")])


def _number(text: object, flag: str, example: str) -> int:
    if not str(text).isdecimal():
        raise ConformalError(f"{flag} needs a whole number, as in {example}; not {text!r}.")
    return int(str(text))


@dataclass(frozen=True)
class Method:
    """The flags that choose a method."""

    nonconformity: str | None = None
    difficulty: str | None = None
    mondrian: str | None = None
    min_size: int | str | None = None
    quantile_models: tuple[str, str] | None = None
    cv: str | None = None
    weights: str | None = None
    auto: bool = False

    @classmethod
    def parse(cls, spec: object) -> Self:
        """From ``difficulty=knn,mondrian=class``, ``standard``, ``auto``, or a mapping."""
        if isinstance(spec, str):
            pairs = [
                part.strip().partition("=")
                for part in spec.split(",")
                if part.strip() != "standard"
            ]
            spec = {key: value or "true" for key, _, value in pairs}
        if not isinstance(spec, dict | None):
            raise ConformalError(f"A variant must be a URI or a mapping of flags, not {spec!r}.")
        known, options = [field.name for field in fields(cls)], dict[str, Any]()
        for key, value in (spec or {}).items():
            if (name := str(key).replace("-", "_")) not in known:
                raise ConformalError(f"A variant has no option {key!r}. {suggestion(key, known)}")
            if name == "quantile_models" and not (isinstance(value, list) and len(value) == 2):
                raise ConformalError(
                    "quantile_models takes a list of two models, in a variants file."
                )
            if name == "auto":
                options[name] = str(value).lower() in ("true", "yes", "1")
            elif value is not None:
                options[name] = tuple(map(str, value)) if name == "quantile_models" else str(value)
        return cls(**options)

    def columns(self) -> list[str]:
        """The columns that it names."""
        specs = [self.difficulty, self.mondrian, *(self.quantile_models or ())]
        named = [spec.removeprefix(_COLUMN) for spec in specs if spec and spec.startswith(_COLUMN)]
        return named + ([self.weights.removeprefix(_COLUMN)] if self.weights else [])

    def arguments(self, task: BuiltIn, has_votes: bool) -> Options:
        """The predictor's constructor arguments, for the flags that were given."""
        if self.quantile_models and self.nonconformity not in (None, "cqr"):
            raise ConformalError(
                f"--quantile-models means CQR, so it excludes {self.nonconformity!r}."
            )
        difficulty = self._difficulty()
        of: SignalLike = "difficulty"
        if not task.takes("difficulty") and difficulty is not None:
            if not (self.mondrian or "").startswith("difficulty"):
                raise ConformalError(
                    "A classifier uses --difficulty only with --mondrian difficulty:N."
                )
            difficulty, of = None, difficulty
        elif difficulty is None:
            of = "variance" if has_votes else "knn"
        found = {
            "nonconformity": CQR(*map(column_or, self.quantile_models))
            if self.quantile_models
            else self.nonconformity,
            "difficulty": difficulty,
            "mondrian": self._mondrian(of),
            "cv": self._cv(),
            "weights": Column(self.weights.removeprefix(_COLUMN)) if self.weights else None,
        }
        return {name: value for name, value in found.items() if value is not None}

    def _difficulty(self) -> SignalLike:
        name, _, kind = (self.difficulty or "").partition(":")
        if name == "knn" and kind:
            return KNNDifficulty(kind=kind)  # type: ignore[arg-type]
        return column_or(self.difficulty) if self.difficulty else None

    def _mondrian(self, difficulty: SignalLike) -> Groups | Bins | ByClass | None:
        name, _, detail = (self.mondrian or "").partition(":")
        if name == "column" and detail:
            return Groups(
                detail,
                None if self.min_size is None else _number(self.min_size, "--min-size", "30"),
            )
        if self.min_size is not None:
            raise ConformalError("--min-size goes with --mondrian column:NAME.")
        if name in ("prediction", "difficulty"):
            n_bins = _number(detail or 5, "--mondrian", f"{name}:5")
            return Bins(difficulty if name == "difficulty" else name, n_bins)
        if self.mondrian not in (None, "class"):
            raise ConformalError(
                "--mondrian takes class, prediction:N, difficulty:N or column:NAME, "
                f"not {self.mondrian!r}."
            )
        return ByClass() if self.mondrian else None

    def _cv(self) -> Folds:
        name, _, detail = (self.cv or "").partition(":")
        if name == "bootstrap":
            return Bootstrap(_number(detail or 30, "--cv", "bootstrap:30"))
        if name == "enbpi":
            return Bootstrap(block_size=_number(detail or 1, "--cv", "enbpi:24"), plus=False)
        named: dict[str | None, Folds] = {None: None, "oob": "oob", "loo": LeaveOneOut()}
        if self.cv in named:
            return named[self.cv]
        return _number(self.cv, "--cv", "5; or loo, oob, bootstrap:N or enbpi:BLOCK")


def read_variants(flags: tuple[str, ...], file: Path | None) -> dict[str, Method | str]:
    """Methods and model URIs by name."""
    specs = {}
    if file is not None:
        with as_conformal_error(f"Reading {file}"):
            specs = yaml.safe_load(file.read_bytes())
        if not isinstance(specs, dict):
            raise ConformalError(
                f"{file} must map names to variants, as in 'knn: {{difficulty: knn}}'."
            )
    specs |= {flag: flag for flag in flags}
    return {
        str(name): spec
        if isinstance(spec, str) and "/" in spec and "=" not in spec
        else Method.parse(spec)
        for name, spec in specs.items()
    }
