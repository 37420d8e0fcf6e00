"""Giving each scan its record: from the user's table of visits, or else from its header."""

import datetime
import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lungdet.errors import LungdetError
from lungdet.identities import patient_hash
from lungdet.labels.common import listed
from lungdet.labels.names import ScanNames
from lungdet.labels.tables import columns
from lungdet.labels.tables.reading import from_text, read_table
from lungdet.labels.tables.table import Table
from lungdet.records import Source, patient_groups
from lungdet.scans.tags import Tags, read_tags

logger = logging.getLogger(__name__)

NUMBERED = re.compile(r"patient-k?\d{5,}")  # our own names, which mean something only within one run or one key
_HEADINGS = {
    "scan_id": [name for column in ("seriesuid", "file", "folder") for name in (column, *columns.ALIASES[column])],
    "patient": ["PatientID", "subject", "subject_id"],
    "date": ["StudyDate", "scan_date", "visit_date"],
    "day": ["days"],
}
_WITH_NAMES = ("%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_CERTAIN = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", *_WITH_NAMES)
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_TIME = re.compile(r"[ T]\d\d?:\d\d.*")


class Visit(NamedTuple):
    """One row of the table."""

    patient: str = ""
    date: datetime.date | None = None
    day: int | None = None


def read_visits(path: Path | None, names: ScanNames) -> dict[str, Visit]:
    """The rows by the ids of their scans. A folder or a name may stand for all reconstructions of one study."""
    if path is None:
        return {}
    needs = "the columns scan_id and patient, and date or day"
    table = read_table(
        path, ["scan_id", "patient"], optional=["date", "day"], aliases=_HEADINGS, text_columns=_HEADINGS, needs=needs
    )
    unknown = [heading for heading in table.other_headings if re.search("dat[eu]|day", heading, re.IGNORECASE)]
    if unknown and "date" not in table and "day" not in table:
        raise LungdetError(
            f"{path} has the column '{unknown[0]}', which is not known. Name it date or day, or remove it."
        )
    visits: dict[str, Visit] = {}
    unmatched = []
    rows = zip(map(from_text, table.text("patient")), _dates(table), _days(table), strict=True)
    for row, visit in enumerate(map(Visit._make, rows)):
        scans = _scans_of(table, row, names)
        if not scans:
            unmatched.append(str(table.lines[row]))
        for source in scans:
            if visits.setdefault(source.scan_id, visit) != visit:
                raise table.error(row, "an earlier row gives this scan another patient or date. Delete one of them.")
    if not visits:
        raise LungdetError(f"No row of {path} names a scan. Give each scan's id, file or folder under scan_id.")
    if unmatched:
        logger.warning("%d row(s) of the visits name no scan: line %s.", len(unmatched), listed(unmatched))
    of_study = {(one.patient, one.study): visits[one.scan_id] for one in names.sources if one.scan_id in visits}
    for source in names.sources:  # visits.csv names only one series of each study
        if source.study and (source.patient, source.study) in of_study:
            visits.setdefault(source.scan_id, of_study[source.patient, source.study])
    if absent := len(names.sources) - len(visits):
        logger.warning("%d scan(s) are not among the visits, and keep what their headers say.", absent)
    return visits


def with_visits(sources: Sequence[Source], visits: Mapping[str, Visit], *, identify: bool = False) -> list[Source]:
    """Each scan with its `info`, and with the patient that `visits` gives it."""
    sources = _with_given_patients(sources, visits)
    by_patient = defaultdict(list)
    for source, group in zip(sources, patient_groups(sources), strict=True):
        by_patient[group].append(source)

    taken = {source.info.patient for source in sources}
    numbered = (f"patient-{number:05d}" for number in itertools.count(1))
    free_names = (name for name in numbered if name not in taken)
    described = {}
    for own in by_patient.values():
        tags = [read_tags(source) for source in own]
        rows = [visits.get(source.scan_id, Visit()) for source in own]
        name = _name(own, tags, identify=identify) or next(free_names)
        for source, tag, row, day in zip(own, tags, rows, _days_since_first(rows, tags), strict=True):
            shown = row.date
            if shown is None and identify:
                shown = tag.study_date
            info = replace(tag.technique, patient=name, day=day, date=shown.isoformat() if shown else None)
            described[source.scan_id] = replace(source, info=info)
    return [described[source.scan_id] for source in sources]


def _scans_of(table: Table, row: int, names: ScanNames) -> list[Source]:
    name = table.text("scan_id")[row]
    scans = names.find(name) or names.find(from_text(name)) or names.find_retyped(name) or names.find_row(name)
    if len({source.study or source.scan_id for source in scans}) > 1:
        raise table.error(row, f"scan_id could mean {len(scans)} scans. Name one by its id or its path.")
    return scans


