"""Markups and segmentations in the forms that 3D Slicer and MONAI Label save."""

import zipfile

import pytest

from tests.labels.writing import (
    FIRST_BOX,
    SECOND_BOX,
    boxes,
    load,
    mask,
    messages,
    only_case,
    roi,
    write,
    write_markups,
    write_segmentation,
)
from tests.writing import write_volume

FCSV = "# Markups fiducial file version = 5.2\n# CoordinateSystem = {}\n# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"  # noqa: E501
POINT = [1, 2, 3, 10, 10, 10]


def markup(kind, *points, **more):
    return {"type": kind, "controlPoints": [{"position": point} for point in points], **more}


@pytest.mark.parametrize(
    ("markups", "expected"),
    [
        ([markup("Fiducial", [1, 2, 3], [7, 2, 3])], [POINT, [7, 2, 3, 10, 10, 10]]),
        ([markup("Fiducial", [-1, -2, 3], coordinateSystem="RAS")], [POINT]),
        ([markup("Line", [0, 0, 3], [6, 8, 3])], [[3, 4, 3, 10, 10, 10]]),
        ([markup("Line", [-4, 0, 0], [4, 0, 0]), markup("Line", [0, -2, 0], [0, 2, 0])], [[0, 0, 0, 6, 6, 6]]),
        ([markup("ClosedCurve", [-4, 0, 1], [0, 2, 1], [4, 0, 1], [0, -2, 1])], [[0, 0, 1, 8, 4, 6]]),
        ([markup("Fiducial", [1, 2, 4]), roi()], [[1, 2, 3, 6, 6, 6]]),
        ([{"type": "Fiducial", "controlPoints": [{"position": "", "positionStatus": "undefined"}]}], []),
        ([markup("Fiducial", name="WARNING: thick slices"), roi(side=0)], []),
    ],
)
def test_points_lines_and_curves_become_boxes(scan, markups, expected):
    assert boxes([only_case(load(scan, write_markups(scan.parent / "a.json", *markups)))]) == {"a": expected}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.fcsv", FCSV.format("LPS") + "1,1,2,3,0,0,0,1,1,1,0,F-1,,,2,0\n2,0,0,0,0,0,0,1,1,1,0,F-2,,,0,0", POINT),
        ("a.fcsv", FCSV.format("0") + "vtkMRMLMarkupsFiducialNode_0,-1,-2,3,0,0,0,1,1,1,0,F-1,,", POINT),
        ("a.csv", "label,l,p,s,defined,selected,visible,locked,description\nF-1,1,2,3,1,1,1,0,", POINT),
        ("a.tsv", "label\tr\ta\ts\nleft lung\t-1\t-2\t3", POINT),
        ("a.acsv", "# Name = R\npoint|-1|-2|3|1|1\npoint|2|3|4|1|1", [1, 2, 3, 4, 6, 8]),
        ("a.acsv", "# Name = M\npoint|0|0|3|1|1\npoint|-6|-8|3|1|1\nline|0|1|1|1", [3, 4, 3, 10, 10, 10]),
    ],
)
def test_slicers_text_files_are_read(scan, name, text, expected):
    assert boxes([only_case(load(scan, write(scan.parent / name, text)))]) == {"a": [expected]}


def test_a_point_list_among_sized_labels_is_read_with_a_warning(scan):
    write_volume(scan / "b.nii")
    write_markups(scan.parent / "labels" / "b.mrk.json", roi())
    write(scan.parent / "labels" / "a.fcsv", FCSV.format("LPS") + "1,1,2,3")
    study = load(scan, scan.parent / "labels")
    assert boxes(study.training)["a"] == [POINT]
    assert [event.kind for event in study.warnings] == ["assumed_size", "sizes_lost"]


def test_a_hidden_markup_is_an_excluded_finding(scan):
    hidden_point = {"type": "Fiducial", "controlPoints": [{"position": [50, 0, 0], "visibility": False}]}
    path = write_markups(
        scan.parent / "a.mrk.json", roi(), roi((30, 0, 0), display={"visibility": False}), hidden_point
    )
    study = load(scan, path)
    assert (len(only_case(study).nodules), only_case(study).excluded.centres[:, 0].tolist()) == (1, [30, 50])
    assert "hidden" in messages(study.warnings)


def test_a_markup_takes_its_class_from_its_name_or_from_monai_label(scan):
    markups = roi(name="ggo 1: 6.0 mm"), roi((20, 0, 0), label={"value": 1}), roi((40, 0, 0), name="R_2")
    study = load(scan, write_markups(scan.parent / "a.json", *markups), classes=("solid", "ggo"))
    assert only_case(study).nodules.labels.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("layers", "segments"),
    [
        ([mask(1, 2)], [("Segment_1", 0, 1), ("Segment_2", 0, 2)]),
        ([mask(1, 0), mask(0, 1)], [("Segment_1", 0, 1), ("Segment_2", 1, 1)]),
        ([mask(255, 0), mask(0, 255)], [("solid", None, None), ("ggo", None, None)]),  # Slicer 4.10
        ([mask(2, 1)], [("GGO", 0, 1), ("Solid", 0, 2)]),
        ([mask(1, 1) * 0 + 1, mask(1, 2)], [("right lung", 0, 1), ("solid", 1, 1), ("ggo", 1, 2)]),
    ],
)
def test_segments_are_read_from_every_layer_and_organs_are_left_out(scan, layers, segments):
    path = write_segmentation(scan.parent / "a.seg.nrrd", layers, segments)
    nodules = only_case(load(scan, path, classes=("solid", "ggo"))).nodules
    found = sorted(zip(nodules.boxes.round(4).tolist(), nodules.labels.tolist(), strict=True))
    assert found == [(FIRST_BOX, 0), (SECOND_BOX, 1)]


@pytest.mark.parametrize("names", [("tumour", "scar"), ("heart", "left lung")])
def test_segments_that_may_not_be_nodules_must_be_chosen(scan, names):
    path = write_segmentation(scan.parent / "a.seg.nrrd", [mask(1, 2)], [(names[0], 0, 1), (names[1], 0, 2)])
    study = load(scan, path)
    assert study.training == [] and f"{names[0]!r}, {names[1]!r}" in messages(study.problems)
    assert boxes(load(scan, path, structures=(names[1].upper(),)).training) == {"a": [SECOND_BOX]}


def test_a_scene_bundle_gives_its_markups_and_segmentations(scan, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.mrb", "w") as bundle:
        bundle.write(write_volume(tmp_path / "ct.nrrd"), "a/Data/ct.nrrd")
        bundle.write(write_markups(tmp_path / "R", roi()), "a/Data/R.mrk.json")
        bundle.write(
            write_segmentation(tmp_path / "S", [mask()], [("Segment_1", 0, 1)]), "a/Data/Segmentation.seg.nrrd"
        )
    assert boxes([only_case(load(scan, tmp_path / "a.mrb"))]) == {"a": [[1, 2, 3, 6, 6, 6], FIRST_BOX]}
