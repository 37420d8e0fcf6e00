import json
import logging

import numpy as np
import pytest
import SimpleITK

from lungdet.errors import LungdetError
from lungdet.labels.common import LabelOptions, findings_of
from lungdet.labels.formats.annotations import open_table
from lungdet.labels.study import load_study
from tests.labels.writing import read_markups, read_mask
from tests.writing import MARK_MM, PATIENT_ID, SHAPE, ct_slices, itk_image, kinds, write_series, write_volume

LUNA = "seriesuid,coordX,coordY,coordZ,diameter_mm\n"
ROI = {"type": "ROI", "coordinateSystem": "LPS", "center": [1, 2, 3], "size": [4, 5, 6]}


def read_annotations(path):
    """A table's nodules by the name of their scan, one for each row."""
    contents = {labels.name: labels.read(None) for labels in open_table(path, LabelOptions())}
    return {name: findings_of([a for a in c.annotations if a.role == "nodule"]) for name, c in contents.items()}


@pytest.fixture
def scans(tmp_path):
    write_series(tmp_path / "scans" / "first" / "ct", ct_slices(series="1.2.3"))
    write_series(tmp_path / "scans" / "second" / "soft", ct_slices(series="1.2.4", PatientID="MRN-2"))
    write_series(tmp_path / "scans" / "second" / "sharp", ct_slices(series="1.2.5", PatientID="MRN-2"))
    write_volume(tmp_path / "scans" / "third" / "c.nii.gz")
    return tmp_path / "scans"


def load(scans, rows, **keys):
    (scans.parent / "rows.csv").write_text(rows)
    return load_study(dataset_dir=scans, annotations=scans.parent / "rows.csv", **keys)


def boxes(study):
    return {case.source.scan_id: case.nodules.boxes.round(4).tolist() for case in study.training}


def write_markups(path, *markups):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"markups": markups}))
    return path


def test_luna_rows_are_grouped_and_a_negative_diameter_is_ten(tmp_path):
    (tmp_path / "rows.csv").write_text(LUNA + "a,1,2,3,4\nb,5,6,7,-1\na,8,9,10,11\n")
    found = {name: findings.boxes.tolist() for name, findings in read_annotations(tmp_path / "rows.csv").items()}
    assert found == {"a": [[1, 2, 3, 4, 4, 4], [8, 9, 10, 11, 11, 11]], "b": [[5, 6, 7, 10, 10, 10]]}


@pytest.mark.parametrize(
    ("column", "name", "scan_id"),
    [
        ("SeriesInstanceUID", "1.2.4", "1.2.4"),
        ("seriesuid", "c", "c"),
        ("file", "C.nii.gz", "c"),
        ("file", "third\\c.nii.gz", "c"),
        ("file", "{scans}/third/c.nii.gz", "c"),
        ("file", "first/ct/IM3", "1.2.3"),
        ("folder", "first", "1.2.3"),
        ("folder", "second/sharp/", "1.2.5"),
        ("Patient ID", PATIENT_ID, "1.2.3"),
    ],
)
def test_a_row_names_its_scan_by_uid_file_folder_or_patient(scans, column, name, scan_id):
    study = load(scans, f"{column},x,y,z,Diameter (mm)\n{name.format(scans=scans)},1,2,3,4\n")
    healthy = ["1.2.3", "c"] if scan_id in ("1.2.4", "1.2.5") else ["1.2.3", "1.2.4", "1.2.5", "c"]
    assert boxes(study) == {name: [] for name in healthy} | {scan_id: [[1, 2, 3, 4, 4, 4]]}
    assert (study.listed, study.validation, study.problems) == (False, [], [])


def test_an_ambiguous_row_is_refused_and_its_scans_are_not_taken_as_healthy(scans):
    study = load(scans, "PatientID,x,y,z,diameter\nMRN-2,1,2,3,4\nMRN-3,1,2,3,4\n")
    assert boxes(study) == {}
    assert kinds(study.problems) == [("unmatched_labels", "failed"), *[("no_labels", "failed")] * 4]
    assert all("line 2 is ambiguous" in event.message for event in study.problems[1:])
    assert "MRN" not in str(study.problems)


def test_rows_without_a_scan_are_reported_and_a_sheet_of_nothing_else_is_refused(scans):
    study = load(scans, LUNA + "c,1,2,3,4\nd,1,2,3,4\nd,5,6,7,8\n")
    assert "line 3, 4 ('d')" in study.problems[0].message
    assert list(boxes(study)) == ["c"]
    with pytest.raises(LungdetError, match="Nothing in"):
        load(scans, LUNA + "d,1,2,3,4\n")


def test_a_place_in_pixels_counts_dicom_slices_by_instance_number(scans):
    study = load(scans, "scan,slice,row,column,diameter\nfirst,9,9,5,4\nc,3,9,5,4\nsoft,99,9,5,4\n")
    assert boxes(study) == {"1.2.3": [[*MARK_MM, 4, 4, 4]], "c": [[*MARK_MM, 4, 4, 4]]}
    assert "Instance Number 99" in study.problems[0].message


