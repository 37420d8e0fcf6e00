import json
import logging
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from lungdet.errors import LungdetError
from lungdet.labels.checks import (
    box_problems,
    coinciding_box_problems,
    empty_box_problems,
    overlap_problems,
    require_labels_fit,
)
from lungdet.labels.study import load_study
from lungdet.records import Case, Findings, Scan, Source
from lungdet.tasks.check import check
from tests.writing import MARK_MM, ORIGIN, SHAPE, SPACING, chest, ct_slices, kinds, write_series, write_volume

AFFINE = np.vstack([np.column_stack([np.diag(SPACING), ORIGIN]), (0, 0, 0, 1)])
GOOD, MIRRORED, FAR = [*MARK_MM, 4, 4, 4], [-34, -45.4, -94, 4, 4, 4], [500, 0, 0, 4, 4, 4]


def case(name="a", *boxes, patient=None):
    return Case(Source(name, Path(name), patient=patient), Findings.of(boxes))


def test_a_box_fits_up_to_the_outer_face_of_the_last_voxel():
    events = box_problems(case("a", GOOD, [45.5, 45, -94, 4, 4, 4], [45.7, 45, -94, 4, 4, 4]), SHAPE, AFFINE)
    assert [(event.kind, event.details["box"]) for event in events] == [("box_outside", 3)]
    assert "x 30 to 46, y 40 to 49, z -101 to -77" in events[0].message


@pytest.mark.parametrize(
    ("box", "kind", "advice"),
    [
        (MIRRORED, "box_outside", "as RAS"),
        ([5, 9, 3, 4, 4, 2], "box_outside", "as voxels"),
        ([32, 43, -98, 36, 47, -90], "box_without_size", "as corners"),
        ([*MARK_MM, 4, 0, 4], "box_without_size", "correct it"),
        (FAR, "box_outside", "correct it"),
    ],
)
def test_a_misfit_says_how_it_would_fit(box, kind, advice):
    (event,) = box_problems(case("a", box), SHAPE, AFFINE)
    assert (event.kind, event.status) == (kind, "failed")
    assert advice in event.message
    json.dumps(event.details, allow_nan=False)


def test_a_mirrored_box_that_stays_inside_is_caught_in_the_air():
    affine = np.eye(4)
    affine[:3, 3] = (-10, -8, 0)
    (event,) = empty_box_problems(case("a", [6, 4, 8, 2, 2, 2], [-6, -4, 8, 2, 2, 2]), Scan(chest(), affine))
    assert (event.kind, event.details["box"]) == ("box_in_air", 2)
    assert "as RAS" in event.message


def test_a_patient_or_a_scan_on_both_sides_is_a_warning():
    training = [case("a", patient="p"), case("b"), case("c", patient="q")]
    events = overlap_problems(training, [case("d", patient="p"), case("b"), case("c"), case("e", patient="r")])
    assert [(e.details["scan_id"], e.details["training_scan_id"]) for e in events] == [
        ("d", "a"),
        ("b", "b"),
        ("c", "c"),
    ]
    assert kinds(events) == [("patient_overlap", "ok")] * 3


@pytest.mark.parametrize(
    ("box", "misfits", "of", "stops"),
    [(FAR, 0, 0, False), (FAR, 5, 10, False), (FAR, 6, 10, True), (MIRRORED, 1, 10, True), (MIRRORED, 3, 10, True)],
)
def test_training_stops_for_a_wrong_convention_and_not_for_single_mistakes(box, misfits, of, stops):
    events = [event for n in range(misfits) for event in box_problems(case(str(n), box, box), SHAPE, AFFINE)]
    if stops:
        with pytest.raises(LungdetError, match=f"{misfits} of {of} scans"):
            require_labels_fit(of, events)
    else:
        require_labels_fit(of, events)


def run_check(folder, training, validation):
    (folder / "list.json").write_text(json.dumps({"training": training, "validation": validation}))
    check(load_study(data_list=folder / "list.json"), folder / "out")


def test_the_check_lists_every_problem_at_once_and_still_draws_the_labels(tmp_path, caplog):
    for name in "abcd":
        write_volume(tmp_path / f"{name}.nii")
    training = [
        {"image": "a.nii", "box": [GOOD], "patient": "p"},
        {"image": "b.nii", "box": [MIRRORED, [*MARK_MM, 0, 0, 0]]},
        {"image": "gone.nii", "box": [GOOD]},
        {"image": "c.nii"},
    ]
    with pytest.raises(LungdetError, match="5 problem"):
        run_check(tmp_path, training, [{"image": "d.nii", "box": [], "patient": "p"}])
    report = (tmp_path / "out" / "report.html").read_text()
    for words in ("outside the scan", "no size", "gone.nii does not exist", "has no", "in training too"):
        assert words in caplog.text
        assert words in report
    assert "data:image" in report


def test_the_check_passes_sound_labels_on_thick_slices_with_a_warning(tmp_path, caplog):
    write_series(tmp_path / "a", ct_slices(SliceThickness=5))
    run_check(tmp_path, [{"image": "a", "box": [GOOD]}], [])
    assert [record.levelno for record in caplog.records if "thick" in record.message] == [logging.WARNING]


@pytest.mark.parametrize(("scans", "stops"), [(1, False), (2, True)])
def test_boxes_in_air_stop_training_if_ras_cures_several_scans(scans, stops):
    affine = np.eye(4)
    affine[:3, 3] = (-10, -8, 0)
    events = [
        e for n in range(scans) for e in empty_box_problems(case(str(n), [-6, -4, 8, 2, 2, 2]), Scan(chest(), affine))
    ]
    with pytest.raises(LungdetError, match="--coordinates ras") if stops else nullcontext():
        require_labels_fit(10, events)


def test_boxes_of_a_data_list_that_coincide_give_a_warning():
    assert kinds(coinciding_box_problems(case("a", GOOD, GOOD, FAR))) == [("boxes_coincide", "ok")]
    assert coinciding_box_problems(case("a", GOOD, FAR)) == []
