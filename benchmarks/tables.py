"""Real tables that are named on the command line, and their splits."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.problems import Rows

MOST_ROWS = 6000


def tables(specs: list[str]) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """The name, rows and target of each ``TABLE.csv:TARGET[:DROPPED,COLUMNS]``."""
    for spec in specs:
        path, target, *dropped = spec.split(":")
        table = pd.read_csv(path).drop(columns=dropped[0].split(",") if dropped else [])
        yield Path(path).name.partition(".")[0], table.dropna(subset=target), target


def split(table: pd.DataFrame, target: str, seed: int) -> tuple[Rows, Rows, Rows]:
    """A half for training and a quarter each for calibration and test, with text as codes."""
    table = table.sample(frac=1, random_state=seed).head(MOST_ROWS)
    coded = table.apply(
        lambda c: c if c.dtype.kind in "fiub" else c.astype("category").cat.codes
    ).astype(float)
    y = coded.pop(target).to_numpy()
    X, cuts = coded.fillna(coded.median()).to_numpy(), [len(y) // 2, 3 * len(y) // 4]
    train, calibration, test = zip(np.split(X, cuts), np.split(y, cuts), strict=True)
    return train, calibration, test
