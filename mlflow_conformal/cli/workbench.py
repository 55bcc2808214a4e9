"""A table cut into training, calibration and test rows, with the model to calibrate."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from mlflow_conformal.cli import given
from mlflow_conformal.cli.baseline import baseline, usable_columns
from mlflow_conformal.cli.console import Console
from mlflow_conformal.cli.methods import Method, column_or
from mlflow_conformal.cli.tables import kinds
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_finite, generator, refuse_rows
from mlflow_conformal.core.columns import GAP_WORDS, ColumnType
from mlflow_conformal.core.errors import ConformalError, blaming, count, listing
from mlflow_conformal.core.table import Schema
from mlflow_conformal.files.reading import TYPED_FORMATS, Reader, format_of
from mlflow_conformal.models.base import Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.predictors.auto import auto_calibrate
from mlflow_conformal.predictors.classifier import ConformalClassifier
from mlflow_conformal.predictors.members import as_model
from mlflow_conformal.predictors.regressor import ConformalRegressor
from mlflow_conformal.signals.weights import DensityRatio

_MOST_CLASSES = 20
_FEWEST_ROWS = 8


@dataclass
class Workbench:
    """What ``calibrate`` and ``compare`` share. The attributes are their flags."""

    console: Console
    data: Path
    target: str
    model: str | None
    test: Path | None
    train: Path | None
    task: str | None
    drop: tuple[str, ...]
    text: tuple[str, ...]
    low: float | None
    high: float | None
    groups: tuple[str, ...]
    seed: int
    file_options: dict[str, Any]
    named: list[str]
    threshold_column: str | None = None

    def __post_init__(self) -> None:
        if clash := set(self.drop) & {self.target, *self.groups, *self.named}:
            raise ConformalError(f"--drop names {listing(clash)}, which another flag needs.")
        self.given: Model | None = None if self.model is None else as_model(column_or(self.model))
        with self.console.step(f"Reading {self.data}"):
            self.table = self._reader().read(self.data).drop(columns=list(self.drop))
        self.task = self.task or self._infer_task()
        self._check_targets(self.table)
        self.parts = self._split()

    def _reader(self) -> Reader:
        known = kinds([self.target], "float" if self.task == "regression" else "label")
        known |= given.column_types(self.given, self.target) | kinds(self.drop, "verbatim")
        known |= {
            name: ColumnType(name, "text", "", fragile=list(GAP_WORDS - {""})) for name in self.text
        }
        own = getattr(self.given, "names", ())
        required = [self.target, *self.named, *self.groups, *self.text, *self.drop, *own]
        also, infer_dates = given.column_names(self.given), self.given is None
        return Reader(required, known, also=also, infer_dates=infer_dates, **self.file_options)

    def read_other(self, path: Path, labelled: bool = True) -> pd.DataFrame:
        """Another file, with the columns and types of the first."""
        table = self.table if labelled else self.table.drop(columns=self.target)
        known = Schema.of(table).types
        if labelled and self.task == "classification" and known[self.target].kind != "text":
            known |= kinds([self.target], "label")
        other = Reader(list(table), known, only_required=True, **self.file_options).read(path)[
            list(table)
        ]
        if labelled:
            self._check_targets(other)
        return other

    def _infer_task(self) -> str:
        y = self.table[self.target].dropna()
        if isinstance(self.given, EstimatorModel):
            classes = hasattr(self.given.estimator, "classes_")
        elif types.is_bool_dtype(y) or not types.is_numeric_dtype(y):
            classes = True
        else:
            classes = y.nunique() <= min(_MOST_CLASSES, len(y) // 2) and bool((y % 1 == 0).all())
        task = "classification" if classes else "regression"
        self.console.note(f"Taking {self.target!r} for a {task} target; --task says otherwise.")
        return task

    def _check_targets(self, table: pd.DataFrame) -> None:
        y, name = table[self.target], f"The target {self.target!r}"
        if self.task == "regression":
            as_finite(y, name)
            return
        refuse_rows(y.isna().to_numpy(), f"{name} is missing", "Label or remove those rows.")
        if self.given is None:
            classes = Categories.of(y.to_numpy())
            classes.refuse_identifier(name)
            names = pd.Series([label for label in classes.names if len(label) > 1], dtype=object)
            if alike := names[names.str.casefold().duplicated(keep=False)].tolist():
                raise ConformalError(
                    f"{name} spells a label in several ways: {listing(alike)}. Use one."
                )

    def _split(self) -> dict[str, pd.DataFrame]:
        files = {"train": self.train, "test": self.test}
        parts = {name: self.read_other(path) for name, path in files.items() if path is not None}
        shares = {
            "test": 1,
            "train": 2 if self.given is None else 0,
            "calibration": 1 if self.given is None and self.train is None else 3,
        }
        shares = {name: share for name, share in shares.items() if share and name not in parts}
        if len(self.table) < _FEWEST_ROWS and len(shares) > 1:
            raise ConformalError(
                f"{self.data} has {count(len(self.table))}: too few to hold some out."
            )
        order = generator(self.seed, "table").permutation(len(self.table))
        ends = np.cumsum(list(shares.values())) * len(order) // sum(shares.values())
        for name, rows in zip(shares, np.split(order, ends[:-1]), strict=True):
            parts[name] = self.table.iloc[np.sort(rows)]
        sizes = [
            f"{len(parts[name]):,} {name}"
            for name in ("train", "calibration", "test")
            if name in parts
        ]
        self.console.note(f"Rows: {', '.join(sizes)}.")
        return parts

    def rows(self, *names: str) -> tuple[pd.DataFrame, pd.Series]:
        """The features and labels of some parts."""
        table = pd.concat([self.parts[name] for name in names if name in self.parts])
        table = table.sort_index() if self.train is None else table
        X = table.drop(columns=self.target)
        if given.wants_categories(self.given):
            X = X.astype({name: "category" for name in X if not types.is_numeric_dtype(X[name])})
        return X, table[self.target]

    def test_rows(self) -> tuple[pd.DataFrame, pd.Series, dict[str, pd.Series]]:
        """The features, labels and requested groups of the test rows."""
        table = self.parts["test"]
        return (
            table.drop(columns=self.target),
            table[self.target],
            {name: table[name] for name in self.groups},
        )

    @property
    def has_votes(self) -> bool:
        """Whether the model is an ensemble."""
        return self.given is None or self.given.has_votes

    @cached_property
    def _features(self) -> list[str]:
        X = self.table.drop(columns=[self.target, self.threshold_column], errors="ignore")
        usable = usable_columns(X)
        if left := [name for name in X if name not in usable]:
            self.console.note(
                f"Leaving out what is nested, or differs in every row: {listing(left)}."
            )
        return usable

    @cached_property
    def _trained(self) -> Any:
        X, y = self.rows("train")
        X = X[self._features]
        with self.console.step(f"Training a random forest on {count(len(X))}"), blaming("Training"):
            return baseline(X, y, str(self.task), self.seed).fit(X, y)

    def calibrate(self, method: Method, confidence: float, shift: Path | None = None) -> Any:
        """A predictor by one method."""
        predictor = self._calibrated(method, confidence, shift)
        if format_of(self.data)[0] not in TYPED_FORMATS:  # Its NA was a gap, so a request's is too.
            for column in predictor.schema.columns:
                if column.kind == "text" and column.gap and GAP_WORDS.isdisjoint(column.fragile):
                    column.gap = "words"
        return predictor

    def _calibrated(self, method: Method, confidence: float, shift: Path | None) -> Any:
        options = method.arguments(str(self.task), self.has_votes)
        options["random_state"] = self.seed
        if shift is not None:
            if method.weights:
                raise ConformalError("Give --weights or --shift, not both.")
            options["weights"] = DensityRatio(self.read_other(shift, labelled=False))
        kind: Any = ConformalRegressor
        if (self.low, self.high) != (None, None):
            options["bounds"] = (self.low, self.high)
        if self.task == "classification":
            if "bounds" in options:
                raise ConformalError("--min and --max are for regression. Pass --task regression.")
            kind = ConformalClassifier
            if self.given is None:  # A rare class may be missing from the training rows.
                options["classes"] = sorted(self.rows(*self.parts)[1].unique().tolist())
        if "cv" in options and not method.auto:
            X, y = self.rows("train", "calibration")
            model = self.given or baseline(X[self._features], y, str(self.task), self.seed)
            X = X if self.given else X[list(dict.fromkeys([*self._features, *method.columns()]))]
            with self.console.step(f"Fitting and calibrating on {count(len(X))}"):
                return kind(model, **options).fit(X, y)
        model, train = (
            self.given or self._trained,
            self.rows("train") if "train" in self.parts else None,
        )
        X, y = self.rows("calibration")
        doing = "Choosing a method and calibrating" if method.auto else "Calibrating"
        with self.console.step(f"{doing} on {count(len(X))}"):
            if method.auto:
                return auto_calibrate(model, X, y, train, confidence, task=self.task, **options)
            return kind(model, **options).calibrate(X, y, train)
