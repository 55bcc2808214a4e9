"""How the classifier and the regressor are calibrated."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.autolog import without_autologging
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_count, generator
from mlflow_conformal.core.errors import ConformalError, PremiseWarning, count, listing
from mlflow_conformal.core.fingerprints import fingerprints, generator_for
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.sources import Columns, LocalRows, SparkRows, labelled
from mlflow_conformal.core.table import Schema, Table, as_data, column_of
from mlflow_conformal.core.used_rows import UsedRows
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.estimator import EstimatorModel
from mlflow_conformal.models.training import Training
from mlflow_conformal.predictors import resampling
from mlflow_conformal.predictors.answering import Answering, V
from mlflow_conformal.predictors.inputs import schema_to_keep
from mlflow_conformal.predictors.ledger import Ledger
from mlflow_conformal.predictors.members import Member, Members, as_model
from mlflow_conformal.predictors.unseen import refuse_trained_rows, unseen_assumption
from mlflow_conformal.premises.assumptions import UNSEEN, Assumption, weakest
from mlflow_conformal.premises.exchangeable import Scored, exchangeability
from mlflow_conformal.premises.sample import Sample, entity_weights, refuse_shared_entities
from mlflow_conformal.signals.base import Signal
from mlflow_conformal.signals.difficulty import as_signal
from mlflow_conformal.signals.quantiles import CQR
from mlflow_conformal.signals.weights import DensityRatio, Weights

_LEARNING_ROWS = 10_000
_UNSEEN = "Calibrate on rows that the model has not seen, or use cv= to need none."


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

    def errors_of(self, scores: Columns) -> list[Array]:
        """Of rows' scores, those to test for dependence."""
        return [scores["plain"]]

    @without_autologging()
    def calibrate(
        self,
        X: Any,
        y: Any,
        train: tuple[Any, Any] | None = None,
        time: Any = None,
        entity: Any = None,
        independent: bool = False,
        unseen: bool = False,
    ) -> Self:
        """Score rows that the model has never seen. The model is not retrained.

        Parameters
        ----------
        X, y
            Calibration rows and their targets. ``y`` may name a column of ``X``, and must if
            ``X`` is a Spark DataFrame.
        train
            The model's training rows, for signals that learn from labels. Without them such
            signals take a third of the calibration rows, which then give no scores.
        time
            A column's name, or one value a row, if the rows follow time. The guarantee is then
            approximate, since the future is not exchangeable with the past.
        entity
            Likewise, what the rows belong to, such as a patient. A new entity is then covered.
        independent
            Declare the rows independent. Without any of the three, their errors are tested.
        unseen
            Declare the rows new to the model, whatever the model seems to show.
        """
        if self.cv is not None:
            raise ConformalError("With cv= the predictor fits its own models. Call fit instead.")
        draft, sample = self.fresh(), Sample.of(X, y, time, entity, independent, unseen)
        member = draft.bind(sample)
        training, sample, spent = draft.find_training(sample, train, member.learns)
        return self.adopt(draft.complete(member, sample, training, spent))

    def adopt(self, draft: Self) -> Self:
        """Take over a finished draft, so that a failed calibration changes nothing."""
        self.candidates_ = None
        self.__dict__.pop("confidence_", None)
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
        spare = [*member.named_columns(), *(self.sample_columns_ or {}).values()]
        for one in member.models():
            if self.cv is not None and isinstance(one, EstimatorModel):
                one.plan(data, spare)
            else:
                one.bind(data, spare)
        return member

    def bind(self, sample: Sample) -> Member:
        """Learn the input's columns and the model's classes."""
        if len(sample) == 0:
            raise ConformalError("There are no calibration rows.")
        shown = sample.rows.preview()
        self.seed_ = int(generator(self.random_state, "calibration").integers(2**31))
        self.sample_columns_ = sample.named
        member = self.new_member(as_model(self.model), shown.data)
        self.schema_ = Schema.of(shown.data, member.needed_columns(), member.model.columns_)
        table = self.schema_.read(shown.data) if self.cv is None else None
        self._bind_classes(member.model, table, sample.rows)
        self.members_ = Members([member])
        return member

    def read(self, rows: LocalRows) -> tuple[Table, Array]:
        """Checked rows and targets."""
        return self.schema.read(rows.data), self.targets(rows.y)

    def find_training(
        self, sample: Sample, train: Any, needed: bool, share: float = 1 / 3
    ) -> tuple[Training | None, Sample, UsedRows]:
        """Rows to learn from, the rows left to calibrate on, and a record of the former."""
        model, seed = self.members_.first.model, self.seed_
        if train is not None:
            if not isinstance(train, tuple | list) or len(train) != 2:
                raise ConformalError("train must be a pair (X_train, y_train).")
            rows = labelled(*train).local(seed)
            refuse_shared_entities(sample, rows.data)
            table, y = self.read(rows)
            training = Training.seen_by(model, table, y, seed)
        elif needed:
            rows, sample = sample.split(min(int(len(sample) * share), _LEARNING_ROWS), seed)
            table, y = self.read(rows)
            training = Training(Batch(table, model), y, seed)
        else:
            return None, sample, UsedRows()
        if needed and len(y) < 2:
            raise ConformalError(f"This method cannot learn from {count(len(y))}. Give it more.")
        return training, sample, UsedRows(fingerprints(table, y))

    def complete(
        self, member: Member, sample: Sample, training: Training | None, spent: UsedRows
    ) -> Self:
        """Fit the member's signals and score the calibration rows."""
        self.members_ = Members([member])
        if training is not None:
            member.learn(training)
        if (ratio := self._density_ratio) is not None:
            source = sample.rows
            if ratio.estimator is not None:  # It might memorise the rows that it is to weigh.
                source, sample = sample.split(min(len(sample) // 3, _LEARNING_ROWS), self.seed_ + 1)
            ratio.contrast(
                member.batch(self.schema.read(source.local(self.seed_).data)), self.seed_
            )
        observed, shown = self.observe(sample), sample.rows.preview()
        by_model = self.refuse_training_rows(sample, observed["fingerprint"], spent)
        member.settle(observed)
        self.schema_ = schema_to_keep(self.schema_, self.members_, shown.data)
        for model in member.models():
            model.watch(self.schema_.read(shown.data))
        unseen = unseen_assumption(sample, by_model, training is not None and training.of_model)
        proven = Guarantee.FINITE_SAMPLE if ratio is None else Guarantee.APPROXIMATE
        self.conclude(sample, member.finish(observed), spent, unseen, proven)
        self.warn_of_small_categories()
        return self

    def conclude(
        self,
        sample: Sample,
        finished: dict[str, Any],
        spent: UsedRows,
        unseen: Assumption,
        proven: Guarantee,
    ) -> None:
        """Keep the rows' scores, and promise what is ``proven`` if they are exchangeable."""
        ledger = self.record(finished, spent)
        exchangeable = self.exchangeability_of(sample, finished, ledger)
        if "time" in finished:  # A window keeps the latest.
            ledger = ledger.reordered(np.argsort(finished["time"], kind="stable"))
        self.ledger_, self.premises_ = ledger, [tuple(unseen), tuple(exchangeable)]
        self.guarantee_ = (Guarantee.APPROXIMATE if exchangeable.violated else proven).value

    def exchangeability_of(
        self, sample: Sample, finished: dict[str, Any], ledger: Ledger
    ) -> Assumption:
        """Whether the rows of a new ledger are exchangeable. A finding is also a warning."""
        errors, codes = self.errors_of(ledger.scores), ledger.rows["code"]
        scored = Scored(errors, finished["y"], codes, finished["fingerprint"])
        found = exchangeability(sample, scored)
        if found.violated and found.status == "checked":
            message = f"The guarantee is only approximate. {found.detail}"
            warnings.warn(message, PremiseWarning, stacklevel=6)
        return found

    @property
    def _density_ratio(self) -> DensityRatio | None:
        source = self.signals["weights"].source() if "weights" in self.signals else None
        return source if isinstance(source, DensityRatio) else None

    def refuse_training_rows(
        self,
        sample: Sample,
        prints: Array,
        spent: UsedRows,
        role: str = "calibration",
        remedy: str = _UNSEEN,
        whose: str = "",
    ) -> bool:
        """Raise if the rows were learnt from. Tells whether the model itself could show that."""
        spent.refuse_reuse(prints, role, f"{whose}training", remedy)
        if sample.unseen or len(self.members) > 1:  # Members' rows are among the spent.
            return False
        table, y = self.read(sample.rows.preview())
        models = self.members.first.models()
        return all([refuse_trained_rows(model, table, y, role, remedy) for model in models])  # noqa: C419

    def extended_ledger(self, new: Ledger) -> Ledger:
        """The ledger followed by new rows, which must not be in it already."""
        old = self.ledger
        old.calibrated.refuse_reuse(new.calibrated.prints, "new", "calibration", "Leave them out.")
        return old.extended(new)

    def observe(self, sample: Sample) -> Columns:
        """Run the model on labelled rows, wherever they are."""

        def work(data: Any, labels: Array) -> Columns:
            table, y = self.read(LocalRows(data, labels))
            return self.observed(self.members_.measure(table), table, y)

        return sample.map(work)

    def observed(self, measured: dict[str, Any], table: Table, y: Array) -> dict[str, Any]:
        prints = fingerprints(table, y)
        return self._observe(measured, y, generator_for(prints, self.seed_, "scores")) | {
            "fingerprint": prints
        }

    def score_readings(self, readings: dict[str, Any], table: Table, y: Array) -> Ledger:
        """A ledger of rows whose final readings are known."""
        return self.record(self.observed(readings, table, y))

    def record(self, finished: dict[str, Any], spent: UsedRows | None = None) -> Ledger:
        """A ledger of observed rows."""
        scores, categories = self._scores(finished), self._categories(finished)
        rows = {"code": np.zeros(len(finished["y"]), np.int8)}
        if categories is not None:
            rows["code"] = categories.codes.astype(np.int32)
        for name, key in [("weight", "weights"), ("judges", "judges")]:
            if key in finished:
                rows[name] = finished[key]
        if by_entity := "entity" in finished:
            if "weight" in rows:
                raise ConformalError("entity sets the rows' weights, so it excludes weights=.")
            rows["weight"] = entity_weights(finished["entity"], rows["code"])
        names = None if categories is None else list(categories.names)
        used = UsedRows(finished["fingerprint"])
        return Ledger(scores, rows, names, used, spent or UsedRows(), by_entity=by_entity)

    def recalibrated(
        self,
        X: Any,
        y: Any,
        window: int | None = None,
        time: Any = None,
        entity: Any = None,
        independent: bool = False,
        unseen: bool = False,
        population: Literal["source", "target"] | None = None,
    ) -> Self:
        """A copy with scores from new rows. No model or learnt signal is fitted again.

        Parameters
        ----------
        X, y
            Rows that the model has not seen, and their targets.
        window
            Add the new scores to the old and keep this many of the latest. By default they replace
            the old, and bins and pooled groups are drawn anew.
        time, entity, independent, unseen
            As for `calibrate`. By default the columns that it named.
        population
            For a predictor with weights, where the rows are from. Those of the ``source``, like
            the calibration rows, keep the weights. Those of the ``target`` need none.
        """
        members, spent = self.members, self.ledger.spent
        sample = Sample.of(X, y, time, entity, independent, unseen).or_as_before(
            self.sample_columns_ or {}
        )
        if len(sample) == 0:
            raise ConformalError("There are no new rows.")
        if self.ledger.by_entity and not sample.declared:
            raise ConformalError(
                "The predictor was calibrated by entity. Pass entity for the new rows too, or "
                "independent=True if each is of another entity."
            )
        if window is not None:
            self.require_extensible("A window of scores", sample)
        draft = self.replace(sample_columns_=sample.named, confidence_=self.default_confidence)
        if self._drops_weights(population):
            draft.members_ = members = members.without("weights")
            draft.weights = None
        observed = draft.observe(sample)
        by_model = self.refuse_training_rows(sample, observed["fingerprint"], spent)
        if window is None:
            draft.members_ = members = members.recategorized(observed)
        new = unseen_assumption(sample, by_model, self.cv is not None)
        proven = Guarantee.FINITE_SAMPLE if draft._density_ratio is None else Guarantee.APPROXIMATE
        draft.conclude(sample, members.finish(observed), spent, new, proven)
        if window is not None:
            draft.ledger_ = self.extended_ledger(draft.ledger_).latest(as_count(window, "window"))
            if len(draft.ledger_) > len(sample):
                draft.premises_ = weakest(self.premises_, draft.premises_)
                # Scores that folds gave are not exchangeable with new ones.
                if self.cv is not None or draft.assumptions["violated"].any():
                    draft.guarantee_ = Guarantee.APPROXIMATE.value
        draft.warn_of_small_categories()
        return draft

    def _drops_weights(self, population: str | None) -> bool:
        if population not in ("source", "target") and (population or "weights" in self.signals):
            raise ConformalError(
                "For a predictor with weights, say where the new rows are from: population="
                "'source' (--population) if they are like the calibration rows, which keeps the "
                "weights, or 'target' if they are from where the model is used, which drops them."
            )
        return population == "target"

    def require_extensible(self, what: str, new: Sample | None = None) -> None:
        """Refuse ``what`` if new scores cannot join the old ones."""
        if self.ledger.by_entity or (new is not None and new.entity is not None):
            raise ConformalError(
                f"{what} is unsound with entity, since new rows change the weights of their "
                "entity's old ones. Recalibrate on all the rows instead."
            )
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

    @without_autologging()
    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        time: Any = None,
        entity: Any = None,
        independent: bool = False,
        **fit_params: Any,
    ) -> Self:
        """Fit copies of the estimator as ``cv`` says, and calibrate on the rows that each missed.

        Parameters
        ----------
        X, y, time, independent
            As for `calibrate`, which this is without ``cv``.
        groups, entity
            Either keeps related rows in one fold.
        **fit_params
            For the estimator's ``fit``, such as ``sample_weight``.
        """
        if self.cv is None:
            if groups is not None or fit_params:
                names = listing(fit_params or ["groups"])
                raise ConformalError(
                    f"Without cv= nothing is fitted, so there is no use for {names}."
                )
            return self.calibrate(X, y, None, time, entity, independent)
        entity = entity if groups is None else groups
        if isinstance(entity, str):  # It tells rows apart, and is no feature.
            X = as_data(X)
            entity, X = column_of(X, entity), X.drop(columns=entity)
        draft, sample = self.fresh(), Sample.of(X, y, time, entity, independent)
        if not isinstance(sample.rows, LocalRows):
            raise ConformalError("cv= needs rows in memory. With Spark, fit a model and calibrate.")
        if isinstance(self.cv, Iterable) and not isinstance(self.cv, str):
            draft.cv = list(self.cv)
        member, data = draft.bind(sample), sample.rows.data
        table, targets = draft.read(sample.rows)
        given = sample.measure(data)
        job = resampling.Job(table, targets, given.get("entity"), draft.seed_, fit_params)
        fitted = resampling.fit(draft.cv, partial(draft.new_member, member.model, data), job)
        draft.members_, sample = fitted.members, sample.take(fitted.rows)
        finished = draft.observed(fitted.readings, table.take(fitted.rows), targets[fitted.rows])
        finished |= {"time": given["time"][fitted.rows]} if "time" in given else {}
        unseen = Assumption(UNSEEN, "checked", "Each row is scored by models that never saw it.")
        spent = UsedRows(fingerprints(table, targets))
        draft.conclude(sample, finished, spent, unseen, fitted.guarantee)
        draft.schema_ = schema_to_keep(draft.schema_, fitted.members, data)
        draft.warn_of_small_categories()
        return self.adopt(draft)


def as_predictor(predictor: Any) -> ConformalPredictor[Any]:
    """Refuse anything but a conformal predictor."""
    if not isinstance(predictor, ConformalPredictor):
        hint = " Load it with load_model." if isinstance(predictor, str) else ""
        raise ConformalError(
            f"Expected a conformal predictor, not {type(predictor).__name__}.{hint}"
        )
    return predictor
