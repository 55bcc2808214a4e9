"""A few rows that stand for a table."""

from mlflow_conformal.core.threads import spaced
from mlflow_conformal.inputs.table import Table

# Enough rows to tell what a model's output is.
SAMPLE_ROWS = 256


def evenly_spaced(table: Table, most: int) -> Table:
    """A copy of at most ``most`` rows, from all parts of the table."""
    return table.take(spaced(len(table), most))
