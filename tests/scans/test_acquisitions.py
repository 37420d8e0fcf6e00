import numpy as np
import pytest

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.preprocess.cache import fingerprint
from lungdet.scans.discovery import find_scans, series_uid
from lungdet.scans.series import read_frames
from tests.writing import chest, ct_slices, enhanced_ct, item, kinds, read_only_scan, write_series

pytestmark = pytest.mark.usefixtures("without_plausibility")


def acquisition(seed, shift_mm=0.0, numbers=range(1, 13), **tags):
    slices = ct_slices(chest(seed), **tags)
    for dataset, number in zip(slices, numbers, strict=True):
        x, y, z = dataset.ImagePositionPatient
        dataset.ImagePositionPatient, dataset.InstanceNumber = [x, y, z + shift_mm], number
    return slices


def assert_two_scans(folder, shift_mm):
    sources = find_scans(folder)
    assert [source.scan_id for source in sources] == ["1.2.3_acq1", "1.2.3_acq2"]
    assert [series_uid(source.scan_id) for source in sources] == ["1.2.3"] * 2
    for seed, source in enumerate(sources):
        scan = read_scan(source)
        np.testing.assert_array_equal(scan.hu, chest(seed))
        assert scan.affine[2, 2:] == pytest.approx((2, -100 + seed * shift_mm))
        assert kinds(scan.events) == [("several_acquisitions", "ok")]
    assert fingerprint(sources[0]) != fingerprint(sources[1])
    return sources


@pytest.mark.parametrize("shift_mm", [0, 0.6, 1, 17])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"AcquisitionNumber": 9}, {"AcquisitionNumber": 10}),
        ({}, {"numbers": range(13, 25)}),
        ({}, {"numbers": range(24, 12, -1)}),
        ({"AcquisitionTime": "101500"}, {"AcquisitionTime": "101630.5"}),
        ({"ConvolutionKernel": "B30f"}, {"ConvolutionKernel": "B70f"}),
        ({"numbers": range(1, 25, 2), "AcquisitionNumber": 1}, {"numbers": range(2, 26, 2), "AcquisitionNumber": 2}),
    ],
)
def test_acquisitions_that_cover_the_same_range_become_two_scans(tmp_path, shift_mm, first, second):
    write_series(tmp_path, acquisition(0, **first) + acquisition(1, shift_mm, **second))
    assert_two_scans(tmp_path, shift_mm)


@pytest.mark.parametrize("numbers", [range(1, 13), range(13, 25)])
def test_acquisitions_of_two_regions_far_apart_become_two_scans(tmp_path, numbers):
    write_series(tmp_path, acquisition(0, AcquisitionNumber=1) + acquisition(1, 300, numbers, AcquisitionNumber=2))
    assert_two_scans(tmp_path, 300)


def test_files_lost_where_the_acquisition_number_changes_do_not_split_a_scan(tmp_path):
    after_gap = acquisition(1, 76, range(39, 51), AcquisitionNumber=2)
    write_series(tmp_path, acquisition(0, AcquisitionNumber=1) + after_gap)
    assert kinds(read_only_scan(tmp_path).events) == [("uneven_slices", "degenerate")]


def test_acquisitions_that_differ_only_in_position_are_told_apart_by_their_repeated_numbers(tmp_path):
    write_series(tmp_path, acquisition(0) + acquisition(1, 1))
    assert_two_scans(tmp_path, 1)


def test_two_acquisitions_that_each_change_their_number_on_the_way(tmp_path):
    slices = acquisition(0) + acquisition(1, 1)
    for index, dataset in enumerate(slices):
        dataset.AcquisitionNumber = index // 4
    write_series(tmp_path, slices)
    assert_two_scans(tmp_path, 1)


def test_two_stacks_in_one_multiframe_file(tmp_path):
    dataset, other = enhanced_ct(chest(0), range(12)), enhanced_ct(chest(1), range(12))
    frames = np.concatenate([dataset.pixel_array, other.pixel_array])
    dataset.PerFrameFunctionalGroupsSequence.extend(other.PerFrameFunctionalGroupsSequence)
    for index, group in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        group.FrameContentSequence = [item(TemporalPositionIndex=1 + index // 12)]
    dataset.set_pixel_data(frames, "MONOCHROME2", 16, generate_instance_uid=False)
    write_series(tmp_path, [dataset])
    _, second = assert_two_scans(tmp_path, 0)
    assert [frame.index for frame in read_frames(second)] == list(range(12, 24))


def test_one_slice_stands_for_its_own_acquisition(tmp_path):
    files = write_series(tmp_path, acquisition(0) + acquisition(1, 1, range(13, 25)))
    np.testing.assert_array_equal(read_only_scan(files[20]).hu, chest(1))


def test_a_coronal_stack_in_the_axial_series_is_a_scan_of_its_own(tmp_path):
    coronal = acquisition(1, 0, range(13, 25), orientation=(1, 0, 0, 0, 0, -1), step=(0, 2, 0))
    write_series(tmp_path, acquisition(0) + coronal)
    assert [read_scan(source).affine[:3, 2].tolist() for source in find_scans(tmp_path)] == [[0, 0, 2], [0, 2, 0]]


@pytest.mark.parametrize("thickness", [2, 4])
@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("AcquisitionNumber", [1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3]),
        ("AcquisitionNumber", range(12)),
        ("AcquisitionNumber", [1, 2, 2, 1, 1, 1, 2, 1, 2, 2, 2, 1]),
        ("InstanceNumber", [1, 10, 11, 12, 2, 3, 4, 5, 6, 7, 8, 9]),
        ("InstanceNumber", [1, 2, 3, 4] * 3),
        ("AcquisitionTime", [f"1015{10 * (k // 4):02}" for k in range(12)]),
    ],
)
def test_tags_that_vary_within_one_stack_do_not_divide_it(tmp_path, keyword, values, thickness):
    slices = ct_slices(SliceThickness=thickness)
    for dataset, value in zip(slices, values, strict=True):
        setattr(dataset, keyword, value)
    write_series(tmp_path, slices)
    scan = read_only_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu, chest())
    assert scan.events == ()


def test_slices_that_were_stored_twice_under_new_numbers_are_one_scan(tmp_path):
    write_series(tmp_path, acquisition(0) + acquisition(0, 0, range(13, 25))[2:8])
    assert kinds(read_only_scan(tmp_path).events) == [("duplicate_slices", "ok")]


@pytest.mark.parametrize("folders", [("a", "a"), ("a", "b")])
@pytest.mark.parametrize("number", [1, 2])
def test_acquisitions_that_share_one_position_are_one_scan_with_a_warning(tmp_path, folders, number):
    write_series(tmp_path / folders[0], acquisition(0, AcquisitionNumber=1), "A")
    write_series(tmp_path / folders[1], acquisition(1, 22, range(13, 25), AcquisitionNumber=number)[:6], "B")
    scan = read_only_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu, np.dstack([chest(0), chest(1)[:, :, 1:6]]))
    assert kinds(scan.events) == [("overlapping_slices", "ok")]


def test_phases_that_no_tag_tells_apart_are_refused(tmp_path):
    write_series(tmp_path, acquisition(0) + acquisition(1))
    with pytest.raises(LungdetError, match="different images of one position"):
        read_only_scan(tmp_path)
