"""CSV files as spreadsheets save them.

    table = read_table(path, ["seriesuid", "probability"], optional=["label"])
    table.text("seriesuid")       # a list of strings, trimmed and never empty
    table.numbers("probability")  # a float64 array, all finite
    "label" in table, len(table), table.lines

Tolerated: commas, semicolons, tabs or bars between cells; decimal commas; UTF-8, UTF-16 or Windows-1252; any letter
case, spacing and punctuation in the header; other columns; empty rows; a title above the header; a repeated header.
Whatever is ambiguous raises a LungdetError that names the line.
"""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from lungdet.errors import LungdetError

DELIMITERS = ",;\t|"
TITLE_LINES = 50  # how far down the header may be

_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\u200b": None, "\ufeff": None})
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True, eq=False)
class Table:
    """The columns that were asked for, under the names by which they were asked for."""

    path: Path
    cells: dict[str, list[str]]  # trimmed; an empty cell is ""
    lines: list[int]  # each row's line in the file, from 1

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self.cells

    def take(self, rows: Sequence[int]) -> Self:
        cells = {name: [column[row] for row in rows] for name, column in self.cells.items()}
        return type(self)(self.path, cells, [self.lines[row] for row in rows])

    def error(self, row: int, problem: str) -> LungdetError:
        return LungdetError(f"{self.path}, line {self.lines[row]}: {problem}")

    def text(self, column: str) -> list[str]:
        cells = self.cells[column]
        if "" in cells:
            raise self.error(cells.index(""), f"{column} is empty. Fill it in, or delete the row.")
        return cells

    def numbers(self, column: str) -> np.ndarray:
        cells = self.text(column)
        with suppress(ValueError):  # most columns convert at once; one with points among decimal commas must not
            plain = [cell.replace(".", "?").replace(",", ".") for cell in cells] if self._has_decimal_commas else cells
            if np.isfinite(values := np.array(plain, dtype=np.float64)).all():
                return values
        return np.array([self._number(row, column) for row in range(len(cells))], dtype=np.float64)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether some cell, such as 12,5, can be read in no other way."""
        with_comma = (_bare(cell) for column in self.cells.values() for cell in column if "," in cell)
        return any(_DECIMAL_COMMA.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell) for cell in with_comma)

    def _number(self, row: int, column: str) -> float:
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
        try:
            value = float(digits)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(row, f"{column} is '{cell}', which is not a finite number. Correct it, or delete the row.")
        return value / 100 if cell.endswith("%") else value


def read_table(
    path: Path,
    required: Sequence[str],
    *,
    optional: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    """Read the named columns. `aliases` gives other headings for a column, which serve where its own is absent."""
    text = read_text(path)
    headings = {name: [_key(h) for h in (name, *(aliases or {}).get(name, ()))] for name in (*required, *optional)}
    delimiter, header_line, header = _find_header(path, text, headings)
    places = _place_columns(path, header, headings)
    if missing := [name for name in required if name not in places]:
        raise LungdetError(
            f"{path} has no column {', '.join(missing)}. It needs a header row with {', '.join(required)}."
        )
    width = max(place for place, heading in enumerate(header) if heading.strip()) + 1
    table = Table(path, {name: [] for name in places}, [])
    columns = [(table.cells[name].append, place) for name, place in places.items()]
    for line, row in _rows(path, text, delimiter, header_line):
        if row == header or not "".join(row).strip():
            continue
        if len(row) < width:
            row += [""] * (width - len(row))
        elif len(row) > width and "".join(row[width:]).strip():
            raise LungdetError(
                f"{path}, line {line}: {len(row)} cells under {width} headings. If commas mark both cells and "
                "decimals, save the file with decimal points or with semicolons between the cells."
            )
        if row[0].strip(" :").lower() in ("total", "totals", "sum", "grand total"):
            raise LungdetError(f"{path}, line {line}: '{row[0]}' looks like a row of sums, not like a scan. Delete it.")
        table.lines.append(line)
        for append, place in columns:
            append(row[place].strip())
    return table


def read_text(path: Path) -> str:
    """The text of a file in any encoding that editors and spreadsheets commonly write, with plain line ends."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise LungdetError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise LungdetError(f"{path} is a workbook or an archive, not text. Save it as CSV, or unpack it.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    elif b"\0" in content[:2]:
        text = content.decode("utf-16-le" if content[0] else "utf-16-be", errors="replace")
    else:
        try:
            text = content.decode()
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _bare(cell: str) -> str:
    """A number without its typography and unit."""
    return cell.translate(_TYPOGRAPHY).lstrip("'").removesuffix("mm").removesuffix("%").strip()


def _rows(path: Path, text: str, delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with the line on which it starts."""
    below = islice(io.StringIO(text), header_line, None)
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in reader:
            yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error as error:  # left lenient, an unclosed quote would swallow the rows below it
        raise LungdetError(f"{path}, line {line}: a quotation mark is out of place ({error}). Remove it.") from error


def _find_header(path: Path, text: str, headings: Mapping[str, list[str]]) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the first row that names the most columns."""
    known = {key for keys in headings.values() for key in keys}
    top = [line[:10_000] for line in islice(io.StringIO(text), TITLE_LINES)]
    candidates = [
        (delimiter, number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(top, 1)
        for delimiter in DELIMITERS
    ]
    if not text.strip():
        raise LungdetError(f"{path} is empty. It needs at least a header row.")
    return max(candidates, key=lambda candidate: len(known & {_key(cell) for cell in candidate[2]}))


def _place_columns(path: Path, header: list[str], headings: Mapping[str, list[str]]) -> dict[str, int]:
    keys = [_key(cell) for cell in header]
    places = {}
    for name, accepted in headings.items():
        if key := next((key for key in accepted if key in keys), None):
            if keys.count(key) > 1:
                raise LungdetError(f"{path} has {keys.count(key)} columns for {name}. Rename or delete all but one.")
            places[name] = keys.index(key)
    if not places:
        raise LungdetError(f"{path} has no header row. Add one that names its columns: {', '.join(headings)}.")
    return places
