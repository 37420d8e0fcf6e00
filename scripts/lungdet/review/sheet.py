"""A findings.csv as rows of text, however a spreadsheet has saved it, and back."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lungdet.labels import review
from lungdet.labels.names import ScanNames
from lungdet.labels.tables.reading import as_text, from_text, plain, read_table
from lungdet.labels.tables.table import Table, is_number
from lungdet.records import Measurement, Result, Source

Row = dict[str, str]

PLACE = ("coordX", "coordY", "coordZ")
COMMENT, CONTENT = "comment", "scan_content"
OUR_COLUMNS = (*Result(Source("", Path())).rows()[0], COMMENT, CONTENT)
_NUMBERS = (
    *PLACE,
    "score",
    "box_mm",
    "slice_mm",
    *(name for name, one in Measurement.columns().items() if one.decimals),
)
_WORDS = {"nodule": "accept", "rejected": "reject", "excluded": "unsure", None: ""}
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")


@dataclass
class Sheet:
    """`columns` has the user's own too. A row's `scan_id` is its scan's, unless it names none."""

    columns: list[str]
    rows: list[Row]

    def to_csv(self) -> bytes:
        """With a new column for any cell that has none. No text can run as a formula."""
        filled = (name for row in self.rows for name in row.keys() - self.columns if row[name])
        columns = self.columns + sorted(set(filled), key=lambda name: (name not in OUR_COLUMNS, name))
        stream = io.StringIO()
        writer = csv.writer(stream)
        writer.writerow(map(as_text, columns))
        writer.writerows([_escaped(row.get(name, "")) for name in columns] for row in self.rows)
        return stream.getvalue().encode(errors="backslashreplace")


def read_sheet(path: Path, names: ScanNames) -> Sheet:
    """Raises for what `check` would refuse too: an unknown verdict, or a position that is no number."""
    required = ["scan_id", *PLACE, "verdict"]
    text_columns = [name for name in OUR_COLUMNS if name not in _NUMBERS]
    needs = f"the columns of findings.csv, at least {', '.join(required)}"
    table = read_table(path, required, optional=OUR_COLUMNS, text_columns=text_columns, needs=needs, whole_rows=True)
    ours = {plain(name): name for name in OUR_COLUMNS}
    header = [from_text(heading.strip()) for heading in table.header]
    renamed = {heading: ours.get(plain(heading), heading) for heading in header if heading}
    places = np.column_stack([table.numbers_or_nan(name) for name in PLACE])
    rows = []
    for index, place in enumerate(places.tolist()):
        row = {renamed.get(heading, heading): text for heading, text in review.whole_row(table, index).items()}
        for name in _NUMBERS:
            if (cell := row.get(name)) and not _PLAIN_NUMBER.fullmatch(cell) and is_number(cell):
                row[name] = str(table.number(index, name))
        row |= _position(table, index, place)
        row["verdict"] = _WORDS[review.verdict(table, index)]  # type: ignore[index]
        row["scan_id"] = _scan_id(row, names)
        rows.append(row)
    return Sheet(list(dict.fromkeys([*renamed.values(), *(name for row in rows for name in row)])), rows)


def position(row: Row) -> list[float] | None:
    """In LPS mm. None for the one row of a scan without findings."""
    return [float(row[name]) for name in PLACE] if row.get(PLACE[0]) else None


def is_added(row: Row) -> bool:
    """Whether a reader added it. A finding has a score or, if that is hidden, a number and a box."""
    return position(row) is not None and not row.get("score") and not (row.get("finding") and row.get("box_mm"))


def unused_number(rows: Iterable[Row]) -> str:
    """For a further finding among one scan's rows."""
    numbers = [int(row["finding"]) for row in rows if row.get("finding", "").isdecimal()]
    return str(max(numbers, default=0) + 1)


def row_ids(rows: Iterable[Row]) -> list[str]:
    """A name for each of one scan's rows, which holds when other rows come, go or are sorted."""
    seen: Counter[str] = Counter()
    ids = []
    for row in rows:
        name = ",".join(f"{value:.1f}" for value in position(row) or ()) or "scan"
        seen[name] += 1
        ids.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return ids


def _position(table: Table, index: int, place: Sequence[float]) -> Row:
    missing = [value != value for value in place]
    if any(missing) and not all(missing):
        raise table.error(index, "the position is incomplete. Give all of coordX, coordY and coordZ.")
    return {name: "" if all(missing) else str(value) for name, value in zip(PLACE, place, strict=True)}


def _scan_id(row: Row, names: ScanNames) -> str:
    """A spreadsheet may have made 7 of 007. The row_key then tells which scan is meant."""
    name, key = row["scan_id"], row.get("row_key", "").partition("-")[0]
    keyed = names.find(key) if key else []
    if len(keyed) == 1 and (keyed[0].scan_id == name or keyed[0] in names.find_retyped(name)):
        return keyed[0].scan_id
    found = names.find(name) or names.find_retyped(name) or names.find_row(name)
    return found[0].scan_id if len(found) == 1 else name


def _escaped(text: str) -> str:
    return text if _PLAIN_NUMBER.fullmatch(text) else as_text(text)
