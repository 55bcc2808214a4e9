"""Whether test rows are evidence: new to the predictor, and independent of each other."""

import warnings
from dataclasses import replace

import numpy as np

from mlflow_conformal.core.assumptions import Assumption
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.errors import SeenRowsError, count
from mlflow_conformal.core.types import Array
from mlflow_conformal.evaluation.observation import Evaluation
from mlflow_conformal.premises.dependence import Errors, spaced_out
from mlflow_conformal.premises.exchangeable import Scored, exchangeability

_REMEDY = "Evidence must come from rows that the model has never seen."


def refuse_seen_rows(evaluation: Evaluation, whose: str = "") -> None:
    """Raise if the rows were used to calibrate or train the predictor."""
    calibration, prints = evaluation.predictor.calibration_, evaluation.fingerprints
    try:
        calibration.rows.refuse_reuse(prints, "test", "calibration", _REMEDY)
        calibration.refuse_trained(evaluation.sample, prints, "test", _REMEDY)
    except SeenRowsError as error:
        raise SeenRowsError(f"For {whose}: {error}" if whose else str(error)) from None


def warn_of_seen_rows(evaluation: Evaluation) -> None:
    """Like ``refuse_seen_rows``, for figures that decide nothing."""
    try:
        refuse_seen_rows(evaluation)
    except SeenRowsError as error:
        warnings.warn(str(error), stacklevel=3)


def _errors(evaluation: Evaluation) -> list[Array]:
    p_values = evaluation.outcomes.p_values
    return [evaluation.claim.loss.astype(float)] if p_values is None else list(p_values.errors)


def independence_of(evaluation: Evaluation) -> Assumption:
    """What is known about whether the test rows are independent."""
    basis = evaluation.claim.basis
    strata = np.zeros(len(evaluation), int) if basis is None else basis.sample + 1
    scored = Scored(_errors(evaluation), evaluation.y, strata, evaluation.fingerprints)
    found = exchangeability(evaluation.sample, scored)
    detail = found.detail.partition(". ")[0] + ". The figures are less certain than they seem."
    return replace(
        found, premise="independent test rows", detail=detail if found.violated else found.detail
    )


def one_row_an_entity(evaluation: Evaluation) -> Evaluation:
    """A random row of each entity, if there are any: entities are independent, rows are not."""
    if evaluation.origins.entity is None:
        return evaluation
    order = generator(0, "entities").permutation(len(evaluation))
    codes = Categories.of(evaluation.origins.entity).codes[order]
    return evaluation.take(np.sort(order[np.unique(codes, return_index=True)[1]]))


def independent_rows(evaluation: Evaluation) -> tuple[Evaluation, list[str]]:
    """Rows of different entities and distant times, and a sentence if that leaves some out."""
    kept = one_row_an_entity(evaluation)
    if kept.origins.time is not None:
        kept = kept.take(spaced_out(Errors(_errors(kept)), kept.origins.time))
    if len(kept) == len(evaluation):
        return kept, []
    return kept, [f"Of the {count(len(evaluation))}, {len(kept):,} count as independent."]
