import json
import shutil

import numpy as np
import pytest

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.identities import patient_hash
from lungdet.labels.checks import box_problems
from lungdet.labels.common import Unlabelled
from lungdet.labels.datalist import cases_from_entries, save_data_list
from lungdet.labels.study import load_study
from tests.writing import MARK_MM, PATIENT_ID, SHAPE, chest, ct_slices, kinds, write_series, write_volume

BOX = [*MARK_MM, 4, 3, 8]


def load(folder, content, **keys):
    (folder / "list.json").write_text(json.dumps(content))
    return load_study(data_list=folder / "list.json", **keys)


def test_a_zoo_list_loads_without_opening_its_scans(tmp_path):
    (tmp_path / "a.1.2.nii.gz").write_text("not a scan")
    entry = {"image": "a.1.2.nii.gz", "box": [BOX], "label": [2], "patient": 7, "excluded": [[0, 0, 0, 9, 9, 9]]}
    study = load(tmp_path, {"training": [entry], "validation": [{"image": "gone.mhd", "box": [], "label": []}]})
    (case,), (missing,) = study.training, study.validation
    assert (study.listed, study.problems) == (True, [])
    assert (case.source.scan_id, case.source.patient) == ("a.1.2", patient_hash("7"))
    assert (case.nodules.boxes.tolist(), case.nodules.labels.tolist(), len(case.excluded)) == ([BOX], [2], 1)
    with pytest.raises(LungdetError, match=r"gone\.mhd does not exist"):
        read_scan(missing.source)


def test_images_lie_under_the_dataset_dir_if_one_is_given(tmp_path):
    path = write_volume(tmp_path / "data" / "x" / "a.nii")
    study = load(tmp_path, {"training": [{"image": "x\\a.nii", "box": []}]}, dataset_dir=tmp_path / "data")
    assert study.training[0].source.path == path


@pytest.mark.parametrize("image", ["a.nrrd", "dicom"])
@pytest.mark.parametrize(
    ("declared", "box"),
    [
        ({"coordinates": "RAS"}, [-34, -45.4, -94, 4, 3, 8]),
        ({"box_format": "corners"}, [32, 43.9, -98, 36, 46.9, -90]),
        ({"coordinates": "voxel"}, [5, 9, 3, 5, 5, 4]),
        ({"coordinates": "voxel", "box_format": "corners"}, [2.5, 6.5, 1, 7.5, 11.5, 5]),
    ],
)
def test_a_list_or_an_entry_may_declare_its_convention(tmp_path, image, declared, box):
    write_volume(tmp_path / "a.nrrd")
    write_series(tmp_path / "dicom")
    entry = {"image": image, "box": [box]}
    for content in ({**declared, "training": [entry]}, {"training": [entry | declared]}):
        np.testing.assert_allclose(load(tmp_path, content).training[0].nodules.boxes, [BOX])


def test_an_entry_without_boxes_can_be_searched_but_is_never_healthy(tmp_path):
    study = load(tmp_path, {"training": [{"image": "a.nii"}], "validation": [{"image": "b.nii"}]})
    assert (study.training, [type(case) for case in study.validation]) == ([], [Unlabelled])
    assert kinds(study.problems) == [("no_labels", "failed")] * 2
    (case,) = cases_from_entries([{"image": "a.nii"}], tmp_path)
    assert kinds(box_problems(case, SHAPE, np.eye(4))) == [("no_labels", "failed")]


@pytest.mark.parametrize("labels", [{"box": [BOX], "coordinates": "voxel"}, {"mask": "m.nii"}, {"markups": "m.json"}])
def test_labels_that_cannot_be_had_cost_only_their_own_scan(tmp_path, labels):
    study = load(tmp_path, {"training": [{"image": "a.nii", **labels}, {"image": "b.nii", "box": []}]})
    assert [case.source.scan_id for case in study.training] == ["b"]
    assert [event.details["scan_id"] for event in study.problems] == ["a"]


