"""What a reader can do to a scan's rows. Each change returns the one that undoes it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lungdet.errors import LungdetError
from lungdet.review.sheet import COMMENT, Row, is_added, position, row_ids, unused_number

Change = dict[str, Any]

_ALLOWED = {
    "verdict": "accept|reject|unsure|",
    "type": ".{0,100}",  # the page offers three, but an undo restores whatever was typed
    "label": r"\d{0,3}",
    COMMENT: r"[^\x00-\x08\x0b-\x1f\ud800-\udfff]{0,2000}",
}
_SAME_NODULE_MM = 2.0


class RefusedError(LungdetError):
    """A change that does not fit the review as it is now. Trying again will not help."""


def set_cell(rows: list[Row], change: Mapping[str, Any], *, is_usable: bool) -> Change:
    """`was` is what the reader saw. If the cell holds something else, another tab or a spreadsheet has changed it."""
    row, column, value = _row(rows, change["row"]), change["column"], change["value"].strip()
    if not re.fullmatch(_ALLOWED[column], value):
        raise RefusedError(f"This {column} is too long, or is not allowed.")
    if (now := row.get(column, "")) not in (change["was"].strip(), value):
        raise RefusedError(f"The {column} was changed elsewhere to '{now}', so yours ('{value}') was not saved.")
    if column == "verdict" and position(row) is None and value:
        if not is_usable:
            raise RefusedError("This scan has no usable result, so it cannot be confirmed as clear.")
        if value != "accept" or any(map(position, rows)):
            raise RefusedError("Only a scan without findings can be confirmed as clear. Judge each finding.")
    row[column] = value
    return {"kind": "set", "row": change["row"], "column": column, "was": value, "value": change["was"]}


def add_row(rows: list[Row], row: Row) -> Change:
    """The scan is then no longer clear, and the row gets a number that it has not had."""
    place = position(row)
    assert place is not None
    for other in rows:
        if (there := position(other)) and math.dist(place, there) < _SAME_NODULE_MM:
            raise RefusedError(f"That is finding {other.get('finding', '')} already.")
    row["finding"] = row.get("finding") or unused_number(rows)
    cleared = [other for other in rows if position(other) is None and other["verdict"]]
    for other in cleared:
        other["verdict"] = ""
    rows.append(row)
    return {"kind": "remove", "row": row_ids(rows)[-1], "was_clear": bool(cleared)}


def remove_row(rows: list[Row], change: Mapping[str, Any]) -> Change:
    """Only a nodule that a reader added. Rejecting it would pass a scan that nobody has confirmed as healthy."""
    row = _row(rows, change["row"])
    if not is_added(row):
        raise RefusedError("Only an added nodule can be removed. Reject a finding.")
    rows[:] = [other for other in rows if other is not row]
    if change.get("was_clear") and len(rows) == 1 and position(rows[0]) is None:
        rows[0]["verdict"] = "accept"
    return {"kind": "restore", "cells": row}


def _row(rows: Sequence[Row], row_id: str) -> Row:
    ids = row_ids(rows)
    if row_id not in ids:
        raise RefusedError("That finding was moved or removed elsewhere, so your change was not saved.")
    return rows[ids.index(row_id)]
