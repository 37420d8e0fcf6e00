"""Tables as spreadsheets save them: CSV or .xlsx.

    table = read_table(path, ["seriesuid", "probability"], optional=["label"])
    table.text("seriesuid")       # a list of strings, trimmed and never empty
    table.numbers("probability")  # a float64 array, all finite
    "label" in table, len(table), table.lines

Tolerated: commas, semicolons, tabs or bars between cells; decimal commas; UTF-8, UTF-16 or Windows-1252; any letter
case, spacing and punctuation in the header; other columns; empty rows; a title above the header; a repeated header.
Whatever is ambiguous raises a LungdetError that names the line.
"""

import csv
import io
import logging
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import Self

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.tables.workbooks import UnsavedFormula, read_sheets
from lungdet.labels.text import TEXT, WORKBOOK, kind_of, opening, read_text, require_short_lines, require_small

logger = logging.getLogger(__name__)

Rows = Iterable[tuple[int, list[str]]]  # each with its line

DELIMITERS = ",;\t|"
TITLE_LINES = 50  # how far down the header may be
NO_VALUE = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
SUM_NAMES = ("total", "totals", "sum", "grand total")

_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\u200b": None, "\ufeff": None})
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
_THOUSANDS_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+\.\d+")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_ACCOUNTING_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
_UNITS = {"", "mm", "mm3"}  # as `plain` spells the cells of a row of units
# Text that a spreadsheet would run as a formula, and trailing whitespace that a CSV reader would trim. Both patterns
# skip apostrophes, so that the escaping can always be reversed.
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")
_FORMULA = re.compile(r"'*[\s=+@-]")
_BLANK_END = re.compile(r"\s'*\Z")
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

    def take(self, rows: Sequence[int]) -> Self:
        cells = {name: [column[row] for row in rows] for name, column in self.cells.items()}
        return replace(self, cells=cells, lines=[self.lines[row] for row in rows])

    def whole_row(self, row: int) -> dict[str, str]:
        """Every cell by its heading. A column without a heading of its own is called by its number."""
        cells: dict[str, str] = {}
        for number, (heading, cell) in enumerate(
            zip_longest(self.header, self.typed[self.lines[row]], fillvalue=""), 1
        ):
            name, text = from_text(heading.strip()), from_text(cell.strip())
            if name or text:
                cells[name if name and name not in cells else f"{name} column {number}".strip()] = text
        return cells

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

    def numbers_or_nan(self, column: str) -> np.ndarray:
        """As `numbers`, with NaN for a cell that is empty or says that there is no value."""
        values = np.full(len(self), np.nan)
        for row, cell in enumerate(self.cells[column]):
            if cell.lower() not in NO_VALUE:
                values[row] = self._number(row, column)
        return values

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether some cell, such as 12,5, can be read in no other way."""
        columns = (cells for name, cells in self.cells.items() if name not in self.text_columns)
        with_comma = (_bare(cell) for cells in columns for cell in cells if "," in cell)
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
        elif _THOUSANDS_COMMAS.fullmatch(digits):
            digits = digits.replace(",", "")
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
    text_columns: Collection[str] = (),
    needs: str = "",
    whole_rows: bool = False,
) -> Table:
    """Read the named columns.

    `aliases` gives other headings for a column, which serve where its own is absent. `text_columns` never hold decimal
    numbers. `needs` tells the user which columns to give, where `required` does not say it all. `whole_rows` keeps the
    other columns too.
    """
    headings = {name: [plain(h) for h in (name, *(aliases or {}).get(name, ()))] for name in (*required, *optional)}
    known = {key for keys in headings.values() for key in keys}
    needs = needs or f"the columns {', '.join(required)}"
    kind = kind_of(path)
    if kind not in (TEXT, WORKBOOK):
        require_small(path)
        raise LungdetError(f"{path} is {kind}. Give a table, saved as CSV or .xlsx, with {needs}.")
    with opening(path):
        header, rows = _workbook_rows(path, known) if kind == WORKBOOK else _csv_rows(path, known)
        places = _place_columns(path, header, headings, needs)
        if missing := [name for name in required if name not in places]:
            raise LungdetError(f"{path} has no column {', '.join(missing)}. It needs a header row with {needs}.")
        others = tuple(heading.strip() for place, heading in enumerate(header) if place not in places.values())
        table = Table(path, {name: [] for name in places}, [], others, text_columns, header)
        rows = _noting(rows, table.typed) if whole_rows else rows
        rows = _with_values(rows, places, path) if kind == WORKBOOK else rows
        _fill(table, header, places, rows, cells_may_slip=kind == TEXT)
    return table


def plain(name: str) -> str:
    """A heading or a name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def as_text(cell: str) -> str:
    """Escape a CSV cell: an apostrophe goes before a possible formula, and after trailing whitespace."""
    cell = f"{cell}'" if _BLANK_END.search(cell) else cell
    return f"'{cell}" if _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    """The inverse of `as_text`."""
    cell = cell.removeprefix("'") if _FORMULA.match(cell) else cell
    return cell.removesuffix("'") if _BLANK_END.search(cell) else cell