def test_pixels_are_not_guessed_from_x_and_y(scans):
    with pytest.raises(LungdetError, match="slice, row and column"):
        load(scans, "scan,x,y,slice,diameter\nc,5,9,3,4\n")


def test_unlisted_scans_can_be_left_out_and_a_bare_name_marks_a_healthy_one(scans, caplog):
    with caplog.at_level(logging.INFO):
        study = load(scans, LUNA + "c,1,2,3,4\n1.2.3,,,,\n", unlisted="unlabelled")
    assert boxes(study) == {"1.2.3": [], "c": [[1, 2, 3, 4, 4, 4]]}
    assert "2 of 4 scans have no annotation" in caplog.text


def test_a_list_may_give_the_split_and_spreadsheets_the_labels_but_not_both_the_labels(scans):
    (scans / "list.json").write_text(json.dumps({"training": [{"image": "first"}], "validation": [{"image": "third"}]}))
    (scans / "excluded.csv").write_text(LUNA + "c,1,2,3,-1\nelsewhere,1,2,3,-1\n")
    study = load(scans, LUNA + "1.2.3,1,2,3,4\n", data_list=scans / "list.json", excluded=scans / "excluded.csv")
    assert (boxes(study), study.problems) == ({"1.2.3": [[1, 2, 3, 4, 4, 4]]}, [])
    assert study.validation[0].excluded.boxes.tolist() == [[1, 2, 3, 10, 10, 10]]
    (scans / "list.json").write_text(json.dumps({"training": [{"image": "first", "box": []}]}))
    with pytest.raises(LungdetError, match="Both"):
        load(scans, LUNA, data_list=scans / "list.json")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, [1, 2, 3, 4, 5, 6]),
        ({"coordinateSystem": "RAS"}, [-1, -2, 3, 4, 5, 6]),
        ({"orientation": [0, 0, 1, 1, 0, 0, 0, 1, 0]}, [1, 2, 3, 6, 4, 5]),
        ({"coordinateUnits": ["um", "UCUM", "micrometer"]}, np.arange(1, 7) / 1000),
    ],
)
def test_an_roi_is_read_in_its_own_frame(tmp_path, change, expected):
    np.testing.assert_allclose(read_markups(write_markups(tmp_path / "a.mrk.json", ROI | change)).boxes, [expected])


@pytest.mark.parametrize(("markup", "cause"), [({"type": "Plane"}, "Plane markup"), ({"type": "ROI"}, "center")])
def test_a_markup_that_marks_no_nodule_is_refused(tmp_path, markup, cause):
    with pytest.raises(LungdetError, match=cause):
        read_markups(write_markups(tmp_path / "a.mrk.json", ROI, markup))


def two_nodules():
    mask = np.zeros(SHAPE, np.uint8)
    mask[4:7, 8:11, 3] = 1
    mask[15, 2, 8] = mask[16, 3, 9] = 1  # they touch at a corner
    return mask


@pytest.mark.parametrize("axes", ["LPS", "SAR"])
def test_a_mask_gives_one_box_for_each_component(tmp_path, axes):
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(itk_image(two_nodules()), axes), tmp_path / "a.nii.gz")
    expected = [[*MARK_MM, 2.4, 1.8, 2], [42.4, 41.5, -83, 1.6, 1.2, 4]]
    np.testing.assert_allclose(sorted(read_mask(tmp_path / "a.nii.gz").boxes.tolist()), expected, atol=1e-4)


def test_touching_nodules_of_different_values_stay_apart_and_ct_is_no_mask(tmp_path):
    mask = two_nodules()
    mask[16, 3, 9] = 2
    assert len(read_mask(write_volume(tmp_path / "a.nrrd", mask))) == 3
    with pytest.raises(LungdetError, match="not a mask"):
        read_mask(write_volume(tmp_path / "ct.nrrd"))


@pytest.mark.parametrize("folder", ["../labels", "labels", "."])
def test_a_folder_of_markups_and_masks_labels_the_scans_they_are_named_after(scans, folder):
    labels = scans / folder
    write_markups(labels / "first" / "R.mrk.json", ROI)
    write_markups(labels / "first" / "R_1.mrk.json", ROI | {"center": [6, 2, 3]})
    write_markups(labels / "1.2.4.mrk.json", ROI)
    write_volume(labels / "c.seg.nrrd", two_nodules())
    study = load_study(dataset_dir=scans, annotations=labels)
    assert {name: len(found) for name, found in boxes(study).items()} == {"1.2.3": 2, "1.2.4": 1, "c": 2}
    assert study.problems == []


def test_the_real_spreadsheet_and_the_real_list_agree(real_data):
    folder = real_data / "scans"
    listed = load_study(data_list=folder / "datalist.json")
    expected = {c.source.scan_id: c.nodules.boxes.round(4).tolist() for c in listed.training + listed.validation}
    assert boxes(load_study(dataset_dir=folder, annotations=folder / "annotations.csv")) == expected


def test_the_whole_luna16_standard_is_read(real_data):
    for name, count in (("annotations.csv", 1186), ("annotations_excluded.csv", 35_192)):
        assert sum(map(len, read_annotations(real_data / "luna16" / name).values())) == count
