"""Finding the nodules of one scan in another: among its detections, or else by looking at their places."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from lungdet.assessment.growth import Comparison, Measured
from lungdet.assessment.lung_rads import Size
from lungdet.followup.comparable import slice_mm, with_slices_of
from lungdet.followup.places import Alignment, Difference, Opacity, align
from lungdet.followup.registration import Registration
from lungdet.geometry import ellipsoid, transform_points
from lungdet.measurement.crops import centre_and_length, centred_affine
from lungdet.records import Measurement, Outline, Scan

Measure = Callable[[Scan, np.ndarray], Measurement]  # at one box
State = Literal["seen", "absent", "not_covered", "unknown"]

_REACH_MM, _MIN_REACH_MM = 2.0, 4.0  # past the larger one's radius, and in all
_COST_OF_SIZE, _COST_OF_UNFOLLOWED_MM = 0.2, 1.0
_MIN_SCANNED = 0.9  # of a nodule's place
_GONE, _PRESENT = 0.4, 0.6  # shares of its opacity
_MAX_ELONGATION = 1.9  # of a remnant's length over its diameter; a vessel has more


@dataclass(frozen=True, eq=False)
class Sighting:
    """A nodule in one scan, or its place if it is not `seen`."""

    box: np.ndarray  # centre and size in LPS mm
    state: State = "seen"
    measurement: Measurement = field(default_factory=Measurement)
    finding: int | None = None  # its number in findings.csv
    is_followed: bool = False  # whether it is reason enough for a nodule: a finding, or else a label
    is_given: bool = False  # whether its size is the user's
    note: str = ""

    @property
    def radius_mm(self) -> float:
        """Of a ball that holds it."""
        return max(float(self.box[3:].max()), self.measurement.longest_axis_mm or 0) / 2


class Link(NamedTuple):
    """What became of one nodule in the other scan."""

    sighting: Sighting
    candidate: int | None = None  # the index of the one that it was matched with
    comparison: Comparison | None = None  # from the first scan to the second, if it is measured in both


@dataclass(frozen=True, eq=False)
class Pair:
    """Two scans, in either order of time."""

    first: Scan
    second: Scan
    registration: Registration
    measure: Measure

    def follow(self, nodules: Sequence[Sighting], candidates: Sequence[Sighting]) -> list[Link]:
        """A link for each nodule of the first scan. No two get the same of the second scan's `candidates`."""
        alignments = [self._align(nodule, candidates) for nodule in nodules]
        places = [_moved(nodule, alignment) for nodule, alignment in zip(nodules, alignments, strict=True)]
        matches = assign(places, candidates)
        links = []
        for index, (nodule, alignment) in enumerate(zip(nodules, alignments, strict=True)):
            match = matches.get(index)
            link = self._link(nodule, alignment, None if match is None else candidates[match])
            links.append(link._replace(candidate=match) if link.sighting.state == "seen" else link)
        return links

    def _align(self, nodule: Sighting, candidates: Sequence[Sighting]) -> Alignment:
        """A nodule that has grown much has replaced a part of its own surroundings."""
        (place,) = self.registration(nodule.box[None, :3])
        over = [one.radius_mm for one in candidates if np.linalg.norm(one.box[:3] - place) < one.radius_mm]
        return align(self.first, self.second, self.registration, nodule.box[:3], max([nodule.radius_mm, *over]))

    def _link(self, nodule: Sighting, alignment: Alignment, match: Sighting | None) -> Link:
        place, centre = _moved(nodule, alignment), nodule.box[:3]
        radius_mm = nodule.radius_mm
        if match:
            radius_mm = max(radius_mm, match.radius_mm + float(np.linalg.norm(match.box[:3] - place.box[:3])))
        first = with_slices_of(self.second, place.box[:3], self.first, centre, radius_mm)
        second = with_slices_of(self.first, centre, self.second, place.box[:3], radius_mm)
        difference = Difference.of(first, second, alignment.affine, centre, radius_mm)
        inside = difference.inside(_shape(nodule), 0)
        is_aligned = alignment.is_trusted
        opacity = difference.opacity(inside, 0) if is_aligned else None

        if match and (match.finding or match.is_followed):
            found = match
        elif difference.scanned[inside].mean() < _MIN_SCANNED:
            return Link(replace(place, state="not_covered", note="Its place is outside this scan."))
        elif not is_aligned:
            return Link(replace(place, state="unknown", note="The registration cannot be trusted at its place."))
        elif nodule.state == "absent":
            return Link(replace(place, state="absent"))
        else:
            found = self._look(nodule, place, match, opacity)
        if found.state != "seen":
            return Link(found)
        other_opacity = difference.opacity(difference.inside(_shape(found), 1), 1) if is_aligned else None
        if nodule.state == "absent" and (other_opacity is None or other_opacity.kept > _PRESENT):
            return Link(replace(found, note=DOUBTFUL_RETURN))

        are_given = nodule.is_given and found.is_given
        ours = self._comparable(nodule, self.first, first, are_given)
        theirs = self._comparable(found, self.second, second, are_given)
        before, after = _measured(ours, opacity), _measured(theirs, other_opacity)
        if not (before and after):
            return Link(found)
        thickest_mm = max(slice_mm(self.first), slice_mm(self.second))
        notes = []
        if not are_given and (first is not self.first or second is not self.second):
            notes.append(f"Compared with both scans in slices of {thickest_mm:.3g} mm.")
        if nodule.is_given != found.is_given:
            notes.append("Compared by the network's outlines, as only one scan has yours.")
        return Link(found, comparison=Comparison(before, after, thickest_mm, " ".join(notes)))

    def _look(self, nodule: Sighting, place: Sighting, detection: Sighting | None, opacity: Opacity | None) -> Sighting:
        """The measurer outlines a vessel as readily as a nodule, so the opacity decides whether one is there."""
        if opacity is None:
            return replace(place, state="unknown", note="It is too faint to be looked for in this scan.")
        if opacity.kept > _PRESENT:
            return replace(place, measurement=self.measure(self.second, place.box))
        measurement = self.measure(self.second, (detection or place).box)
        if (remnant := _remnant(measurement, place, is_detected=detection is not None)) is not None:
            return Sighting(remnant, measurement=measurement)
        if opacity.kept < _GONE:
            return replace(place, state="absent")
        return replace(place, state="unknown", note="Something is at its place, but no nodule could be outlined.")

    def _comparable(self, sighting: Sighting, scan: Scan, comparable: Scan, are_given: bool) -> Measurement:
        if sighting.state != "seen" or are_given or (comparable is scan and not sighting.is_given):
            return sighting.measurement
        return self.measure(comparable, sighting.box)