def test_entries_for_one_scan_are_merged_and_scans_with_one_name_are_not(tmp_path):
    other = [0, 0, 0, 5, 5, 5]
    entries = [("x/a.nii", BOX), ("y/a.nii", BOX), ("x/a.nii", other), ("x/a.nii", BOX)]
    first, second = load(tmp_path, {"training": [{"image": i, "box": [b]} for i, b in entries]}).training
    assert (first.nodules.boxes.tolist(), second.nodules.boxes.tolist()) == ([BOX, other], [BOX])
    assert first.source.scan_id != second.source.scan_id


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"box": [[1, 2, 3, 4]]}, "six finite numbers"),
        ({"box": [[1, 2, 3, 4, 5, None]]}, "six finite numbers"),
        ({"box": [BOX], "label": []}, "one class number"),
        ({"box": [], "label": [0]}, "one class number"),
        ({"box": [BOX], "label": [-1]}, "one class number"),
        ({"box": [BOX], "coordinates": "pixels"}, "lps, ras, voxel"),
        ({"box": [BOX], "mask": "m.nii"}, "both"),
        ({"image": None}, "must be the path"),
    ],
)
def test_a_malformed_entry_is_named(tmp_path, entry, message):
    with pytest.raises(LungdetError, match=f"validation entry 2: .*{message}"):
        load(tmp_path, {"validation": [{"image": "a.nii"}, {"image": "b.nii"} | entry]})


@pytest.mark.parametrize(
    ("text", "message"),
    [("{,}", "line 1, column 2"), ("[]", "lists no scans"), ('{"training": [], "training": []}', "twice")],
)
def test_a_malformed_list_is_refused(tmp_path, text, message):
    (tmp_path / "list.json").write_text(text)
    with pytest.raises(LungdetError, match=message):
        load_study(data_list=tmp_path / "list.json")


def test_a_folder_of_several_series_needs_one_chosen(tmp_path):
    write_series(tmp_path / "p", ct_slices(series="1.2.3"), "A")
    write_series(tmp_path / "p", ct_slices(chest(1), series="1.2.4"), "B")
    unchosen, chosen = cases_from_entries([{"image": "p"}, {"image": "p", "series": "1.2.4"}], tmp_path)
    np.testing.assert_array_equal(read_scan(chosen.source).hu, chest(1))
    with pytest.raises(LungdetError, match="2 scans"):
        read_scan(unchosen.source)


def test_a_saved_list_loads_back_to_the_same_cases_and_names_no_patient(tmp_path):
    scans = tmp_path / "scans"
    write_series(scans / "p", ct_slices(series="1.2.3"), "A")
    gone = write_series(scans / "p", ct_slices(series="1.2.4"), "B")
    shutil.copytree(scans / "p", scans / "q")
    write_volume(scans / "a.mha")
    (tmp_path / "rows.csv").write_text("file,patient,x,y,z,diameter\na.mha,Jane Doe,1,2,3.25,4\n")
    cases = load_study(dataset_dir=scans, annotations=tmp_path / "rows.csv", excluded=tmp_path / "rows.csv").training
    save_data_list(tmp_path / "out" / "split.json", cases[:2], cases[2:4])

    def summary(cases):
        return [(c.source, c.nodules.boxes.tolist(), c.excluded.boxes.tolist()) for c in cases]

    again = load_study(data_list=tmp_path / "out" / "split.json")
    assert (summary(again.training), summary(again.validation)) == (summary(cases[:2]), summary(cases[2:4]))
    text = (tmp_path / "out" / "split.json").read_text()
    assert PATIENT_ID not in text
    assert "Jane" not in text

    for file in gone:
        file.unlink()
    with pytest.raises(LungdetError, match="missing"):  # and is not replaced by the other series in its folder
        read_scan(load_study(data_list=tmp_path / "out" / "split.json").validation[0].source)
