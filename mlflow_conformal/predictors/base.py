"""What the classifier and the regressor share: calibrating, and running the model on rows."""

import warnings
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.calibration import rows_needed
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_count, generator
from mlflow_conformal.core.errors import ConformalError, UnboundedWarning, count
from mlflow_conformal.core.fingerprints import fingerprints, generator_for, refuse_reuse
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.parts import Part
from mlflow_conformal.core.sources import Columns, LocalRows, SparkRows, labelled
from mlflow_conformal.core.table import Schema, Table
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.training import Training, grown_on
from mlflow_conformal.predictors import resampling
from mlflow_conformal.predictors.ledger import Ledger
from mlflow_conformal.predictors.members import Member, Members, as_model
from mlflow_conformal.predictors.views import View
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.difficulty import as_signal
from mlflow_conformal.signals.quantiles import CQR
from mlflow_conformal.signals.weights import DensityRatio

V = TypeVar("V", bound=View)

_LEARNING_ROWS = 10_000
_NO_ROWS = np.zeros(0, np.uint64)


class NotCalibratedError(ConformalError, NotFittedError):  # type: ignore[misc]
    """A predictor was used before ``calibrate`` or ``fit``."""


def joined(parts: list[Array]) -> Array:
    """The answers to consecutive runs of rows, as one array."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class ConformalPredictor(Part, Generic[V]):
    """Members that run the model, and a ledger of their scores on calibration rows."""

    task: ClassVar[str]
    model: Any
    mondrian: Any
    weights: Any
    cv: Any
    random_state: Any

    schema_: Schema
    members_: Members
    ledger_: Ledger
    guarantee_: str
    seed_: int
    by_class_ = False
    candidates_: list[dict[str, Any]] | None = None

    # Each task supplies these.

    def _signals(self) -> dict[str, Signal]:
        """Unfitted signals for the task's own slots."""
        raise NotImplementedError

    def _bind_classes(self, model: Model, table: Table | None, rows: LocalRows | SparkRows) -> None:
        """Tell the model its classes. Without a table it is not fitted yet."""

    def targets(self, y: Array) -> Array:
        """Checked targets: floats, or the positions of labels in ``classes_``."""
        raise NotImplementedError

    def _observe(self, measured: Columns, y: Array, rng: np.random.Generator) -> Columns:
        """Reduce measurements to the few numbers a row that ``_scores`` needs."""
        return measured | {"y": y}

    def _scores(self, observed: dict[str, Any]) -> Columns:
        """The rows' scores, by name."""
        raise NotImplementedError

    def _categories(self, observed: dict[str, Any]) -> Categories | None:
        return observed["mondrian"].in_order() if "mondrian" in observed else None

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

    # Calibration.

    def calibrate(self, X: Any, y: Any, train: tuple[Any, Any] | None = None) -> Self:
        """Score rows that the model has never seen. The model is not retrained.

        Parameters
        ----------
        X, y
            Calibration rows and their targets. ``y`` may name a column of ``X``, and must if
            ``X`` is a Spark DataFrame.
        train
            The model's training rows, for signals that learn from labels. Without them such
            signals take a third of the calibration rows, which then give no scores.
        """
        if self.cv is not None:
            raise ConformalError("With cv= the predictor fits its own models. Call fit instead.")
        draft = self.fresh()
        rows, member = draft.bind(X, y)
        training, rows, spent = draft.find_training(rows, train, member.learns)
        return self.adopt(draft.complete(member, rows, training, spent))

    def adopt(self, draft: Self) -> Self:
        """Take over a finished draft, so that a failed calibration changes nothing."""
        self.candidates_ = None
        self.__dict__.update(vars(draft))
        return self

    def new_member(self, model: Model, data: Any) -> Member:
        """``model`` with unfitted signals."""
        signals = self._signals()
        if self.weights is not None:
            signals["weights"] = as_signal(self.weights, "weights")
        band = signals.get("band")
        if isinstance(band, CQR):
            band.models_ = [as_model(band.lower), as_model(band.upper)]
        member = Member(model, signals)
        for one in [*getattr(band, "models_", ()), model]:
            if self.cv is not None and isinstance(one, EstimatorModel):
                one.plan(data, member.named_columns())
            else:
                one.bind(data, member.named_columns())
        return member

    def bind(self, X: Any, y: Any) -> tuple[LocalRows | SparkRows, Member]:
        """Learn the input's columns and the model's classes."""
        rows = labelled(X, y)
        if len(rows) == 0:
            raise ConformalError("There are no calibration rows.")
        data = rows.preview().data
        self.seed_ = int(generator(self.random_state, "calibration").integers(2**31))
        member = self.new_member(as_model(self.model), data)
        self.schema_ = Schema.of(data, member.needed_columns(), member.model.columns_)
        self._bind_classes(member.model, self.schema_.read(data) if self.cv is None else None, rows)
        self.members_ = Members([member])
        return rows, member

    def read(self, rows: LocalRows) -> tuple[Table, Array]:
        """Checked rows and targets."""
        return self.schema.read(rows.data), self.targets(rows.y)

    def find_training(
        self, rows: LocalRows | SparkRows, train: Any, needed: bool, share: float = 1 / 3
    ) -> tuple[Training | None, LocalRows | SparkRows, Array]:
        """Rows to learn from, the rows left to calibrate on, and the former's fingerprints."""
        model, seed = self.members_.first.model, self.seed_
        if train is not None:
            if not isinstance(train, tuple | list) or len(train) != 2:
                raise ConformalError("train must be a pair (X_train, y_train).")
            table, y = self.read(labelled(*train).local(seed))
            training = Training.seen_by(model, table, y, seed)
        elif needed:
            part, rows = rows.split(min(int(len(rows) * share), _LEARNING_ROWS), seed)
            table, y = self.read(part)
            training = Training(Batch(table, model), y, seed)
        else:
            return None, rows, _NO_ROWS
        if needed and len(y) < 2:
            raise ConformalError(f"This method cannot learn from {count(len(y))}. Give it more.")
        return training, rows, fingerprints(table, y)

    def complete(
        self, member: Member, rows: LocalRows | SparkRows, training: Training | None, spent: Array
    ) -> Self:
        """Fit the member's signals and score the calibration rows."""
        self.members_ = Members([member])
        if training is not None:
            member.learn(training)
        observed = self.observe(rows)
        remedy = "Calibrate on rows that the model has not seen."
        refuse_reuse(spent, observed["fingerprint"], "calibration", "training", remedy)
        if grown_on(member.model, observed["y"]):
            message = f"The forest was trained on these very rows, so it will not cover. {remedy}"
            warnings.warn(message, stacklevel=3)
        member.settle(observed)
        self.ledger_ = self.record(member.finish(observed), spent)
        self.guarantee_ = self._promise()
        return self

    def observe(self, rows: LocalRows | SparkRows) -> Columns:
        """Run the model on labelled rows, wherever they are."""

        def work(data: Any, labels: Array) -> Columns:
            table, y = self.read(LocalRows(data, labels))
            return self._observed(self.members_.measure(table), table, y)

        return rows.map(work)

    def _observed(self, measured: dict[str, Any], table: Table, y: Array) -> dict[str, Any]:
        prints = fingerprints(table, y)
        return self._observe(measured, y, generator_for(prints, self.seed_, "scores")) | {
            "fingerprint": prints
        }

    def score_readings(self, readings: dict[str, Any], table: Table, y: Array) -> Ledger:
        """A ledger of rows whose final readings are known."""
        return self.record(self._observed(readings, table, y))

    def record(self, finished: dict[str, Any], spent: Array = _NO_ROWS) -> Ledger:
        """A ledger of observed rows."""
        scores, categories = self._scores(finished), self._categories(finished)
        rows = {"code": np.zeros(len(finished["y"]), np.int8)}
        if categories is not None:
            rows["code"] = categories.codes.astype(np.int32)
        for name, key in [
            ("fingerprint", "fingerprint"),
            ("weight", "weights"),
            ("judges", "judges"),
        ]:
            if key in finished:
                rows[name] = finished[key]
        return Ledger(scores, rows, None if categories is None else list(categories.names), spent)

    def recalibrated(self, X: Any, y: Any, window: int | None = None) -> Self:
        """A copy with scores from new rows. No model or learnt signal is fitted again.

        The new scores replace the old, and bins and pooled groups are drawn anew. With ``window``
        they are added instead, and the latest ``window`` rows are kept.
        """
        old, rows, members = self.ledger, labelled(X, y), self.members
        if len(rows) == 0:
            raise ConformalError("There are no new rows.")
        observed = self.observe(rows)
        prints = observed["fingerprint"]
        refuse_reuse(old.spent, prints, "new", "training", "Use rows that the model has not seen.")
        if window is None:
            members = members.recategorized(observed)
        else:
            self.require_one_table("A window of scores")
            refuse_reuse(old.rows["fingerprint"], prints, "new", "calibration", "Leave them out.")
        new = self.record(members.finish(observed), old.spent)
        if window is not None:
            new = old.extended(new).latest(as_count(window, "window"))
        mixed = self.cv is not None and len(new) > len(prints)
        return self.replace(members_=members, ledger_=new, guarantee_=self._promise(mixed))

    def _promise(self, approximate: bool = False) -> str:
        estimated = approximate or isinstance(self.signals.get("weights"), DensityRatio)
        return (Guarantee.APPROXIMATE if estimated else Guarantee.FINITE_SAMPLE).value

    def require_one_table(self, what: str) -> None:
        """Refuse ``what`` if each calibration row has its own model."""
        if "judges" in self.ledger.rows:
            raise ConformalError(
                f"{what} is unsound with CV+ or jackknife+, where each score belongs to the models "
                "that never saw its row. Use cv='oob' or Bootstrap(plus=False)."
            )

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit copies of the estimator as ``cv`` says, and calibrate on the rows that each missed.

        Without ``cv`` this is ``calibrate``. ``groups`` keeps related rows in one fold.
        """
        if self.cv is None:
            return self.calibrate(X, y)
        draft = self.fresh()
        rows, member = draft.bind(X, y)
        if not isinstance(rows, LocalRows):
            raise ConformalError("cv= needs rows in memory. With Spark, fit a model and calibrate.")
        table, targets = draft.read(rows)
        new_member = partial(draft.new_member, member.model, rows.data)
        fitted = resampling.fit(self.cv, new_member, table, targets, groups, draft.seed_)
        draft.members_, draft.guarantee_ = fitted.members, fitted.guarantee.value
        draft.ledger_ = draft.score_readings(
            fitted.readings, table.take(fitted.rows), targets[fitted.rows]
        )
        draft.ledger_.spent = fingerprints(table, targets)
        return self.adopt(draft)

    # Prediction.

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
        """A hash of the calibration scores. Served answers carry it."""
        return self.ledger.id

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
        rows = self.ledger.place(categories, pooled.get("weights"))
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
