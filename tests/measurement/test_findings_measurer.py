import math
import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lungdet.measurement.findings import MOST_WITHOUT_THRESHOLD, FindingMeasurer, is_lung_nodule
from lungdet.records import Case, Event, Findings, Measurement, Outline, Result, Source
from tests.measurement.test_location import POINTS, body
from tests.measuring import CubeMeasurer, cube

SOURCE, SCAN = Source("a", Path("a.nii")), body()
BOXES = np.c_[POINTS[[0, 4, 2]], np.full((3, 3), 8)]
RESULT = Result(SOURCE, Findings.of(BOXES, [0, 1, 0], [0.9, 0.5, 0.1]))


def detected(measurer, result=RESULT, classes=("solid", "ggo"), threshold=0.5):
    return FindingMeasurer(measurer).detected(result, SCAN, classes, threshold)


def summary(result):
    return [(one.side, one.slice, one.volume_mm3) for one in result.measurements]


def test_every_detection_at_or_over_the_threshold_is_measured_and_the_others_stay():
    result = detected(CubeMeasurer())
    assert summary(result) == [("right", 30, 27), ("left", 30, 27)]
    assert (result.findings, result.events, result.measurements[0].note) == (RESULT.findings, (), None)


def test_without_a_threshold_all_are_findings_and_only_the_best_are_outlined():
    result = detected(CubeMeasurer(), Result(SOURCE, Findings.of(np.tile(BOXES, (10, 1)))), threshold=None)
    assert [one.volume_mm3 for one in result.measurements] == [27] * MOST_WITHOUT_THRESHOLD + [None] * 10
    assert "--threshold" in result.measurements[-1].note


def fails(scan, boxes):
    raise MemoryError("no room")


@pytest.mark.parametrize(
    ("measure", "cause", "warnings"),
    [
        (None, "off", 0),
        (fails, "MemoryError: no room", 1),
        (lambda scan, boxes: [], "one lungdet.Measurement for each box", 1),
        (lambda scan, boxes: [replace(cube(box[:3]), mean_hu=math.nan) for box in boxes], "NaN", 0),
    ],
)
def test_a_finding_that_is_not_measured_stays_and_says_why(measure, cause, warnings):
    result = detected(measure and SimpleNamespace(measure=measure))
    assert summary(result) == [("right", 30, None), ("left", 30, None)]
    assert all(cause in one.note and one.outline is None for one in result.measurements)
    assert (result.status, len(result.warnings)) == ("ok", warnings)


def test_nothing_is_measured_in_a_degenerate_scan():
    result = detected(measurer := CubeMeasurer(), replace(RESULT, events=(Event("nan", "", "degenerate"),)))
    assert ([one.note for one in result.measurements], measurer.calls) == (["The scan is degenerate."] * 2, [])


def test_the_default_weights_measure_only_classes_that_are_lung_nodules():
    measurer = SimpleNamespace(measure=CubeMeasurer().measure, lung_nodules_only=True)
    nodule, other = detected(measurer, classes=("nodule", "liver lesion")).measurements
    assert (nodule.volume_mm3, other.volume_mm3, "'liver lesion'" in other.note) == (27, None, True)
    assert all(map(is_lung_nodule, ["ground-glass", "part_solid", "Malignant", "lung tumor", "class 1"]))
    assert not any(map(is_lung_nodule, ["lymph node", "kidney_stone", "aneurysm", "thyroid nodule", "rib fracture"]))


def test_a_users_outline_is_measured_as_it_is_and_a_point_never_keeps_its_assumed_size():
    drawn = Outline(np.pad(np.ones((5, 5, 4), np.float32), 1), cube(POINTS[0]).outline.affine)
    case = Case(SOURCE, Findings.of(BOXES), outlines=(drawn, None, None), unsized=(2,))
    result = FindingMeasurer(measurer := CubeMeasurer()).annotated(case, SCAN, ("nodule",))
    assert [one.volume_mm3 for one in result.measurements] == pytest.approx([100, 27, 27])
    assert measurer.calls[0][2].tolist() == [False, True]
    assert result.findings.diameters == pytest.approx([8, 8, 3.722], abs=1e-3)
    assert FindingMeasurer().annotated(case, SCAN, ("nodule",)).findings.diameters.tolist() == [8, 8, 0]


def test_a_result_stays_small_however_large_its_outlines_grid_is():
    large = Measurement(outline=Outline(np.pad(np.ones((20, 20, 20), np.float32), 22), np.eye(4)))
    assert len(pickle.dumps(detected(SimpleNamespace(measure=lambda scan, boxes: [large] * 2)))) < 10_000
