"""Masks whose values or files have names: an organ must not become a nodule."""

import pytest

from tests.labels.writing import SECOND_BOX, boxes, load, mask, messages, write, write_segmentation
from tests.writing import write_volume


def test_an_unknown_segment_beside_an_organ_needs_a_choice(scan, tmp_path):
    file = write_segmentation(tmp_path / "a.seg.nrrd", [mask(1, 2)], [("Stomach", 0, 1), ("Liver", 0, 2)])
    assert "'Stomach', 'Liver'. Say which" in messages(load(scan, file).problems)


def test_one_mask_for_each_structure_is_chosen_from_like_segments(scan, tmp_path):
    labels = tmp_path / "labels"
    write_volume(labels / "a" / "mask_PTV.nii.gz", mask(1, 0))
    write_volume(labels / "a" / "mask_GTV-1.nii.gz", mask(0, 1))
    assert "'gtv 1', 'ptv'. Say which" in messages(load(scan, labels).problems)
    assert "no structure named tumor" in messages(load(scan, labels, structures=("tumor",)).problems)
    assert boxes(load(scan, labels, structures=("GTV*",)).training) == {"a": [SECOND_BOX]}


SEGMENTS = {"label_info": [{"name": "left lung", "idx": 1}, {"name": "nodule", "idx": 2}]}


@pytest.mark.parametrize(
    ("folder", "name", "content"),
    [
        ("labelsTr", "dataset.json", {"labels": {"background": 0, "lung": [1, 2], "tumor": 2}}),
        ("labels/final", "datastore_v2.json", {"objects": {"a": {"labels": {"final": {"info": SEGMENTS}}}}}),
    ],
)
def test_mask_values_are_named_by_regions_and_by_monai_label(scan, tmp_path, folder, name, content):
    write(tmp_path / name, content)
    write_volume(tmp_path / folder / "a.nii.gz", mask(1, 2))
    assert boxes(load(scan, tmp_path / folder).training) == {"a": [SECOND_BOX]}


def test_masks_in_a_folder_such_as_nodule_mask_are_no_scans(scan, tmp_path):
    write_volume(tmp_path / "nodule_mask" / "a.nii.gz", mask(0, 1))
    assert boxes(load(tmp_path, tmp_path).training) == {"a": [SECOND_BOX]}


def test_a_table_of_a_saved_slicer_scene_does_not_spoil_its_labels(scan, tmp_path):
    write_volume(tmp_path / "labels" / "a" / "Segmentation-label.nrrd", mask(0, 1))
    write(tmp_path / "labels" / "a" / "Table.tsv", "Segment\tVolume mm3\nSegment_1\t11.5\n")
    write(tmp_path / "labels" / "a" / "Table.schema.tsv", "columnName\ttype\nSegment\tstring\n")
    assert boxes(load(scan, tmp_path / "labels").training) == {"a": [SECOND_BOX]}