DOUBTFUL_RETURN = "It was not seen in the scan before, but the images do not show that it is new."


def assign(places: Sequence[Sighting], candidates: Sequence[Sighting]) -> dict[int, int]:
    """The index of each place's candidate, one to one, at the least total cost."""
    gains = np.zeros((len(places), len(candidates)))
    for row, place in enumerate(places):
        for column, candidate in enumerate(candidates):
            distance_mm = np.linalg.norm(place.box[:3] - candidate.box[:3])
            if distance_mm <= max(place.radius_mm + _REACH_MM, candidate.radius_mm + _REACH_MM, _MIN_REACH_MM):
                cost_mm = distance_mm + _COST_OF_SIZE * abs(place.radius_mm - candidate.radius_mm)
                cost_mm += _COST_OF_UNFOLLOWED_MM * (not candidate.is_followed)
                gains[row, column] = 1 / (1 + cost_mm)  # one close match is worth more than two loose ones
    rows, columns = linear_sum_assignment(gains, maximize=True)
    return {int(row): int(column) for row, column in zip(rows, columns, strict=True) if gains[row, column]}


def _moved(nodule: Sighting, alignment: Alignment) -> Sighting:
    return Sighting(np.r_[transform_points(nodule.box[:3], alignment.affine), nodule.box[3:]])


def _shape(sighting: Sighting) -> Outline:
    """Its outline, or else the ellipsoid in its box."""
    if sighting.measurement.outline is not None:
        return sighting.measurement.outline
    shape = (17, 17, 17)
    ball = ellipsoid(shape, np.full(3, 8), np.full(3, 7))
    return Outline(ball.astype(np.float32), centred_affine(sighting.box[:3], np.diag(sighting.box[3:] / 14), shape))


def _remnant(measurement: Measurement, place: Sighting, *, is_detected: bool) -> np.ndarray | None:
    """The box of a small, round outline where a larger nodule is in the other scan."""
    if measurement.outline is None or not measurement.diameter_mm:
        return None
    centre, length_mm = centre_and_length(measurement.outline)
    is_within = np.linalg.norm(centre - place.box[:3]) < 0.6 * place.radius_mm
    if not is_within or (not is_detected and length_mm > _MAX_ELONGATION * measurement.diameter_mm):
        return None
    return np.r_[centre, [measurement.diameter_mm] * 3]


def size_of(measurement: Measurement) -> Size | None:
    """For Lung-RADS. None if it was not measured."""
    if not (measurement.type and measurement.mean_axis_mm):
        return None
    return Size(measurement.type, measurement.mean_axis_mm, measurement.solid_mean_mm or 0.0)


def _measured(measurement: Measurement, opacity: Opacity | None) -> Measured | None:
    size = size_of(measurement)
    return Measured(measurement.volume_mm3, size, *opacity or ()) if size and measurement.volume_mm3 else None
