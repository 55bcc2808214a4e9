"""What is known about each premise of a guarantee."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias, get_args

import pandas as pd

from mlflow_conformal.core.parts import Part

Status: TypeAlias = Literal["assumed", "declared", "checked"]
UNSEEN, EXCHANGEABLE = "unseen rows", "exchangeable rows"


@dataclass(eq=False)
class Assumption(Part, kind="assumption"):
    """A premise, how much is known of it, and the reason or remedy in a sentence."""

    premise: str
    status: Status
    detail: str
    violated: bool = False


NO_DRIFT = Assumption(
    "no drift", "assumed", "New rows are like the calibration rows. The monitor tests that."
)
ADAPTING = Assumption(
    "labels keep coming", "assumed", "The rows may drift, as long as the model goes on adapting."
)
UNRECORDED = (
    Assumption(UNSEEN, "assumed", "The model was not trained on the calibration rows."),
    Assumption(EXCHANGEABLE, "assumed", "The calibration rows do not depend on each other."),
)


def weakest(*records: Sequence[Assumption]) -> tuple[Assumption, ...]:
    """What is known of rows that come from several records: the least, for each premise."""
    return tuple(
        min(same, key=lambda one: (not one.violated, get_args(Status).index(one.status)))
        for same in zip(*records, strict=True)
    )


def as_table(assumptions: Iterable[Assumption]) -> pd.DataFrame:
    """One row for each premise."""
    return pd.DataFrame(map(asdict, assumptions))[["premise", "status", "violated", "detail"]]


def as_lines(table: pd.DataFrame) -> list[str]:
    """A heading, and a line for each premise."""
    return ["Assumptions:"] + [
        f"  - {row.premise} ({row.status}{', VIOLATED' if row.violated else ''}): {row.detail}"
        for row in table.itertuples()
    ]
