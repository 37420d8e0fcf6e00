"""Names of scans after a spreadsheet has opened and saved them: 007 becomes 7, and MAR1 becomes 1-Mar."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from lungdet.records import Source

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d{1,2})?", re.IGNORECASE)
_DATE = re.compile(r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})( 00:00:00)?")
_MONTHS = "january february march april may june july august september october november december"
_MONTH_AND_NUMBER = re.compile(r"([a-z]{3,9})[-/ .]*(\d{1,4})|(\d{1,4})[-/ .]*([a-z]{3,9})", re.IGNORECASE)
_TWO_NUMBERS = re.compile(r"(\d{1,4})[-/](\d{1,4})")
_STORED_PRECISION = 1e-14  # a spreadsheet keeps 15 digits, and shows 6 of a large number


class RetypedNames:
    """Looks scans up by what a spreadsheet makes of their names."""

    def __init__(self, names: Iterable[tuple[str, Source]]) -> None:
        self._names = defaultdict(list)
        for name, source in names:
            in_windows = name.encode(errors="replace").decode("cp1252", "replace")  # UTF-8, opened as Windows-1252
            for key in {_key(name), _key(in_windows)}:
                self._names[key].append((name, source))

    def find(self, cell: str) -> list[Source]:
        """Every scan with a name that a spreadsheet may have turned into `cell`."""
        keys = [_key(cell)]
        if date := _DATE.fullmatch(cell):  # it may have been given the present year, or the first of its month
            first, second, third = (int(part) % 100 for part in date.groups()[:3])
            keys += [_day_key(first, second), _day_key(second, third), _day_key(first, third)]
        found = (pair for key in keys for pair in self._names.get(key, ()))
        return list(dict.fromkeys(source for name, source in found if _may_become(name, cell)))


def _may_become(name: str, cell: str) -> bool:
    if (number := _number(cell)) is not None and "e" not in cell.lower():
        return math.isclose(_number(name) or 0, number, rel_tol=_STORED_PRECISION)
    date = cell.removesuffix(" 00:00:00")
    if _DATE.fullmatch(cell):  # a retyped date changes its form, so other digits in the same form are another name
        return name == date or _form(name) != _form(date)
    return name == cell or not _TWO_NUMBERS.fullmatch(cell)  # no spreadsheet writes a date so


def _form(text: str) -> str:
    return re.sub(r"\d", "9", text)


def _number(text: str) -> float | None:
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _key(text: str) -> str:
    text = text.strip("' \t")  # lungdet writes an apostrophe before what could be a formula
    if (number := _number(text)) is not None:
        return f"number {number:.5e}"
    if date := _DATE.fullmatch(text):  # the order of day and month depends on the computer
        return f"date {sorted(int(part) % 100 for part in date.groups()[:3])}"
    if pair := _TWO_NUMBERS.fullmatch(text):
        return _day_key(int(pair[1]), int(pair[2]))
    if found := _MONTH_AND_NUMBER.fullmatch(text):
        word = (found[1] or found[4]).lower()
        for month, name in enumerate(_MONTHS.split(), 1):
            if name.startswith(word):
                return _day_key(month, int(found[2] or found[3]))
    return text


def _day_key(first: int, second: int) -> str:
    """For a month and a day, or a month and a year, in either order."""
    return f"day {sorted((first % 100, second % 100))}"
