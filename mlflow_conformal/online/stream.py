"""Predictors that learn from each label as it arrives."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mlflow_conformal.core.checks import as_amount, as_count, as_level
from mlflow_conformal.core.contracts import Request
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.parts import changed
from mlflow_conformal.core.types import Array, Codes, Estimator, PerRow, Seed, TableLike
from mlflow_conformal.inputs.fingerprints import seed_for
from mlflow_conformal.inputs.sources import labelled
from mlflow_conformal.inputs.used_rows import UsedRows
from mlflow_conformal.online.growing import GrowingRanking
from mlflow_conformal.predictors.answers import StreamResult
from mlflow_conformal.predictors.base import Predictor, as_predictor
from mlflow_conformal.predictors.bootstrap import Bootstrap
from mlflow_conformal.predictors.calibrator import Calibrator
from mlflow_conformal.predictors.conformal import ConformalPredictor, answers_type
from mlflow_conformal.premises.sample import Sample
from mlflow_conformal.ranking.split import Level, Placement
from mlflow_conformal.tasks.regression.predictor import ConformalRegressor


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
        Keep only this many of the latest scores.
    adapt : float, default=0.0
        The step γ of adaptive conformal inference (Gibbs and Candès 2021); 0.005 is usual. Each
        miss raises the level of the row's category, and each hit lowers it.
    smoothing : bool, default=False
        Whether ties are broken at random.
    random_state : int or Generator, optional
        The seed for that.

    Attributes
    ----------
    predictor
        The stream's present state as a stateless predictor, to query, log and serve. A stream
        made from it goes on where this one stands.

    Examples
    --------
    >>> rng, zeros = np.random.default_rng(0), np.zeros((2000, 1))
    >>> predictor = mc.ConformalRegressor(mc.Column(0)).calibrate(zeros, rng.normal(size=2000))
    >>> stream = mc.Stream(predictor, window=200, adapt=0.005)
    >>> round(stream.run(zeros, 3 * rng.normal(size=2000)).coverage, 1)
    0.9
    """

    def __init__(
        self,
        predictor: Predictor,
        confidence: float = 0.9,
        window: int | None = None,
        adapt: float = 0.0,
        smoothing: bool = False,
        random_state: Seed = None,
    ) -> None:
        if not isinstance(predictor := as_predictor(predictor), ConformalPredictor):
            raise ConformalError(f"A predictor for {predictor.task} has no scores to stream.")
        predictor.calibration_.require_extensible("A stream")
        self.predictor: ConformalPredictor[Any] = predictor
        self.confidence = as_level(confidence)
        self.window = None if window is None else as_count(window, "window")
        self.adapt = as_amount(adapt, "adapt")
        self._smoothing, self._seed = smoothing, random_state
        self._arrivals = len(predictor.calibration_)

    def run(self, X: TableLike, y: PerRow, unseen: bool = False) -> StreamResult:
        """Go through labelled rows in their order. Call it again as more arrive.

        Parameters
        ----------
        X, y, unseen
            As for ``calibrate``, with ``n`` rows.

        Returns
        -------
        StreamResult
            What was said of each row before its label was known.
        """
        old, sample = self.predictor.calibration_, Sample(labelled(X, y).local(), unseen=unseen)
        calibrator, (table, targets) = Calibrator(old), old.read(sample.rows.local())
        readings, seed = old.members.read_pooled(table), self._seed
        observed = calibrator.observed(readings, table, targets)
        old.refuse_trained(sample, observed.fingerprints, "new", "Leave them out.")
        if isinstance(seed, int):  # Each call needs draws of its own.
            seed = seed_for(observed.fingerprints, seed + self._arrivals, "stream")
        request = Request(self.confidence, {"smoothing": self._smoothing}, seed)
        answers, new = (
            answers_type(self.predictor)(old, table, request, readings),
            calibrator.score(observed),
        )
        new.scores |= answers.judged_scores(targets)
        calibrator.append_to(old, new, UsedRows(observed.fingerprints))
        draft = calibrator.draft
        codes = draft.scores.codes[len(old) :]
        answers.placement = Placement(codes)
        answers.rankings = {
            name: GrowingRanking(scores, draft.scores.codes, len(new), self.window)
            for name, scores in draft.scores.scores.items()
        }
        # The categories' levels, which the rows move as they pass.
        levels = np.full(len(draft.scores.sizes) - 1, float(self.confidence))
        known = np.arange(len(old.scores.sizes) - 1)
        levels[known] = old.scores.level(self.confidence, known)
        result = answers.replay(targets, partial(self._levels_in_force, levels, codes))
        if self.window:
            calibrator.keep_latest(self.window)
        if self.adapt:
            draft.scores = replace(draft.scores, adapted=(float(self.confidence), levels))
            draft.guarantee = Guarantee.LONG_RUN.value
        elif old.guarantee == Guarantee.LONG_RUN:
            draft.guarantee = Guarantee.APPROXIMATE.value
        elif old.guarantee == Guarantee.FINITE_SAMPLE and old.premises[1].status != "declared":
            found = calibrator.test(sample, observed, new)
            if found.violated:
                draft.guarantee, draft.premises = (
                    Guarantee.APPROXIMATE.value,
                    (old.premises[0], found),
                )
        draft.confidence = float(self.confidence)
        self.predictor = changed(self.predictor, calibration_=draft)
        self._arrivals += len(table)
        return result

    def _levels_in_force(self, levels: Array, codes: Array, p_values: Array, asked: Codes) -> Level:
        """Move ``levels`` row by row. Gives those of the ``asked`` categories before each turn."""
        if not self.adapt:
            return self.confidence
        wanted = np.broadcast_to(asked, (len(codes), *np.shape(asked)[1:]))
        seen, target = np.empty(wanted.shape), float(self.confidence)
        for row, (p, code) in enumerate(zip(p_values.tolist(), codes.tolist(), strict=True)):
            seen[row], level = levels[wanted[row]], levels.item(code)
            levels[code] = level + self.adapt * (target - (p + level > 1 + 1e-12))
        return seen


def enbpi(
    estimator: Estimator,
    X: TableLike,
    y: PerRow,
    confidence: float = 0.9,
    block_size: int = 1,
    n_resamples: int = 30,
    adapt: float = 0.0,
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
    rows, cv = labelled(X, y).local(), Bootstrap(n_resamples, block_size, plus=False)
    options.setdefault("nonconformity", "signed")
    predictor = ConformalRegressor(estimator, cv=cv, **options)
    predictor.fit(rows.data, rows.y, time=np.arange(len(rows)))
    return Stream(predictor, confidence, window=len(predictor.calibration_), adapt=adapt)
