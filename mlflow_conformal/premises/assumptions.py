"""What is known about each premise of a guarantee."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import pandas as pd

Status: TypeAlias = Literal["assumed", "declared", "checked"]
UNSEEN = "unseen rows"
EXCHANGEABLE = "exchangeable rows"


class Assumption(NamedTuple):
    """A premise, how much is known of it, and the reason or remedy in a sentence."""

    premise: str
    status: Status
    detail: str
    violated: bool = False


NO_DRIFT = Assumption(
    "no drift", "assumed", "New rows are like the calibration rows. `check` tests that in use."
)
UNRECORDED = [
    Assumption(UNSEEN, "assumed", "The model was not trained on the calibration rows."),
    Assumption(EXCHANGEABLE, "assumed", "The calibration rows do not depend on each other."),
]


def weakest(*records: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """What is known of rows that come from several records: the least, for each premise."""

    def knowledge(one: tuple[Any, ...]) -> tuple[bool, int]:
        assumption = Assumption(*one)
        return not assumption.violated, get_args(Status).index(assumption.status)

    return [tuple(min(same, key=knowledge)) for same in zip(*records, strict=True)]


def as_table(assumptions: Iterable[Assumption]) -> pd.DataFrame:
    """One row for each premise."""
    return pd.DataFrame(list(assumptions))[["premise", "status", "violated", "detail"]]


def as_lines(table: pd.DataFrame) -> list[str]:
    """A heading, and a line for each premise."""
    return ["Assumptions:"] + [
        f"  - {row.premise} ({row.status}{', VIOLATED' * row.violated}): {row.detail}"
        for row in table.itertuples()
    ]
