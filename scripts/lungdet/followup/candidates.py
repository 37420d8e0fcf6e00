"""What one scan offers to be followed or matched: its labels, its findings and its weaker detections."""

from dataclasses import replace

import numpy as np

from lungdet.followup.sightings import Sighting, assign
from lungdet.records import Case, Result

_POINT_MM = 6.0  # the size of a label without one, at which nothing could be outlined


def detections(result: Result, *, are_followed: bool) -> list[Sighting]:
    """The findings, then the detections under the threshold."""
    boxes, count = result.findings.boxes, len(result.measurements)
    findings = [
        Sighting(box, measurement=measurement, finding=number, is_followed=are_followed)
        for box, measurement, number in zip(boxes, result.measurements, result.numbers, strict=False)
    ]
    return findings + [Sighting(box) for box in boxes[count:]]


def with_labels(result: Result, case: Case, measured: Result) -> list[Sighting]:
    """The nodules of `case`, which `measured` has the sizes of, and the detections that are none of them."""
    others = detections(result, are_followed=False)
    labels = []
    for index, (box, measurement) in enumerate(zip(measured.findings.boxes, measured.measurements, strict=True)):
        is_corrected = bool(measured.reviewed_cells) and "measured_volume_mm3" in measured.reviewed_cells[index]
        sized = np.r_[box[:3], np.where(box[3:] > 0, box[3:], _POINT_MM)]
        is_given = is_corrected or case.outline(index) is not None
        labels.append(Sighting(sized, measurement=measurement, is_followed=True, is_given=is_given))
    matches = assign(labels, others)
    for index, match in matches.items():
        labels[index] = replace(labels[index], finding=others[match].finding)
    return labels + [other for index, other in enumerate(others) if index not in matches.values()]