def _noting(rows: Rows, typed: dict[int, list[str]]) -> Rows:
    for line, row in rows:
        typed[line] = row
        yield line, row


def _with_values(rows: Rows, places: dict[str, int], path: Path) -> Rows:
    """A formula without its value looks like an empty cell, and a row of those like a scan without nodules."""
    for line, row in rows:
        for name, place in places.items():
            if place < len(row) and isinstance(row[place], UnsavedFormula):
                raise LungdetError(
                    f"{path}, line {line}: {name} is a formula whose value was never saved. Open the workbook in a "
                    "spreadsheet program and save it, or write the value itself."
                )
        yield line, row


def _fill(table: Table, header: list[str], places: dict[str, int], rows: Rows, cells_may_slip: bool) -> None:
    width = max(place for place, heading in enumerate(header) if heading.strip()) + 1
    columns = [(table.cells[name].append, place) for name, place in places.items()]
    named_as_sums = []
    for line, row in rows:
        if row == header or "".join(row).strip() in ("", "```") or (not table.lines and _is_units(row)):
            continue
        if len(row) < width:
            row += [""] * (width - len(row))
        elif cells_may_slip and len(row) > width and "".join(row[width:]).strip():
            raise LungdetError(
                f"{table.path}, line {line}: {len(row)} cells under {width} headings. If commas mark both cells and "
                "decimals, save the file with decimal points or with semicolons between the cells."
            )
        if row[0].strip(" :").lower() in SUM_NAMES:
            named_as_sums.append((len(table), row[0]))
        table.lines.append(line)
        for append, place in columns:
            append(row[place].strip().rstrip("\0"))
    if named_as_sums and _holds_sums(table, named_as_sums[-1][0]):
        index, name = named_as_sums[-1]
        if index < 2:
            raise table.error(index, f"'{name}' may be a scan or a row of sums. Delete the sums, or rename the scan.")
        logger.warning(
            "%s, line %d holds the sums of the rows above it, and was skipped.", table.path, table.lines[index]
        )
        del table.lines[index]
        for cells in table.cells.values():
            del cells[index]


def _is_units(row: Sequence[str]) -> bool:
    return set(map(plain, row)) <= _UNITS


def _holds_sums(table: Table, row: int) -> bool:
    """Whether most numbers in a row are the sums of those above them. A scan may be named Total too."""
    agrees = []
    for column in table.cells.keys() - table.text_columns:
        with suppress(LungdetError):
            values = table.numbers_or_nan(column)
            if np.isfinite(values[row]) and values[row] != 0:
                agrees.append(math.isclose(np.nansum(values[:row]), values[row], rel_tol=1e-3, abs_tol=0.051))
    return sum(agrees) > len(agrees) / 2


