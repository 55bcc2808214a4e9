"""Rows that are no data. Each is refused, or skipped with a warning."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from warnings import warn

import numpy as np
import pandas as pd

from mlflow_conformal.core.errors import ConformalError, count, listing
from mlflow_conformal.inputs.columns import ColumnType
from mlflow_conformal.inputs.spelling import GAP_WORDS

# Empty cells, and what database clients print: a rule under the header, and "(150 rows)".
DECORATION = re.compile(r"[\s\x1a]*(\+?--[-+]*|\(\d+ rows?( \w+)?\))?\s*")
_TOTAL = r"(Grand |GRAND )?(Totals?|TOTALS?|(?<= )total):?"
_SUM = r"(?i)|.*\b(totals?|totale|totaal|suma?|summe|gesamt\w*)\b.*"


def where(labels: pd.Index) -> str:
    """How many rows these are, and where the file has the first."""
    return f"{count(len(labels))}, first in {labels.name} {labels[0]}"


def data_rows(blocks: Iterable[pd.DataFrame], header: Sequence[str]) -> Iterator[pd.DataFrame]:
    """Blocks of text without their empty rows and repeated headers. Totals are refused."""
    skipped, last = [], None
    for cells in blocks:
        idle = _rows_with(cells, lambda column, _: column.str.fullmatch(DECORATION.pattern))
        if len(header) > 1 and not "".join(header).isdecimal():  # Else it may well be a row.
            idle = idle.union(_rows_with(cells, lambda column, place: column == header[place]))
        if len(idle):
            skipped.append(idle)
            cells = cells.drop(index=idle)
        last = cells if len(cells) else last
        yield cells
    if last is not None and _ends_in_totals(last):
        raise ConformalError(
            f"It ends in a row of totals, in {last.index.name} {last.index[-1]}. Remove that row, "
            "or move it up if it is data."
        )
    if skipped:
        labels = skipped[0].append(skipped[1:])
        warn(f"Skipped {where(labels)}: empty, a rule or a repeated header.", stacklevel=1)


def unlabelled(labels: pd.DataFrame, types: Mapping[str, ColumnType], skip: bool) -> pd.Series:
    """Which rows lack a label. It is an error unless they are to be skipped."""
    # R writes NA for a missing label, but it is also a region. Only a model's classes tell.
    unknown = [name for name in labels if name in types and types[name].kind == "label"]
    worded = labels[unknown].isin(GAP_WORDS - {"None"}).any(axis=1)
    missing, title = labels.isna().any(axis=1) | (worded & skip), f"The target {listing(labels)}"
    if missing.all():
        raise ConformalError(f"{title} is missing in every row.")
    if missing.any():
        fault = f"{title} is missing in {where(labels.index[missing])}."
        if not skip:
            raise ConformalError(f"{fault} Pass --skip-unlabelled to skip such rows.")
        warn(f"{fault} Those rows are skipped.", stacklevel=1)
    elif worded.any():
        fault = f"{title} has a class such as NA or NULL in {where(labels.index[worded])}."
        warn(f"{fault} If it means a missing label, pass --skip-unlabelled.", stacklevel=1)
    return missing


def _rows_with(cells: pd.DataFrame, test: Callable[[pd.Series, int], pd.Series]) -> pd.Index:
    """The rows whose cells all pass. The first column usually rules out every row."""
    for place in range(cells.shape[1]):
        cells = cells[test(cells.iloc[:, place], place)]
        if cells.empty:
            break
    return cells.index


def _ends_in_totals(cells: pd.DataFrame) -> bool:
    """Whether the last row says Total, or has a like word or none and adds a column up."""
    row, above = cells.iloc[-1].str.strip(), cells.iloc[:-1]
    place = int(np.argmax(row != ""))
    if re.fullmatch(_TOTAL, row.iloc[place]):
        return row.iloc[place] not in set(above.iloc[:, place].str.strip())
    if not re.fullmatch(_SUM, row.iloc[0]) or row.iloc[0] in set(above.iloc[:, 0].str.strip()):
        return False
    numbers = cells.apply(lambda c: pd.to_numeric(c.str.replace(",", "."), errors="coerce"))
    values = np.nan_to_num(numbers.to_numpy(float, na_value=np.nan))
    adds_up = np.isclose(values[-1], values[:-1].sum(axis=0), rtol=1e-3, atol=0)
    return bool((adds_up & ((values[:-1] > 0).sum(axis=0) > 2)).any())
