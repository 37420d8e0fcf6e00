"""DICOM series whose tags are absent, contradictory or unusual, and series that have lost files."""

import numpy as np
import pytest
from pydicom import DataElement, uid
from pydicom.encaps import encapsulate

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.scans.discovery import find_scans
from tests.writing import chest, compress, ct_slices, enhanced_ct, item, kinds, read_only_scan, write_series

pytestmark = pytest.mark.usefixtures("without_plausibility")


def read(folder, slices):
    write_series(folder, slices)
    return read_only_scan(folder)


@pytest.mark.parametrize(
    ("kept", "tags", "missing"),
    [
        (slice(0, 5), {}, 7),  # numbered 12 to 8
        (slice(5, 12), {"ImagesInAcquisition": 12}, 5),
        (slice(4, 9), {"NumberOfSeriesRelatedInstances": 12}, 7),
    ],
)
def test_files_absent_from_an_end_are_counted_from_the_numbers(tmp_path, kept, tags, missing):
    scan = read(tmp_path, ct_slices(**tags)[kept])
    np.testing.assert_array_equal(scan.hu, chest()[:, :, kept])
    assert [(event.kind, event.details) for event in scan.events] == [("missing_slices", {"slices": missing})]


@pytest.mark.parametrize("first", [0, 1, 2, 3001])
def test_the_usual_first_numbers_are_no_sign_of_loss(tmp_path, first):
    slices = ct_slices(ImagesInAcquisition=4)
    for number, dataset in enumerate(slices, first):
        dataset.InstanceNumber = number
    assert read(tmp_path, slices).events == ()


@pytest.mark.parametrize(
    ("step", "thickness", "kept", "expected"),
    [
        (2, 2, range(0, 12, 2), ("slice_gaps", "degenerate")),
        (1, 1, range(0, 12, 2), ("slice_gaps", "ok")),
        (10, 1, range(12), ("slice_gaps", "degenerate")),
        (0.5, 0.5, [0, 1, 2, 5, 6, 10, 11], ("uneven_slices", "degenerate")),
    ],
)
def test_gaps_throughout_the_series_are_reported(tmp_path, step, thickness, kept, expected):
    slices = ct_slices(step=(0, 0, step), SliceThickness=thickness)
    assert kinds(read(tmp_path, [slices[k] for k in kept]).events) == [expected]


@pytest.mark.parametrize("lost", [range(3, 9), range(7), range(5, 12)])
def test_slices_whose_pixels_are_zeroed_are_degenerate_also_at_an_end(tmp_path, lost):
    slices = ct_slices()
    for k in lost:
        slices[k].PixelData = bytes(len(slices[k].PixelData))
    (event,) = read(tmp_path, slices).events
    assert (event.kind, event.status, event.details) == ("zeroed_slices", "degenerate", {"slices": len(lost)})


@pytest.mark.parametrize("name", ["IM{}", "{}.dcm", "slice-{}-copy"])
@pytest.mark.parametrize("kept_bytes", [0, 132, 400])
def test_zeroed_files_at_an_end_fail_the_series_and_are_counted(tmp_path, name, kept_bytes):
    for number, file in enumerate(write_series(tmp_path)[:7], 20):
        content = file.read_bytes()
        file.unlink()
        (tmp_path / name.format(number)).write_bytes(content[:kept_bytes].ljust(len(content), b"\0"))
    with pytest.raises(LungdetError, match="7 of the 12 files"):
        read_only_scan(tmp_path)


@pytest.mark.parametrize("kind", [None, "JPEG2000"])
@pytest.mark.parametrize(
    ("signed", "stored", "tags"),
    [
        (0, [4095], {"PixelPaddingValue": ("US", 4095)}),
        (0, [4000, 4050, 4095], {"PixelPaddingValue": ("US", 4095), "PixelPaddingRangeLimit": ("US", 4000)}),
        (1, [1024], {"PixelPaddingValue": ("SS", 1024)}),  # 0 HU, which tissue has too
    ],
)
def test_padding_becomes_air(tmp_path, kind, signed, stored, tags):
    expected = chest()
    expected[:3] = -1024
    slices = ct_slices(expected)
    for dataset in slices:
        pixels = dataset.pixel_array.copy()
        pixels[:, :3] = np.resize(stored, 3)
        dataset.PixelData, dataset.PixelRepresentation = pixels.tobytes(), signed
        for keyword, (vr, value) in tags.items():
            dataset.add_new(keyword, vr, value)
        if kind:
            compress(dataset, kind)
    assert np.count_nonzero(expected == 0) > 5
    np.testing.assert_array_equal(read(tmp_path, slices).hu, expected)


