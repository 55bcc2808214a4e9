"""The steps of conformal calibration, which fitting, choosing, renewing and streams all take."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, Literal, Self

import numpy as np

from mlflow_conformal.core.assumptions import UNSEEN, Assumption, weakest
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import as_count, as_level, generator
from mlflow_conformal.core.errors import ConformalError, PremiseWarning, count
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.records import take_rows
from mlflow_conformal.core.types import Array, Estimator, PerRow, Seed, TableLike
from mlflow_conformal.inputs.fingerprints import fingerprints, seed_for
from mlflow_conformal.inputs.sources import (
    LocalRows,
    as_one_column,
    labelled,
    refuse_several_targets,
)
from mlflow_conformal.inputs.table import Schema, Table
from mlflow_conformal.inputs.used_rows import UsedRows
from mlflow_conformal.models.adapters import as_model
from mlflow_conformal.models.base import Batch, Model
from mlflow_conformal.models.training import Training
from mlflow_conformal.predictors import resampling
from mlflow_conformal.predictors.calibration import Calibration
from mlflow_conformal.predictors.calibration_set import CalibrationSet
from mlflow_conformal.predictors.conformal_calibration import ConformalCalibration
from mlflow_conformal.predictors.levels import schema_to_keep
from mlflow_conformal.predictors.members import C, Member, Members, Readings
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.predictors.unseen import unseen_assumption
from mlflow_conformal.premises.exchangeable import Scored, exchangeability
from mlflow_conformal.premises.related import kept_together
from mlflow_conformal.premises.sample import Origins, Sample, entity_weights, refuse_shared_entities
from mlflow_conformal.signals.base import Signal

_LEARNING_ROWS = 10_000
_REMEDY = "Calibrate on rows that the model has not seen, or use cv= to need none."
Train = tuple[TableLike, PerRow] | None
Population = Literal["source", "target"] | None


@dataclass(frozen=True)
class Recipe:
    """A predictor's arguments, as calibration reads them. ``signals`` makes new, unfitted ones."""

    model: Estimator
    scorer: Scorer
    signals: Callable[[], dict[str, Signal]]
    cv: resampling.Folds
    random_state: Seed
    calibration: type[ConformalCalibration] = ConformalCalibration
    confidence: float = Calibration.confidence

    def member(self, model: Model, sample: Sample, data: TableLike) -> Member:
        """``model`` with new signals, all bound to the columns of ``data``."""
        member = Member(model, self.signals())
        spare = [*member.named_columns(), *sample.named.values()]
        for one in member.models():
            (one.bind if self.cv is None else one.plan)(data, spare)
        return member


@dataclass(frozen=True)
class Observed(Generic[C]):
    """Labelled rows after the model has run. The readings' output is compressed."""

    readings: Readings[C]
    y: Array
    fingerprints: Array


