"""A patient's visits and nodules, each visit's category, and their rows in visits.csv and growth.csv."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lungdet.assessment.lung_rads import Rating, at_baseline, worst
from lungdet.followup.candidates import detections
from lungdet.followup.history import Entry
from lungdet.followup.sightings import Sighting
from lungdet.labels.common import listed
from lungdet.phrases import counted
from lungdet.records import Measurement, Result

VISIT_COLUMNS = ("patient", "visit", "day", "date", "scan_id", "status", "lung_rads", "reason")
_SIZES = ("volume_mm3", "mean_axis_mm", "solid_mean_mm", "type")
_PLACE = ("coordX", "coordY", "coordZ")
GROWTH_COLUMNS = (
    *("patient", "nodule", "visit", "day", "date", "scan_id", "finding", *_PLACE, *_SIZES),
    *("change", "volume_change_percent", "doubling_days", "lung_rads", "note"),
)
# The warnings after which a part of the lungs is unread.
_INCOMPLETE = {
    "partial_lungs": "the lungs are cut off",
    "crop": "the scan is only a crop",
    "missing_slices": "slices are missing",
    "slice_gaps": "the slices leave gaps",
    "one_lung": "only one lung is aerated",
    "interrupted_lungs": "the lungs are interrupted",
    "diffuse_disease": "much of the lungs is dense",
    "unexplained_opacity": "there is an unexplained opacity",
    "masses_not_searched": "masses were not searched for",
}
_MOST_NEW = 6  # more suggest an infection


@dataclass(frozen=True, eq=False)
class Visit:
    """One scan of a patient, with its category. That is None where labels were given, but none speak of this visit."""

    result: Result
    number: int | None  # from 1; None if the order is not known
    category: str | None
    reason: str


@dataclass(frozen=True, eq=False)
class Patient:
    """`nodules` holds, by each nodule's number, an entry for each visit."""

    visits: Sequence[Visit]
    nodules: Mapping[int, Sequence[Entry]]
    problems: Mapping[str, str]  # by scan id: why it was not followed, other than by its status

    @property
    def name(self) -> str:
        """As in the column `patient`."""
        return self.visits[0].result.patient or self.visits[0].result.source.scan_id

    @property
    def has_problem(self) -> bool:
        """Whether any visit is unusable, or was not followed."""
        return bool(self.problems) or not all(visit.result.usable for visit in self.visits)

    def visit_rows(self) -> list[dict[str, Any]]:
        """None stands for an empty cell."""
        return [
            self._who_and_when(visit)
            | {"status": visit.result.status, "lung_rads": visit.category, "reason": visit.reason}
            for visit in self.visits
        ]

    def growth_rows(self) -> list[dict[str, Any]]:
        """By nodule, then by visit."""
        return [
            dict.fromkeys(GROWTH_COLUMNS) | self._who_and_when(visit) | {"nodule": number} | _cells(entry)
            for number, entries in self.nodules.items()
            for visit, entry in zip(self.visits, entries, strict=True)
        ]

    def _who_and_when(self, visit: Visit) -> dict[str, Any]:
        result = visit.result
        when = {"visit": visit.number, "day": result.day, "date": result.date}
        return {"patient": self.name, **when, "scan_id": result.source.scan_id}


def _cells(entry: Entry) -> dict[str, Any]:
    cells: dict[str, Any] = {"change": entry.change, "note": " ".join(entry.notes) or None}
    if entry.sighting:
        values = (entry.sighting.measurement if entry.is_seen else Measurement()).values()
        cells |= dict(zip(_PLACE, entry.sighting.box[:3].round(2).tolist(), strict=True))
        cells |= {"finding": entry.sighting.finding, **{name: values[name] for name in _SIZES}}
    if entry.percent is not None:
        cells["volume_change_percent"] = round(entry.percent, 1)
    if entry.doubling_days is not None:
        cells["doubling_days"] = round(entry.doubling_days)
    if entry.rating:
        cells["lung_rads"] = entry.rating.category
    return cells


def rate_visit(result: Result, nodules: Mapping[int, Sequence[Entry]], index: int, problem: str = "") -> Rating:
    """The category of the worst nodule, unless the exam is incomplete. `index` is the visit's among the entries."""
    gaps = [_INCOMPLETE[event.kind] for event in result.events if event.kind in _INCOMPLETE]
    ratings, unseen = [], []
    changed_first = sorted(nodules.items(), key=lambda nodule: nodule[1][index].change not in ("growing", "new"))
    for number, entries in changed_first:
        rating, earlier = entries[index].rating, [one.rating for one in entries[:index] if one.rating]
        if rating and entries[index].is_seen:
            ratings.append(Rating(rating.category, f"Nodule {number}, {rating.rule}."))
        elif entries[index].is_seen or (not rating and earlier and earlier[-1].category != "1" and not problem):
            unseen.append(str(number))
    if unseen:
        gaps.append(f"nodule {listed(unseen, 5)} could not be assessed")
    if not result.usable:
        return Rating("0", f"The scan is {result.status}, so nodules are not ruled out. {result.error}")

    rating = worst(ratings or [Rating("1", "No nodule.")])
    remarks = [problem] if problem else []
    if problem and not ratings and (findings := [one for one in detections(result) if one.finding]):
        remarks.append(uncounted(findings).rule)
    if gaps:
        remarks.append(f"Incomplete: {'; '.join(dict.fromkeys(gaps))}.")
    if remarks:
        seen = [f"Otherwise {rating.category}: {rating.rule}"] if ratings else []
        incomplete = Rating("0", " ".join(remarks + seen))
        rating = worst([Rating(rating.category, " ".join([rating.rule, *remarks])), incomplete])
    if (new := sum(entries[index].change == "new" for entries in nodules.values())) > _MOST_NEW:
        rating = Rating(rating.category, f"{rating.rule} {new} new nodules may be an infection, which is category 0.")
    if others := {event.kind.replace("_", " ") for event in result.warning_events if event.kind not in _INCOMPLETE}:
        rating = Rating(rating.category, f"{rating.rule} See its warnings: {', '.join(sorted(others))}.")
    return rating


def uncounted(findings: Sequence[Sighting]) -> Rating:
    """What findings that are not followed would be at baseline."""
    category, rule = worst([at_baseline(one.assumed_size) for one in findings])
    return Rating(
        category, f"Not counted: {counted(len(findings), 'finding')}, of which the worst is {category}, {rule}."
    )
