"""The places in a scan that a report shows: findings, reference nodules, and what a warning points at."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lungdet.geometry import ball_diameter, corners, transform_points, voxel_extent
from lungdet.records import Case, Measurement, Outline, Result, Source
from lungdet.scoring.matching import Match, Outcome

GALLERY = 12  # the number shown of each of hits, misses and false positives
BELOW_THRESHOLD = "Below the threshold"
_NARROWEST_MM, _MARGIN_MM = 40, 12  # of a close-up
_TINY_MM, _TINY_ZOOM = 2.5, 5  # a smaller box is not of a human lung nodule, and gets a closer look


@dataclass(frozen=True, eq=False)
class Location:
    """What one picture shows. Each box is centre and size; the size is 0 where a tool gives none."""

    source: Source
    nodule: np.ndarray | None = None
    detection: np.ndarray | None = None
    score: float | None = None
    note: str = ""
    number: int | None = None  # of a finding
    measurement: Measurement | None = None
    reference: Outline | None = None  # the nodule's
    warning: np.ndarray | None = None  # the box that a warning points at
    least_width_mm: float = 0.0  # of the close-ups, so that several visits have one scale

    @property
    def boxes(self) -> dict[str, np.ndarray]:
        """Those that it has, by kind. The kind is a CSS class of the page."""
        boxes = {"nodule": self.nodule, "detection": self.detection, "warning": self.warning}
        return {kind: box for kind, box in boxes.items() if box is not None}

    @property
    def box(self) -> np.ndarray:
        """The finding's, where there is one, so that its position is that in findings.csv."""
        return self.boxes["detection"] if self.number else next(iter(self.boxes.values()))

    @property
    def outlines(self) -> dict[str, Outline]:
        """Those that it has, by the same kinds as `boxes`."""
        outlines = {"nodule": self.reference, "detection": self.measurement.outline if self.measurement else None}
        return {kind: outline for kind, outline in outlines.items() if outline is not None}

    @cached_property
    def view(self) -> tuple[float, float, float, float]:
        """The centre and the width of the close-ups, in mm. The axial one is where the axes were measured."""
        axis = self.measurement.long_axis_points_mm if self.measurement else None
        centre = self.box[:3] if axis is None else np.mean(axis, axis=0)
        points = [corners(box[None]).reshape(2, 3) for box in self.boxes.values()]
        points += map(_bounds, self.outlines.values())
        longest_side = max(box[3:].max() for box in self.boxes.values())
        zoom = _TINY_ZOOM if 0 < longest_side < _TINY_MM else 1
        width = zoom * 2.2 * np.abs(np.vstack(points) - centre).max() + 2 * _MARGIN_MM
        x, y, z = np.round(centre.astype(np.float64), 2).tolist()
        return x, y, z, max(max(_NARROWEST_MM, 10 * math.ceil(width / 10)) / zoom, self.least_width_mm)


def findings(result: Result, count: int, match: Match | None = None) -> list[Location]:
    """The first `count` findings. With a `match`, each has the nodule that it hit."""
    locations = [replace(_detection(result, index), number=result.numbers[index]) for index in range(count)]
    if match is None:
        return locations
    for nodule, hit in zip(nodules(match.case), match.fitting(count=count), strict=True):
        if 0 <= hit < count:
            locations[hit] = replace(locations[hit], nodule=nodule.nodule, reference=nodule.reference)
    return locations


def best_detection(result: Result) -> list[Location]:
    """What a scan without findings shows instead."""
    return [replace(_detection(result, 0), note=BELOW_THRESHOLD)] if len(result.findings) else []


def warned_places(result: Result) -> list[Location]:
    """A ball for each event whose details hold a `centre_mm`, of its `volume_ml` where that is given."""
    places = []
    for event in result.events:
        if np.shape(event.details.get("centre_mm", ())) == (3,):
            volume_ml = event.details.get("volume_ml", 0)
            diameter = ball_diameter(1000 * volume_ml)
            note = event.kind.replace("_", " ").capitalize()
            if volume_ml:
                note += f", about {volume_ml:,g} ml"
            places.append(Location(result.source, warning=np.r_[event.details["centre_mm"], [diameter] * 3], note=note))
    return places


def nodules(case: Case) -> list[Location]:
    """The reference nodules, each with its outline if the labels have one."""
    return [Location(case.source, box, reference=case.outline(index)) for index, box in enumerate(case.nodules.boxes)]


def hits_and_misses(match: Match, threshold: float | None) -> tuple[list[Location], list[Location]]:
    """A nodule that is found only below the threshold is a miss. Each miss has a note that says why."""
    hits, misses = [], []
    for nodule, hit in zip(nodules(match.case), match.fitting(threshold).tolist(), strict=True):
        if hit < 0:
            misses.append(replace(nodule, note="No detection" if match.usable else f"Scan {match.result.status}"))
            continue
        both = replace(_detection(match.result, hit), nodule=nodule.nodule, reference=nodule.reference)
        if threshold is None or match.result.findings.scores[hit] >= threshold:
            hits.append(both)
        else:
            misses.append(replace(both, note=BELOW_THRESHOLD))
    return hits, misses


def false_positives(match: Match) -> list[Location]:
    """Those with the highest scores, as many as a gallery holds."""
    indices = np.flatnonzero(match.outcomes == Outcome.FALSE_POSITIVE)
    worst = indices[np.argsort(-match.result.findings.scores[indices], kind="stable")[:GALLERY]]
    return [_detection(match.result, index) for index in worst.tolist()]


def _detection(result: Result, index: int) -> Location:
    location = Location(result.source, None, result.findings.boxes[index], float(result.findings.scores[index]))
    if index < len(result.measurements):
        return replace(location, number=result.numbers[index], measurement=result.measurements[index])
    return location


def _bounds(outline: Outline) -> np.ndarray:
    """The lowest and the highest corner around an outline in LPS mm; no rows if it is empty."""
    points = transform_points(np.argwhere(outline.fraction > 0.5), outline.affine)
    if not len(points):
        return points
    margin = voxel_extent(outline.affine) / 2
    return np.array([points.min(axis=0) - margin, points.max(axis=0) + margin])
