"""What the conformal classifier and regressor share: how they are calibrated."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Generic, Self, TypeVar, cast

import numpy as np
from sklearn.utils import Tags

from mlflow_conformal.core.autolog import without_autologging
from mlflow_conformal.core.contracts import (
    CONFIDENCE,
    SMOOTHING,
    Answers,
    Outcomes,
    Param,
    Request,
)
from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.core.parts import changed
from mlflow_conformal.core.types import Array, Estimator, PerRow, Seed, TableLike
from mlflow_conformal.inputs.sources import LocalRows, labelled
from mlflow_conformal.inputs.table import Table, as_data, column_of
from mlflow_conformal.predictors.answers import ConformalAnswers
from mlflow_conformal.predictors.calibrator import Calibrator, Population, Recipe
from mlflow_conformal.predictors.resampling import Folds
from mlflow_conformal.predictors.scored import ScoredPredictor
from mlflow_conformal.predictors.scorer import Scorer
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.signals.base import Signal, SignalLike
from mlflow_conformal.signals.difficulty import as_signal
from mlflow_conformal.signals.weights import Weights

A = TypeVar("A", bound=ConformalAnswers)


class ConformalPredictor(ScoredPredictor, Generic[A]):
    """A predictor that ranks scores. A task supplies its scorer, its signals and its answers."""

    model: Estimator
    weights: SignalLike
    cv: Folds
    random_state: Seed

    @property
    def _answers(self) -> type[ConformalAnswers]:
        raise NotImplementedError

    def _scorer(self) -> Scorer:
        raise NotImplementedError

    def _signals(self) -> dict[str, Signal]:
        raise NotImplementedError

    @without_autologging()
    def fit(
        self,
        X: TableLike,
        y: PerRow,
        groups: PerRow = None,
        time: PerRow = None,
        entity: PerRow = None,
        independent: bool = False,
        **fit_params: object,
    ) -> Self:
        """Fit copies of the estimator as ``cv`` says, and calibrate on the rows that each missed.

        Parameters
        ----------
        X, y, time, independent
            As for `calibrate`, which this is without ``cv``.
        groups, entity : array-like of shape (n,), or str, optional
            Either keeps related rows in one fold.
        **fit_params
            For the estimator's ``fit``, such as ``sample_weight`` of shape (n,).

        Returns
        -------
        self : Predictor
            Calibrated; or unchanged, if this fails.
        """
        if self.cv is None:
            if groups is not None or fit_params:
                names = listing(fit_params or ["groups"])
                raise ConformalError(f"Without cv= nothing is fitted, so {names} is of no use.")
            return self.calibrate(X, y, None, time, entity, independent)
        entity = entity if groups is None else groups
        if isinstance(entity, str):  # It tells rows apart, and is no feature.
            X = as_data(X)
            entity, X = column_of(X, entity), X.drop(columns=entity)
        sample = Sample.of(X, y, time, entity, independent)
        if not isinstance(sample.rows, LocalRows):
            raise ConformalError("cv= needs rows in memory. With Spark, fit a model and calibrate.")
        if isinstance(self.cv, Iterator):  # It can be neither read again nor saved.
            self.cv = list(self.cv)
        recipe = self._recipe(sample)
        self.calibration_ = Calibrator.start(recipe, sample).cross_fit(recipe, sample, fit_params)
        return self

    def _recipe(self, sample: Sample) -> Recipe:
        def signals() -> dict[str, Signal]:
            given = self.weights
            weights = {} if given is None else {"weights": Weights(as_signal(given, "weights"))}
            return self._signals() | weights

        cv = self.cv
        folds = list(cv) if isinstance(cv, Iterable) and not isinstance(cv, str) else cv
        return Recipe(self.model, self._scorer(), signals, folds, self.random_state)

    def _renewed(self, sample: Sample, window: int | None, population: Population) -> Self:
        calibrator, cross_fitted = Calibrator(self._calibration), self.cv is not None
        new = calibrator.recalibrate(sample, window, population, cross_fitted)
        weights = None if population == "target" else self.weights
        return changed(self, calibration_=new, weights=weights)

    def params(self) -> Sequence[Param]:
        return [CONFIDENCE, SMOOTHING]

    def answer(self, inputs: Table, request: Request) -> A:
        answers = self._answers(self._calibration, inputs, request)
        answers.identify = lambda: self.calibration_id
        return cast(A, answers)

    def judge(self, answers: Answers, y: PerRow) -> Outcomes:
        assert isinstance(answers, ConformalAnswers)
        return answers.judge(self._targets(y, len(answers)))

    def _targets(self, y: TableLike, rows: int) -> Array:
        calibration = self._calibration
        return calibration.scorer.targets(
            calibration.aligned(labelled(np.empty((rows, 0)), y).local())
        )

    def _recalled(self, record: Mapping[str, Array], request: Request) -> A:
        if self._calibration.scores.held_out_by is not None:  # Each member's output is gone.
            request = replace(request, diagnostics="none")
        answers = self._answers.from_record(self._calibration, record, request)
        answers.as_served(record)
        return cast(A, answers)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _in_pieces(self, X: TableLike, request: Request) -> Iterator[tuple[slice, A]]:
        """The answers about consecutive pieces of ``X``: one, unless there are many members."""
        calibration = self._calibration
        table = calibration.schema.read(X)
        for piece in calibration.pieces(len(table)):
            yield piece, cast(A, self._answers(calibration, table.take(piece), request))

    @property
    def effective_sample_size(self) -> float:
        """The number of unweighted, independent rows that the calibration rows are worth."""
        return self._calibration.effective_size

    @property
    def n_features_in_(self) -> int:
        """The number of input columns that the predictor reads."""
        return len(self.schema.names) or int(np.prod(self.schema.shape))

    @property
    def feature_names_in_(self) -> Array:
        """Their names, of shape (n_features_in_,), if calibration had a frame."""
        if self.schema.columns is None:
            raise AttributeError("Calibration had no column names.")
        return np.array(self.schema.names, object)


def answers_type(predictor: ConformalPredictor[A]) -> type[ConformalAnswers]:
    """The class of its answers, for those who have the readings and a draft of their own."""
    return predictor._answers
