"""Finding the header and the rows of a table in a CSV or .xlsx file.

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
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.tables.table import Table, is_number
from lungdet.labels.tables.workbooks import UnsavedFormula, read_sheets
from lungdet.labels.text import TEXT, WORKBOOK, kind_of, opening, read_text, require_short_lines, require_small

logger = logging.getLogger(__name__)

Rows = Iterable[tuple[int, list[str]]]  # each with its line

DELIMITERS = ",;\t|"
TITLE_LINES = 50  # how far down the header may be
SUM_NAMES = ("total", "totals", "sum", "grand total")

_REMEMBERED = 1024  # cells: a long table repeats its names and words
_UNITS = {"", "mm", "mm3"}  # as `plain` spells the cells of a row of units
# Text that a spreadsheet would run as a formula, and trailing whitespace that a CSV reader would trim. Both patterns
# skip apostrophes, so that the escaping can always be reversed.
_FORMULA = re.compile(r"'*[\s=+@-]")
_BLANK_END = re.compile(r"\s'*\Z")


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
    aliases = aliases or {}
    headings = {name: [plain(h) for h in (name, *aliases.get(name, ()))] for name in (*required, *optional)}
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
        _fill(table, places, rows, is_workbook=kind == WORKBOOK, whole_rows=whole_rows)
    return table


@lru_cache(_REMEMBERED)
def plain(name: str) -> str:
    """A heading or a name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


@lru_cache(_REMEMBERED)
def as_text(cell: str) -> str:
    """Escape a CSV cell: an apostrophe goes before a possible formula, and after trailing whitespace."""
    if _BLANK_END.search(cell):
        cell += "'"
    return f"'{cell}" if _FORMULA.match(cell) else cell


@lru_cache(_REMEMBERED)
def from_text(cell: str) -> str:
    """The inverse of `as_text`."""
    if _FORMULA.match(cell):
        cell = cell.removeprefix("'")
    return cell.removesuffix("'") if _BLANK_END.search(cell) else cell


def _fill(table: Table, places: dict[str, int], rows: Rows, *, is_workbook: bool, whole_rows: bool) -> None:
    width = max(place for place, heading in enumerate(table.header) if heading.strip()) + 1
    columns = [(table.cells[name].append, place) for name, place in places.items()]
    last_total = None
    for line, row in rows:
        if is_workbook:
            _require_saved_values(table.path, line, row, places)
        if row == table.header or "".join(row).strip() in ("", "```"):
            continue
        if not table.lines and set(map(plain, row)) <= _UNITS:
            continue
        if len(row) < width:
            row += [""] * (width - len(row))
        elif not is_workbook and len(row) > width and "".join(row[width:]).strip():
            raise LungdetError(
                f"{table.path}, line {line}: {len(row)} cells under {width} headings. If commas mark both cells and "
                "decimals, save the file with decimal points or with semicolons between the cells."
            )
        if row[0].strip(" :").lower() in SUM_NAMES:
            last_total = len(table), row[0]
        if whole_rows:
            table.typed[line] = row
        table.lines.append(line)
        for append, place in columns:
            append(row[place].strip().rstrip("\0"))
    if last_total and _holds_sums(table, last_total[0]):
        index, name = last_total
        if index < 2:
            raise table.error(index, f"'{name}' may be a scan or a row of sums. Delete the sums, or rename the scan.")
        line = table.lines.pop(index)
        logger.warning("%s, line %d holds the sums of the rows above it, and was skipped.", table.path, line)
        for cells in table.cells.values():
            del cells[index]


def _require_saved_values(path: Path, line: int, row: list[str], places: dict[str, int]) -> None:
    """A formula without its value looks like an empty cell, and a row of those like a scan without nodules."""
    for name, place in places.items():
        if place < len(row) and isinstance(row[place], UnsavedFormula):
            raise LungdetError(
                f"{path}, line {line}: {name} is a formula whose value was never saved. Open the workbook in a "
                "spreadsheet program and save it, or write the value itself."
            )


def _holds_sums(table: Table, row: int) -> bool:
    """Whether most numbers in a row are the sums of those above them. A scan may be named Total too."""
    agrees = []
    for column in table.cells.keys() - table.text_columns:
        with suppress(LungdetError):
            values = table.numbers_or_nan(column)
            if np.isfinite(values[row]) and values[row] != 0:
                agrees.append(math.isclose(np.nansum(values[:row]), values[row], rel_tol=1e-3, abs_tol=0.051))
    return sum(agrees) > len(agrees) / 2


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
    return len(row) <= len(header) and sum(map(is_number, row)) >= 3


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


def _rows_below(path: Path, text: str, delimiter: str, header_line: int) -> Rows:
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
    if any(map(is_number, header)):
        raise LungdetError(f"{path} has no header row. Add one that names {needs}.")
    shown = ", ".join(repr(cell[:40]) for cell in header[:8])
    raise LungdetError(f"{path} is a table whose headings are not known: {shown}. It needs {needs}.")
