"""How the classifier and the regressor are calibrated."""

import warnings
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_count, generator
from mlflow_conformal.core.errors import ConformalError, count
from mlflow_conformal.core.fingerprints import fingerprints, generator_for, refuse_reuse
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.sources import Columns, LocalRows, SparkRows, labelled
from mlflow_conformal.core.table import Schema, Table, as_data, column_of
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.training import Training, grown_on
from mlflow_conformal.predictors import resampling
from mlflow_conformal.predictors.answering import Answering, V
from mlflow_conformal.predictors.inputs import schema_to_keep
from mlflow_conformal.predictors.ledger import Ledger
from mlflow_conformal.predictors.members import Member, Members, as_model
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.difficulty import as_signal
from mlflow_conformal.signals.quantiles import CQR
from mlflow_conformal.signals.weights import DensityRatio, Weights

_LEARNING_ROWS = 10_000
_NO_ROWS = np.zeros(0, np.uint64)


class ConformalPredictor(Answering[V]):
    """A predictor that can be calibrated, fitted on folds, and recalibrated."""

    task: ClassVar[str]
    model: Any
    mondrian: Any
    weights: Any
    random_state: Any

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
            signals["weights"] = Weights(as_signal(self.weights, "weights"))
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
        if (ratio := self._density_ratio) is not None:
            source = rows
            if ratio.estimator is not None:  # It might memorise the rows that it is to weigh.
                source, rows = rows.split(min(len(rows) // 3, _LEARNING_ROWS), self.seed_ + 1)
            ratio.contrast(
                member.batch(self.schema.read(source.local(self.seed_).data)), self.seed_
            )
        observed = self.observe(rows)
        self.refuse_training_rows(observed["fingerprint"], observed["y"], spent)
        member.settle(observed)
        self.ledger_ = self.record(member.finish(observed), spent)
        self.schema_ = schema_to_keep(self.schema_, member, rows.preview().data)
        self.guarantee_ = (
            Guarantee.FINITE_SAMPLE if ratio is None else Guarantee.APPROXIMATE
        ).value
        return self

    @property
    def _density_ratio(self) -> DensityRatio | None:
        source = self.signals["weights"].source() if "weights" in self.signals else None
        return source if isinstance(source, DensityRatio) else None

    def refuse_training_rows(self, prints: Array, y: Array, spent: Array) -> None:
        """Raise if rows that are to give scores were learnt from; warn if they seem to be."""
        remedy = "Calibrate on rows that the model has not seen."
        refuse_reuse(spent, prints, "calibration", "training", remedy)
        if grown_on(self.members.first.model, y):
            message = f"The forest was trained on these very rows, so it will not cover. {remedy}"
            warnings.warn(message, stacklevel=4)

    def extended_ledger(self, new: Ledger) -> Ledger:
        """The ledger followed by new rows, which must not be in it already."""
        old, prints = self.ledger, new.rows["fingerprint"]
        refuse_reuse(old.rows["fingerprint"], prints, "new", "calibration", "Leave them out.")
        return old.extended(new)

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
        they are added instead, and the latest ``window`` rows are kept. The new rows stand for the
        target population, so weights are dropped.
        """
        rows, members, spent = labelled(X, y), self.members, self.ledger.spent
        if len(rows) == 0:
            raise ConformalError("There are no new rows.")
        if window is not None:
            self.require_extensible("A window of scores")
        if "weights" in self.signals:
            warnings.warn(
                "The new rows stand for the target, so the weights are dropped.", stacklevel=2
            )
            members = members.without("weights")
        draft = self.replace(members_=members, weights=None)
        observed = draft.observe(rows)
        self.refuse_training_rows(observed["fingerprint"], observed["y"], spent)
        if window is None:
            members = members.recategorized(observed)
        new = self.record(members.finish(observed), spent)
        if window is not None:
            new = self.extended_ledger(new).latest(as_count(window, "window"))
        # Scores that folds gave are not exchangeable with new ones.
        mixed = self.cv is not None and len(new) > len(rows)
        guarantee = Guarantee.APPROXIMATE if mixed else Guarantee.FINITE_SAMPLE
        return draft.replace(members_=members, ledger_=new, guarantee_=guarantee.value)

    def require_extensible(self, what: str) -> None:
        """Refuse ``what`` if new scores cannot join the old ones."""
        if "judges" in self.ledger.rows:
            raise ConformalError(
                f"{what} is unsound with CV+ or jackknife+, where each score belongs to the models "
                "that never saw its row. Use cv='oob' or Bootstrap(plus=False)."
            )
        if "weights" in self.signals:
            raise ConformalError(
                f"{what} is unsound with weights: new rows already come from the target "
                "population, where the weights would correct them a second time. Drop weights."
            )

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit copies of the estimator as ``cv`` says, and calibrate on the rows that each missed.

        Without ``cv`` this is ``calibrate``. ``groups`` keeps related rows in one fold.
        """
        if self.cv is None:
            if groups is not None:
                raise ConformalError("groups only shape folds, so they need cv=.")
            return self.calibrate(X, y)
        if isinstance(groups, str):  # It tells rows apart, and is no feature.
            X = as_data(X)
            groups, X = column_of(X, groups), X.drop(columns=groups)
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
        draft.schema_ = schema_to_keep(draft.schema_, fitted.members.first, rows.data)
        return self.adopt(draft)


def as_predictor(predictor: Any) -> ConformalPredictor[Any]:
    """Refuse anything but a conformal predictor."""
    if not isinstance(predictor, ConformalPredictor):
        hint = " Load it with load_model." if isinstance(predictor, str) else ""
        raise ConformalError(
            f"Expected a conformal predictor, not {type(predictor).__name__}.{hint}"
        )
    return predictor
