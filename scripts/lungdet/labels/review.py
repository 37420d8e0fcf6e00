"""Verdicts in a table. In a table of detections, such as findings.csv, a scan has labels only once it is reviewed."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import get_args

from lungdet.errors import LungdetError, suggest
from lungdet.labels.common import Role
from lungdet.labels.tables.reading import from_text, plain
from lungdet.labels.tables.table import Table
from lungdet.records import Cells, Status

VERDICTS: dict[str, Role] = {
    **dict.fromkeys(["accept", "accepted", "confirmed", "approved", "keep", "tp"], "nodule"),
    **dict.fromkeys(["reject", "rejected", "deleted", "fp", "falsepositive"], "rejected"),
    **dict.fromkeys(["unsure", "uncertain", "maybe", "exclude", "excluded", "ignore"], "excluded"),
}
YES, NO = ("1", "true", "yes", "y"), ("0", "false", "no", "n")
_ANSWERS: dict[str, Role] = {**VERDICTS, **dict.fromkeys(YES, "nodule"), **dict.fromkeys(NO, "rejected")}
_OF_A_NODULE = ("finding", "probability", "side", "slice", "type", "diameter_mm", "long_axis_mm", "volume_mm3")


def verdict(table: Table, row: int) -> Role | None:
    """None if the cell is empty. Raises for a verdict that is not known."""
    if not (cell := table.cell("verdict", row)):
        return None
    word = plain(cell.removesuffix(".0"))
    if word not in _ANSWERS or "?" in cell or cell.startswith("-"):
        nearest = suggest(word, ("accept", "reject", "unsure"))
        raise table.error(row, f"the verdict is '{cell}'. Write accept, reject or unsure.{nearest}")
    return _ANSWERS[word]


def is_review(table: Table) -> bool:
    """Whether the table lists detections for someone to judge. Raises for a findings.csv that has lost its verdicts."""
    statuses = {cell.lower() for cell in table.cells.get("status", ())} - {""}
    # A user's own table may say "ok" too, so that alone is not enough.
    is_ours = statuses <= set(get_args(Status)) and (statuses != {"ok"} or "probability" in table or "box_mm" in table)
    if "verdict" not in table and "finding" in table and statuses and is_ours:
        raise LungdetError(
            f"{table.path} lists findings, but has no column verdict, so it holds detections, not labels. "
            "Add that column, with accept, reject or unsure in each row."
        )
    return "verdict" in table and ("probability" in table or "finding" in table)


def why_unreviewed(table: Table, rows: Sequence[int], placed: Sequence[int]) -> str:
    """Why the `rows` of one scan say nothing about it; empty if they do. `placed` are those that have a position."""
    for row in rows:
        if (status := table.cell("status", row).lower()) in ("degenerate", "failed"):
            return f"status {status}"
    verdicts = {verdict(table, row) for row in rows}
    is_added = any(not _is_detection(table, row) for row in placed)
    if is_added or any(_describes_nodule(table, row) for row in rows if row not in placed):
        return ""
    if verdicts == {None}:
        return "no verdict"
    if not placed and verdicts == {"excluded"}:
        return "no findings, and the verdict unsure"
    return ""


def require_whole_review(table: Table, rows: Sequence[int], placed: Sequence[int]) -> None:
    """Raise unless the `rows` of one scan settle every finding and every doubt."""
    if reason := why_unreviewed(table, rows, placed):
        raise table.error(rows[0], f"the scan is not reviewed ({reason}). Review it, or leave the scan out.")
    bare = [row for row in rows if row not in placed]
    has_detections = any(_is_detection(table, row) for row in placed)
    for row in bare:
        # Only a scan without findings has a row without a position, and only one.
        if _describes_nodule(table, row) or (verdict(table, row) and (has_detections or row != bare[0])):
            raise table.error(row, "the row has no position. Give coordX, coordY and coordZ in LPS mm, or delete it.")
        if not placed and verdict(table, row) == "rejected":
            raise table.error(
                row,
                "the scan has no finding to reject. Write accept to confirm that it has no nodule, or add a row for "
                "each nodule that was missed.",
            )
    for row in placed:
        if _is_detection(table, row) and verdict(table, row) is None:
            raise table.error(
                row, "the finding has no verdict, so its scan is only partly reviewed. Write accept, reject or unsure."
            )


def scan_keys(table: Table, names: Sequence[str]) -> list[tuple[str, ...]]:
    """For each row, the hashes of the ids that its scan's name may have been before a spreadsheet retyped it."""
    if "row_key" not in table:
        return [()] * len(table)
    keys = [cell.partition("-")[0] for cell in table.cells["row_key"]]
    names_of, keys_of = defaultdict(set), defaultdict(list)
    for name, key in zip(names, keys, strict=True):
        names_of[key].add(name)
    for key, own in names_of.items():
        if key and len(own) == 1:  # or else a row was copied, and given another scan's name
            keys_of[own.pop()].append(key)
    return [(key,) if key in keys_of[name] else tuple(keys_of[name]) for name, key in zip(names, keys, strict=True)]


def are_added(table: Table, rows: Sequence[int], keys: Sequence[str]) -> bool:
    """Whether the reviewer typed these rows, or their scan's name, into a findings.csv. See `scan_keys`."""
    if "row_key" in table and any(table.cells["row_key"]):
        return not keys
    return "status" in table and not any(table.cell("status", row) or _is_detection(table, row) for row in rows)


def whole_row(table: Table, row: int) -> Cells:
    """Every cell by its heading. A column without a heading of its own is called by its number."""
    cells: dict[str, str] = {}
    typed = table.typed[table.lines[row]]
    for number, (heading, cell) in enumerate(zip_longest(table.header, typed, fillvalue=""), 1):
        name, text = from_text(heading.strip()), from_text(cell.strip())
        if name and name not in cells:
            cells[name] = text
        elif name or text:
            cells[f"{name} column {number}".strip()] = text
    return cells


def _is_detection(table: Table, row: int) -> bool:
    """Any other row with a position was added by the reviewer, and needs no verdict."""
    if table.cell("finding", row) and table.cell("box_mm", row):  # its score may be hidden from the reviewer
        return True
    return bool(table.cell("probability" if "probability" in table else "finding", row))


def _describes_nodule(table: Table, row: int) -> bool:
    return any(table.cell(column, row) for column in _OF_A_NODULE)
