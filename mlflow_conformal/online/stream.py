"""Predictors that learn from each label as it arrives."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlflow_conformal.core.arrays import Array, Seed
from mlflow_conformal.core.calibration import Rows
from mlflow_conformal.core.checks import as_amount, as_count, as_level
from mlflow_conformal.core.distribution import Distribution
from mlflow_conformal.core.fingerprints import uniform_draws
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.sources import labelled
from mlflow_conformal.online.growing import GrowingCalibration
from mlflow_conformal.predictors.base import ConformalPredictor, as_predictor
from mlflow_conformal.predictors.regressor import ConformalRegressor
from mlflow_conformal.predictors.resampling import Bootstrap
from mlflow_conformal.predictors.views import ClassView, Draws, RegressionView
from mlflow_conformal.premises.sample import Sample


@dataclass(frozen=True)
class StreamResult:
    """What a stream said of each row, before it saw that row's label.

    Attributes
    ----------
    covered
        Whether the set or interval held the label.
    p_values
        The label's semi-online p-value.
    levels
        The confidence level in force, which ``adapt`` moves.
    intervals, distribution
        For a regressor: ``(n, 2)`` intervals, and each row's predictive distribution.
    sets, class_p_values
        For a classifier: both of shape ``(n, classes)``.
    """

    covered: Array
    p_values: Array
    levels: Array
    intervals: Array | None = None
    distribution: Distribution | None = None
    sets: Array | None = None
    class_p_values: Array | None = None

    @property
    def coverage(self) -> float:
        """The share of rows that were covered."""
        return float(self.covered.mean())


class Stream:
    """Predict a row, observe its label, add its score, and go on to the next.

    The model is never retrained, and the predictor passed in is left as it is.

    Parameters
    ----------
    predictor
        A calibrated predictor.
    confidence
        The level of the sets or intervals.
    window
        Keep only this many of the latest scores.
    adapt
        The step γ of adaptive conformal inference (Gibbs and Candès 2021); 0.005 is usual. Each
        miss raises the level of the row's category, and each hit lowers it.
    smoothing, random_state
        Whether ties are broken at random, and the seed for that.

    Attributes
    ----------
    predictor
        The stream's present state as a stateless predictor, to query, log and serve. A stream
        made from it goes on where this one stands.
    """

    def __init__(
        self,
        predictor: ConformalPredictor[Any],
        confidence: float = 0.9,
        window: int | None = None,
        adapt: float = 0.0,
        smoothing: bool = False,
        random_state: Seed = None,
    ) -> None:
        as_predictor(predictor).require_extensible("A stream")
        self.confidence = as_level(confidence)
        self.window = None if window is None else as_count(window, "window")
        self.adapt = as_amount(adapt, "adapt")
        self._smoothing, self._seed = smoothing, random_state
        self._arrivals = len(predictor.ledger)
        self.predictor = predictor

    def run(self, X: Any, y: Any, unseen: bool = False) -> StreamResult:
        """Go through labelled rows in their order. Call it again as more arrive."""
        base = self.predictor
        rows = labelled(X, y).local()
        table, targets = base.read(rows)
        readings = base.members.finish(base.members.measure(table))
        observed = base.observed(readings, table, targets)
        view, new = base.view_of(table, readings), base.record(observed)
        # Equal rows need their own draws, and so do rows that each come to a new stream.
        turns, draws = np.arange(len(table), dtype=np.uint64) + np.uint64(self._arrivals), None
        if isinstance(view, ClassView):
            draws = view.draw(self._seed, turns) if self._smoothing else Draws()
        if draws is not None:  # The draw that is judged must be the one that is kept.
            new.scores[draws.table] = view.own_scores(targets, draws.u)
        base.refuse_training_rows(
            Sample(rows, unseen=unseen), new.calibrated.prints, base.ledger.spent
        )
        ledger = base.extended_ledger(new)
        codes = ledger.rows["code"]
        tables = {
            k: GrowingCalibration(s, codes, len(new), self.window) for k, s in ledger.scores.items()
        }
        view = replace(view, tables=tables, rows=Rows(codes[len(base.ledger) :]))
        # The categories' levels, which the rows move as they pass.
        levels = np.full(len(ledger.sizes) - 1, float(self.confidence))
        known = np.arange(len(base.ledger.sizes) - 1)
        levels[known] = base.ledger.level(self.confidence, known)
        if draws is None:
            keys = new.calibrated.prints + turns
            result = self._regress(view, targets, levels, keys)
        else:
            result = self._classify(view, targets, draws, levels)
        adapted, guarantee, premises = None, base.guarantee, base.premises_
        if self.adapt:
            adapted, guarantee = (float(self.confidence), levels), Guarantee.LONG_RUN
        elif guarantee == Guarantee.LONG_RUN:
            guarantee = Guarantee.APPROXIMATE
        elif guarantee == Guarantee.FINITE_SAMPLE and premises[1][1] != "declared":
            found = base.exchangeability_of(Sample(rows), observed, new)
            if found.violated:
                guarantee, premises = Guarantee.APPROXIMATE, [premises[0], tuple(found)]
        self.predictor = base.replace(
            ledger_=ledger.latest(self.window, adapted),
            guarantee_=guarantee.value,
            premises_=premises,
            confidence_=float(self.confidence),
        )
        self._arrivals += len(table)
        return result

    def _levels_in_force(
        self, p_values: Array, codes: Array, levels: Array, whole: bool = False
    ) -> Any:
        """Move ``levels`` row by row. Gives, before each turn, the row's own or the ``whole``."""
        target = float(self.confidence)
        if not self.adapt:
            return self.confidence
        seen = np.empty((len(codes), len(levels)) if whole else len(codes))
        for row, (p, code) in enumerate(zip(p_values.tolist(), codes.tolist(), strict=True)):
            level = levels.item(code)
            seen[row] = levels if whole else level
            levels[code] = level + self.adapt * (target - (p + level > 1 + 1e-12))
        return seen

    def _regress(self, view: RegressionView, y: Array, levels: Array, keys: Array) -> StreamResult:
        tau = uniform_draws(self._seed, lambda: keys, (1, len(y)))[0] if self._smoothing else None
        tally = view.ranking.tally(view.score, view.location, y, view.rows)
        used = self._levels_in_force(
            tally.p_value(None, view.score.two_sided), view.rows.codes, levels
        )
        intervals, empty = replace(view, levels=used).interval(self.confidence)
        return StreamResult(
            covered=(intervals[:, 0] <= y) & (y <= intervals[:, 1]) & ~empty,
            p_values=tally.p_value(tau, view.score.two_sided),
            levels=np.full(len(y), used, np.float64),
            intervals=intervals,
            distribution=view.distribution(),
        )

    def _classify(self, view: ClassView, y: Array, draws: Draws, levels: Array) -> StreamResult:
        own, p = (np.arange(len(y)), y), view.p_values(draws)
        used = self._levels_in_force(p[own], view.rows.codes, levels, whole=view.by_class)
        used = used[:, None] if np.ndim(used) == 1 else used
        sets = replace(view, levels=used).sets(self.confidence, draws)
        in_force = np.full(p.shape, used, np.float64)[own]
        return StreamResult(sets[own], p[own], in_force, sets=sets, class_p_values=p)


def enbpi(
    estimator: Any,
    X: Any,
    y: Any,
    confidence: float = 0.9,
    block_size: int = 1,
    n_resamples: int = 30,
    adapt: float = 0.0,
    **options: Any,
) -> Stream:
    """Ensemble batch prediction intervals for a time series (Xu and Xie 2021).

    Members are fitted on block resamples of the history ``X, y``. Their out-of-bag errors fill a
    window, in which each new error replaces the oldest. ``options`` go to `ConformalRegressor`.
    """
    cv = Bootstrap(n_resamples, block_size, plus=False)
    options.setdefault("nonconformity", "signed")
    rows = labelled(X, y).local()
    predictor = ConformalRegressor(estimator, cv=cv, **options)
    predictor.fit(rows.data, rows.y, time=np.arange(len(rows)))
    return Stream(predictor, confidence, window=len(predictor.ledger), adapt=adapt)
