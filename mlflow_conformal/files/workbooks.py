"""Read a sheet of a workbook as text, and refuse the cells that only seem to be empty."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineWorkbook, CellError

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.files.layout import find_table, name_columns
from mlflow_conformal.files.options import Options
from mlflow_conformal.files.rows import text_blocks

_FORMULA = r'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:%s)?</c>'


def worksheet(path: Path, options: Options) -> Iterator[pd.DataFrame]:
    """The named sheet, or else the only one with cells."""
    with CalamineWorkbook.from_path(path) as book:
        every = [book.get_sheet_by_name(name, load_merged_cells=True) for name in book.sheet_names]
    sheets = {sheet.name: sheet for sheet in every if sheet.height}
    if not sheets:
        raise ConformalError("The workbook is empty: none of its sheets has a cell.")
    if options.sheet not in sheets and (options.sheet or len(sheets) > 1):
        raise ConformalError(f"Its sheets are {listing(sheets, 12)}. Name one with --sheet.")
    sheet = sheets[options.sheet or next(iter(sheets))]
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    header, rest = find_table(enumerate((list(map(_as_text, row)) for row in values), 1), options)
    body, unused = list(rest), [name for name, of in options.types.items() if of.kind == "verbatim"]
    used = {_letters(k) for k, name in name_columns(header, options).items() if name not in unused}
    for column, row, fault in _faults(path, sheet, values):
        if row > len(values) - len(body) and column in used:
            raise ConformalError(f"Cell {column}{row} {fault}.")
    return text_blocks(header, iter(body), options, "row")


def _faults(path: Path, sheet: Any, values: list[list[Any]]) -> Iterator[tuple[str, int, str]]:
    for row, cells in enumerate(values, 1):
        for place, cell in enumerate(cells):
            if isinstance(cell, CellError):
                yield _letters(place), row, f"holds the error {cell.value}. Correct or empty it"
    suffix = path.suffix.lower()
    for (_, left), (bottom, right) in sheet.merged_cell_ranges if suffix != ".ods" else ():
        for place in range(left, right + 1):
            yield _letters(place), bottom + 1, "is merged with others. Unmerge and fill them"
    for column, number in _uncomputed(path, sheet.name) if suffix in (".xlsx", ".xlsm") else ():
        yield column, int(number), "has a formula that was never computed. Save the file in Excel"


def _uncomputed(path: Path, sheet: str) -> list[tuple[str, str]]:
    """The formulas without a result, which calamine gives as empty cells."""
    with zipfile.ZipFile(path) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        [entry] = [e for e in book.iterfind(".//{*}sheet") if e.get("name") == sheet]
        [part] = [e.attrib["Target"] for e in links if e.get("Id") in entry.attrib.values()]
        xml = archive.read("xl/" + part.removeprefix("/xl/")).decode()
    # XlsxWriter stores 0 for a result, and asks for the real ones when the file is opened.
    stale = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    return re.findall(_FORMULA % ("<v ?/>|<v></v>" + "|<v>0</v>" * stale), xml)


def _letters(place: int) -> str:
    return (_letters(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)


def _as_text(cell: object) -> str:
    """A cell as text. Four decimals or more leave no doubt about the decimal mark."""
    if not isinstance(cell, float):
        return cell.value if isinstance(cell, CellError) else str(cell)
    text = str(int(cell) if cell.is_integer() else cell)
    return text + "0" if text[-4:-3] == "." and "e" not in text else text