class Calibrator:
    """Works on a ``draft``, so that a failed calibration changes no predictor."""

    def __init__(self, calibration: ConformalCalibration) -> None:
        self.draft = replace(calibration, id=None)
        self._entities_checked = False

    @classmethod
    def start(cls, recipe: Recipe, sample: Sample) -> Self:
        """Learn the input's columns, and how to read the model's output."""
        if len(sample) == 0:
            raise ConformalError("There are no calibration rows.")
        shown = sample.rows.preview()
        if not recipe.scorer.takes_several_targets:
            refuse_several_targets(shown.y)
        data = shown.data
        member = recipe.member(as_model(recipe.model), sample, data)
        schema = Schema.of(data, member.needed_columns(), member.model.columns_)
        recipe.scorer.bind(
            member.model, schema.read(data) if recipe.cv is None else None, sample.rows
        )
        seed = int(generator(recipe.random_state, "calibration").integers(2**31))
        return cls(
            recipe.calibration(
                schema,
                confidence=recipe.confidence,
                outputs=shown.outputs,
                target=shown.target,
                scorer=recipe.scorer,
                members=Members([member]),
                seed=seed,
            )
        )

    def find_training(
        self, sample: Sample, train: Train, share: float | None = None
    ) -> tuple[Training | None, Sample]:
        """Rows to learn from, and the rows left to calibrate on.

        Without ``train``, a ``share`` of the sample is taken: a third, if the signals need any.
        """
        draft, member = self.draft, self.draft.members.first
        share = share or member.needs_labels / 3
        if train is not None:
            if not isinstance(train, tuple | list) or len(train) != 2:
                raise ConformalError("train must be a pair (X_train, y_train).")
            rows = labelled(*train).local(draft.seed)
            self._entities_checked = refuse_shared_entities(sample, rows.data)
            training = Training.seen_by(member.model, *draft.read(rows), draft.seed)
        elif share:
            size = min(int(len(sample) * share), _LEARNING_ROWS)
            rows, rest = replace(sample, entity=self._related(sample)).split(size, draft.seed)
            sample = rest if sample.entity is not None else replace(rest, entity=None)
            table, y = draft.read(rows)
            training = Training(Batch(table, member.model), y, draft.seed)
        else:
            return None, sample
        if share and len(training) < 2:
            raise ConformalError(
                f"This method cannot learn from {count(len(training))}. Without train, it "
                "takes a part of the calibration rows for that. Give it more."
            )
        draft.training_rows = UsedRows(fingerprints(training.batch.table, training.y))
        return training, sample

    def _related(self, sample: Sample) -> PerRow:
        """The declared entities, or groups of rows in which the model's own errors are alike."""
        if sample.declared or not isinstance(sample.rows, LocalRows):
            return sample.entity
        (table, y), model = self.draft.read(sample.rows), self.draft.members.first.model
        own = Training(batch := Batch(table, model), y, self.draft.seed)
        errors = [own.errors()]
        if batch.output.shape == y.shape:
            errors.insert(0, as_one_column(y - batch.output))
        features = fingerprints(Table(batch.features, Schema.of(batch.features)))
        return kept_together(sample.rows.data, features, errors, as_one_column(y))

    def calibrate(self, training: Training | None, sample: Sample) -> ConformalCalibration:
        """Fit the signals, and score the sample."""
        draft, member = self.draft, self.draft.members.first
        if training is not None:
            member.learn(training)
        for signal in member.sources():
            rows = sample.rows
            if signal.needs_own_rows:
                rows, sample = sample.split(min(len(sample) // 3, _LEARNING_ROWS), draft.seed + 1)
            if signal.needs_features:
                table = draft.schema.read(rows.local(draft.seed).data)
                signal.learn_features(member.batch(table), draft.seed)
        measured, origins = self._observe(sample, lambda table: member.measure(member.batch(table)))
        by_model = draft.refuse_trained(sample, measured.fingerprints, "calibration", _REMEDY)
        member.fit_unlabelled(measured.readings)
        data = sample.rows.preview().data
        draft.schema = schema_to_keep(draft.schema, draft.members, data)
        for model in member.models():
            model.watch(draft.schema.read(data))
        unseen = unseen_assumption(
            sample, by_model, training is not None and training.of_model, self._entities_checked
        )
        self._conclude(sample, self._transformed(measured), origins, unseen)
        return self._finished()

    def cross_fit(
        self, recipe: Recipe, sample: Sample, params: Mapping[str, object]
    ) -> ConformalCalibration:
        """Fit members as ``cv`` says, and score each row by those that never saw it."""
        draft, rows = self.draft, sample.rows.local()
        table, y = draft.read(rows)
        origins = sample.origins(rows.data)
        model = draft.members.first.model
        job = resampling.Job(table, y, origins.entity, draft.seed, params)
        fitted = resampling.fit(recipe.cv, lambda: recipe.member(model, sample, rows.data), job)
        prints = fingerprints(table, y)
        draft.members, draft.training_rows = fitted.members, UsedRows(prints)
        draft.schema = schema_to_keep(draft.schema, fitted.members, rows.data)
        for member in fitted.members.members:
            member.model.speed_up(draft.schema.read(rows.data))
        observed = self.observed(fitted.readings, y[fitted.rows], prints[fitted.rows])
        unseen = Assumption(UNSEEN, "checked", "Each row is scored by models that never saw it.")
        origins = take_rows(Origins(time=origins.time), fitted.rows)  # Entities shaped the folds.
        self._conclude(
            sample.take(fitted.rows),
            observed,
            origins,
            unseen,
            fitted.guarantee,
            fitted.held_out_by,
        )
        return self._finished()

    def recalibrate(
        self,
        sample: Sample,
        window: int | None,
        population: Population,
        cross_fitted: bool,
    ) -> ConformalCalibration:
        """Score new rows, which replace the old ones or join a ``window`` of them."""
        draft, old = self.draft, replace(self.draft)
        if len(sample) == 0:
            raise ConformalError("There are no new rows.")
        if old.scores.by_entity and not sample.declared:
            raise ConformalError(
                "The predictor was calibrated by entity. Pass entity for the new rows too, or "
                "independent=True if each is of another entity."
            )
        if window is not None:
            old.require_extensible("A window of scores", sample)
        weighted = "weights" in old.members.first.signals
        if population not in ("source", "target") and (population or weighted):
            raise ConformalError(
                "For a predictor with weights, say where the new rows are from: population="
                "'source' (--population) if they are like the calibration rows, which keeps the "
                "weights, or 'target' if they are from where the model is used, which drops them."
            )
        if population == "target":
            draft.members = draft.members.without("weights")
        if window is None and len(draft.members) == 1:
            member = draft.members.first
            measured, origins = self._observe(sample, lambda t: member.measure(member.batch(t)))
            draft.members = draft.members.recategorized(measured.readings)
            observed = self._transformed(measured)
        else:
            observed, origins = self._observe(sample, draft.members.read_pooled)
        by_model = draft.refuse_trained(sample, observed.fingerprints, "calibration", _REMEDY)
        self._conclude(sample, observed, origins, unseen_assumption(sample, by_model, cross_fitted))
        if window is not None:
            old.rows.refuse_reuse(draft.rows.prints, "new", "calibration", "Leave them out.")
            size = as_count(window, "window")
            draft.scores = old.scores.extended(draft.scores).take(slice(-size, None))
            draft.rows = old.rows.extended(draft.rows).latest(size)
        if len(draft) > len(sample):
            draft.premises = weakest(old.premises, draft.premises)
            # Scores that folds gave are not exchangeable with new ones.
            if cross_fitted or any(premise.violated for premise in draft.premises):
                draft.guarantee = Guarantee.APPROXIMATE.value
        return self._finished()

    def _observe(
        self, sample: Sample, read: Callable[[Table], Readings[C]]
    ) -> tuple[Observed[C], Origins]:
        """Run the model on labelled rows, wherever they are."""

        def work(rows: LocalRows) -> Observed[C]:
            table, y = self.draft.read(rows)
            return self.observed(read(table), y, fingerprints(table, y))

        return sample.map(work)

    def observed(self, readings: Readings[C], y: Array, prints: Array) -> Observed[C]:
        """Reduce rows to the few numbers that their scores need."""
        rng = generator(seed_for(prints, self.draft.seed, "scores"))
        output = self.draft.scorer.compress(self.draft.scorer.scored(readings), y, rng)
        return Observed(replace(readings, output=output), y, prints)

    def _transformed(self, measured: Observed[Array]) -> Observed[Categories]:
        readings = self.draft.members.first.transform(measured.readings)
        return Observed(readings, measured.y, measured.fingerprints)

    def score(self, observed: Observed[Categories]) -> CalibrationSet:
        """The rows' scores, categories and weights."""
        scorer, readings, y = self.draft.scorer, observed.readings, observed.y
        found = scorer.categories(readings, y)
        codes = np.zeros(len(y), np.int8) if found is None else found.codes.astype(np.int32)
        names = None if found is None else list(found.names)
        return CalibrationSet(scorer.scores(readings, y), codes, names, readings.weights)

    def test(self, sample: Sample, new: Observed[Categories], scores: CalibrationSet) -> Assumption:
        """Whether the rows are exchangeable. A finding is also a warning."""
        errors = self.draft.scorer.errors(scores.scores)
        plain = scores.weights is None and scores.held_out_by is None
        adapts = self.draft.ranks and self.draft.outputs is None and plain
        found = exchangeability(
            sample, Scored(errors, as_one_column(new.y), scores.codes, new.fingerprints, adapts)
        )
        if found.violated and found.status == "checked":
            message = f"The guarantee is only approximate. {found.detail}"
            warnings.warn(message, PremiseWarning, stacklevel=6)
        return found

    def _conclude(
        self,
        sample: Sample,
        observed: Observed[Categories],
        origins: Origins,
        unseen: Assumption,
        proven: Guarantee = Guarantee.FINITE_SAMPLE,
        held_out_by: Array | None = None,
    ) -> None:
        """Keep the rows' scores, and promise what is ``proven`` if they are exchangeable."""
        draft, scores = self.draft, replace(self.score(observed), held_out_by=held_out_by)
        exchangeable = self.test(sample, observed, scores)
        if origins.entity is not None:
            if scores.weights is not None:
                raise ConformalError("entity sets the rows' weights, so it excludes weights=.")
            rng = generator(seed_for(observed.fingerprints, draft.seed, "entities"))
            weights = entity_weights(origins.entity, scores.codes, None if draft.ranks else rng)
            scores = replace(scores, weights=weights, by_entity=True)
        order = slice(None) if origins.time is None else np.argsort(origins.time, kind="stable")
        draft.scores = scores.take(order)
        draft.rows = UsedRows(observed.fingerprints[order])
        draft.premises, draft.sample_columns = (unseen, exchangeable), sample.named
        estimated = any(signal.approximate for signal in draft.members.first.sources())
        draft.guarantee = (
            Guarantee.APPROXIMATE if exchangeable.violated or estimated else proven
        ).value

    def _finished(self) -> ConformalCalibration:
        self.draft.warn_of_shortfalls(as_level(self.draft.confidence))
        return self.draft