def test_a_negative_padding_value_may_be_declared_as_unsigned(tmp_path):
    hu = chest()
    slices = ct_slices(hu - 1024, RescaleIntercept=0)
    for dataset in slices:
        dataset.PixelData = np.r_[np.full(20, -200), dataset.pixel_array.ravel()[20:]].astype("<i2").tobytes()
        dataset.add_new("PixelPaddingValue", "US", 2**16 - 200)
    hu[:, 0] = -1024
    np.testing.assert_array_equal(read(tmp_path, slices).hu, hu)


@pytest.mark.parametrize("change", [{"RescaleIntercept": None}, *({"RescaleSlope": one} for one in (None, 0, [0, 1]))])
def test_slices_without_a_rescale_take_their_neighbours(tmp_path, change):
    scan = read(tmp_path, ct_slices()[:8] + ct_slices(**change)[8:])
    np.testing.assert_array_equal(scan.hu, chest())
    assert kinds(scan.events) == [("no_rescale", "recovered")]


@pytest.mark.parametrize(("stated", "status"), [(0, "ok"), (8, "recovered")])
def test_slices_without_a_rescale_that_hold_hu_are_left_alone(tmp_path, stated, status):
    scan = read(tmp_path, ct_slices()[:stated] + ct_slices(chest() - 1024, RescaleIntercept=None)[stated:])
    np.testing.assert_array_equal(scan.hu, chest())
    assert kinds(scan.events) == [("no_rescale", status)]


@pytest.mark.parametrize("change", [{"RescaleIntercept": 0}, {"RescaleIntercept": -824}, {"RescaleSlope": 0.5}])
def test_a_rescale_that_changes_where_the_stored_values_do_not_is_degenerate(tmp_path, change):
    scan = read(tmp_path, ct_slices()[:10] + ct_slices(**change)[10:])
    assert kinds(scan.events) == [("conflicting_rescale", "degenerate")]


def test_a_rescale_that_changes_with_the_stored_values_is_right(tmp_path):
    scan = read(tmp_path, ct_slices()[:6] + ct_slices(chest() - 1024, RescaleIntercept=0)[6:])
    np.testing.assert_array_equal(scan.hu, chest())
    assert scan.events == ()


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"SpacingBetweenSlices": -2}, []),
        ({"SpacingBetweenSlices": 20}, []),  # the table feed; the thickness agrees with the positions
        ({"SpacingBetweenSlices": 4, "SliceThickness": 4}, [("conflicting_geometry", "ok")]),
    ],
)
def test_positions_win_over_a_stated_spacing(tmp_path, tags, expected):
    scan = read(tmp_path, ct_slices(**tags))
    assert (scan.affine[2, 2], kinds(scan.events)) == (2, expected)


