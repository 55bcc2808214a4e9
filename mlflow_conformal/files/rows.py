"""Gather rows of text into blocks. A row that is no data is refused, or skipped with a warning."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from sys import getsizeof
from warnings import warn

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.core.types import Array
from mlflow_conformal.files.layout import HEAD_ROWS, Row, name_columns
from mlflow_conformal.files.options import Options
from mlflow_conformal.inputs.spelling import GAP_WORDS

TEXT = pd.StringDtype("pyarrow")
_BLOCK_ROWS, _BLOCK_BYTES = 50_000, 40_000_000
# Empty cells, and what database clients print: a rule under the header, and "(150 rows)".
_is_idle = re.compile(r"[\s\x1a]*(\+?--[-+]*|\(\d+ rows?( \w+)?\))?\s*").fullmatch
_TOTAL = r"(Grand |GRAND )?(Totals?|TOTALS?|(?<= )total):?"
_SUM = r"(?i)|.*\b(totals?|totale|totaal|suma?|summe|gesamt\w*)\b.*"


def block_rows(row_bytes: int) -> int:
    """How many rows of this size to hold at a time."""
    return min(_BLOCK_ROWS, 1 + _BLOCK_BYTES // (1 + row_bytes))


def where(labels: pd.Index) -> str:
    """How many rows these are, and where the file has the first."""
    return f"{count(len(labels))}, first in {labels.name} {labels[0]}"


def text_blocks(
    header: list[str], rows: Iterator[Row], options: Options, unit: str
) -> Iterator[pd.DataFrame]:
    """The wanted columns in at least one block. ``unit`` is what the rows' numbers count."""
    names, width, head = name_columns(header, options), len(header), list(islice(rows, HEAD_ROWS))
    most = block_rows(max((sum(map(getsizeof, row)) for _, row in head), default=0))
    repeat = header if width > 1 and not "".join(header).isdecimal() else None
    cells, numbers, skipped = list[str](), list[int](), list[int]()

    def block() -> pd.DataFrame:
        columns = {name: pa.array(cells[k::width], pa.string()) for k, name in names.items()}
        return pd.DataFrame(columns, pd.Index(np.array(numbers, int), name=unit), dtype=TEXT)

    for number, row in chain(head, rows):
        # Most rows are plainly data, and need no closer look.
        if len(row) != width or not row[0][-1:].isalnum() or row == repeat:
            if all(map(_is_idle, row)) or row == repeat:
                skipped.append(number)
                continue
            if len(row) < width or "".join(row[width:]).strip():
                raise ConformalError(
                    f"Line {number} has {count(len(row), 'cell')} where the header has {width}: "
                    f"{listing(row)}. Correct or remove it, or pass the right --separator."
                )
            del row[width:]
        if len(numbers) == most:
            yield block()
            cells, numbers = [], []
        cells += row
        numbers.append(number)
    if cells and _ends_in_totals(np.array(cells, object).reshape(-1, width)):
        raise ConformalError(
            f"It ends in a row of totals, in {unit} {numbers[-1]}. Remove that row, or move it up "
            "if it is data."
        )
    if skipped:
        labels = pd.Index(skipped, name=unit)
        warn(f"Skipped {where(labels)}: empty, a rule or a repeated header.", stacklevel=1)
    yield block()


def _ends_in_totals(cells: Array) -> bool:
    """Whether the last row alone says Total, or has a like word or none and adds a column up."""
    last = [cell.strip() for cell in cells[-1]]
    place = next(k for k, cell in enumerate(last) if cell)
    if re.fullmatch(_TOTAL, last[place]):
        return cells[-1, place] not in cells[:-1, place]
    if not re.fullmatch(_SUM, last[0]) or cells[-1, 0] in cells[:-1, 0]:
        return False
    numbers = pd.to_numeric([cell.replace(",", ".") for cell in cells.flat], errors="coerce")
    *above, total = np.nan_to_num(numbers).reshape(cells.shape)
    adds_up = np.isclose(total, np.sum(above, axis=0), rtol=1e-3, atol=0)
    return bool((adds_up & (np.sum(np.greater(above, 0), axis=0) > 2)).any())


def unlabelled(table: pd.DataFrame, options: Options) -> pd.Series:
    """Which rows lack a label. It is an error unless they are to be skipped."""
    labels, skip = table[list(options.targets)], options.skip_unlabelled
    # R writes NA for a missing label, but it is also a region. Only a model's classes tell.
    unknown = [name for name, of in options.types.items() if of.kind == "label" and name in labels]
    worded = labels[unknown].isin(GAP_WORDS - {"None"}).any(axis=1)
    missing, title = labels.isna().any(axis=1) | (worded & skip), f"The target {listing(labels)}"
    if missing.any():
        fault = f"{title} is missing in {where(labels.index[missing])}."
        if missing.all():
            raise ConformalError(f"{title} is missing in every row.")
        if not skip:
            raise ConformalError(f"{fault} Pass --skip-unlabelled to skip such rows.")
        warn(f"{fault} Those rows are skipped.", stacklevel=1)
    elif worded.any():
        fault = f"{title} has a class such as NA or NULL in {where(labels.index[worded])}."
        warn(f"{fault} If it means a missing label, pass --skip-unlabelled.", stacklevel=1)
    return missing