def _dates(table: Table) -> list[datetime.date | None]:
    """None for an empty cell. A date such as 01/02/2024 is read only if another in its column shows the order."""
    rows = range(len(table))
    cells = [_TIME.sub("", table.cell("date", row)) for row in rows]
    day_first = [_parse_date(cell, _DAY_FIRST) for cell in cells]
    month_first = [_parse_date(cell, _MONTH_FIRST) for cell in cells]
    not_day_first = [row for row in rows if cells[row] and day_first[row] is None]
    not_month_first = [row for row in rows if cells[row] and month_first[row] is None]
    if not_day_first and not_month_first:
        row = max(not_day_first[0], not_month_first[0])
        raise table.error(row, "date cannot be read. Write all dates as 2024-01-31, with four digits for the year.")
    if not_day_first:
        return month_first
    if not not_month_first and day_first != month_first:
        row = next(row for row in rows if day_first[row] != month_first[row])
        raise table.error(row, "date could have its day or its month first. Write dates as 2024-01-31.")
    return day_first


def _parse_date(cell: str, order: tuple[str, ...]) -> datetime.date | None:
    forms = ("%Y%m%d",) if len(cell) == 8 and cell.isdecimal() else (*_CERTAIN, *order)
    for form in forms:
        with suppress(ValueError):
            return datetime.datetime.strptime(cell, form).date()
    return None


def _days(table: Table) -> list[int | None]:
    days: list[int | None] = [None] * len(table)
    for row, cell in enumerate(table.cells.get("day", ())):
        if whole := re.fullmatch(r"(-?\d+)([.,]0)?", cell):
            days[row] = int(whole[1])
        elif cell:
            raise table.error(row, "day is not a whole number of days. Correct it, or leave it empty.")
    return days


def _with_given_patients(sources: Sequence[Source], visits: Mapping[str, Visit]) -> list[Source]:
    """A scan without a row goes with the others of its PatientID, if the table gives those one name."""
    names_of = defaultdict(set)
    for source in sources:
        if source.scan_id in visits and source.patient:
            names_of[source.group].add(visits[source.scan_id].patient)
    by_name = defaultdict(list)
    for source in sources:
        if source.scan_id in visits:
            by_name[visits[source.scan_id].patient].append(source)
        elif len(names_of[source.group]) == 1:
            by_name[min(names_of[source.group])].append(source)
    given = {}
    for name, own in by_name.items():
        patient = patient_hash(_lasting_name(name, own))
        for source in own:
            given[source.scan_id] = replace(source, patient=patient, info=replace(source.info, patient=name))
    return [given.get(source.scan_id, source) for source in sources]


def _lasting_name(name: str, scans: Sequence[Source]) -> str:
    """Another run has given the same number to somebody else, so the scans must tell who is meant."""
    if not NUMBERED.fullmatch(name):
        return name
    if len({source.group for source in scans if source.patient}) > 1:
        raise LungdetError(
            f"The visits give {name} to scans with different PatientIDs. Each run numbers its patients anew, so its "
            "tables cannot be joined by that number. If these scans are of one person, give them a name of your own."
        )
    return f"{name} of {min(source.scan_id for source in scans)}"


def _name(scans: Sequence[Source], tags: Sequence[Tags], *, identify: bool) -> str:
    """The user's name for the patient, or else the PatientID if it may be shown and is what grouped these scans."""
    names = [source.info.patient for source in scans if source.info.patient]
    if identify:
        names += [t.patient_id for s, t in zip(scans, tags, strict=True) if s.patient == patient_hash(t.patient_id)]
    return names[0] if names else ""


def _days_since_first(rows: Sequence[Visit], tags: Sequence[Tags]) -> list[int | None]:
    """The table's days cannot be set against dates, so they time a patient alone unless every row has a date."""
    days = [row.day for row in rows]
    if all(day is None for day in days) or all(row.date for row in rows):
        pairs = [(row.date, tag.study_date) for row, tag in zip(rows, tags, strict=True)]
        is_shifted = any(given and stored and given != stored for given, stored in pairs)  # by an anonymiser
        dates = [given if is_shifted else given or stored for given, stored in pairs]
        days = [one.toordinal() if one else None for one in dates]
        offsets = {row.day - day for row, day in zip(rows, days, strict=True) if None not in (row.day, day)}  # type: ignore[operator]
        if len(offsets) > 1:
            logger.warning(
                "A patient's days and dates disagree in the visits. The dates are used: empty them to use the days."
            )
    first = min((day for day in days if day is not None), default=0)
    return [None if day is None else day - first for day in days]
