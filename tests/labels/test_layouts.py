"""Folders of label files, and the datasets of segmentation and detection frameworks."""

import pickle

import pytest

from lungdet.cohort import inputs
from lungdet.errors import LungdetError
from lungdet.labels.common import LabelOptions
from lungdet.labels.datalist import cases_from_entries
from lungdet.labels.study import load_study
from lungdet.settings import Settings
from tests.labels.writing import FIRST_BOX, SECOND_BOX, boxes, load, mask, messages, roi, write, write_markups
from tests.writing import write_volume

CLASSES = LabelOptions(classes=("solid", "ggo"))


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/{}.nii.gz", "labels/{}.nii.gz"),
        ("imagesTr/{}_0000.nii.gz", "labelsTr/{}.nii.gz"),
        ("img/img{}.nii", "label/label{}.nii"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("lung_{}_ct.nii", "lung_{}_seg.nii"),
        ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz"),
        ("p{}/image.nii.gz", "p{}/mask_GTV-1.nii.gz"),
        ("LNDb-{}.mhd", "masks/LNDb-{}_rad1.mhd"),
        ("p{}.nrrd", "p{}_nodule1.nrrd"),
        ("p{}.nii", "labels/final/p{}.nii"),
        ("sub-{}/ct/sub-{}_ct.nii", "derivatives/labels/sub-{}/ct/sub-{}_label-lesion_mask.nii"),
    ],
)
def test_masks_in_one_tree_with_their_scans_are_matched_by_name(tmp_path, image, label):
    for name, values in (("001", mask(1, 0)), ("002", mask(0, 1))):
        write_volume(tmp_path / image.replace("{}", name))
        write_volume(tmp_path / label.replace("{}", name), values)
    study = load(tmp_path, tmp_path)
    assert (list(boxes(study.training).values()), study.problems) == ([[FIRST_BOX], [SECOND_BOX]], [])


def test_a_mask_of_an_absent_scan_is_not_given_to_one_with_a_shorter_name(scan):
    write_volume(scan.parent / "labels" / "a_2.nii", mask())
    with pytest.raises(LungdetError, match="Nothing in"):
        load(scan, scan.parent / "labels")


def test_masks_of_organs_beside_the_nodules_are_left_out(scan):
    write_volume(scan.parent / "labels" / "a" / "lung_nodules.nii", mask())
    write_volume(scan.parent / "labels" / "a" / "lung_upper_lobe_left.nii", mask(0, 1))
    assert boxes(load(scan, scan.parent / "labels").training) == {"a": [FIRST_BOX]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.pkl", pickle.dumps([1])),
        ("b.json", '{"boxes": []}'),
        ("b.mrk.json", "{"),
        ("b.txt", "0 0.5 0.5"),
        ("b.png", b"\x89PNG"),
    ],
)
def test_while_a_label_file_cannot_be_read_no_scan_is_healthy_for_want_of_one(scan, name, content):
    for other in "bc":
        write_volume(scan / f"{other}.nii")
    labels = write_markups(scan.parent / "labels" / "a.json", roi()).parent
    for file, data in {name: content, "README.md": "Notes", "a.png": b"\x89PNG"}.items():
        write(labels / file, data)
    study = load(scan, labels)
    assert list(boxes(study.training)) == ["a"]
    assert [event.details["scan_id"] for event in study.problems] == ["b", "c"]
    assert name in study.problems[0].message


def test_an_unreadable_file_for_no_known_scan_leaves_no_scan_healthy(scan):
    write_volume(scan / "b.nii")
    write_markups(scan.parent / "labels" / "a.json", roi())
    write(scan.parent / "labels" / "all.pkl", pickle.dumps([1]))
    study = load(scan, scan.parent / "labels")
    assert list(boxes(study.training)) == ["a"]
    assert [event.kind for event in study.problems] == ["unreadable_labels", "no_labels"]


def test_luna16s_two_tables_in_one_folder_are_told_apart(scan):
    write(scan / "annotations.csv", "seriesuid,x,y,z,d\na,1,2,3,4")
    write(scan / "annotations_excluded.csv", "seriesuid,x,y,z,d\na,50,2,3,-1")
    (case,) = load(scan, scan).training
    assert (len(case.nodules), len(case.excluded)) == (1, 1)


@pytest.mark.parametrize("folder", [".", "labels"])
def test_only_monai_labels_submitted_labels_count(scan, folder):
    write_volume(scan / "b.nii")
    write(scan / "datastore_v2.json", {"objects": {}})
    write_markups(scan / "labels" / "final" / "a.json", roi())
    for name in "ab":
        write_markups(scan / "labels" / "original" / f"{name}.json", roi((50, 0, 0)))
    study = load(scan, scan / folder)
    assert boxes(study.training) == {"a": [[1, 2, 3, 6, 6, 6]]} and "draft" in messages(study.problems)


def test_a_hosts_entry_may_name_its_label_files(scan):
    image = scan / "a.nii.gz"
    markups, masks = write_markups(scan / "x.json", roi()), [write_volume(scan / f"{k}.nii", mask(2, 0)) for k in "yz"]
    entries = [{"image": image, "label": markups}, {"image": str(image), "label": [*map(str, masks)]}]
    first, second = cases_from_entries(entries, scan, CLASSES)
    assert first.nodules.boxes.tolist() == [[1, 2, 3, 6, 6, 6]]
    assert (boxes([second]), second.nodules.labels.tolist()) == ({"a": [FIRST_BOX]}, [1])


