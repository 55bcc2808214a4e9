"""Whether test rows are evidence: new to the predictor, and independent of each other."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from mlflow_conformal.core.assumptions import Assumption
from mlflow_conformal.core.errors import SeenRowsError
from mlflow_conformal.core.threads import spaced
from mlflow_conformal.core.types import Array
from mlflow_conformal.evaluation.observation import Evaluation
from mlflow_conformal.inputs.fingerprints import BY_CHANCE, with_column
from mlflow_conformal.inputs.sources import LocalRows
from mlflow_conformal.inputs.used_rows import UsedRows
from mlflow_conformal.premises.columns import time_columns
from mlflow_conformal.premises.dependence import stretches
from mlflow_conformal.premises.exchangeable import Scored, exchangeability
from mlflow_conformal.premises.related import found_in
from mlflow_conformal.premises.sample import Origins, date_range

_COMMON_TARGETS, _MOST_SCORES = 5, 2_000
# A share of the gap between two calibration scores, and a share of the rows.
_NEAR, _MARGIN = 0.02, 0.15
_REMEDY = "Evidence must come from rows that the model has never seen."


def refuse_seen_rows(evaluation: Evaluation, whose: str = "", by_scores: bool = True) -> None:
    """Raise if the rows were used to calibrate or train the predictor."""
    calibration, prints = evaluation.predictor.calibration_, evaluation.fingerprints
    records = {"calibration": calibration.rows, "choosing it": calibration.selection_rows}
    try:
        for use, record in records.items():
            if record.count_among(prints)[0] and not _has_new_targets(evaluation, record):
                record.refuse_reuse(prints, "test", use, _REMEDY)
        if (
            by_scores
            and _repeats_scores(evaluation)
            and not _has_new_targets(evaluation, calibration.rows)
        ):
            raise SeenRowsError(
                "Many test rows have the very scores of calibration rows, so they were also used "
                f"for calibration, perhaps before a file rounded them. {_REMEDY}"
            )
        calibration.refuse_trained(evaluation.sample, prints, "test", _REMEDY)
    except SeenRowsError as error:
        raise SeenRowsError(f"For {whose}: {error}" if whose else str(error)) from None


def _has_new_targets(evaluation: Evaluation, record: UsedRows) -> bool:
    """Whether recorded rows are here with other targets, as the same customers are a month on."""
    y, targets = evaluation.y, evaluation.targets
    sizes = pd.Series(targets).value_counts().head(_COMMON_TARGETS)
    others = [
        with_column(evaluation.features, np.broadcast_to(y[same.argmax()], y.shape))[~same]
        for same in (targets == target for target in sizes.index[sizes > 0.02 * len(y)])
    ]
    return any(record.count_among(prints)[0] for prints in others)


def _repeats_scores(evaluation: Evaluation) -> bool:
    """Whether scores lie next to calibration scores far more often than those do to each other."""
    old, p_values = evaluation.predictor.calibration_.main_scores(), evaluation.outcomes.p_values
    if old is None or len(old) < 20 or p_values is None or p_values.scores is None:
        return False
    old, new = np.sort(old), p_values.scores[spaced(len(evaluation), _MOST_SCORES)]
    above = np.clip(np.searchsorted(old, new), 1, len(old) - 1)

    def near(low: Array, score: Array, high: Array) -> Array:
        return np.asarray(np.minimum(abs(score - low), abs(high - score)) <= _NEAR * (high - low))

    own = near(old[:-2], old[1:-1], old[2:])
    chance = own.mean() + 4 * np.sqrt(own.var() / len(own)) + _MARGIN
    hits = int(near(old[above - 1], new, old[above])[~pd.Index(new).duplicated()].sum())
    return bool(chance < 1 and special.bdtrc(hits - 1, len(new), chance) < BY_CHANCE)


def warn_of_seen_rows(evaluation: Evaluation) -> None:
    """Like ``refuse_seen_rows``, for figures that decide nothing."""
    try:
        refuse_seen_rows(evaluation, by_scores=False)
    except SeenRowsError as error:
        warnings.warn(str(error), stacklevel=3)


def errors_of(evaluation: Evaluation) -> list[Array]:
    """Series in which dependence between the rows would show."""
    outcomes = evaluation.outcomes
    if outcomes.p_values is not None:
        return list(outcomes.p_values.errors)
    return [evaluation.claim.loss.astype(float) if outcomes.errors is None else outcomes.errors]


def independence_of(evaluation: Evaluation) -> Assumption:
    """What is known about whether the test rows are independent."""
    assert evaluation.claim.basis is not None
    strata = evaluation.claim.basis.sample + 1
    scored = Scored(errors_of(evaluation), evaluation.targets, strata, evaluation.fingerprints)
    found = exchangeability(evaluation.sample, scored)
    detail = found.detail.partition(". ")[0] + ". The figures are less certain than they seem."
    return replace(
        found, premise="independent test rows", detail=detail if found.violated else found.detail
    )


def found_origins(evaluation: Evaluation) -> Origins:
    """The declared times and entities; or else those of columns along which errors are alike."""
    sample, origins = evaluation.sample, evaluation.origins
    data = sample.rows.data if isinstance(sample.rows, LocalRows) else None
    if sample.time is not None and data is not None:
        return replace(origins, dates=date_range(sample.values("time", data)))
    if not isinstance(data, pd.DataFrame):
        return origins
    if isinstance(data.index, pd.DatetimeIndex):
        data = data.assign(**{"(index)": data.index})
    rows = stretches(len(data))
    times = time_columns(data.iloc[rows], varying=False)
    dates = next(filter(None, (date_range(data[name].to_numpy()[rows]) for name in times)), None)
    found = origins if sample.declared else found_in(data, errors_of(evaluation))
    return replace(found, dates=dates)
