"""Each patient's part of the report: every nodule at every visit, and the order of the patients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lungdet.assessment.lung_rads import ORDER
from lungdet.records import Source
from lungdet.report.locations import Location

if TYPE_CHECKING:  # `score` does without torch
    from lungdet.followup.history import Entry
    from lungdet.followup.patient import Patient

_URGENT_CHANGES = ("growing", "new", "indeterminate")


@dataclass(frozen=True, eq=False)
class NoduleRow:
    """One nodule, with an entry and a place for each visit."""

    number: int
    entries: Sequence[Entry]
    locations: Sequence[Location | None]

    @property
    def urgency(self) -> tuple[int, bool]:
        """By its last category, and then by whether it has changed."""
        categories = [ORDER.index(entry.rating.category) for entry in self.entries if entry.rating]
        return categories[-1] if categories else 0, self.entries[-1].change in _URGENT_CHANGES


def nodule_locations(patient: Patient) -> dict[int, list[Location | None]]:
    """By each nodule's number, its place at each visit, all at one scale. None where there is nothing to show."""
    locations = {}
    for number, entries in patient.nodules.items():
        own = [_location(visit.result.source, entry) for visit, entry in zip(patient.visits, entries, strict=True)]
        width_mm = max(location.view[3] for location in own if location)
        locations[number] = [location and replace(location, least_width_mm=width_mm) for location in own]
    return locations


def _location(source: Source, entry: Entry) -> Location | None:
    if entry.sighting is None or entry.change == "not_covered":
        return None
    if entry.is_seen:
        return Location(source, detection=entry.sighting.box, measurement=entry.sighting.measurement)
    return Location(source, nodule=entry.sighting.box)


def patient_parts(patients: Sequence[Patient]) -> list[tuple[Patient, list[NoduleRow]]]:
    """Those that could not be followed come first, then the others by their last category. So do their nodules."""
    parts = []
    for patient in sorted(patients, key=_urgency, reverse=True):
        locations = nodule_locations(patient)
        rows = [NoduleRow(number, entries, locations[number]) for number, entries in patient.nodules.items()]
        parts.append((patient, sorted(rows, key=lambda row: row.urgency, reverse=True)))
    return parts


def _urgency(patient: Patient) -> tuple[bool, int]:
    return patient.has_problem, ORDER.index(patient.visits[-1].category or "0")
