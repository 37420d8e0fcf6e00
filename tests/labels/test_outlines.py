"""The reference outlines that come with labels."""

import pickle

import nibabel
import numpy as np
import pydicom
import pytest

from lungdet.geometry import to_indices, transform_points
from lungdet.labels.common import LabelOptions
from lungdet.labels.reference import read_reference
from lungdet.labels.study import load_study
from lungdet.records import PackedOutline
from tests.labels.test_dicom_labels import SQUARE, lidc_xml, nodule, outline, write_rtstruct, write_seg
from tests.labels.writing import load, mask, only_case, write
from tests.writing import MARK_MM, ORIGIN, SHAPE, SPACING, write_series, write_volume

VOXEL_MM3 = np.prod(SPACING)


def volume(drawn):
    return drawn.fraction.sum() * abs(np.linalg.det(drawn.affine))


def points(drawn):
    return transform_points(np.argwhere(drawn.fraction > 0.5), drawn.affine)


def test_a_packed_outline_is_small_and_keeps_what_is_inside():
    fraction = np.zeros((64, 64, 64), np.float32)
    fraction[30, 30, 30:35] = 0.001, 0.499, 0.5, 0.501, 1
    packed = pickle.loads(stored := pickle.dumps(PackedOutline(fraction, np.eye(4))))
    assert len(stored) < 1000
    assert packed.fraction.dtype == np.float32
    np.testing.assert_allclose(packed.fraction, fraction, atol=1 / 500)
    assert np.array_equal(packed.fraction > 0.5, fraction > 0.5)


@pytest.mark.parametrize("form", ["mask", "seg"])
def test_each_nodule_of_a_mask_has_its_own_voxels(tmp_path, form):
    write_series(tmp_path / "scans" / "a")
    values = mask(1, 1)
    values[4, 8, 3] = 0
    path = (
        write_volume(tmp_path / "a.nrrd", values) if form == "mask" else write_seg(tmp_path / "s", values, ["Nodule"])
    )
    case = only_case(load(tmp_path / "scans", path))
    assert [volume(one) / VOXEL_MM3 for one in case.outlines] == pytest.approx([17, 12])
    np.testing.assert_allclose(np.vstack([*map(points, case.outlines)]), np.argwhere(values) * SPACING + ORIGIN)


def test_the_outline_of_several_readers_has_their_mean_volume_and_what_all_drew(scan, tmp_path):
    for reader, width in enumerate((3, 5, 7), 1):
        values = np.zeros(SHAPE, np.uint8)
        values[4 : 4 + width, 6:12, 3:6] = 1
        write_volume(tmp_path / "labels" / f"a_rad{reader}.nrrd", values)
    (drawn,) = only_case(load(scan, tmp_path / "labels")).outlines
    assert volume(drawn) == pytest.approx(5 * 6 * 3 * VOXEL_MM3)
    assert np.unique(np.round((points(drawn)[:, 0] - ORIGIN[0]) / SPACING[0])).tolist() == [4, 5, 6, 7, 8]


def test_lidcs_xml_and_an_rtstruct_give_what_their_contours_enclose(tmp_path):
    write_series(scans := tmp_path / "scans")
    (drawn,) = only_case(load(scans, write(tmp_path / "1.xml", lidc_xml(nodule(outline(*SQUARE)))))).outlines
    assert (volume(drawn), *points(drawn).mean(axis=0)) == pytest.approx((25 * VOXEL_MM3, *MARK_MM))

    squares = [(36, 45, z, 3) for z in (-94, -92, -90)] + [(36, 45, -92, 1)]  # the last is a hole
    (drawn,) = only_case(load(scans, write_rtstruct(tmp_path / "rs", {"GTV": squares}), structures=("GTV",))).outlines
    assert (volume(drawn), *points(drawn).mean(axis=0)) == pytest.approx(((3 * 36 - 4) * 2, 36, 45, -92))


def test_outlines_stay_with_their_nodules_where_a_list_repeats_a_scan(scan, tmp_path):
    labels = [write_volume(tmp_path / "a.nrrd", mask()), write(tmp_path / "a.csv", "x,y,z\n42,41,-83\n")]
    entries = [{"image": "scans/a.nii.gz", "label": path.name} for path in (labels[1], labels[0], labels[0])]
    case = only_case(load_study(data_list=write(tmp_path / "list.json", {"training": entries})))
    assert (case.unsized, case.outline(0), volume(case.outline(1))) == ((0,), None, pytest.approx(18 * VOXEL_MM3))


def test_the_real_rtstruct_has_its_contours_volume_and_lies_in_its_mask(real_data):
    path = real_data / "labels" / "113_HM10395-rtstruct.dcm"
    reference = read_reference(path, None, ["113_HM10395"], LabelOptions(structures=("Tumor*",)))
    (drawn,) = reference.cases["113_HM10395"].outlines
    image = nibabel.load(real_data / "more_scans" / "113_HM10395_mask.nii.gz")
    values = np.asanyarray(image.dataobj) > 0
    dataset = pydicom.dcmread(path)
    (number,) = (roi.ROINumber for roi in dataset.StructureSetROISequence if roi.ROIName.startswith("Tumor"))
    (tumour,) = (roi for roi in dataset.ROIContourSequence if roi.ReferencedROINumber == number)
    contours = [np.array(contour.ContourData, float).reshape(-1, 3).T for contour in tumour.ContourSequence]
    areas = [abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y, _ in contours]  # the shoelace formula
    assert volume(drawn) == pytest.approx(sum(areas) * image.header.get_zooms()[2], rel=0.01)
    indices = np.round(to_indices(points(drawn) * (-1, -1, 1), image.affine)).astype(int)
    assert values[tuple(indices.T)].mean() > 0.95
