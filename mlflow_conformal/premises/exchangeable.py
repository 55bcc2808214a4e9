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
    stretches,
)
from mlflow_conformal.premises.sample import Sample

_ADAPT = (
    "If the rows follow time, later ones may be covered far less: watch them with check, and "
    "adapt with a Stream, or recalibrate with adapt (--adapt)."
)


class Scored(NamedTuple):
    """Rows' errors (the signed one first), targets, Mondrian categories and fingerprints.

    Targets are floats, or the codes of labels.
    """

    errors: Sequence[Array]
    y: Array
    categories: Array
    prints: Array


def exchangeability(sample: Sample, scored: Scored) -> Assumption:
    """The state of the premise for these rows."""
    if sample.time is not None:
        return Assumption(EXCHANGEABLE, "declared", f"The rows are ordered in time. {_ADAPT}", True)
    if sample.entity is not None:
        detail = "Entities are exchangeable, not rows. The promise is for a row of a new entity."
        return Assumption(EXCHANGEABLE, "declared", detail)
    if sample.independent:
        return Assumption(EXCHANGEABLE, "declared", "The rows were declared independent.")
    if len(scored.y) < FEWEST_ROWS:
        return Assumption(EXCHANGEABLE, "assumed", "There are too few rows to test for dependence.")
    for finding, remedy in _findings(sample, scored):
        if finding is not None:
            detail = f"{finding[0].upper()}{finding[1:]}. {remedy}"
            return Assumption(EXCHANGEABLE, "checked", detail, True)
    if sorted_by_label(scored.y):
        detail = "The rows are sorted by their label, which could hide an order in time."
        return Assumption(EXCHANGEABLE, "assumed", detail)
    detail = (
        "The errors show no sequence, times or entities. A column of under "
        f"{FEWEST_ENTITIES} values counts as a category that new rows share."
    )
    return Assumption(EXCHANGEABLE, "checked", detail)


def _findings(sample: Sample, scored: Scored) -> Iterator[tuple[str | None, str]]:
    """The result of each test with its remedy, those that name a column first."""
    rows, classes = stretches(len(scored.y)), scored.y.dtype.kind != "f"
    by_label = sorted_by_label(scored.y)

    def errors_at(rows: Array) -> Errors:
        strata = scored.categories[rows].astype(np.intp)
        if by_label and classes:
            strata = strata * (scored.y.max() + 1) + scored.y[rows]
        return Errors([values[rows] for values in scored.errors], strata)

    errors = errors_at(rows)
    otherwise = "If new rows are a random draw from the same pool, pass independent=True."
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
            yield finding and f"in order of {name!r}, {finding}", f"{_ADAPT} {otherwise}"
    if classes or not by_label:  # Errors follow a sorted target whatever the rows are.
        grouped = "If they come in groups, such as patients, pass entity (--entity)."
        yield errors.in_sequence(), f"{_ADAPT} {grouped} {otherwise}"
