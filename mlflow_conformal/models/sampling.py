"""A few rows that stand for a table."""

import numpy as np

from mlflow_conformal.inputs.table import Table

# Enough rows to tell what a model's output is.
SAMPLE_ROWS = 256


def evenly_spaced(table: Table, most: int) -> Table:
    """A copy of at most ``most`` rows, from all parts of the table."""
    return table.take(np.arange(0, len(table), max(-(-len(table) // most), 1)))
