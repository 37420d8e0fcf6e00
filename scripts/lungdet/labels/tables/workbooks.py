"""The cells of an Excel workbook (.xlsx), as text."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from lungdet.errors import LungdetError
from lungdet.labels.text import opening

LARGEST_UNPACKED_MB = 60  # about 200,000 rows of LUNA16's form
MOST_ROWS, MOST_CELLS = 2**20, 10**7

Rows = list[tuple[int, list[str]]]  # each with its number, from 1


class UnsavedFormula(str):
    """The text of a formula that a script wrote, and that no spreadsheet program has worked out since."""


def read_sheets(path: Path) -> dict[str, Rows]:
    """The rows that are not empty, for each visible sheet. A formula gives its saved value."""
    import openpyxl

    with opening(path) as stream, warnings.catch_warnings(action="ignore"):
        try:
            archive = zipfile.ZipFile(stream)
            if sum(member.file_size for member in archive.infolist()) > LARGEST_UNPACKED_MB * 1e6:
                raise _too_large(path)
            is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            values = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            formulas = openpyxl.load_workbook(stream, read_only=True, data_only=False, keep_links=False)
            visible = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: _rows(path, sheet, formulas[sheet.title], is_stale) for sheet in visible}
        except (LungdetError, MemoryError):
            raise
        except Exception as error:  # openpyxl raises many types for a damaged file
            raise LungdetError(
                f"{path} is a damaged workbook ({type(error).__name__}). Save it again as .xlsx or CSV."
            ) from error


def _rows(path: Path, values: Any, formulas: Any, is_stale: bool) -> Rows:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs store a wrong extent, which would hide rows
    rows, cells = [], 0
    for number, (saved, typed) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        cells += len(saved)
        if number > MOST_ROWS or cells > MOST_CELLS:
            raise _too_large(path)
        if any(cell.value is not None for cell in typed):
            rows.append((number, [_cell(*pair, is_stale) for pair in zip(saved, typed, strict=True)]))
    return rows


def _cell(saved: Any, typed: Any, is_stale: bool) -> str:
    """`is_stale` says that the workbook asks to be worked out again. Its writer may have put 0 for every formula."""
    is_absent = (saved.value is None and saved.data_type != "str") or (is_stale and saved.value == 0)
    if typed.data_type == "f" and is_absent:
        return UnsavedFormula(typed.value)
    value = saved.value
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if value.is_integer():
        return str(int(value))
    # With a fourth decimal, 1.125 is not taken for a number with a thousands separator.
    return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value))


def _too_large(path: Path) -> LungdetError:
    return LungdetError(
        f"{path} is too large a workbook: the limits are {LARGEST_UNPACKED_MB} MB unpacked and {MOST_CELLS:,} cells, "
        "empty ones included. Copy the table to a new workbook, or save it as CSV."
    )
