"""Evidence, batch after batch, that a predictor has stopped covering. It stores nothing."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.fingerprints import generator_for, reused
from mlflow_conformal.evaluation.outcomes import Outcomes
from mlflow_conformal.evaluation.validity import SIGNIFICANCE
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


def advance(outcomes: Outcomes, earlier: Sequence[Checked]) -> Checked:
    """Give the rows that no earlier batch held their semi-online p-values."""
    predictor, columns = outcomes.predictor, outcomes.columns
    ledger, prints = predictor.ledger, columns["fingerprint"]
    fresh = (
        ~reused(_joined(earlier, "fingerprint"), prints) if earlier else np.ones(len(prints), bool)
    )
    # A file sorted by label or by error would look like drift, so a batch is shuffled.
    rng = generator_for(prints, len(earlier), "monitor")
    rows = rng.permutation(np.flatnonzero(fresh))
    if "time" in columns:
        rows = rows[np.argsort(columns["time"][rows], kind="stable")]
    exchangeable = "score" in columns and "weight" not in ledger.rows
    if exchangeable:
        scores, codes = columns["score"][rows], columns["code"][rows]
        old_scores, old_codes = ledger.scores[predictor.main_score], ledger.rows["code"]
    else:
        # These calibration scores are not exchangeable with new ones, so p-values stand in.
        size = round(predictor.effective_sample_size)
        scores, codes = -columns["p"][rows], np.zeros(len(rows), int)
        old_scores, old_codes = -(np.arange(size) + 1.5) / (size + 1), np.zeros(size, int)
    # Unseen categories, coded −1, count as one more category.
    tally = tally_in_turn(
        np.concatenate([old_scores, *(batch.score for batch in earlier), scores]),
        np.concatenate([old_codes, *(batch.code for batch in earlier), codes]).astype(int) + 1,
        len(rows),
    )
    p = tally.p_value(rng.random(len(rows)), exchangeable and predictor.two_sided)
    return Checked(scores, codes, p, outcomes.at("covered", outcomes.levels[0])[rows], prints[rows])


def timeline(batches: Sequence[Checked], level: Fraction) -> pd.DataFrame:
    """Each batch's ``rows`` and ``coverage``, then the ``evidence`` (log₁₀) and ``alarm`` after it.

    The evidence is the lesser of two capitals under bets that misses have become more frequent.
    That on the semi-online p-values bounds false alarms. That on the served model's own misses
    keeps quiet about changes which leave coverage intact.
    """
    error = float(1 - level)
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
