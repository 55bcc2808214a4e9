"""Read a sheet of a workbook as text, and find the cells that only seem to be empty."""

import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineWorkbook, CellError

from mlflow_conformal.core.errors import ConformalError, listing
from mlflow_conformal.files.layout import TEXT

_FORMULA = r'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:%s)?</c>'


class Sheet:
    """The named sheet, or else the only one with cells. Rows and columns are labelled as shown."""

    def __init__(self, path: Path, name: str | None) -> None:
        with CalamineWorkbook.from_path(path) as book:
            sheets = {
                n: book.get_sheet_by_name(n, load_merged_cells=True) for n in book.sheet_names
            }
        names = [name for name, sheet in sheets.items() if sheet.height]
        if name not in names and (name is not None or len(names) != 1):
            raise ConformalError(
                f"Its sheets with cells are {listing(names, 12) or 'none'}. Name one with --sheet."
            )
        self._path, self._sheet = path, sheets[name or names[0]]
        self._rows: Any = self._sheet.to_python(skip_empty_area=False, preserve_errors=True)
        self.cells = pd.DataFrame(
            [list(map(_as_text, row)) for row in self._rows],
            pd.RangeIndex(1, len(self._rows) + 1, name="row"),
            list(map(_letters, range(len(self._rows[0])))),
            TEXT,
        )

    def refuse_faults(self, first_row: int, columns: Collection[str]) -> None:
        """Raise if a cell in these columns, from that row on, has no value of its own."""
        for row, column, fault in self._faults():
            if row >= first_row and column in columns:
                raise ConformalError(f"Cell {column}{row} {fault}.")

    def _faults(self) -> Iterator[tuple[int, str, str]]:
        for row, cells in enumerate(self._rows, 1):
            for place, cell in enumerate(cells):
                if isinstance(cell, CellError):
                    yield row, _letters(place), f"holds the error {cell.value}. Correct or empty it"
        suffix = self._path.suffix.lower()
        for (_, left), (bottom, right) in (
            self._sheet.merged_cell_ranges if suffix != ".ods" else ()
        ):
            for place in range(left, right + 1):
                yield bottom + 1, _letters(place), "is merged with others. Unmerge and fill them"
        for column, number in self._uncomputed() if suffix in (".xlsx", ".xlsm") else ():
            remedy = "Open the workbook in a spreadsheet program, and save it"
            yield int(number), column, f"has a formula that was never computed. {remedy}"

    def _uncomputed(self) -> list[tuple[str, str]]:
        """The formulas without a result, which calamine gives as empty cells."""
        with zipfile.ZipFile(self._path) as archive:
            book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
            links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
            [entry] = [e for e in book.iterfind(".//{*}sheet") if e.get("name") == self._sheet.name]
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
