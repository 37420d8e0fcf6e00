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


def read_sheets(path: Path) -> dict[str, Rows]:
    """The rows that are not empty, for each visible sheet. A formula gives its saved value."""
    import openpyxl

    with opening(path) as stream, warnings.catch_warnings(action="ignore"):
        try:
            if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > LARGEST_UNPACKED_MB * 1e6:
                raise _too_large(path)
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            return {sheet.title: _rows(path, sheet) for sheet in workbook.worksheets if sheet.sheet_state == "visible"}
        except (LungdetError, MemoryError):
            raise
        except Exception as error:  # openpyxl raises many types for a damaged file
            raise LungdetError(
                f"{path} is a damaged workbook ({type(error).__name__}). Save it again as .xlsx or CSV."
            ) from error


def _rows(path: Path, sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some programs store a wrong extent, which would hide rows
    rows, cells = [], 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells += len(values)
        if number > MOST_ROWS or cells > MOST_CELLS:
            raise _too_large(path)
        if values.count(None) < len(values):
            rows.append((number, [_text(value) for value in values]))
    return rows


def _text(value: Any) -> str:
    if isinstance(value, float):  # with a fourth decimal, 1.125 is not taken for a number with a thousands separator
        return str(int(value)) if value.is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value))
    return "" if value is None else str(value)


def _too_large(path: Path) -> LungdetError:
    return LungdetError(
        f"{path} is too large a workbook: the limits are {LARGEST_UNPACKED_MB} MB unpacked and {MOST_CELLS:,} cells, "
        "empty ones included. Copy the table to a new workbook, or save it as CSV."
    )
