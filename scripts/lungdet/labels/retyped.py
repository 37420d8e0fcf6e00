"""Scan ids after a spreadsheet has opened and saved them: 007 becomes 7, and 2024-01-05 becomes 1/5/2024."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from lungdet.records import Source

_NUMBER = re.compile(r"\d+([.,]\d+)?(e[-+]?\d{1,2})?", re.IGNORECASE)
_DATE = re.compile(r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})( 00:00:00)?")
_STORED_PRECISION = 1e-14  # a spreadsheet keeps 15 digits, and shows 6 of a large number


class RetypedIds:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = defaultdict(list)
        for source in sources:
            for key in {
                _key(source.scan_id),
                _key(source.scan_id.encode(errors="replace").decode("cp1252", "replace")),
            }:
                self._sources[key].append(source)

    def find(self, cell: str) -> list[Source]:
        """Every scan whose id a spreadsheet may have turned into `cell`."""
        found = self._sources.get(_key(cell), [])
        if _DATE.fullmatch(cell):  # a retyped date changes its form, so other digits in the same form are another id
            date = cell.removesuffix(" 00:00:00")
            return [s for s in found if s.scan_id == date or _form(s.scan_id) != _form(date)]
        if (number := _number(cell)) is None or "e" in cell.lower():
            return found
        return [s for s in found if math.isclose(_number(s.scan_id) or 0, number, rel_tol=_STORED_PRECISION)]


def _form(text: str) -> str:
    return re.sub(r"\d", "9", text)


def _number(text: str) -> float | None:
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _key(text: str) -> str:
    if (number := _number(text)) is not None:
        return f"number {number:.5e}"
    if date := _DATE.fullmatch(text):  # the order of day and month depends on the computer
        return f"date {sorted(int(part) % 100 for part in date.groups()[:3])}"
    return text.strip("' \t")  # lungdet writes an apostrophe before what could be a formula
