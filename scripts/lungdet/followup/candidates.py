"""What one scan offers to be followed or matched: its labels, its findings and its weaker detections."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungdet.followup.registration import Registration
from lungdet.followup.sightings import Sighting, assign
from lungdet.records import Case, Result

_POINT_MM = 6.0  # what is searched around a label without a size, at which nothing could be outlined
_CORRECTIONS = {f"measured_{name}" for name in ("volume_mm3", "mean_axis_mm", "solid_mean_mm", "type")}
_LARGER = 1.3  # by this factor in its box, a finding is no longer what a reader saw at another visit


def detections(result: Result, *, are_followed: bool = False) -> list[Sighting]:
    """The findings, then the detections under the threshold."""
    boxes, count = result.findings.boxes, len(result.measurements)
    findings = [
        Sighting(box, measurement=measurement, finding=number, is_followed=are_followed)
        for box, measurement, number in zip(boxes, result.measurements, result.numbers, strict=False)
    ]
    return findings + [Sighting(box) for box in boxes[count:]]


def with_labels(result: Result, case: Case, measured: Result) -> list[Sighting]:
    """The nodules of `case`, which `measured` has the sizes of, and the detections that are none of them."""
    labels = []
    for index, (box, measurement) in enumerate(zip(measured.findings.boxes, measured.measurements, strict=True)):
        is_corrected = bool(measured.reviewed_cells and _CORRECTIONS & measured.reviewed_cells[index].keys())
        label = Sighting(
            np.r_[box[:3], np.where(box[3:] > 0, box[3:], _POINT_MM)],
            measurement=measurement,
            is_followed=True,
            is_given=is_corrected or case.outline(index) is not None,
            is_reviewed=case.review is not None,
            is_point=not box[3:].all(),
        )
        labels.append(label)
    others = detections(result)
    matches = assign(labels, others)
    for index, match in matches.items():
        labels[index] = replace(labels[index], finding=others[match].finding)
    return labels + [other for index, other in enumerate(others) if index not in matches.values()]


def not_in(labelled: Result, findings: Sequence[Sighting], registration: Registration) -> list[Sighting]:
    """Those of another visit's `findings` that a reader of the `labelled` scan cannot have seen and dismissed."""
    places = [Sighting(np.r_[registration(one.box[None, :3])[0], one.box[3:]]) for one in findings]
    theirs = detections(labelled)
    matches = assign(places, theirs)
    seen = {
        own for own, match in matches.items() if places[own].box[3:].mean() < _LARGER * theirs[match].box[3:].mean()
    }
    return [one for index, one in enumerate(findings) if index not in seen]
