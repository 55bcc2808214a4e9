"""Evidence, batch after batch, that a predictor has stopped covering. It stores nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.types import Array
from mlflow_conformal.evaluation.observation import Evaluation
from mlflow_conformal.evaluation.validity import SIGNIFICANCE
from mlflow_conformal.inputs.fingerprints import reused, seed_for
from mlflow_conformal.online.growing import tally_in_turn
from mlflow_conformal.online.martingales import Mixture, SleeperStayer

ALARM_LEVEL = float(-np.log10(SIGNIFICANCE))
# Some capital wakes at every time scale, so that a late change is caught as fast as an early one.
_WAKING_RATES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-7)
_ODDS_OF_A_MISS = (1.6, 3.0, 8.0)


class Checked(NamedTuple):
    """The rows of one batch, in the order in which they were bet on."""

    score: Array
    code: Array
    p: Array
    covered: Array
    fingerprint: Array


def _joined(batches: Sequence[Checked], field: str) -> Array:
    return np.concatenate([getattr(batch, field) for batch in batches])


def advance(evaluation: Evaluation, earlier: Sequence[Checked]) -> Checked:
    """Give the main claim's rows that no earlier batch held their semi-online p-values."""
    evaluation = evaluation.take(evaluation.claim.rows)
    prints, time = evaluation.fingerprints, evaluation.origins.time
    repeated = (
        reused(_joined(earlier, "fingerprint"), prints) if earlier else np.zeros(len(prints), bool)
    )
    # A file sorted by label or by error would look like drift, so a batch is shuffled.
    rng = generator(seed_for(prints, len(earlier), "monitor"))
    rows = rng.permutation(np.flatnonzero(~repeated))
    new = evaluation.take(rows if time is None else rows[np.argsort(time[rows], kind="stable")])
    calibration, claim, p_values = new.predictor.calibration_, new.claim, new.outcomes.p_values
    right, codes, old = ~claim.loss, np.zeros(len(new), int), calibration.exchangeable_scores()
    if p_values is None:
        return Checked(codes, codes, right, right, new.fingerprints)
    if old is not None and p_values.scores is not None and claim.basis is not None:
        scores, codes, two_sided = p_values.scores, claim.basis.sample, p_values.two_sided
    else:
        # These calibration scores are not exchangeable with new ones, so p-values stand in.
        scores, size, two_sided = -p_values.plain, round(calibration.effective_size), False
        old = -(np.arange(size) + 1.5) / (size + 1), np.zeros(size, int)
    # Unseen categories, coded −1, count as one more category.
    tally = tally_in_turn(
        np.concatenate([old[0], *(batch.score for batch in earlier), scores]),
        np.concatenate([old[1], *(batch.code for batch in earlier), codes]).astype(int) + 1,
        len(new),
    )
    p = tally.p_value(rng.random(len(new)), two_sided)
    return Checked(scores, codes, p, right, new.fingerprints)


def timeline(batches: Sequence[Checked], error: float) -> pd.DataFrame:
    """Each batch's ``rows`` and ``coverage``, then the ``evidence`` (log₁₀) and ``alarm`` after it.

    The evidence is the lesser of two capitals under bets that misses have become more frequent.
    That on the semi-online p-values bounds false alarms. That on the served model's own misses
    keeps quiet about changes which leave coverage intact.
    """
    bets = [(error, odds * error / (1 - error + odds * error)) for odds in _ODDS_OF_A_MISS]
    martingale = Mixture([SleeperStayer(rate, bets) for rate in _WAKING_RATES])
    capitals = [martingale.log_capital(_joined(batches, field)) for field in ("p", "covered")]
    evidence = np.minimum(*capitals) / np.log(10)
    rows = np.array([len(batch.p) for batch in batches])
    return pd.DataFrame(
        {
            "rows": rows,
            "coverage": [batch.covered.mean() for batch in batches],
            "evidence": evidence[rows.cumsum() - 1],
            "alarm": np.maximum.accumulate(evidence)[rows.cumsum() - 1] >= ALARM_LEVEL,
        }
    )
