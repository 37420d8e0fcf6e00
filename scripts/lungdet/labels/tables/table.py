"""The cells of a table, and the numbers in them, however a spreadsheet has formatted those."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from lungdet.errors import LungdetError

NO_VALUE = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")

_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\u200b": None, "\ufeff": None})
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
_THOUSANDS_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+\.\d+")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_ACCOUNTING_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True, eq=False)
class Table:
    """The columns that were asked for, under the names by which they were asked for."""

    path: Path
    cells: dict[str, list[str]]  # trimmed; an empty cell is ""
    lines: list[int]  # each row's line in the file, from 1
    other_headings: tuple[str, ...] = ()  # of the columns that were not asked for
    text_columns: Collection[str] = ()  # a comma in these says nothing about the decimal separator
    header: Sequence[str] = ()
    typed: dict[int, list[str]] = field(default_factory=dict)  # every cell of each row, by its line; if asked for

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self.cells

    def cell(self, column: str, row: int) -> str:
        """Empty if the table lacks the column."""
        return self.cells[column][row] if column in self.cells else ""

    def take(self, rows: Sequence[int]) -> Self:
        """A table of only these rows. They keep their line numbers."""
        if rows == list(range(len(self))):
            return self
        cells = {name: [column[row] for row in rows] for name, column in self.cells.items()}
        return replace(self, cells=cells, lines=[self.lines[row] for row in rows])

    def error(self, row: int, problem: str) -> LungdetError:
        """An error that names the file and the row's line."""
        return LungdetError(f"{self.path}, line {self.lines[row]}: {problem}")

    def text(self, column: str) -> list[str]:
        """A column's cells. Raises if one is empty."""
        cells = self.cells[column]
        if "" in cells:
            raise self.error(cells.index(""), f"{column} is empty. Fill it in, or delete the row.")
        return cells

    def numbers(self, column: str) -> np.ndarray:
        """A column as float64. Raises unless every cell is a finite number."""
        return self._numbers(column, range(len(self)), self.text(column))

    def _numbers(self, column: str, rows: Sequence[int], cells: list[str]) -> np.ndarray:
        if self._has_decimal_commas:  # a point among them must fail the quick conversion
            cells = [cell.replace(".", "?").replace(",", ".") for cell in cells]
        with suppress(ValueError):  # most columns convert at once
            values = np.array(cells, dtype=np.float64)
            if np.isfinite(values).all():
                return values
        return np.array([self.number(row, column) for row in rows], dtype=np.float64)

    def numbers_or_nan(self, column: str) -> np.ndarray:
        """As `numbers`, with NaN for a cell that is empty or says that there is no value."""
        rows = [row for row, cell in enumerate(self.cells[column]) if cell.lower() not in NO_VALUE]
        values = np.full(len(self), np.nan)
        values[rows] = self._numbers(column, rows, [self.cells[column][row] for row in rows])
        return values

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether some cell, such as 12,5, can be read in no other way."""
        columns = (cells for name, cells in self.cells.items() if name not in self.text_columns)
        columns = (cells for cells in columns if "," in "".join(cells))
        with_comma = (_bare(cell) for cells in columns for cell in cells if "," in cell)
        return any(_DECIMAL_COMMA.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell) for cell in with_comma)

    def number(self, row: int, column: str) -> float:
        """One cell. Raises unless it is a finite number that can be read in only one way."""
        cell = self.cells[column][row]
        digits = _bare(cell)
        if _MAYBE_THOUSANDS.fullmatch(digits) and ("," in digits) != self._has_decimal_commas:
            raise self.error(
                row,
                f"{column} is '{cell}', which is ambiguous: its separator could mark decimals or thousands. "
                "Save the file with decimal points and no thousands separators.",
            )
        if _DECIMAL_COMMA.fullmatch(digits):
            digits = digits.replace(".", "").replace(",", ".")
        elif _THOUSANDS_COMMAS.fullmatch(digits):
            digits = digits.replace(",", "")
        try:
            value = float(digits)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(row, f"{column} is '{cell}', which is not a finite number. Correct it, or delete the row.")
        return value / 100 if cell.endswith("%") else value


def is_number(cell: str) -> bool:
    """Whether a cell looks like a number, with either decimal separator."""
    return _NUMBER.fullmatch(_bare(cell)) is not None


def _bare(cell: str) -> str:
    """A number without its typography and unit."""
    text = unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY).lstrip("'")
    text = _THOUSANDS_SPACE.sub("", re.sub(r"(mm3?|%)$", "", text).strip())
    negative = _ACCOUNTING_NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text
