"""Intervals, p-values and predictive distributions around a regression model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from sklearn.base import RegressorMixin

from mlflow_conformal.core.checks import as_finite_vector, as_level
from mlflow_conformal.core.contracts import CONFIDENCE, SMOOTHING, Field, Param, Request
from mlflow_conformal.core.errors import ConformalError, figure, suggestion
from mlflow_conformal.core.parts import fresh
from mlflow_conformal.core.records import concatenate
from mlflow_conformal.core.types import Array, Estimator, PerRow, Seed, TableLike
from mlflow_conformal.inputs.fingerprints import fingerprints, uniform_draws
from mlflow_conformal.inputs.table import take
from mlflow_conformal.predictors.answers import ConformalAnswers
from mlflow_conformal.predictors.calibrator import Recipe
from mlflow_conformal.predictors.conformal import ConformalPredictor
from mlflow_conformal.predictors.resampling import Folds
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.ranking.distribution import Distribution
from mlflow_conformal.ranking.piecewise import PiecewiseDistribution
from mlflow_conformal.ranking.split import Bounds
from mlflow_conformal.signals.base import Signal, SignalLike
from mlflow_conformal.signals.difficulty import as_signal
from mlflow_conformal.signals.distribution import LearntDistribution
from mlflow_conformal.signals.mondrian import as_categorizer
from mlflow_conformal.signals.quantiles import Band, LeafQuantiles, TreeQuantiles
from mlflow_conformal.signals.residuals import ResidualQuantiles
from mlflow_conformal.tasks.regression.answers import (
    FIELDS,
    QUANTILES,
    THRESHOLDS,
    RegressionAnswers,
)
from mlflow_conformal.tasks.regression.scorer import RegressionScorer
from mlflow_conformal.tasks.regression.scores import SCORES, Absolute, Curved, RegressionScore
from mlflow_conformal.tasks.several.answers import TOGETHER, JointAnswers, fields_for
from mlflow_conformal.tasks.several.recipe import for_several_targets

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BANDS = {"cqr": TreeQuantiles, "cqr_leaves": LeafQuantiles, "cqr_residuals": ResidualQuantiles}
_DISTRIBUTION = "distribution"
_Answers: TypeAlias = RegressionAnswers | JointAnswers
_ANY_LEVEL = Request(Fraction(1, 2))


@dataclass(eq=False, repr=False)
class ConformalRegressor(RegressorMixin, ConformalPredictor[_Answers], kind="regressor"):  # type: ignore[misc]
    """A regression model with a coverage guarantee.

    If ``y`` has several columns, such as the horizons of a forecast, its intervals cover them all
    at once.

    Parameters
    ----------
    model : estimator, callable, str or Column
        A fitted estimator or Pipeline, a function, an MLflow model URI, or a `Column` of
        predictions. With ``cv``, an estimator to fit.
    nonconformity : str, RegressionScore or band, default="absolute"
        ``"absolute"``, ``"signed"``, ``"relative"``; ``"distribution"``, which learns each row's
        centre, spread and shape; ``"cqr"``, ``"cqr_leaves"`` or ``"cqr_residuals"``; a band such
        as ``CQR(lower, upper)``; or a score of your own.
    difficulty : str, Difficulty, Column or callable, optional
        Scales each row's answer: ``"knn"``, ``"variance"``, ``"model"``, their classes, a
        `Column`, a function, or an object with ``apply(X)``.
    mondrian : Groups, Bins or callable, optional
        Categories that each get the guarantee.
    bounds : (float or None, float or None), optional
        The least and greatest possible target.
    weights : Column, callable or DensityRatio, optional
        Corrects for covariate shift.
    cv : int, splitter, list of splits or "oob", optional
        Calibrate without a calibration set, in `fit`.
    random_state : int, Generator or None, default=0
        The seed of every random step of calibration.

    Examples
    --------
    >>> from mlflow_conformal import Column
    >>> forecasts = {"forecast": [24, 24, 24, 22, 14, 34, 17, 14, 14]}
    >>> y = [25, 23, 27, 18, 12, 33, 19, 11, 14]
    >>> predictor = ConformalRegressor(Column("forecast")).calibrate(forecasts, y)
    >>> predictor.predict_interval({"forecast": [20]}, confidence=0.8).round(6)
    array([[17., 23.]])
    """

    task = "regression"

    model: Estimator
    nonconformity: str | RegressionScore | Band = "absolute"
    difficulty: SignalLike = None
    mondrian: SignalLike = None
    bounds: tuple[float | None, float | None] | None = None
    weights: SignalLike = None
    cv: Folds = None
    random_state: Seed = 0

    def predict(self, X: TableLike) -> Array:
        """Give the model's own predictions.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n,)
            With ``cv``, the mean over the members.
        """
        return self._calibration.members.output(self.schema.read(X))

    def predict_interval(self, X: TableLike, confidence: float = 0.9, joint: bool = True) -> Array:
        """Give intervals that hold the target with probability ``confidence``.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.
        confidence : float, default=0.9
            Strictly between 0 and 1.
        joint : bool, default=True
            With several targets, whether that holds for all of them at once, or for each alone.

        Returns
        -------
        ndarray of shape (n, 2), or (n, n_outputs, 2)
            Lower and upper ends. They are infinite where calibration rows are too few.
        """
        parts = []
        for _, answers in self._in_pieces(X, Request(as_level(confidence), {TOGETHER.name: joint})):
            answers.warn_if(answers.unbounded())
            parts.append(answers.intervals)
        return concatenate(parts)

    def predict_p(
        self, X: TableLike, y: PerRow, smoothing: bool = False, random_state: Seed = None
    ) -> Array:
        """Say how well given targets conform. Intervals hold those above ``1 − confidence``.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.
        y : array-like of shape (n,)
            A candidate target for each.
        smoothing : bool, default=False
            Break ties at random, which makes the true targets' p-values exactly uniform.
        random_state : int or Generator, optional
            Under a whole number, a row gets the same draw in any batch.

        Returns
        -------
        ndarray of shape (n,)
            The p-values.
        """
        table = self.schema.read(X)
        targets = (
            self._targets(y, len(table)) if self._outputs else as_finite_vector(y, "y", len(table))
        )
        keys = partial(fingerprints, table, targets)
        tau = uniform_draws(random_state, keys, (1, len(table)))[0] if smoothing else None
        return concatenate(
            [
                answers.p_values(targets[piece], None if tau is None else tau[piece])
                for piece, answers in self._in_pieces(table, _ANY_LEVEL)
            ]
        )

    def predict_distribution(self, X: TableLike) -> Distribution:
        """Give each row's conformal predictive distribution.

        Parameters
        ----------
        X : table of shape (n, n_features)
            The rows.

        Returns
        -------
        Distribution
            Of length ``n``.
        """
        calibration, table = self._calibration, self.schema.read(X)

        def of(piece: slice) -> Distribution:
            return next(self._in_pieces(table.take(piece), _ANY_LEVEL))[1].distribution()

        if len(pieces := calibration.pieces(len(table))) == 1:
            return of(pieces[0])
        table = table.take(np.arange(len(table)))  # A copy, which later changes do not reach.
        return PiecewiseDistribution(of, pieces)

    def params(self) -> Sequence[Param]:
        return (
            [CONFIDENCE, TOGETHER]
            if self._outputs
            else [CONFIDENCE, QUANTILES, THRESHOLDS, SMOOTHING]
        )

    def fields(self) -> Sequence[Field]:
        return fields_for(self._outputs) if self._outputs else FIELDS

    def plots(self) -> Mapping[str, Callable[[TableLike, "Axes"], None]]:
        return {} if self._outputs else {"distributions": self._draw_distributions}

    def _draw_distributions(self, examples: TableLike, ax: "Axes") -> None:
        """Those of a few rows, from low to high predictions."""
        ax.set(title="Example predictive distributions", xlabel="Target")
        ax.set(ylabel="Probability of at most the target")
        predictions = self.predict(examples)
        places = np.unique((np.array([0.1, 0.4, 0.7, 0.95]) * len(predictions)).astype(int))
        rows, levels = np.argsort(predictions)[places], np.arange(1, 200) / 200
        distribution = self.predict_distribution(take(examples, rows))
        curves = np.array([distribution.quantile(level) for level in levels])
        for prediction, curve in zip(predictions[rows], curves.T, strict=True):
            if np.isfinite(curve).any():
                ax.step(curve, levels, where="post", label=figure(prediction))
        if ax.lines:
            ax.legend(title="Prediction", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))

    @property
    def _outputs(self) -> list[str] | None:
        return self.calibration_.outputs if "calibration_" in vars(self) else None

    @property
    def _answers(self) -> type[ConformalAnswers]:
        return JointAnswers if self._outputs else RegressionAnswers

    def _recipe(self, sample: Sample) -> Recipe:
        recipe = super()._recipe(sample)
        if sample.rows.preview().outputs is None:
            return recipe
        return for_several_targets(recipe, self.nonconformity, _as_bounds(self.bounds))

    def _scorer(self) -> RegressionScorer:
        spec, bounds = self.nonconformity, _as_bounds(self.bounds)
        if isinstance(spec, RegressionScore):
            return RegressionScorer(spec, bounds)
        known = [*SCORES, _DISTRIBUTION, *_BANDS]
        if not isinstance(spec, Band) and not (isinstance(spec, str) and spec in known):
            raise ConformalError(f"{spec!r} is no score for regression. {suggestion(spec, known)}")
        score = Curved if spec == _DISTRIBUTION else SCORES.get(str(spec), Absolute)
        return RegressionScorer(score(), bounds)

    def _signals(self) -> dict[str, Signal]:
        spec, signals = self.nonconformity, dict[str, Signal]()
        if isinstance(spec, Band) or spec in _BANDS:
            signals["band"] = band = fresh(spec) if isinstance(spec, Band) else _BANDS[str(spec)]()
            band.attach()
        elif spec == _DISTRIBUTION:
            if self.cv is not None and not (isinstance(self.cv, str) and self.cv == "oob"):
                raise ConformalError(
                    "nonconformity='distribution' needs a calibration set, or cv='oob'. With "
                    "folds, use 'cqr_residuals'."
                )
            signals["band"] = LearntDistribution()
        if self.difficulty is not None:
            signals["difficulty"] = as_signal(self.difficulty)
        if self.mondrian is not None:
            signals["mondrian"] = as_categorizer(self.mondrian, signals.get("difficulty"))
        return signals


def _as_bounds(bounds: tuple[float | None, float | None] | None) -> Bounds:
    try:
        low, high = (None, None) if bounds is None else bounds
        limits = -np.inf if low is None else float(low), np.inf if high is None else float(high)
    except (TypeError, ValueError):
        limits = np.nan, np.nan
    if not limits[0] < limits[1]:
        raise ConformalError(
            f"bounds must be (low, high) with low < high, or None; not {bounds!r}."
        )
    return limits
