"""A conformal method, as flags and variant files spell it."""

import re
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
from mlflow_conformal.predictors.scored import ScoredPredictor
from mlflow_conformal.signals.base import Column, SignalLike
from mlflow_conformal.signals.difficulty import KNNDifficulty
from mlflow_conformal.signals.mondrian import Bins, Groups
from mlflow_conformal.signals.quantiles import CQR
from mlflow_conformal.tasks.classification.partitions import ByClass
from mlflow_conformal.tasks.inference import BuiltIn
from mlflow_conformal.tasks.probabilities.predictor import VennAbers
from mlflow_conformal.tasks.risk.predictor import RiskController
from mlflow_conformal.tasks.risk.rules import RATES
from mlflow_conformal.tasks.task import Options

_COLUMN = "column:"
# A column's own name may hold a plus.
_CROSS = re.compile(r"\+(?=column:|(?:class|prediction|difficulty)(?:[:+]|$))")
_SWITCHES, _LISTS = ("auto", "venn_abers"), ("mondrian", "class_confidence", "quantile_models")


def column_or(spec: str) -> Column | str:
    """A `Column` for ``column:NAME``; anything else as it is."""
    return Column(spec.removeprefix(_COLUMN)) if spec.startswith(_COLUMN) else spec


def model_of(spec: str, path: Path, file_options: Flags) -> Column | str:
    """Like ``column_or``, but commas separate a classifier's columns, unless one is so named."""
    name = spec.removeprefix(_COLUMN)
    if name == spec or "," not in name or name in next(Reader(**file_options).chunks(path))[0]:
        return column_or(spec)
    return Column([*name.split(",")])


def _number(text: object, flag: str, example: str) -> int:
    if not str(text).isdecimal():
        raise ConformalError(f"{flag} needs a whole number, as in {example}; not {text!r}.")
    return int(str(text))


def _share(text: object, flag: str) -> float:
    try:
        return float(str(text))
    except ValueError:
        raise ConformalError(f"{flag} needs a number such as 0.95, not {text!r}.") from None


@dataclass(frozen=True)
class Method:
    """The flags that choose a method."""

    nonconformity: str | None = None
    difficulty: str | None = None
    mondrian: tuple[str, ...] = ()
    class_confidence: tuple[str, ...] = ()
    min_size: int | str | None = None
    quantile_models: tuple[str, str] | None = None
    cv: str | None = None
    weights: str | None = None
    auto: bool = False
    precision: float | str | None = None
    recall: float | str | None = None
    npv: float | str | None = None
    accuracy: float | str | None = None
    positive: str | None = None
    venn_abers: bool = False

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
            if name in _SWITCHES:
                options[name] = str(value).lower() in ("true", "yes", "1")
            elif name in _LISTS and value is not None:
                options[name] = tuple(map(str, value if isinstance(value, list) else [value]))
            elif value is not None:
                options[name] = str(value)
        return cls(**options)

    @property
    def _categories(self) -> list[str]:
        return [spec for crossed in self.mondrian for spec in _CROSS.split(crossed)]

    @property
    def _rates(self) -> dict[str, float]:
        given = {name: getattr(self, name) for name in RATES}
        return {name: _share(v, f"--{name}") for name, v in given.items() if v is not None}

    @property
    def needs_classes(self) -> bool:
        """Whether it shows that the target is a class."""
        return bool(self._rates or self.venn_abers or self.class_confidence)

    def predictor(self, task: BuiltIn) -> type[ScoredPredictor]:
        """The class of its predictor, if the flags agree on one."""
        if self.needs_classes and not task.takes("classes"):
            raise ConformalError(
                "Rates, --venn-abers and --class-confidence need classes as targets."
            )
        if self.positive is not None and not self._rates:
            raise ConformalError("--positive goes with --precision, --recall or --npv.")
        if not (self._rates or self.venn_abers):
            return task.predictor
        own = [*self._rates, "positive"] if self._rates else ["venn_abers"]
        for name, value in vars(self).items():
            if value and name not in (*own, "mondrian", "min_size", "difficulty"):
                raise ConformalError(f"--{own[0]} excludes --{name}.".replace("_", "-"))
        return RiskController if self._rates else VennAbers

    def columns(self) -> list[str]:
        """The columns that it names."""
        specs = [self.difficulty, *self._categories, *(self.quantile_models or ())]
        named = [spec.removeprefix(_COLUMN) for spec in specs if spec and spec.startswith(_COLUMN)]
        return named + ([self.weights.removeprefix(_COLUMN)] if self.weights else [])

    def arguments(self, task: BuiltIn, has_votes: bool, confidence: float) -> Options:
        """The predictor's constructor arguments, for the flags that were given."""
        if self.quantile_models and self.nonconformity not in (None, "cqr"):
            raise ConformalError(
                f"--quantile-models means CQR, so it excludes {self.nonconformity!r}."
            )
        difficulty = self._difficulty()
        of: SignalLike = "difficulty"
        if not task.takes("difficulty") and difficulty is not None:
            if not any(spec.startswith("difficulty") for spec in self._categories):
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
            "positive": self.positive,
            "confidence": confidence if self._rates else None,
            **self._rates,
        }
        return {name: value for name, value in found.items() if value is not None}

    def _difficulty(self) -> SignalLike:
        name, _, kind = (self.difficulty or "").partition(":")
        if name == "knn" and kind:
            return KNNDifficulty(kind=kind)  # type: ignore[arg-type]
        return column_or(self.difficulty) if self.difficulty else None

    def _mondrian(self, difficulty: SignalLike) -> SignalLike:
        specs = dict.fromkeys([*self._categories, *(["class"] if self.class_confidence else [])])
        columns = [spec.removeprefix(_COLUMN) for spec in specs if spec.startswith(_COLUMN)]
        parts = [self._category(spec, difficulty) for spec in specs if not spec.startswith(_COLUMN)]
        if columns:
            least = None if self.min_size is None else _number(self.min_size, "--min-size", "30")
            parts.insert(0, Groups(columns if len(columns) > 1 else columns[0], least))
        elif self.min_size is not None:
            raise ConformalError("--min-size goes with --mondrian column:NAME.")
        return parts[0] if len(parts) == 1 else parts or None

    def _category(self, spec: str, difficulty: SignalLike) -> Groups | Bins | ByClass:
        name, _, detail = spec.partition(":")
        if name in ("prediction", "difficulty"):
            n_bins = _number(detail or 5, "--mondrian", f"{name}:5")
            return Bins(difficulty if name == "difficulty" else name, n_bins)
        if spec != "class":
            raise ConformalError(
                f"--mondrian takes class, prediction:N, difficulty:N or column:NAME, not {spec!r}."
            )
        pairs = [pair.rpartition("=") for pair in self.class_confidence]
        if not all(label for label, _, _ in pairs):
            raise ConformalError("--class-confidence takes a label and its level: fraud=0.99.")
        return ByClass(
            {label: _share(level, "--class-confidence") for label, _, level in pairs} or None
        )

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
