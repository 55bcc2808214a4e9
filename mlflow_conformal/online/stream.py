"""Predictors that learn from each label as it arrives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from mlflow_conformal.core.arrays import Array, Seed
from mlflow_conformal.core.calibration import Tally, rank, shift
from mlflow_conformal.core.checks import as_amount, as_count, as_level, generator
from mlflow_conformal.core.distribution import cautious_side, clip
from mlflow_conformal.core.errors import ConformalError
from mlflow_conformal.core.guarantee import Guarantee
from mlflow_conformal.core.sources import labelled
from mlflow_conformal.core.window import Window
from mlflow_conformal.online.loop import follow
from mlflow_conformal.predictors.base import ConformalPredictor
from mlflow_conformal.predictors.ledger import Ledger
from mlflow_conformal.predictors.regressor import ConformalRegressor
from mlflow_conformal.predictors.resampling import Bootstrap
from mlflow_conformal.predictors.views import ClassView, RegressionView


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
    intervals, cdf, quantiles
        For a regressor: ``(n, 2)`` intervals, the distribution's value at the label, and its
        thresholds at the levels asked for.
    sets, class_p_values
        For a classifier: both of shape ``(n, classes)``.
    """

    covered: Array
    p_values: Array
    levels: Array
    intervals: Array | None = None
    cdf: Array | None = None
    quantiles: Array | None = None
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
        predictor.require_one_table("A stream")
        if "weights" in predictor.signals:
            raise ConformalError(
                "A stream is unsound with weights: its rows already come from the target "
                "population, where the weights would correct them a second time. Drop weights."
            )
        self.confidence = as_level(confidence)
        self.window = None if window is None else as_count(window, "window")
        self.adapt = as_amount(adapt, "adapt")
        self._rng = generator(random_state, "stream") if smoothing else None
        self._base, ledger = predictor, predictor.ledger
        self._arrived: list[Ledger] = []
        self._names = ledger.names
        self._windows = {
            name: Window(scores, ledger.rows["code"], self.window)
            for name, scores in ledger.scores.items()
        }
        start = ledger.level(self.confidence)
        self._levels = dict(enumerate(start[:-1].tolist())) if isinstance(start, np.ndarray) else {}

    @property
    def predictor(self) -> ConformalPredictor[Any]:
        """See the class's attributes."""
        if self._arrived:
            ledger = self._base.ledger.extended(self._arrived, self.window)
            guarantee = self._base.guarantee
            if self.adapt:
                levels = [self._level(code) for code in range(len(ledger.sizes) - 1)]
                ledger = ledger.replace(adapted=(float(self.confidence), np.array(levels)))
                guarantee = Guarantee.LONG_RUN
            elif guarantee == Guarantee.LONG_RUN:
                guarantee = Guarantee.APPROXIMATE
            self._base = self._base.replace(ledger_=ledger, guarantee_=guarantee.value)
            self._arrived = []
        return self._base

    def _level(self, code: int) -> Any:
        return self._levels.get(code, float(self.confidence)) if self.adapt else self.confidence

    def _react(self, code: int, covered: bool) -> None:
        if self.adapt:
            self._levels[code] = self._level(code) + self.adapt * (float(self.confidence) - covered)

    def _arrive(self, X: Any, y: Any) -> tuple[Any, Array, Ledger]:
        """Run the model on the rows, and score their labels."""
        base = self._base
        table, targets = base.read(labelled(X, y).local())
        readings = base.members.finish(base.members.measure(table))
        ledger = base.score_readings(readings, table, targets).under(self._names)
        view = base.view_of(table, readings)
        self._names = ledger.names
        self._arrived.append(ledger)
        return view, targets, ledger

    def run(self, X: Any, y: Any, quantiles: Sequence[float] = ()) -> StreamResult:
        """Go through labelled rows in their order. Call it again as more arrive."""
        levels = [as_level(p, "A quantile") for p in quantiles]
        if levels and not isinstance(self._base, ConformalRegressor):
            raise ConformalError("quantiles are for regressors; a classifier gives sets.")
        view, targets, ledger = self._arrive(X, y)
        if isinstance(view, RegressionView):
            return self._regress(view, targets, ledger, levels)
        return self._classify(view, targets, ledger)

    def distributions(self, X: Any, y: Any) -> Iterator[Array]:
        """Like ``run``, but yield each row's points ``C(1) ≤ … ≤ C(q)`` before adding its label."""
        rows = labelled(X, y).local()
        if not isinstance(self._base, ConformalRegressor):
            raise ConformalError("Distributions are for regressors; a classifier gives sets.")
        before = self._windows["signed"].copy()
        view, targets, ledger = self._arrive(rows.data, rows.y)
        self._regress(view, targets, ledger, [])
        units = np.broadcast_to(view.location.unit, len(view))

        def replay() -> Iterator[Array]:
            for row, code in enumerate(ledger.rows["code"].tolist()):
                yield clip(
                    view.output[row] + np.array(before.scores(code)) * units[row], view.bounds
                )
                before.append(float(ledger.scores["signed"][row]), code)

        return replay()

    def _regress(
        self, view: RegressionView, y: Array, ledger: Ledger, quantiles: list[Fraction]
    ) -> StreamResult:
        score, location, codes = view.score, view.location, ledger.rows["code"]
        name = score.table
        window, signed = self._windows[name], self._windows["signed"]
        own, code_of = ledger.scores[name].tolist(), codes.tolist()
        fixed = score.ends(location, self.confidence)
        sides = [cautious_side(level) for level in quantiles]
        reached, points, levels = [], [], []

        def intervals(row: int) -> None:
            code = code_of[row]
            level, size = self._level(code), len(window.scores(code))
            ends = score.ends(location, level) if self.adapt else fixed
            low, high = [window.at(rank(end.level, size, end.side), code) for end in ends]
            reached.append((low, high))
            levels.append(level)
            self._react(code, own[row] <= high and (not score.two_sided or low <= own[row]))

        def thresholds(row: int) -> None:
            code = code_of[row]
            size = len(signed.scores(code))
            points.append(
                [
                    signed.at(rank(p, size, side), code)
                    for p, side in zip(quantiles, sides, strict=True)
                ]
            )
            if score.two_sided:
                intervals(row)

        tally = by_sign = follow(signed, ledger.scores["signed"], codes, thresholds)
        if not score.two_sided:
            tally = follow(window, ledger.scores[name], codes, intervals)
        ends = [
            end.sign * shift(end.sign * end.anchor, location.unit, scores, end.side)
            for end, scores in zip(fixed, np.reshape(reached, (-1, 2)).T, strict=True)
        ]
        bounds, empty = view.tidy(np.array(ends))
        tau = None if self._rng is None else self._rng.random(len(y))
        columns = np.reshape(points, (len(y), len(sides))).T
        shifted = [
            shift(view.output, location.unit, *pair) for pair in zip(columns, sides, strict=True)
        ]
        return StreamResult(
            covered=(bounds[:, 0] <= y) & (y <= bounds[:, 1]) & ~empty,
            p_values=tally.p_value(tau, score.two_sided),
            levels=np.array(levels, np.float64),
            intervals=bounds,
            cdf=by_sign.at_most(1.0 if tau is None else tau),
            quantiles=clip(np.reshape(shifted, (len(sides), len(y))).T, view.bounds),
        )

    def _classify(self, view: ClassView, y: Array, ledger: Ledger) -> StreamResult:
        name, u = view.scoring(self._rng)
        scores, codes = view.score(view.probabilities, u), ledger.rows["code"]
        own = (np.arange(len(y)), y)
        ledger.scores[name] = scores[own]  # The draw that was judged is the one that is kept.
        cells = np.broadcast_to(view.cells.codes if view.by_class else codes[:, None], scores.shape)
        window, smooth = self._windows[name], self._rng is not None
        tau = np.ones((len(y), 1)) if self._rng is None else self._rng.random((len(y), 1))
        counts, sets, levels = [], [], []

        def keeps(below: int, tied: int, total: int, code: int, draw: float) -> bool:
            if smooth:
                return bool(Tally(below, tied, total).at_least(draw) > 1 - float(self._level(code)))
            return bool(below < rank(self._level(code), total, "upper"))

        def decide(row: int) -> None:
            cell_of, label, draw = cells[row].tolist(), y[row], float(tau[row, 0])
            found = list(map(window.tally, scores[row].tolist(), cell_of))
            counts.append(np.array(found, np.int32))
            sets.append([keeps(*one, code, draw) for one, code in zip(found, cell_of, strict=True)])
            levels.append(self._level(cell_of[label]))
            self._react(cell_of[label], sets[-1][label])

        for table, kept in self._windows.items():
            follow(kept, ledger.scores[table], codes, decide if table == name else None)
        p = Tally(*np.reshape(counts, (*scores.shape, 3)).transpose(2, 0, 1)).at_least(tau)
        held = np.array(sets, bool).reshape(scores.shape)
        return StreamResult(
            held[own], p[own], np.array(levels, np.float64), sets=held, class_p_values=p
        )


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
    predictor = ConformalRegressor(estimator, cv=cv, **options).fit(X, y)
    return Stream(predictor, confidence, window=len(predictor.ledger), adapt=adapt)
