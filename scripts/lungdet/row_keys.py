"""The `row_key` column of findings.csv, by which a reviewed row finds its scan and shows its corrections."""

from collections.abc import Mapping
from typing import Any

from lungdet.identities import text_hash

CELL_CHECK_LENGTH = 3


def scan_key(scan_id: str) -> str:
    """The start of every `row_key` of this scan."""
    return f"~{text_hash(scan_id)[:8]}"


def row_key(scan_id: str, values: Mapping[str, Any]) -> str:
    """The cell of a row of findings.csv, which no spreadsheet retypes. It shows what a reviewer has changed.

    It is a hash of the scan's id, then a `cell_check` for each of the measurement's `values`.
    """
    key = scan_key(scan_id)
    if all(value is None for value in values.values()):
        return key
    return f"{key}-{''.join(map(cell_check, values.values()))}"


def cell_check(value: Any) -> str:
    """Three letters for a value. 5 and 5.0 get the same."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return text_hash(str(value + 0.0 if is_number else value))[:CELL_CHECK_LENGTH]
