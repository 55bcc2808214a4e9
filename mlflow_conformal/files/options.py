"""What a command wants of a file, and what the user said about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlflow_conformal.inputs.columns import ColumnType


@dataclass(frozen=True)
class Options:
    """How to read a table. The last eight fields are the flags of the same names."""

    required: Sequence[str] = ()  # Columns that must exist, in any letter case and spacing.
    types: Mapping[str, ColumnType] = field(default_factory=dict)  # Also of kind label or verbatim.
    also: Sequence[str] = ()  # Further names to spell as given, if they are there.
    copied: Sequence[str] = ()  # Columns to give a second time, as the file has them.
    targets: Sequence[str] = ()  # Columns that no row may leave empty.
    only_required: bool = False  # Leave the other columns out, so that their faults do not matter.
    infer_dates: bool = False  # Whether unknown columns that look like dates become dates.
    encoding: str | None = None
    separator: str | None = None
    quotes: bool = True
    header: bool | None = None
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    skip_unlabelled: bool = False
