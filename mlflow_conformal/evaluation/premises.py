"""Whether test rows are evidence: new to the predictor, and independent of each other."""

import warnings

import numpy as np

from mlflow_conformal.core.arrays import Array
from mlflow_conformal.core.categories import Categories
from mlflow_conformal.core.checks import generator
from mlflow_conformal.core.errors import SeenRowsError, count
from mlflow_conformal.evaluation.outcomes import Outcomes
from mlflow_conformal.premises.assumptions import Assumption
from mlflow_conformal.premises.dependence import Errors, spaced_out
from mlflow_conformal.premises.exchangeable import Scored, exchangeability


def refuse_seen_rows(outcomes: Outcomes, whose: str = "") -> None:
    """Raise if the rows were used to calibrate or train the predictor."""
    predictor, prints = outcomes.predictor, outcomes.columns["fingerprint"]
    ledger, remedy = predictor.ledger, "Evidence must come from rows that the model has never seen."
    ledger.calibrated.refuse_reuse(prints, "test", f"{whose}calibration", remedy)
    predictor.refuse_training_rows(outcomes.sample, prints, ledger.spent, "test", remedy, whose)


def warn_of_seen_rows(outcomes: Outcomes) -> None:
    """Like ``refuse_seen_rows``, for figures that decide nothing."""
    try:
        refuse_seen_rows(outcomes)
    except SeenRowsError as error:
        warnings.warn(str(error), stacklevel=3)


def _errors(outcomes: Outcomes) -> list[Array]:
    uniform = outcomes.columns["uniform"]
    return outcomes.predictor.errors_of({"signed": uniform - 0.5, "plain": -uniform})


def independence_of(outcomes: Outcomes) -> Assumption:
    """What is known about whether the test rows are independent."""
    columns = outcomes.columns
    scored = Scored(_errors(outcomes), columns["y"], columns["code"] + 1, columns["fingerprint"])
    found = exchangeability(outcomes.sample, scored)
    detail = found.detail.partition(". ")[0] + ". The figures are less certain than they seem."
    return found._replace(
        premise="independent test rows", detail=detail if found.violated else found.detail
    )


def one_row_an_entity(outcomes: Outcomes) -> Outcomes:
    """A random row of each entity, if there are any: entities are independent, rows are not."""
    if "entity" not in outcomes.columns:
        return outcomes
    order = generator(0, "entities").permutation(len(outcomes))
    codes = Categories.of(outcomes.columns["entity"]).codes[order]
    return outcomes.take(np.sort(order[np.unique(codes, return_index=True)[1]]))


def independent_rows(outcomes: Outcomes) -> tuple[Outcomes, list[str]]:
    """Rows of different entities and distant times, and a sentence if that leaves some out."""
    kept = one_row_an_entity(outcomes)
    if "time" in kept.columns:
        kept = kept.take(spaced_out(Errors(_errors(kept)), kept.columns["time"]))
    if len(kept) == len(outcomes):
        return kept, []
    return kept, [f"Of the {count(len(outcomes))}, {len(kept):,} count as independent."]