def _bare(cell: str) -> str:
    """A number without its typography and unit."""
    text = unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY).lstrip("'")
    text = _THOUSANDS_SPACE.sub("", re.sub(r"(mm3?|%)$", "", text).strip())
    negative = _ACCOUNTING_NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


def _rank(row: Sequence[str], known: set[str]) -> tuple[int, int]:
    """How much a row looks like the header: by the columns that it names, then by its width."""
    named = len(known & {plain(cell) for cell in row})
    return named, 0 if named else len(row)


def _workbook_rows(path: Path, known: set[str]) -> tuple[list[str], Rows]:
    """The header and the rows of the one sheet that holds the table."""
    found = {}
    for title, rows in read_sheets(path).items():
        if rows:
            top = max(range(len(rows[:TITLE_LINES])), key=lambda index: _rank(rows[index][1], known))
            found[title] = rows[top][1], rows[top + 1 :]
    if not found:
        raise LungdetError(f"{path} is empty. It needs at least a header row.")
    ranks = {title: _rank(header, known) for title, (header, _) in found.items()}
    best = max(ranks, key=lambda title: (ranks[title], bool(found[title][1])))
    # Another sheet with a scan's name and a position may hold more nodules, or rejected ones.
    needed = max(1, min(4, ranks[best][0]))  # known columns
    tables = [title for title, (_, rows) in found.items() if rows and ranks[title][0] >= needed]
    tables += [title for title, (top, _) in found.items() if title != best and _continues(top, found[best][0])]
    if len(tables) > 1:
        raise LungdetError(
            f"{path} has such a table on several sheets: {', '.join(tables)}. "
            "Put all rows on one sheet, or hide the sheets that are not meant."
        )
    return found[best]


def _continues(row: Sequence[str], header: Sequence[str]) -> bool:
    """Whether the first row of a sheet looks like one more under the header of another."""
    return len(row) <= len(header) and sum(bool(_NUMBER.fullmatch(_bare(cell))) for cell in row) >= 3


def _csv_rows(path: Path, known: set[str]) -> tuple[list[str], Rows]:
    """The header, which is the first row that names the most columns, and the rows below it."""
    require_small(path)
    require_short_lines(path)
    text = read_text(path)
    if not text.strip():
        raise LungdetError(f"{path} is empty. It needs at least a header row.")
    top = [line[:10_000] for line in islice(io.StringIO(text), TITLE_LINES)]
    candidates = [
        (delimiter, number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(top, 1)
        for delimiter in DELIMITERS
    ]
    delimiter, header_line, header = max(candidates, key=lambda candidate: _rank(candidate[2], known))
    return header, _rows_below(path, text, delimiter, header_line)


def _rows_below(path: Path, text: str, delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    below = islice(io.StringIO(text), header_line, None)
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in reader:
            yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error as error:  # left lenient, an unclosed quote would swallow the rows below it
        raise LungdetError(
            f"{path}, line {line}: a quotation mark is out of place, or a cell is too long ({error}). Correct it."
        ) from error


def _place_columns(path: Path, header: list[str], headings: Mapping[str, list[str]], needs: str) -> dict[str, int]:
    keys = [plain(cell) for cell in header]
    places = {}
    for name, accepted in headings.items():
        if key := next((key for key in accepted if key in keys), None):
            if keys.count(key) > 1:
                raise LungdetError(f"{path} has {keys.count(key)} columns for {name}. Rename or delete all but one.")
            places[name] = keys.index(key)
    if places:
        return places
    if len(header) < 2:
        raise LungdetError(f"{path} is text, but no table. Give a table, saved as CSV or .xlsx, with {needs}.")
    if any(_NUMBER.fullmatch(_bare(cell)) for cell in header):
        raise LungdetError(f"{path} has no header row. Add one that names {needs}.")
    shown = ", ".join(repr(cell[:40]) for cell in header[:8])
    raise LungdetError(f"{path} is a table whose headings are not known: {shown}. It needs {needs}.")
