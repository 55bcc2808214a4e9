"""Read a sheet of a workbook as text, and refuse the cells that only seem to be empty."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineWorkbook, CellError

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.files.header import Options, find_header, name_columns
from mlflow_conformal.files.text import text_blocks

_FORMULA = r'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:%s)?</c>'


def worksheet(path: Path, options: Options) -> Iterator[pd.DataFrame]:
    """The named sheet, or else the only one with cells."""
    with CalamineWorkbook.from_path(path) as book:
        names, merges = book.sheet_names, path.suffix.lower() not in (".ods", ".xlsb")
        every = [book.get_sheet_by_name(name, load_merged_cells=merges) for name in names]
    sheets = {sheet.name: sheet for sheet in every if sheet.height} or {names[0]: every[0]}
    if options.sheet not in sheets and (options.sheet or len(sheets) > 1):
        raise ConformalError(f"Its sheets are {listing(sheets, 12)}. Name one with --sheet.")
    sheet = sheets[options.sheet or next(iter(sheets))]
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    header, rest = find_header(enumerate(([*map(_as_text, row)] for row in values), 1), options)
    body = list(rest)
    unused = [name for name, of in options.types.items() if of.kind == "verbatim"]
    used = {_letters(k) for k, name in name_columns(header, options).items() if name not in unused}
    faults = _faults(values, sheet.merged_cell_ranges if merges else [])
    for column, row, fault in [*faults, *_uncomputed(path, names.index(sheet.name))]:
        if row > len(values) - len(body) and column in used:
            raise ConformalError(f"Cell {column}{row} {fault}.")
    return text_blocks(header, iter(body), options, "row")


def _faults(values: list[list[Any]], merged: Any) -> Iterator[tuple[str, int, str]]:
    for row, cells in enumerate(values, 1):
        for place, cell in enumerate(cells):
            if isinstance(cell, CellError):
                yield _letters(place), row, f"holds the error {cell.value}. Correct or empty it"
    for (_, left), (bottom, right) in merged:
        for place in range(left, right + 1):
            yield _letters(place), bottom + 1, "is merged with others. Unmerge and fill them"


def _uncomputed(path: Path, position: int) -> Iterator[tuple[str, int, str]]:
    """Formulas without a result. Only libraries write them, which number the sheets in order."""
    part = f"xl/worksheets/sheet{position + 1}.xml"
    if zipfile.is_zipfile(path) and (sheet := zipfile.Path(path, part)).exists():
        # XlsxWriter stores 0 for a result, and asks for the real ones when the file is opened.
        stale = b'fullCalcOnLoad="1"' in zipfile.Path(path, "xl/workbook.xml").read_bytes()
        empty = "<v ?/>|<v></v>|<v>0</v>" if stale else "<v ?/>|<v></v>"
        for column, row in re.findall(_FORMULA % empty, sheet.read_text("utf-8")):
            yield column, int(row), "has a formula that was never computed. Save the file in Excel"


def _letters(place: int) -> str:
    return (_letters(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)


def _as_text(cell: object) -> str:
    """A cell as text. Four decimals or more leave no doubt about the decimal mark."""
    if not isinstance(cell, float):
        return cell.value if isinstance(cell, CellError) else str(cell)
    text = str(int(cell) if cell.is_integer() else cell)
    return text + "0" if text[-4:-3] == "." and "e" not in text else text
