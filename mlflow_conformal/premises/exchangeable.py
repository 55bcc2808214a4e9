"""What is known about whether rows are exchangeable: what was declared, or what tests find."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlflow_conformal.core.assumptions import EXCHANGEABLE, Assumption
from mlflow_conformal.core.types import Array
from mlflow_conformal.inputs.sources import LocalRows
from mlflow_conformal.premises.columns import FEWEST_ENTITIES, entity_columns, time_columns
from mlflow_conformal.premises.dependence import (
    FEWEST_ROWS,
    Errors,
    copies,
    sorted_by_label,
    sorted_by_score,
    stretches,
)
from mlflow_conformal.premises.sample import Sample


class Scored(NamedTuple):
    """Rows' errors (the signed one first), targets, Mondrian categories and fingerprints.

    Targets are floats, or the codes of labels. ``adapts`` is whether a stream would take the
    predictor.
    """

    errors: Sequence[Array]
    y: Array
    categories: Array
    prints: Array
    adapts: bool = True

    @property
    def against_drift(self) -> str:
        """What to do about rows that follow time."""
        remedy = (
            "adapt with a Stream, or recalibrate with adapt (--adapt)"
            if self.adapts
            else "recalibrate often on recent rows"
        )
        return (
            "If the rows follow time, later ones may fall far short of the promise: watch them "
            f"with check, and {remedy}."
        )


def exchangeability(sample: Sample, scored: Scored) -> Assumption:
    """The state of the premise for these rows."""
    if sample.time is not None:
        detail = f"The rows are ordered in time. {scored.against_drift}"
        return Assumption(EXCHANGEABLE, "declared", detail, True)
    if sample.entity is not None:
        detail = "Entities are exchangeable, not rows. The promise is for a row of a new entity."
        return Assumption(EXCHANGEABLE, "declared", detail)
    if sample.independent:
        return Assumption(EXCHANGEABLE, "declared", "The rows were declared independent.")
    if len(scored.y) < FEWEST_ROWS:
        return Assumption(EXCHANGEABLE, "assumed", "There are too few rows to test for dependence.")
    by_label = sorted_by_label(scored.y)
    by_score = sorted_by_score(scored.errors[0], scored.y)
    for finding, remedy in _findings(sample, scored, by_label, by_score):
        if finding is not None:
            detail = f"{finding[0].upper()}{finding[1:]}. {remedy}"
            return Assumption(EXCHANGEABLE, "checked", detail, True)
    if by_label or by_score:
        key = "label" if by_label else "score"
        detail = f"The rows are sorted by their {key}, which could hide an order in time."
        return Assumption(EXCHANGEABLE, "assumed", detail)
    detail = (
        "The errors show no sequence, times or entities. A column of under "
        f"{FEWEST_ENTITIES} values counts as a category that new rows share."
    )
    return Assumption(EXCHANGEABLE, "checked", detail)


def _findings(
    sample: Sample, scored: Scored, by_label: bool, by_score: bool
) -> Iterator[tuple[str | None, str]]:
    """The result of each test with its remedy, those that name a column first."""
    rows, classes = stretches(len(scored.y)), scored.y.dtype.kind != "f"

    def errors_at(rows: Array) -> Errors:
        strata = scored.categories[rows].astype(np.intp)
        if by_label and classes:
            strata = strata * (scored.y.max() + 1) + scored.y[rows]
        return Errors([values[rows] for values in scored.errors], strata)

    errors = errors_at(rows)
    otherwise = "If new rows are a random draw from the same pool, pass independent=True."
    in_time = f"{scored.against_drift} {otherwise}"
    yield copies(scored.prints[rows], scored.y[rows]), f"Remove the copies. {otherwise}"
    if isinstance(sample.rows, LocalRows) and isinstance(frame := sample.rows.data, pd.DataFrame):
        times = time_columns(frame.iloc[rows])
        for name, (own, codes) in entity_columns(frame.drop(columns=list(times)), rows).items():
            remedy = f"To cover new ones, pass entity={name!r}, with none that the model has seen."
            tested = errors if own is rows else errors_at(own)
            yield tested.within_entities(name, frame[name], codes), f"{remedy} {otherwise}"
        if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex):
            times |= time_columns(frame.index[rows].to_frame(name="index"))
        for name, instants in times.items():
            finding = errors.in_sequence(instants)
            yield finding and f"in order of {name!r}, {finding}", in_time
    # Errors follow a sorted score or target whatever the rows are.
    if not by_score and (classes or not by_label):
        grouped = "If they come in groups, such as patients, pass entity (--entity)."
        yield errors.in_sequence(), f"{scored.against_drift} {grouped} {otherwise}"
