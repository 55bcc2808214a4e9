"""Thresholds at which a rate is proven. A row passes a threshold if its score is above it."""

from math import ceil, isqrt, log

import numpy as np
from scipy import special

from mlflow_conformal.core.types import Array

# The share of the risk for each side of each of three ranks, should its block of ties be misjudged.
_DOUBT = 0.003
# How the rest is shared between an early start, the most promising one, and a late one.
_SHARES = np.array([0.1, 0.85, 0.05]) * (1 - 6 * _DOUBT)
# In standard deviations: four times of five.
_USUALLY = 0.84
# A model may round differently in another batch, which must not carry tied rows over a threshold.
ROUNDING = 1e-6


def fewest_rows(rate: float, risk: float) -> int:
    """The shortest run of right answers that proves the ``rate``."""
    return ceil(log(risk) / log(rate))


class RankedRows:
    """Calibration rows from the highest score down, each ``right`` or not if it is decided.

    ``draws`` are uniform, one a row. They order ties, and their sum makes the tests exact. A score
    plus the ``offset`` is the model's own chance of being right.
    """

    def __init__(self, scores: Array, right: Array, draws: Array, offset: float = 0) -> None:
        order = np.lexsort((draws, -scores))
        self.scores, self.hits = scores[order], np.cumsum(right[order], dtype=np.int64)
        self._draw, self._offset = draws.sum() % 1, offset

    def proven(self, rate: float, risk: float) -> Array:
        """Thresholds above which the share of right rows is at least ``rate``, highest first.

        The chance that any of them is wrong is at most ``risk``, whatever the scores are worth.

        The best ``m`` rows are tested with a randomised binomial test, for m = 1, 2, … in a fixed
        sequence (Learn then Test; Angelopoulos et al. 2021). Each start adds its share of the risk
        to the level of the tests, and a test that fails loses all that was added.

        A start is a rank, or a fixed score held between two ranks. So the numbers of rows above
        the scores at which the true rate crosses ``rate`` tell between which of those it lies,
        and given these numbers the tests are still binomial. A start that read more of the scores
        would not be exact.

        Of tied rows, only the last is tested. That is still exact: the rows down to the first
        wrong threshold are those above a crossing, and others whose rate is lower. But a start
        among ties must be admitted, or it could follow wrong thresholds unnoticed.
        """
        n, below = len(self.scores), np.append(self.scores[1:], -np.inf)
        gaps = self.scores - below
        ends = np.flatnonzero(gaps > 0) + 1
        starts = np.array(self._starts(rate, risk))
        distinct = np.unique(starts[starts <= n])
        passed, level = np.zeros(n, bool), 0.0
        for start, sizes in zip(
            distinct, np.split(ends, ends.searchsorted(distinct))[1:], strict=True
        ):
            share = risk * _SHARES[starts == start].sum()
            if gaps[start - 1] > 0 or self._admits(start, ends, rate, share, risk * _DOUBT):
                level += share
            if not level:
                continue
            if len(failed := self._failures(sizes, rate, level)):
                sizes, level = sizes[: failed[0]], 0.0
            passed[sizes - 1] = True
        return np.asarray((below + np.minimum(gaps / 2, ROUNDING))[passed])

    def _admits(self, start: int, ends: Array, rate: float, share: float, doubt: float) -> bool:
        """Whether a start among ties passes a test of its own, or is as good as a fixed score.

        It is that if its block reaches so far to both sides that other rows would put the start
        in the same block. Either such a block is seen, or the start misses it, with a chance of
        at most twice the ``doubt``.
        """
        n, block = len(self.scores), ends.searchsorted(start)
        low, high = special.betaincinv(start, n - start + 1, [doubt, 1 - doubt])
        above, through = ends[block - 1] if block else 0, ends[block]
        if max(special.bdtr(above, n, low), special.bdtrc(through - 1, n, high)) <= doubt:
            return True
        return not len(self._failures(np.array([start]), rate, share))

    def _starts(self, rate: float, risk: float) -> list[int]:
        """The ranks at which tests begin.

        If the scores are probabilities, the test has most power where they are about halfway
        from the rate to 1. The limits serve models that are too sure, or too unsure.
        """
        n, fewest = len(self.scores), fewest_rows(rate, risk)
        early, latest = max(fewest, isqrt(n)), max(4 * fewest, n // 10)
        promising = max(
            early, min(int((self.scores + self._offset >= (1 + rate) / 2).sum()), latest)
        )
        return [early, promising, max(promising, n // 2)]

    def _failures(self, sizes: Array, rate: float, level: float) -> Array:
        """Positions among ``sizes`` whose test fails, the first one included."""
        hits = self.hits[sizes - 1]
        # Hoeffding's bound clears most of them, far sooner than the exact law.
        doubtful = np.flatnonzero(hits - rate * sizes < np.sqrt(-log(level) * sizes / 2))
        for piece in np.array_split(doubtful, len(doubtful) // 1000 + 1):
            more, as_many = (special.bdtrc(hits[piece] - k, sizes[piece], rate) for k in (0, 1))
            if (failed := more + self._draw * (as_many - more) > level).any():
                return np.asarray(piece[failed])
        return doubtful[:0]

    def highest_rate(self, below: float, risk: float) -> float | None:
        """The highest whole percentage under ``below`` that these rows prove."""
        rates = (percent / 100 for percent in range(ceil(round(100 * below, 6)) - 1, 0, -1))
        return next((rate for rate in rates if len(self.proven(rate, risk))), None)

    def rows_needed(self, rate: float, risk: float) -> int | None:
        """About how many rows like these would prove the ``rate``; None if the best miss it."""
        n, fewest = len(self.scores), fewest_rows(rate, risk)
        sizes = np.arange(1, n + 1)
        z = (self.hits - rate * sizes) / np.sqrt(sizes * rate * (1 - rate))
        z = z[min(fewest // 2, max(n // 20, 2)) :]  # A few right rows at the top are luck.
        if not len(z) or z.max() <= 0:
            return None
        growth = ((_USUALLY - special.ndtri(risk)) / z.max()) ** 2
        return max(fewest, ceil(n * max(growth, 1.5)))


def recall_threshold(of_positives: Array, rate: float, risk: float) -> float:
    """The highest score that at least ``rate`` of the positives reach, but for the ``risk``.

    It is a tolerance limit (Wilks 1941), and −∞ if there are too few positives.
    """
    n = len(of_positives)
    allowed = int((special.bdtr(np.arange(n), n, 1 - rate) <= risk).sum())
    return float(np.sort(of_positives)[allowed - 1]) if allowed else -np.inf


def expected_recall_threshold(of_true_labels: Array, rate: float) -> float:
    """The highest score that keeps ``rate`` of a new row's labels, in expectation.

    That is conformal risk control (Angelopoulos et al. 2022). Each row has the scores of its true
    labels, of which there is at least one, and NaN for the others.
    """
    true = ~np.isnan(of_true_labels)
    scores, sizes = of_true_labels[true], true.sum(axis=1)
    order = np.argsort(scores)
    lost = np.cumsum(np.repeat(1 / sizes, sizes)[order])
    allowed = (1 - rate) * (len(true) + 1) - 1 + 1e-9
    return (
        float(scores[order[np.searchsorted(lost, allowed, "right")]]) if allowed >= 0 else -np.inf
    )
