"""Finding the nodules of one scan in another: among its detections, or else by looking at their places."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lungdet.assessment.growth import Comparison, Measured
from lungdet.assessment.lung_rads import Size
from lungdet.followup.comparable import Comparable, comparable, slice_mm
from lungdet.followup.places import Alignment, Difference, align
from lungdet.followup.registration import Registration
from lungdet.followup.sightings import Sighting, assign
from lungdet.geometry import transform_points
from lungdet.measurement.crops import centre_and_length
from lungdet.measurement.density import SOLID
from lungdet.records import Measurement, Scan

_MIN_SCANNED = 0.9  # of a nodule's place
_GONE, _PRESENT = 0.4, 0.6  # shares of its opacity
_CENTRAL = 0.6  # of its radius: where a much smaller nodule must lie to be the same one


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
    measure: Callable[[Scan, np.ndarray], Measurement]  # at one box

    def follow(self, nodules: Sequence[Sighting], candidates: Sequence[Sighting]) -> list[Link]:
        """A link for each nodule of the first scan. No two get the same of the second scan's `candidates`."""
        alignments = [self._align(nodule, candidates) for nodule in nodules]
        matches = assign(list(map(_moved, nodules, alignments)), candidates)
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
        place, radius_mm = _moved(nodule, alignment), nodule.radius_mm
        if match:
            radius_mm = max(radius_mm, match.radius_mm + float(np.linalg.norm(match.box[:3] - place.box[:3])))
        both = comparable(self.first, self.second, alignment, nodule.box[:3], radius_mm)
        difference = both.difference

        if match and (match.finding or match.is_followed):
            found = match
        elif difference.scanned_share(nodule.shape) < _MIN_SCANNED:
            found = replace(place, state="not_covered", doubt="Its place is outside this scan.")
        elif not alignment.is_trusted:
            found = replace(place, state="unknown", doubt="The registration cannot be trusted at its place.")
        elif difference.is_obscured and nodule.state == "seen":
            found = replace(place, state="unknown", doubt="The lung around it differs, as under an opacity.")
        elif nodule.state == "absent":
            found = replace(place, state="absent")
        else:
            found = self._look(nodule, place, match, difference)

        if found.state != "seen":
            return Link(found)
        if nodule.state == "seen":
            return Link(found, comparison=self._compare(nodule, found, both, alignment))
        opacity = difference.opacity(found.shape, 1)
        if alignment.is_trusted and opacity and opacity.kept < _PRESENT:
            return Link(found)
        return Link(
            replace(found, doubt="It was not seen in the scan before, but the images do not show it to be new.")
        )

    def _look(self, nodule: Sighting, place: Sighting, detection: Sighting | None, difference: Difference) -> Sighting:
        """The measurer outlines a vessel or noise as readily as a nodule, so the opacity decides what is there."""
        if (opacity := difference.opacity(nodule.shape, 0)) is None:
            return replace(place, state="unknown", doubt="It is too faint to be looked for in this scan.")
        if opacity.kept > _PRESENT:
            return replace(place, measurement=self.measure(self.second, place.box))

        smaller = self.measure(self.second, (detection or place).box)
        if smaller.outline is not None and smaller.diameter_mm and difference.opacity(smaller.outline, 1):
            centre = centre_and_length(smaller.outline)[0]
            is_central = np.linalg.norm(centre - place.box[:3]) < _CENTRAL * nodule.radius_mm
            if is_central and (detection or opacity.kept >= _GONE or difference.stands_out(smaller.outline, 1)):
                return Sighting(np.r_[centre, [smaller.diameter_mm] * 3], measurement=smaller)
        if opacity.kept < _GONE:
            return replace(place, state="absent")
        return replace(place, state="unknown", doubt="Something is at its place, but no nodule could be outlined.")

    def _compare(self, nodule: Sighting, found: Sighting, both: Comparable, alignment: Alignment) -> Comparison | None:
        """Sizes that the user gave are compared only with each other."""
        has_given = nodule.is_given or found.is_given
        are_given = has_given and all(one.is_given or one.is_reviewed for one in (nodule, found))
        are_solid = nodule.measurement.type == found.measurement.type == SOLID
        sides = []
        for side, (sighting, original) in enumerate(((nodule, self.first), (found, self.second))):
            if not are_given and (sighting.is_given or both.scans[side] is not original):
                sighting = replace(sighting, measurement=self.measure(both.scans[side], sighting.box))
            if not (sighting.size and sighting.measurement.volume_mm3):
                return None
            opacity = both.difference.opacity(sighting.shape, side) if alignment.is_trusted else None
            size = sighting.size
            if are_solid:  # blurring can make one look part-solid
                size = Size(SOLID, size.total_mm, size.total_mm)
            sides.append(Measured(sighting.measurement.volume_mm3, size, *opacity or ()))
        note = "" if are_given else both.note
        if has_given and not are_given:
            note += " Compared by the network's outlines, as only one scan has yours."
        thickest_mm = max(slice_mm(self.first), slice_mm(self.second))
        return Comparison(sides[0], sides[1], thickest_mm, self.registration.contrast_hu, note.strip(), are_given)


def _moved(nodule: Sighting, alignment: Alignment) -> Sighting:
    return Sighting(np.r_[transform_points(nodule.box[:3], alignment.affine), nodule.box[3:]], is_point=nodule.is_point)
