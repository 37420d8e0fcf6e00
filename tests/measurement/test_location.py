from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK

from lungdet.anatomy.reading import read_scan
from lungdet.geometry import ellipsoid, shifted_affine
from lungdet.measurement.location import sides, slice_numbers
from lungdet.records import Event, Scan, Source
from lungdet.scans.discovery import find_scans
from tests.writing import MARK, MARK_MM, SHAPE, chest, ct_slices, enhanced_ct, itk_image, write_series

ORIGIN = np.array([300.0, -80, 50])  # x is positive everywhere


def body(*, right=True, left=True):
    """In voxels of 4 mm. Its right lung reaches across the midline, at 200 mm, and touches the left one."""
    hu = np.full((100, 70, 60), -1000, np.int16)
    hu[8:92, 5:65] = 30
    if right:
        hu[ellipsoid(hu.shape, (30, 35, 30), (15, 24, 26))] = hu[30:57, 20:27, 20:40] = hu[57:64, 22:24, 29:31] = -850
    if left:
        hu[ellipsoid(hu.shape, (71, 35, 30), (14, 24, 26))] = -850
    affine = np.diag([4.0, 4, 4, 1])
    affine[:3, 3] = ORIGIN
    return Scan(hu, affine)


# In the right lung, in its tongue past the midline, in a mass beside it, beside the left lung, and in that.
POINTS = ORIGIN + 4 * np.array([[25, 30, 30], [52, 23, 30], [47, 40, 30], [55, 40, 30], [75, 30, 30]])
EXPECTED = ["right", "right", "right", "left", "left"]


def test_the_side_is_that_of_the_nearest_lung_whatever_the_origin_and_the_axes():
    scan = body()
    turned = Scan(scan.hu[::-1].transpose(2, 0, 1), shifted_affine(scan.affine, np.array([99, 0, 0]))[:, [2, 0, 1, 3]])
    turned.affine[:, 1] *= -1
    assert sides(scan, POINTS) == sides(turned, POINTS) == EXPECTED


def test_a_single_lung_has_its_side_also_past_the_midline():
    assert sides(body(left=False), POINTS[[0, 1, 4]]) == ["right", "right", "left"]
    assert sides(body(right=False), POINTS[[0, 4]]) == ["right", "left"]


def test_half_a_chest_has_the_side_of_its_flank_and_a_small_crop_has_none():
    scan = body()

    def crop(start, stop):
        return Scan(scan.hu[tuple(map(slice, start, stop))], shifted_affine(scan.affine, np.array(start)))

    assert sides(crop((0, 0, 0), (47, 70, 60)), POINTS[:1]) == ["right"]
    assert sides(crop((56, 0, 0), (100, 70, 60)), POINTS[4:]) == ["left"]
    assert sides(crop((12, 22, 22), (30, 38, 38)), POINTS[:1]) == [None]


def test_a_scan_without_orientation_has_no_side():
    assert sides(replace(body(), events=(Event("no_orientation", ""),)), POINTS[:1]) == [None]


def slice_of(path, points=(MARK_MM,)):
    (source,) = find_scans(path)
    return slice_numbers(source, read_scan(source), np.array(points))


def test_a_dicom_slice_is_its_instance_number_or_frame_also_where_one_is_missing(tmp_path):
    datasets = ct_slices()
    write_series(tmp_path / "gap", datasets[:1] + datasets[2:])
    assert slice_of(tmp_path / "gap", [MARK_MM, (34, 45, 0)]) == [datasets[MARK[2]].InstanceNumber, None]
    order = np.roll(np.arange(SHAPE[2]), 5).tolist()
    write_series(tmp_path / "enhanced", [enhanced_ct(chest(), order)])
    assert slice_of(tmp_path / "enhanced") == [order.index(MARK[2]) + 1]


@pytest.mark.parametrize(("axes", "expected"), [("LPS", 3), ("RAI", 8), ("SPL", 3), ("PIR", 8)])
def test_a_volumes_slice_is_its_own_index_from_head_to_foot(tmp_path, axes, expected):
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(itk_image(chest()), axes), tmp_path / "a.nii")
    assert slice_of(tmp_path / "a.nii") == [expected]


def test_the_real_tumour_is_on_the_left(real_data):
    scan = read_scan(Source("a", Path(real_data / "scans/LIDC-IDRI-0001.nii.gz")))
    assert sides(scan, np.array([[56.2, 86.3, -115.9], [-56.2, 86.3, -115.9]])) == ["left", "right"]
