"""From a nodule's sightings to its change and its category at each visit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from lungdet.assessment.growth import Change, Comparison, doubling_days, judge
from lungdet.assessment.lung_rads import Observation, Rating, Size, rate
from lungdet.followup.sightings import Sighting
from lungdet.followup.tracking import Track
from lungdet.records import Result

_CODED_DATES = "NLST's dates are codes, so the doubling time is rough: give the true days with --visits."


@dataclass(frozen=True, eq=False)
class Entry:
    """One nodule at one visit."""

    change: Change
    sighting: Sighting | None = None
    notes: tuple[str, ...] = ()
    percent: float | None = None  # of its volume
    doubling_days: float | None = None
    size_rise: Size | None = None  # see `Verdict`
    has_volume_grown: bool = False
    rating: Rating | None = None

    @property
    def is_seen(self) -> bool:
        """Whether the nodule is there."""
        return self.sighting is not None and self.sighting.state == "seen"

    @property
    def is_rateable(self) -> bool:
        """Whether it is absent or has a size. A labelled point that cannot be outlined has none."""
        if self.sighting and self.is_seen:
            return self.sighting.size is not None or not self.sighting.is_point
        return self.change in ("resolved", "absent")


def history(track: Track, visits: Sequence[Result], *, has_coded_dates: bool = False) -> list[Entry]:
    """An entry for each visit."""
    entries, last = [], None  # the last visit at which it was seen, or seen to be absent
    stable_since: tuple[int, Comparison] | None = None  # a visit, and the comparison from there to `last`
    for index in range(len(visits)):
        entry = _entry(track, visits, index, last)
        if entry.change == "stable" and last is not None:
            entry, stable_since = _with_slow_change(entry, track.comparisons[index], stable_since, visits, last, index)
        elif entry.sighting and entry.sighting.is_known:
            stable_since = None
        if entry.doubling_days and has_coded_dates:
            entry = replace(entry, notes=(*entry.notes, _CODED_DATES))
        entries.append(replace(entry, notes=tuple(filter(None, [*entry.notes, *_remarks(entry)]))))
        if entry.sighting and entry.sighting.is_known:
            last = index
    return _rated(entries, visits)


def _entry(track: Track, visits: Sequence[Result], index: int, last: int | None) -> Entry:
    if not visits[index].usable:
        return Entry("indeterminate", notes=(f"The scan is {visits[index].status}.",))
    if (sighting := track.sightings.get(index)) is None:
        return Entry("indeterminate", notes=("This scan could not be registered with one that shows the nodule.",))
    if sighting.state == "not_covered":
        return Entry("not_covered", sighting, (sighting.doubt,))
    if sighting.doubt:
        return Entry("indeterminate", sighting, (sighting.doubt,))
    was_seen = last is not None and track.sightings[last].state == "seen"
    if sighting.state == "absent":
        return Entry("resolved" if was_seen else "absent", sighting)
    if last is None:
        return Entry("baseline", sighting, ("No earlier scan shows whether it was there." if index else "",))
    if not was_seen:
        return Entry("new", sighting)
    if (comparison := track.comparisons.get(index)) is None:
        return Entry("indeterminate", sighting, ("It is in both scans, but could not be measured in both.",))

    days = _days(visits, last, index)
    verdict = judge(comparison, days)
    doubling = None
    if verdict.has_volume_grown:
        doubling = doubling_days(comparison.before.volume_mm3, comparison.after.volume_mm3, days)
    notes = (verdict.note, comparison.note, f"Compared with visit {last + 1}." if last < index - 1 else "")
    rise = verdict.size_rise
    if sighting.is_given and not comparison.is_given and verdict.change != "growing":
        rise = None  # the user's size is new, so it is rated as at baseline
    return Entry(verdict.change, sighting, notes, comparison.percent, doubling, rise, verdict.has_volume_grown)


def _with_slow_change(
    entry: Entry,
    step: Comparison,
    stable_since: tuple[int, Comparison] | None,
    visits: Sequence[Result],
    last: int,
    index: int,
) -> tuple[Entry, tuple[int, Comparison] | None]:
    """Steps that are each within chance may add up to growth. More scans must never hide what two would show."""
    if stable_since is None:
        return entry, (last, step)
    first, so_far = stable_since[0], stable_since[1].then(step)
    days = _days(visits, first, index)
    verdict = judge(so_far, days)
    if verdict.change != "growing" or not (verdict.size_rise and entry.size_rise):
        return entry, (first, so_far)
    note = f"Its solid part is new or has grown since visit {first + 1}."
    if verdict.has_volume_grown:
        doubling = doubling_days(so_far.before.volume_mm3, so_far.after.volume_mm3, days)
        note = (
            f"Since visit {first + 1} it has grown by {so_far.percent:.0f}%, and would double in {doubling:,.0f} days."
        )
    entry = replace(entry, notes=(note, step.note), has_volume_grown=verdict.has_volume_grown)
    if verdict.has_solid_grown and entry.size_rise:
        rise = verdict.size_rise._replace(total_mm=entry.size_rise.total_mm)
        return replace(entry, change="growing", size_rise=rise), None
    return entry, (first, so_far)


def _days(visits: Sequence[Result], first: int, second: int) -> int:
    return (visits[second].day or 0) - (visits[first].day or 0)


def _remarks(entry: Entry) -> list[str | None]:
    if not (entry.sighting and entry.is_seen):
        return []
    measurement = entry.sighting.measurement
    return [
        measurement.note,
        "Rated as solid, by the size of its box." if entry.sighting.size is None and entry.is_rateable else None,
        "It is no label in this scan: a reader rejected it, or did not mark it."
        if entry.sighting.is_unlabelled
        else None,
        "It looks calcified, so it may be category 1." if measurement.calcified else None,
    ]


def _rated(entries: Sequence[Entry], visits: Sequence[Result]) -> list[Entry]:
    """A nodule that has gone and come back starts a new history."""
    rated = list(entries)
    known = [index for index, one in enumerate(entries) if one.is_rateable]
    for is_seen, run in groupby(known, key=lambda index: entries[index].is_seen):
        indices = list(run)
        ratings = [Rating("1", "no nodule at this place")] * len(indices)
        if is_seen:
            ratings = rate([_observation(entries[index], visits[index].day or 0) for index in indices])
        for index, rating in zip(indices, ratings, strict=True):
            rated[index] = replace(entries[index], rating=rating)
    return rated


def _observation(entry: Entry, day: int) -> Observation:
    assert entry.sighting is not None
    size = entry.sighting.assumed_size
    before = None
    if rise := entry.size_rise:
        before = Size(rise.type, size.total_mm - rise.total_mm, size.solid_mm - rise.solid_mm)
    return Observation(day, size, before, is_new=entry.change == "new", has_volume_grown=entry.has_volume_grown)