@pytest.mark.parametrize(
    ("values", "options", "labels", "said"),
    [
        ((1, 2), {"classes": ("solid", "ggo")}, [0, 1], ""),
        ((1, 1), {"classes": ("solid", "ggo")}, [0, 0], "ggo have no box"),
        ((1, 3), {"classes": ("solid", "ggo")}, None, "the value 3"),
        ((7, 255), {}, [0, 0], ""),
        ((1, 2), {"structures": ("2",)}, [0], ""),
        ((4, 9), {"structures": ("9", "4"), "classes": ("solid", "ggo")}, [1, 0], ""),
    ],
)
def test_mask_values_are_the_classes_from_one(scan, values, options, labels, said):
    study = load(scan, write_volume(scan.parent / "a.nii", mask(*values)), **options)
    assert [case.nodules.labels.tolist() for case in study.training] == ([labels] if labels else [])
    text = messages(study.problems + study.warnings)
    assert said in text and bool(text) == bool(said)


@pytest.mark.parametrize("channel", ["", "_0000"])
def test_a_decathlon_list_is_read_and_its_test_scans_can_be_searched(tmp_path, channel):
    for name in ("imagesTr/lung_001", "imagesTs/lung_002"):
        write_volume(tmp_path / f"{name}{channel}.nii.gz")
    write_volume(tmp_path / "labelsTr" / "lung_001.nii.gz", mask(1, 2))
    content = {"numTraining": 1, "labels": {"0": "background", "1": "lung", "2": "cancer"}}
    content["training"] = [{"image": "./imagesTr/lung_001.nii.gz", "label": "./labelsTr/lung_001.nii.gz"}]
    path = write(tmp_path / "dataset.json", content | {"test": ["./imagesTs/lung_002.nii.gz"]})
    settings = Settings(data_list_file_path=path)
    assert boxes(inputs.cases_to_evaluate(settings)) == {f"lung_001{channel}": [SECOND_BOX]}
    assert list(boxes(inputs.cases_to_detect(settings))) == [f"lung_002{channel}"]


@pytest.mark.parametrize("way", ["list", "folder", "both folders"])
def test_an_nnunet_dataset_gives_classes_by_name_and_no_scan_without_a_mask(tmp_path, way):
    for name in ("imagesTr/p1_0000", "imagesTr/p1_0001", "imagesTr/p2_0000", "imagesTs/p3_0000"):
        write_volume(tmp_path / f"{name}.nii.gz")
    write_volume(tmp_path / "labelsTr" / "p1.nii.gz", mask(1, 2))
    path = write(
        tmp_path / "dataset.json", {"labels": {"background": 0, "GGO": 1, "solid": 2}, "file_ending": ".nii.gz"}
    )
    keys = {"list": {"data_list": path}, "folder": {"dataset_dir": tmp_path}}
    study = load_study(
        **keys.get(way, {"dataset_dir": tmp_path / "imagesTr", "annotations": tmp_path / "labelsTr"}), options=CLASSES
    )
    assert [case.nodules.labels.tolist() for case in study.training] == [[1, 0]]
    assert [event.details["scan_id"] for event in study.problems] == ["p2_0000"]


def test_an_nndetection_task_gives_instances_their_classes_and_has_a_test_set(tmp_path):
    path = write(tmp_path / "dataset.json", {"labels": {"0": "ggo", "1": "solid"}, "modalities": {"0": "CT"}})
    for part, values, instances in (("Tr", mask(1, 2), {"1": 1, "2": 1}), ("Ts", mask(1, 1), {"1": 0})):
        write_volume(tmp_path / "raw_splitted" / f"images{part}" / f"{part}_0000.nii.gz")
        write_volume(tmp_path / "raw_splitted" / f"labels{part}" / f"{part}.nii.gz", values)
        write(tmp_path / "raw_splitted" / f"labels{part}" / f"{part}.json", {"instances": instances})
    study = load_study(data_list=path, options=CLASSES)
    assert [case.nodules.labels.tolist() for case in (*study.training, *study.validation)] == [[0, 0], [1]]
    assert (study.listed, study.problems) == (True, [])


@pytest.mark.parametrize(
    ("sections", "section", "expected"),
    [
        (["testing"], None, "testing"),
        (["validation", "test"], None, "validation"),
        (["val", "test"], "testing", "test"),
    ],
)
def test_the_testing_section_is_scored_if_it_is_chosen_or_the_only_one(tmp_path, sections, section, expected):
    content = {name: [{"image": f"{name}.nii", "box": []}] for name in ("training", *sections)}
    settings = Settings(data_list_file_path=write(tmp_path / "list.json", content), section=section)
    assert (
        list(boxes(inputs.cases_to_evaluate(settings))) == list(boxes(inputs.cases_to_detect(settings))) == [expected]
    )
    assert list(boxes(inputs.study(settings).training)) == ["training"]


def test_mirrored_labels_are_not_scored_until_their_convention_is_given(scan):
    keys = {"dataset_dir": scan, "annotations": write(scan.parent / "rows.csv", "scan,x,y,z,d\na,-34,-45,-94,4")}
    with pytest.raises(LungdetError, match="--coordinates ras"):
        inputs.cases_to_evaluate(Settings(**keys))
    assert boxes(inputs.cases_to_evaluate(Settings(**keys, coordinates="ras"))) == {"a": [[34, 45, -94, 4, 4, 4]]}
