"""Predictors that learn from each label as it arrives."""

from typing import Any

import numpy as np

from mlflow_conformal.core.checks import as_count, as_level
from mlflow_conformal.core.contracts import Request
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.parts import changed
from mlflow_conformal.core.types import Estimator, PerRow, Seed, TableLike
from mlflow_conformal.inputs.fingerprints import fingerprints, seed_for
from mlflow_conformal.inputs.sources import labelled
from mlflow_conformal.online.course import Adaptation, Course, as_adaptation
from mlflow_conformal.predictors.answers import StreamResult
from mlflow_conformal.predictors.base import Predictor, as_predictor
from mlflow_conformal.predictors.bootstrap import Bootstrap
from mlflow_conformal.predictors.conformal import ConformalPredictor, answers_type
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.tasks.regression.predictor import ConformalRegressor


def streamable(predictor: object) -> ConformalPredictor[Any]:
    """Refuse a predictor whose scores new ones cannot join."""
    if not isinstance(predictor := as_predictor(predictor), ConformalPredictor):
        raise ConformalError(
            f"A {type(predictor).__name__} has no scores that a stream could adapt."
        )
    predictor.calibration_.require_extensible("A stream")
    if predictor.calibration_.outputs is not None:
        raise ConformalError(
            "A stream takes one target a row. Give each horizon its own rows, with Groups of them."
        )
    return predictor


class Stream:
    """Predict a row, observe its label, add its score, and go on to the next.

    The model is never retrained, and the predictor passed in is left as it is.

    Parameters
    ----------
    predictor : ConformalRegressor or ConformalClassifier
        A calibrated predictor.
    confidence : float, default=0.9
        The level of the sets or intervals.
    window : int, optional
        Keep only this many of the latest scores. Under ``"auto"`` the default is 2,000 in each
        category, or more at high levels.
    adapt : "auto" or float, default=0.0
        ``"auto"`` follows the errors' centre and spread in each category, and steers coverage to
        its level without ever becoming unbounded. A number is the step γ of adaptive conformal
        inference (Gibbs and Candès 2021), which moves each category's level.
    smoothing : bool, default=False
        Whether ties are broken at random.
    random_state : int or Generator, optional
        The seed for that.

    Examples
    --------
    >>> rng, zeros = np.random.default_rng(0), np.zeros((2000, 1))
    >>> predictor = mc.ConformalRegressor(mc.Column(0)).calibrate(zeros, rng.normal(size=2000))
    >>> stream = mc.Stream(predictor, adapt="auto")
    >>> round(stream.run(zeros, 3 * rng.normal(size=2000), delay=24).coverage, 1)
    0.9
    """

    def __init__(
        self,
        predictor: Predictor,
        confidence: float = 0.9,
        window: int | None = None,
        adapt: Adaptation = 0.0,
        smoothing: bool = False,
        random_state: Seed = None,
    ) -> None:
        predictor = streamable(predictor)
        self.confidence = as_level(confidence)
        self.window = None if window is None else as_count(window, "window")
        self.adapt = as_adaptation(adapt)
        self._smoothing, self._seed = smoothing, random_state
        self._predictor: ConformalPredictor[Any] = changed(predictor)
        self._course = Course(predictor.calibration_, self.confidence, self.window, self.adapt)
        self._arrivals, self._moved = len(predictor.calibration_), False

    @property
    def predictor(self) -> ConformalPredictor[Any]:
        """The present state, with every label so far, as a predictor to query, log and serve.

        It cannot tell where a row stands in time, so it leaves out seasons and the very latest
        errors. A stream made from it goes on where this one stands.
        """
        if self._moved:
            self._predictor = changed(self._predictor, calibration_=self._course.final())
            self._moved = False
        return self._predictor

    def run(self, X: TableLike, y: PerRow, delay: int = 1, unseen: bool = False) -> StreamResult:
        """Go through labelled rows in their order. Call it again as more arrive.

        Parameters
        ----------
        X, y, unseen
            As for ``calibrate``, with ``n`` rows.
        delay : int, default=1
            Row ``i`` is answered before the labels of rows ``i − delay + 1 … i`` are known. Rows
            of all categories count, and those of earlier calls.

        Returns
        -------
        StreamResult
            What was said of each row before its label was known.
        """
        old, sample = self._course.calibration, Sample(labelled(X, y).local(), unseen=unseen)
        delay = as_count(delay, "delay")
        table, targets = old.read(sample.rows.local())
        readings = old.members.read_pooled(table)
        seed = self._seed
        prints = fingerprints(table, targets)
        old.refuse_trained(sample, prints, "new", "Leave them out.")
        old.rows.refuse_reuse(prints, "new", "calibration", "Leave them out.")
        if isinstance(seed, int):  # Each call needs draws of its own.
            seed = seed_for(prints, seed + self._arrivals, "stream")
        request = Request(self.confidence, {"smoothing": self._smoothing}, seed)
        answers = answers_type(self._predictor)(old, table, request, readings)
        result = self._course.advance(answers, targets, prints, delay, sample=sample)
        self._arrivals, self._moved = self._arrivals + len(table), True
        return result


def enbpi(
    estimator: Estimator,
    X: TableLike,
    y: PerRow,
    confidence: float = 0.9,
    block_size: int = 1,
    n_resamples: int = 30,
    adapt: Adaptation = 0.0,
    **options: Any,
) -> Stream:
    """Start ensemble batch prediction intervals for a time series (Xu and Xie 2021).

    Members are fitted on block resamples of the history. Their out-of-bag errors fill a window, in
    which each new error replaces the oldest.

    Parameters
    ----------
    estimator : estimator
        A regressor to fit.
    X : table of shape (n, n_features)
        The history, in order of time.
    y : array-like of shape (n,)
        Its targets.
    confidence, adapt
        As for `Stream`.
    block_size, n_resamples
        As for `Bootstrap`.
    **options
        For `ConformalRegressor`.

    Returns
    -------
    Stream
        Ready for the rows that follow.

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> X = np.random.default_rng(0).normal(size=(120, 2))
    >>> stream = enbpi(Ridge(), X[:100, :1], X[:100].sum(axis=1), block_size=5)
    >>> stream.run(X[100:, :1], X[100:].sum(axis=1)).intervals.shape
    (20, 2)
    """
    rows = labelled(X, y).local()
    cv = Bootstrap(n_resamples, block_size, plus=False)
    options.setdefault("nonconformity", "signed")
    predictor = ConformalRegressor(estimator, cv=cv, **options)
    predictor.fit(rows.data, rows.y, time=np.arange(len(rows)))
    return Stream(predictor, confidence, window=len(predictor.calibration_), adapt=adapt)