@pytest.mark.parametrize(("diameter", "expected"), [(205, []), (410, [("conflicting_geometry", "ok")])])
def test_the_pixel_spacing_is_compared_with_the_field_of_view(tmp_path, diameter, expected):
    hu = np.tile(chest(), (13, 16, 1))[:256, :, :3]
    assert kinds(read(tmp_path, ct_slices(hu, ReconstructionDiameter=diameter)).events) == expected


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"PixelSpacing": None}, "its PixelSpacing is absent"),
        ({"PixelSpacing": [0, 0]}, "its PixelSpacing is not positive"),
        ({"ImagePositionPatient": None}, "its ImagePositionPatient is absent"),
        ({"ImageOrientationPatient": [1, 0, 0, 0.5, 0.866, 0]}, "right angle"),
        ({"PixelSpacing": None, "ImageType": ["DERIVED", "SECONDARY"]}, "its PixelSpacing is absent"),
        ({"Rows": 8}, "does not match its data"),
        ({"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7}, "does not match its data"),
    ],
)
def test_a_series_with_a_bad_tag_fails_with_that_tag(tmp_path, tags, cause):
    with pytest.raises(LungdetError, match=cause):
        read(tmp_path, ct_slices(**tags))


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "MIP"]}, "maximum intensity"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]}, "maximum intensity"),
        ({"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "Lung_MIP 10mm"}, "maximum intensity"),
        ({"ImageType": ["DERIVED", "SECONDARY", "MIN IP"]}, "minimum intensity"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]}, "material"),
        ({"RescaleType": "Z_EFF"}, "Z_EFF"),
    ],
)
def test_a_series_that_is_not_in_hu_fails_alone_and_is_skipped_beside_ct(tmp_path, tags, cause):
    with pytest.raises(LungdetError, match=cause):
        read(tmp_path / "derived", ct_slices(series="1.2.4", **tags))
    write_series(tmp_path / "ct")
    assert [source.scan_id for source in find_scans(tmp_path)] == ["1.2.3"]


def test_a_multiframe_mip_is_refused(tmp_path):
    dataset = enhanced_ct(chest(), range(12))
    frame_type = item(FrameType=["DERIVED", "PRIMARY", "VOLUME", "MAXIMUM"])
    dataset.SharedFunctionalGroupsSequence[0].CTImageFrameTypeSequence = [frame_type]
    with pytest.raises(LungdetError, match="maximum intensity"):
        read(tmp_path, [dataset])


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"], "RescaleType": "US"},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "VMI"], "RescaleType": "Hounsfield Unit"},
        {"SeriesDescription": "Chest with MIP protocol", "RescaleType": "HU"},
    ],
)
def test_derived_slices_in_hu_are_read(tmp_path, tags):
    assert read(tmp_path, ct_slices(**tags)).events == ()


@pytest.mark.parametrize(
    "tags",
    [
        {"series": "1.2.5", "SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"series": "1.2.5", "ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"], "StudyInstanceUID": "1.2.8"},
        {"series": "1.2.3", "ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
        {"series": "1.2.5"},
    ],
)
def test_a_screenshot_with_a_position_but_no_spacing_harms_no_series(tmp_path, tags):
    scan = read(tmp_path, ct_slices() + ct_slices(PixelSpacing=None, **tags)[:1])
    np.testing.assert_array_equal(scan.hu, chest())


def test_a_series_without_spacing_fails_and_its_neighbour_does_not(tmp_path):
    write_series(tmp_path, ct_slices() + ct_slices(series="1.2.4", PixelSpacing=None))
    good, bad = find_scans(tmp_path)
    assert read_scan(good).events == ()
    with pytest.raises(LungdetError, match="PixelSpacing"):
        read_scan(bad)


def test_the_private_syntax_of_ge_is_read(tmp_path):
    for number, dataset in enumerate(ct_slices()):
        dataset.PixelData = dataset.pixel_array.astype(">i2").tobytes()
        dataset.file_meta.TransferSyntaxUID = "1.2.840.113619.5.2"
        dataset.save_as(tmp_path / str(number), enforce_file_format=True, implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(read_only_scan(tmp_path).hu, chest())


def test_deflated_files_are_read(tmp_path):
    slices = ct_slices()
    for dataset in slices:
        dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    np.testing.assert_array_equal(read(tmp_path, slices).hu, chest())


@pytest.mark.parametrize(
    ("syntax", "name"), [(uid.MPEG4HP41, "MPEG-4 AVC"), ("1.3.46.670589.33.1.4.1", r"1\.3\.46\.670589\.33\.1\.4\.1")]
)
def test_an_unsupported_transfer_syntax_is_named_and_not_called_damage(tmp_path, syntax, name):
    for number, dataset in enumerate(ct_slices()[:3]):
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.add(DataElement("PixelData", "OB", encapsulate([bytes(64)]), is_undefined_length=True))
        dataset.save_as(tmp_path / str(number), enforce_file_format=True, implicit_vr=False, little_endian=True)
    with pytest.raises(LungdetError, match=f"transfer syntax {name}") as error:
        read_only_scan(tmp_path)
    assert "damaged" not in str(error.value)
