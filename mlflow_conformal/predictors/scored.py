"""Predictors that run a model on calibration rows, and keep a few numbers of each."""

from typing import Literal, Self

from mlflow_conformal.core.autolog import without_autologging
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import State, changed
from mlflow_conformal.core.types import PerRow, TableLike
from mlflow_conformal.predictors.base import Predictor, as_predictor
from mlflow_conformal.predictors.calibrator import Calibrator, Population, Recipe, Train
from mlflow_conformal.predictors.conformal_calibration import ConformalCalibration
from mlflow_conformal.premises.sample import Sample


class ScoredPredictor(Predictor):
    """It gets categories, Spark, windows and the tests of its premises from a `Calibrator`."""

    calibration_: ConformalCalibration

    def _recipe(self, sample: Sample) -> Recipe:
        """The constructor's arguments, as calibration reads them."""
        raise NotImplementedError

    @without_autologging()
    def calibrate(
        self,
        X: TableLike,
        y: PerRow,
        train: Train = None,
        time: PerRow = None,
        entity: PerRow = None,
        independent: bool = False,
        unseen: bool = False,
    ) -> Self:
        """Score rows that the model has never seen. The model is not retrained.

        Parameters
        ----------
        X : table of shape (n, n_features)
            Calibration rows: a frame, an array, a sparse matrix, or a Spark DataFrame.
        y : array-like of shape (n,), or str
            Their targets, or the name of that column, which Spark needs.
        train : pair (X_train, y_train), optional
            The model's training rows, for signals that learn from labels. Without them such
            signals take a third of the calibration rows, which then give no scores.
        time : array-like of shape (n,), or str, optional
            When each row was drawn, if the rows follow time. The guarantee is then approximate,
            since the future is not exchangeable with the past.
        entity : array-like of shape (n,), or str, optional
            What each row belongs to, such as a patient. A row of a new entity is then covered.
        independent : bool, default=False
            Declare the rows independent. Without any of the three, their errors are tested.
        unseen : bool, default=False
            Declare the rows new to the model, whatever the model seems to show.

        Returns
        -------
        self : Predictor
            Calibrated; or unchanged, if this fails.
        """
        sample = Sample.of(X, y, time, entity, independent, unseen)
        if (recipe := self._recipe(sample)).cv is not None:
            raise ConformalError("With cv= the predictor fits its own models. Call fit instead.")
        calibrator = Calibrator.start(recipe, sample)
        self.calibration_ = calibrator.calibrate(*calibrator.find_training(sample, train))
        return self

    def recalibrated(
        self,
        X: TableLike,
        y: PerRow,
        window: int | None = None,
        time: PerRow = None,
        entity: PerRow = None,
        independent: bool = False,
        unseen: bool = False,
        population: Literal["source", "target"] | None = None,
    ) -> Self:
        old = self._calibration
        sample = Sample.of(X, y, time, entity, independent, unseen).or_as_before(old.sample_columns)
        return self._renewed(sample, window, population)

    def _renewed(self, sample: Sample, window: int | None, population: Population) -> Self:
        new = Calibrator(self._calibration).recalibrate(sample, window, population, False)
        return changed(self, calibration_=new)

    def _own_state(self) -> State:
        return {name: value for name, value in super()._own_state().items() if name.endswith("_")}

    @property
    def _calibration(self) -> ConformalCalibration:
        as_predictor(self)
        return self.calibration_
