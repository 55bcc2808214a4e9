"""A table cut into training, calibration and test rows, with the model to calibrate."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from mlflow_conformal.cli import given
from mlflow_conformal.cli.baseline import baseline, usable_columns
from mlflow_conformal.cli.console import Console
from mlflow_conformal.cli.methods import Method, model_of
from mlflow_conformal.cli.structure import ROW_ORDER, Pilot, find_structure
from mlflow_conformal.cli.tables import Flags, kinds, one_or_list, sample_types
from mlflow_conformal.core.categories import spell
from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.errors import ConformalError, as_conformal_error, count, listing
from mlflow_conformal.core.types import Array, Estimator
from mlflow_conformal.files.reading import Reader
from mlflow_conformal.files.sources import TYPED_FORMATS, format_of
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.sources import LocalRows
from mlflow_conformal.inputs.spelling import GAP_WORDS
from mlflow_conformal.inputs.table import Schema
from mlflow_conformal.models.adapters import as_model
from mlflow_conformal.models.base import Model
from mlflow_conformal.models.output import Output
from mlflow_conformal.models.selection import Kind
from mlflow_conformal.predictors.scored import ScoredPredictor
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.signals.weights import DensityRatio
from mlflow_conformal.tasks.auto import auto_calibrate
from mlflow_conformal.tasks.inference import BuiltIn, infer_task, task_named
from mlflow_conformal.tasks.risk.predictor import RiskController
from mlflow_conformal.tasks.task import Options

_FEWEST_ROWS = 8


@dataclass
class Workbench:
    """What ``calibrate`` and ``compare`` share. The attributes are their flags."""

    console: Console
    data: Path
    target: tuple[str, ...]
    model: str | None
    output_kind: Kind | None
    output_column: tuple[str, ...]
    batch_size: int | None
    test: Path | None
    train: Path | None
    task: str | None
    classes: str | None
    time: str | None
    entity: str | None
    independent: bool
    unseen: bool
    drop: tuple[str, ...]
    text: tuple[str, ...]
    low: float | None
    high: float | None
    groups: tuple[str, ...]
    seed: int
    file_options: Flags
    named: list[str]
    refits: bool
    needs_classes: bool
    # Columns that feed a request's params, and so are no features.
    param_columns: Collection[str | None] = ()

    def __post_init__(self) -> None:
        if clash := set(self.drop) & {
            *self.target,
            *self.groups,
            *self.named,
            self.time,
            self.entity,
        }:
            raise ConformalError(f"--drop names {listing(clash)}, which another flag needs.")
        self.given: Model | None = None
        self._y = one_or_list(self.target)
        if self.model is not None:
            model = model_of(self.model, self.data, self.file_options)
            column: Any = one_or_list(self.output_column) or None
            explained = self.output_kind, column, self.batch_size
            self.given = as_model(Output(model, *explained) if any(explained) else model)
        elif self.output_kind or self.output_column or self.batch_size:
            raise ConformalError("--output-kind, --output-column and --batch-size go with --model.")
        with self.console.step(f"Reading {self.data}"):
            self.table = self._reader().read(self.data).drop(columns=list(self.drop))
        self._task = task_named(self.task) if self.task else self._infer_task()
        self._targets(self.table)
        if self.independent and (self.time or self.entity):
            raise ConformalError("--independent excludes --time and --entity.")
        if not (self.independent or self.time or self.entity):
            self._find_structure()
        self.parts = self._split()

    def _reader(self) -> Reader:
        known = kinds(self.target, task_named(self.task).target_kind if self.task else "label")
        known |= given.column_types(self.given, self._y) | kinds(self.drop, "verbatim")
        known |= {
            name: ColumnType(name, "text", "", fragile=list(GAP_WORDS - {""})) for name in self.text
        }
        known = sample_types({"entity": self.entity} if self.entity else {}) | known
        own = getattr(self.given, "names", ())
        required = [*self.target, *self.named, *self.groups, *self.text, *self.drop, *own]
        required += [name for name in (self.time, self.entity) if name not in (None, ROW_ORDER)]
        also, infer_dates = given.column_names(self.given), self.given is None
        if self.time not in (None, ROW_ORDER, *also):
            infer_dates = True
        return Reader(
            required,
            known,
            also=also,
            infer_dates=infer_dates,
            targets=self.target,
            **self.file_options,
        )

    def read_other(self, path: Path, labelled: bool = True) -> pd.DataFrame:
        """Another file, with the columns and types of the first."""
        table = self.table if labelled else self.table.drop(columns=self._y)
        known = {str(name): kind for name, kind in Schema.of(table).types.items()}
        coded = [name for name in self.target if labelled and known[name].kind != "text"]
        known |= kinds(coded, self._task.target_kind)
        targets = self.target if labelled else ()
        reader = Reader(
            list(table), known, only_required=True, targets=targets, **self.file_options
        )
        other = reader.read(path)[list(table)]
        if labelled:
            self._targets(other)
        return other

    def _infer_task(self) -> BuiltIn:
        rows = LocalRows(self._model_input(self.table), self.table[self._y].to_numpy())
        options = [*self._flagged, *(["classes"] if self.needs_classes else [])]
        task = infer_task(self.given, rows, options, f"The target {self._y!r}")
        self.console.note(
            f"Taking {self._y!r} for a {task.predictor.task} target; --task says otherwise."
        )
        return task

    @property
    def _flagged(self) -> dict[str, str]:
        """The predictor's arguments that flags set, with those flags."""
        bounds = {"bounds": "--min or --max"} if (self.low, self.high) != (None, None) else {}
        return bounds | ({"classes": "--classes"} if self.classes else {})

    def _find_structure(self) -> None:
        X, y = self.table.drop(columns=self._y), self.table[self.target[0]]

        def errors(model: Estimator, X: pd.DataFrame, y: pd.Series) -> list[Array]:
            plain = self._task.predictor(model, **self._options(model is self.given))
            with warnings.catch_warnings(action="ignore"):
                calibration = plain.calibrate(X, y, independent=True, unseen=True).calibration_
            return calibration.scorer.errors(calibration.scores.scores)

        # Of several targets, a forest of the first shows the structure.
        given = None if self.refits or len(self.target) > 1 else self.given
        X = X if given is None else self._model_input(self.table)
        pilot = Pilot(X, y, self._targets(self.table), self._task, errors, given)
        self.time, self.entity, reason = find_structure(
            pilot,
            {*self.groups, *self.named},
            self.given is None or self.refits or self.train is not None,
        )
        if reason:
            self.console.note(
                f"The rows are not independent: {reason}. Pass --independent to split at random."
            )

    def declared(self, *parts: str) -> Options:
        """The arguments that say how the rows of these parts were drawn."""
        rows = sum(len(self.parts[name]) for name in parts if name in self.parts)
        time = np.arange(rows) if self.time == ROW_ORDER else self.time
        declared = {"time": time, "entity": self.entity, "independent": self.independent}
        return declared if "train" in parts else declared | {"unseen": self.unseen}

    def _targets(self, table: pd.DataFrame) -> Array:
        """Check every target, and give the first."""
        encode, to_learn = self._task.encode, self.given is None
        first, *_ = (encode(table[n], f"The target {n!r}", to_learn) for n in self.target)
        return first

    def _split(self) -> dict[str, pd.DataFrame]:
        files = {"train": self.train, "test": self.test}
        parts = {name: self.read_other(path) for name, path in files.items() if path is not None}
        shares = {
            "train": 2 if self.given is None else 0,
            "calibration": 1 if self.given is None and self.train is None else 3,
            "test": 1,
        }
        shares = {name: share for name, share in shares.items() if share and name not in parts}
        if len(self.table) < _FEWEST_ROWS and len(shares) > 1:
            raise ConformalError(
                f"{self.data} has {count(len(self.table))}: too few to hold some out."
            )
        ranks, how = self._ranks()
        ends = np.cumsum(list(shares.values()))[:-1] * len(ranks) // sum(shares.values())
        places = np.searchsorted(np.sort(ranks)[ends], ranks, "right")
        parts |= {name: self.table[places == place] for place, name in enumerate(shares)}
        if empty := [name for name in shares if parts[name].empty]:
            raise ConformalError(
                f"{self.time or self.entity!r} has too few values to leave rows for the {empty[0]}."
            )
        sizes = [
            f"{len(parts[name]):,} {name}"
            for name in ("train", "calibration", "test")
            if name in parts
        ]
        self.console.note(f"Rows{how if len(shares) > 1 else ''}: {', '.join(sizes)}.")
        return parts

    def _ranks(self) -> tuple[Array, str]:
        """The order in which rows go to training, calibration and testing; and that in words."""
        if self.entity is None and self.time in (None, ROW_ORDER):
            if self.time:
                how = ", split by time in their order, the last to test"
                return np.arange(len(self.table)), how
            return generator(self.seed, "table").permutation(len(self.table)), ""
        time = None if self.time == ROW_ORDER else self.time
        origins = Sample.of(self.table, self.target[0], time, self.entity).origins(self.table)
        if self.entity is None:
            how = f", split by time in {self.time!r}, the latest to test"
        else:
            how = f", split by entity in {self.entity!r}, unseen ones to test"
        return origins.ranks(self.seed), how

    def rows(self, *names: str) -> tuple[pd.DataFrame, pd.Series | pd.DataFrame]:
        """The features and labels of some parts."""
        table = pd.concat([self.parts[name] for name in names if name in self.parts])
        table = table.sort_index() if self.train is None else table
        return self._model_input(table), table[self._y]

    def _model_input(self, table: pd.DataFrame) -> pd.DataFrame:
        X = table.drop(columns=self._y)
        if given.wants_categories(self.given):
            X = X.astype({name: "category" for name in X if not types.is_numeric_dtype(X[name])})
        return X

    def test_rows(self) -> tuple[pd.DataFrame, pd.Series | pd.DataFrame, dict[str, pd.Series]]:
        """The features, labels and requested groups of the test rows."""
        table = self.parts["test"]
        return (
            table.drop(columns=self._y),
            table[self._y],
            {name: table[name] for name in self.groups},
        )

    @property
    def has_votes(self) -> bool:
        """Whether the model is an ensemble."""
        return self.given is None or self.given.has_votes

    @cached_property
    def _features(self) -> list[str]:
        X = self.table.drop(
            columns=[*self.target, *self.param_columns, self.entity], errors="ignore"
        )
        usable = usable_columns(X)
        if not usable:
            raise ConformalError("No column can serve as a feature. Pass a --model.")
        if left := [name for name in X if name not in usable]:
            self.console.note(
                f"Leaving out row numbers, identifiers and nested cells: {listing(left)}."
            )
        return usable

    @cached_property
    def _trained(self) -> Estimator:
        X, y = self.rows("train")
        X = X[self._features]
        with (
            self.console.step(f"Training a random forest on {count(len(X))}"),
            as_conformal_error("Training"),
        ):
            return baseline(X, y, self._task, self.seed).fit(X, y)

    def candidates(self, level: Fraction) -> dict[str, Options]:
        """The methods that `auto_calibrate` would try."""
        return self._task.candidates(self.has_votes, level, len(self.parts["calibration"]))

    def calibrate(
        self, method: Method | Options, confidence: float, shift: Path | None = None
    ) -> ScoredPredictor:
        """A predictor by one method, which is given as flags or as arguments."""
        predictor = self._calibrated(method, confidence, shift)
        if format_of(self.data)[0] not in TYPED_FORMATS:  # Its NA was a gap, so a request's is too.
            for column in predictor.schema.columns or ():
                if (
                    column.kind == "text"
                    and column.gap
                    and GAP_WORDS.isdisjoint(column.fragile or ())
                ):
                    column.gap = "words"
        return predictor

    def _options(self, for_given: bool) -> Options:
        """The arguments that every method gets."""
        for option, flag in self._flagged.items():
            if not self._task.takes(option):
                raise ConformalError(f"{flag} is not for {self._task.predictor.task}. Pass --task.")
        options: Options = {"bounds": (self.low, self.high)} if "bounds" in self._flagged else {}
        tables = getattr(self, "parts", {"all": self.table}).values()
        # A rare class may be missing from the training rows.
        if self._task.takes("classes") and (
            self.classes or not (for_given or len(self.target) > 1)
        ):
            seen = sorted(pd.concat([table[self.target[0]] for table in tables]).unique().tolist())
            typed = {spell(label): label for label in seen}
            names = map(str.strip, self.classes.split(",")) if self.classes else typed
            options["classes"] = [typed.get(name, name) for name in names]
        return options

    def _calibrated(
        self, method: Method | Options, confidence: float, shift: Path | None
    ) -> ScoredPredictor:
        method, options = (method, {}) if isinstance(method, Method) else (Method(), method)
        kind = method.predictor(self._task)
        several = kind is RiskController or not self._task.takes("classes")
        if len(self.target) > 1 and not several:
            raise ConformalError(
                "Sets and probabilities take one target. For a column for each label, use --recall."
            )
        options = options | method.arguments(self._task, self.has_votes, confidence)
        options["random_state"] = self.seed
        if shift is not None:
            if method.weights:
                raise ConformalError("Give --weights or --shift, not both.")
            if kind is not self._task.predictor:
                raise ConformalError("Rates and --venn-abers take no weights, so no --shift.")
            options["weights"] = DensityRatio(self.read_other(shift, labelled=False))
        options |= self._options(self.given is not None)
        if "cv" in options and not method.auto:
            X, y = self.rows("train", "calibration")
            model = self.given or baseline(X[self._features], y, self._task, self.seed)
            spare = [name for name in (*method.columns(), self.time, self.entity) if name in X]
            X = X if self.given else X[list(dict.fromkeys([*self._features, *spare]))]
            with self.console.step(f"Fitting and calibrating on {count(len(X))}"):
                return self._task.predictor(model, **options).fit(
                    X, y, **self.declared("train", "calibration")
                )
        model = self.given or self._trained
        train = self.rows("train") if "train" in self.parts else None
        (X, y), declared = self.rows("calibration"), self.declared("calibration")
        doing = "Choosing a method and calibrating" if method.auto else "Calibrating"
        with self.console.step(f"{doing} on {count(len(X))}"):
            if method.auto:
                return auto_calibrate(
                    model, X, y, train, confidence, task=kind.task, **declared, **options
                )
            return kind(model, **options).calibrate(X, y, train, **declared)
