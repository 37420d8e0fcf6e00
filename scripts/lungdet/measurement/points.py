"""Sizes for the labels that are only points."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.labels.common import cube, joined
from lungdet.measurement.crops import centre_and_length
from lungdet.measurement.measurer import Measurer, load_measurer
from lungdet.measurement.weights import SHIPPED
from lungdet.records import Case, Findings

log = logging.getLogger(__name__)

_LARGEST_NODULE_MM = 30.0


def with_measured_points(cases: Sequence[Case]) -> list[Case]:
    """Each point becomes a cube of its nodule's diameter. One at which no nodule is seen stays `unsized`."""
    waiting = [case for case in cases if case.unsized and case.as_given is None]
    if not waiting:
        return list(cases)
    log.info("Measuring %d nodule(s) that have no size.", sum(len(case.unsized) for case in waiting))
    measurer = load_measurer(SHIPPED)
    measured = {case: _measured(case, measurer) for case in waiting}
    if left := [case for case in measured.values() if case.unsized]:
        log.warning(
            "%d point(s) could not be measured, the first in %s at LPS (%.0f, %.0f, %.0f) mm. Such a point is not "
            "trained on, and in an evaluation a detection must lie within 5 mm of it. Give their diameters.",
            sum(len(case.unsized) for case in left),
            left[0].source.scan_id,
            *left[0].nodules.centres[left[0].unsized[0]],
        )
    return [measured.get(case, case) for case in cases]


def without_points(case: Case) -> Case:
    """For training: a nodule of an unknown size can be learnt neither as a box nor as background."""
    if not case.unsized:
        return case
    is_sized = ~np.isin(np.arange(len(case.nodules)), case.unsized)
    around = Findings.of([cube(centre, _LARGEST_NODULE_MM) for centre in case.nodules.centres[~is_sized]])
    outlines = tuple(outline for outline, kept in zip(case.outlines, is_sized, strict=False) if kept)
    excluded = joined(case.excluded, around)
    return replace(case, nodules=case.nodules[is_sized], excluded=excluded, outlines=outlines, unsized=())


def _measured(case: Case, measurer: Measurer) -> Case:
    try:
        scan = read_scan(case.source)
    except LungdetError:  # whatever uses the scan reports it
        return replace(case, as_given=case.nodules)
    boxes, unsized = case.nodules.boxes.copy(), []
    found = measurer.measure(scan, boxes[list(case.unsized)], is_point=np.ones(len(case.unsized), bool))
    for index, measurement in zip(case.unsized, found, strict=True):
        if measurement.outline is None or not measurement.diameter_mm:
            unsized.append(index)
        else:
            boxes[index] = cube(centre_and_length(measurement.outline)[0], measurement.diameter_mm).round(2)
    return replace(case, nodules=replace(case.nodules, boxes=boxes), unsized=tuple(unsized), as_given=case.nodules)
