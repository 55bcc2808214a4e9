"""Sizes past which input is refused. Each is far above real use."""

from mlflow_conformal.core.errors import ConformalError

LIST_LENGTH = 1_000
REPLY_CELLS = 20_000_000
CATEGORIES = 10_000
MEMBERS = 5_000

# Work on a test × calibration matrix is cut into pieces of this many cells.
PIECE_CELLS = 1_000_000


def refuse_above(size: int, limit: int, what: str, remedy: str) -> None:
    """Raise if ``size`` is past ``limit``."""
    if size > limit:
        raise ConformalError(f"Too many {what}: {size:,}, and the limit is {limit:,}. {remedy}")
