"""A column of dates, in whichever order of day, month and year the spreadsheet wrote them."""

import re
from contextlib import suppress
from datetime import date, datetime

from lungdet.labels.tables.reading import Table

_WITH_NAMES = ("%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_CERTAIN = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", *_WITH_NAMES)
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_TIME = re.compile(r"[ T]\d\d?:\d\d.*")


def read_dates(table: Table, column: str) -> list[date | None]:
    """None for an empty cell. A date such as 01/02/2024 is read only if another in its column shows the order."""
    cells = [_TIME.sub("", cell) for cell in table.cells.get(column, [""] * len(table))]
    day_first, month_first = ([_parse(cell, order) for cell in cells] for order in (_DAY_FIRST, _MONTH_FIRST))
    unread = [
        [row for row, cell in enumerate(cells) if cell and dates[row] is None] for dates in (day_first, month_first)
    ]
    if all(unread):
        raise table.error(max(rows[0] for rows in unread), f"{column} is no date like the others. Write 2024-01-31.")
    if not any(unread) and day_first != month_first:
        row = next(row for row in range(len(cells)) if day_first[row] != month_first[row])
        raise table.error(row, f"{column} could have its day or its month first. Write dates as 2024-01-31.")
    return month_first if unread[0] else day_first


def _parse(cell: str, order: tuple[str, ...]) -> date | None:
    for form in ("%Y%m%d",) if len(cell) == 8 and cell.isdecimal() else (*_CERTAIN, *order):
        with suppress(ValueError):
            return datetime.strptime(cell, form).date()
    return None
