"""What a calibrated classifier or regressor holds, and how it turns rows into views."""

import warnings
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.calibration import rows_needed
from mlflow_conformal.core.categories import MISSING
from mlflow_conformal.core.checks import as_level
from mlflow_conformal.core.digests import digest_of
from mlflow_conformal.core.errors import ConformalError, UnboundedWarning, count
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.table import Schema, Table
from mlflow_conformal.models.base import Batch
from mlflow_conformal.predictors.ledger import Ledger
from mlflow_conformal.predictors.members import Members
from mlflow_conformal.predictors.views import View
from mlflow_conformal.premises.assumptions import NO_DRIFT, UNRECORDED, Assumption, as_table
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.weights import DensityRatio

V = TypeVar("V", bound=View)


class NotCalibratedError(ConformalError, NotFittedError):  # type: ignore[misc]
    """A predictor was used before ``calibrate`` or ``fit``."""


def joined(parts: list[Array]) -> Array:
    """The answers to consecutive runs of rows, as one array."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Answering(Part, Generic[V]):
    """Members that run the model, and a ledger of their scores on calibration rows."""

    cv: Any
    schema_: Schema
    members_: Members
    ledger_: Ledger
    guarantee_: str
    seed_: int
    confidence_ = 0.9
    by_class_ = False
    premises_: Sequence[tuple[Any, ...]] = tuple(map(tuple, UNRECORDED))
    sample_columns_: dict[str, Any] | None = None
    candidates_: list[dict[str, Any]] | None = None

    def _view(self, view: View, readings: dict[str, Any]) -> V:
        raise NotImplementedError

    def describe_score(self) -> str:
        """The nonconformity score, for reports."""
        raise NotImplementedError

    @property
    def two_sided(self) -> bool:
        """Whether both extremes of the score are strange."""
        return False

    @property
    def main_score(self) -> str:
        """The ledger's name for the score behind unsmoothed sets or intervals."""
        return "plain"

    def _calibrated(self, name: str) -> Any:
        if name not in vars(self):
            step = "calibrate(X, y)" if self.cv is None else "fit(X, y)"
            raise NotCalibratedError(f"This {type(self).__name__} is not calibrated. Call {step}.")
        return vars(self)[name]

    @property
    def schema(self) -> Schema:
        """The input that the predictor reads."""
        return self._calibrated("schema_")  # type: ignore[no-any-return]

    @property
    def ledger(self) -> Ledger:
        """The calibration rows' scores."""
        return self._calibrated("ledger_")  # type: ignore[no-any-return]

    @property
    def members(self) -> Members:
        """The underlying models."""
        return self._calibrated("members_")  # type: ignore[no-any-return]

    @property
    def signals(self) -> dict[str, Signal]:
        """The fitted signals, by slot."""
        return self.members.first.signals

    @property
    def method(self) -> dict[str, str]:
        """The score and the signals, in words."""
        signals = {
            slot: signal.describe() for slot, signal in self.signals.items() if slot != "band"
        }
        by_class = {"mondrian": "ByClass()"} if self.by_class_ else {}
        return {"nonconformity": self.describe_score()} | signals | by_class

    @property
    def guarantee(self) -> Guarantee:
        """What is proven about this predictor's coverage."""
        return Guarantee(self._calibrated("guarantee_"))

    @property
    def calibration_id(self) -> str:
        """A hash of the scores, the model and the method. Served answers carry it."""
        ledger = self.ledger
        if ledger.id is None:
            method = [getattr(self, name, None) for name in ("members_", "score_", "bounds_")]
            scores = [ledger.scores, ledger.rows, ledger.names, ledger.adapted]
            ledger.id = digest_of([method, scores])[:8]
        return ledger.id

    @property
    def assumptions(self) -> pd.DataFrame:
        """Each premise of the guarantee, and whether it was checked, declared or only assumed."""
        recorded = [Assumption(*premise) for premise in self.premises_]
        return as_table([*recorded, *self._method_assumptions(), NO_DRIFT])

    def _method_assumptions(self) -> list[Assumption]:
        if "weights" not in self.signals:
            return []
        detail = "The weights are the target population's density over the calibration rows'."
        estimated = isinstance(self.signals["weights"].source(), DensityRatio)
        return [Assumption("true weights", "assumed" if estimated else "declared", detail)]

    def state(self) -> dict[str, Any]:
        if "ledger_" in vars(self):
            self.calibration_id  # noqa: B018 - fixed before the model is pickled, which changes it
        return super().state()

    def __getstate__(self) -> dict[str, Any]:
        self.state()
        return self.__dict__

    @property
    def default_confidence(self) -> float:
        """The level that it is served at, unless it is saved with another."""
        return self.confidence_

    @property
    def candidates(self) -> pd.DataFrame | None:
        """What ``auto_calibrate`` tried, best first; None if the method was chosen by hand."""
        return pd.DataFrame(self.candidates_) if self.candidates_ else None

    @property
    def effective_sample_size(self) -> float:
        """The number of unweighted rows that the calibration rows are worth."""
        return float(self.ledger.effective_sizes().sum())

    def rows_needed(self, confidence: Fraction) -> int:
        """The calibration rows that a category needs for bounded answers at ``confidence``."""
        return rows_needed((1 + confidence) / 2 if self.two_sided else confidence)

    def outputs(self, X: Any) -> Array:
        """The model's own predictions or probabilities."""
        return self.members.output(self.schema.read(X))

    def view(self, table: Table, batch: Batch | None = None) -> V:
        """Run the model on checked rows, unless ``batch`` has its results already."""
        readings = self.members.readings(table, batch)
        pooled = self.members_.pooled(readings)
        return self.view_of(table, pooled, readings if "judges" in self.ledger.rows else None)

    def view_of(
        self, table: Table, pooled: dict[str, Any], each: dict[str, Any] | None = None
    ) -> V:
        """A view of known readings: the members' mean, and for CV+ those of ``each`` member."""
        categories = pooled.get("mondrian")
        rows = self.ledger.place(categories, pooled.get("weights"), len(table))
        return self._view(
            View(table, self.ledger, self.ledger.tables, pooled["output"], categories, rows, None),
            each or pooled,
        )

    def views(self, X: Any) -> Iterator[tuple[slice, V]]:
        """Views of consecutive runs of ``X``: one, unless there are many members."""
        table = X if isinstance(X, Table) else self.schema.read(X)
        runs = self.members.runs(len(table))
        for run in runs:
            yield run, self.view(table if len(runs) == 1 else table.take(run))

    def warn_of_small_categories(self, confidence: Fraction | None = None) -> None:
        """Warn, by default for the level to be served, of categories with too few rows for it."""
        ledger, level = self.ledger, confidence or as_level(self.default_confidence)
        needed, sizes = self.rows_needed(level), ledger.effective_sizes()[:-1]
        # A bin for missing values exists whether or not any are missing.
        expected = np.array(ledger.names or [""], object) != MISSING
        small = np.flatnonzero((sizes < needed) & (expected | (sizes > 0)))
        if not len(small):
            return
        unit = "calibration entities" if ledger.by_entity else "calibration rows"
        message = f"{float(level) * 100:g}% confidence needs at least {needed:,} {unit}"
        if ledger.names is None:
            message += f", and there are {sizes[0]:,.0f}. So every answer is unbounded."
        else:
            shown = [f"{ledger.names[code]!r} has {sizes[code]:,.0f}" for code in small[:5]]
            more = f", and {len(small) - 5:,} more fall short" * (len(small) > 5)
            result = (
                "Such a class is in every set" if self.by_class_ else "Their rows are unbounded"
            )
            message += f" in each category: {', '.join(shown)}{more}. {result}."
        warnings.warn(message, UnboundedWarning, stacklevel=3)

    def _warn_unbounded(self, view: V, confidence: Fraction, lacking: Any) -> None:
        if lacking.any() and len(view):
            where = "" if self.ledger.names is None else " in each category"
            warnings.warn(
                f"Some answers are unbounded: {float(confidence) * 100:g}% confidence needs "
                f"at least {count(self.rows_needed(confidence), 'calibration row')}{where}"
                f"{', and more with uneven weights' if 'weight' in self.ledger.rows else ''}.",
                UnboundedWarning,
                stacklevel=3,
            )
