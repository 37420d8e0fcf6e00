import logging
import os
import shutil
import warnings

import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import uid
from pydicom.encaps import encapsulate

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.identities import patient_hash
from lungdet.scans.discovery import find_scans
from lungdet.scans.reading import open_scan
from tests.writing import (
    MARK_MM,
    PATIENT_ID,
    brightest_mm,
    chest,
    compress,
    ct_slices,
    enhanced_ct,
    kinds,
    read_only_scan,
    write_series,
    write_volume,
)

pytestmark = pytest.mark.usefixtures("without_plausibility")


def assert_is_the_chest(scan, events=()):
    np.testing.assert_array_equal(scan.hu, chest())
    assert brightest_mm(scan) == pytest.approx(MARK_MM)
    assert kinds(scan.events) == list(events)


def test_slices_are_ordered_by_position_whatever_their_names_and_numbers(tmp_path):
    files = write_series(tmp_path / "a" / "b")
    (source,) = find_scans(tmp_path)
    assert (source.scan_id, source.path, source.patient) == ("1.2.3", tmp_path / "a" / "b", patient_hash(PATIENT_ID))
    assert find_scans(files[4]) == [source]
    assert_is_the_chest(read_scan(source))


@pytest.mark.parametrize(
    ("orientation", "step", "expected"),
    [
        ((1, 0, 0, 0, 1, 0), (0, 0, -2), (34, 45.4, -106)),  # feet first
        ((-1, 0, 0, 0, -1, 0), (0, 0, 2), (26, 34.6, -94)),  # prone
        ((1, 0, 0, 0, 0.96, -0.28), (0, 0, 2), (34, 45.184, -95.512)),  # gantry tilt
        ((1, 0, 0, 0, 0, -1), (0, 2, 0), (34, 46, -105.4)),  # coronal
    ],
)
def test_a_voxel_lies_where_the_standard_puts_it(tmp_path, orientation, step, expected):
    write_series(tmp_path, ct_slices(orientation=orientation, step=step))
    scan = read_only_scan(tmp_path)
    assert brightest_mm(scan) == pytest.approx(expected)
    assert scan.events == ()


def test_each_slice_has_its_own_slope_and_intercept(tmp_path):
    slices = ct_slices()
    slices[7].RescaleSlope, slices[7].RescaleIntercept = 0.5, -1000
    write_series(tmp_path, slices)
    expected = chest().astype(float)
    expected[:, :, 7] = (expected[:, :, 7] + 1024) * 0.5 - 1000
    np.testing.assert_array_equal(read_only_scan(tmp_path).hu, expected)


@pytest.mark.parametrize("kind", ["RLE", "JPEG", "JPEG2000"])
def test_compressed_slices_read_as_plain_ones(tmp_path, kind):
    slices = ct_slices()
    for dataset in slices:
        compress(dataset, kind)
    write_series(tmp_path, slices)
    assert_is_the_chest(read_only_scan(tmp_path))


@pytest.mark.parametrize("little_endian", [True, False])
def test_files_without_preamble_or_meta_information_are_read(tmp_path, little_endian):
    for number, dataset in enumerate(ct_slices()):
        dataset.PixelData = dataset.pixel_array.astype("<i2" if little_endian else ">i2").tobytes()
        del dataset.file_meta
        dataset.save_as(tmp_path / str(number), implicit_vr=little_endian, little_endian=little_endian)
    assert_is_the_chest(read_only_scan(tmp_path))


@pytest.mark.parametrize("kind", [None, "RLE", "JPEG", "JPEG2000"])
def test_an_enhanced_file_is_placed_and_rescaled_frame_by_frame(tmp_path, kind):
    dataset = enhanced_ct(chest(), np.random.default_rng(0).permutation(12).tolist())
    if kind:
        compress(dataset, kind)
    (file,) = write_series(tmp_path, [dataset])
    assert find_scans(file) == find_scans(tmp_path)
    assert_is_the_chest(read_only_scan(tmp_path))


def test_series_in_one_folder_are_told_apart_and_the_rest_is_passed_over_and_logged(tmp_path, caplog):
    write_series(tmp_path, ct_slices(series="1.2.3"), "A")
    write_series(tmp_path, ct_slices(chest(1), series="1.2.4"), "B")
    write_series(tmp_path, ct_slices(series="1.2.3", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:2], "C")
    write_series(
        tmp_path, ct_slices(series="1.2.5", Modality="SR", SOPClassUID=uid.XRayRadiationDoseSRStorage)[:1], "D"
    )
    write_series(tmp_path, ct_slices(series="1.2.6", Modality="PT"), "E")
    write_series(tmp_path, ct_slices(series="1.2.7", step=(0, 0, 0)), "F")  # bolus tracking
    (dose_screen,) = ct_slices(series="1.2.8", ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])[:1]
    del dose_screen.ImagePositionPatient
    write_series(tmp_path, [dose_screen], "G")
    for name in ("README", "LOCKFILE", "._A1", "notes.xml"):
        (tmp_path / name).write_text("")
    with caplog.at_level(logging.INFO):
        first, second = find_scans(tmp_path)
    assert (first.scan_id, second.scan_id) == ("1.2.3", "1.2.4")
    assert_is_the_chest(read_scan(first))
    for words in ("2 scout", "1 DICOM file(s) without slices", "a screenshot", "3 other file", "not a CT volume"):
        assert words in caplog.text


def test_mr_on_its_own_is_listed_and_refused(tmp_path):
    write_series(tmp_path, ct_slices(Modality="MR", SOPClassUID=uid.MRImageStorage))
    with pytest.raises(LungdetError, match="modality is MR"):
        read_only_scan(tmp_path)


def test_a_series_spread_over_folders_is_one_scan(tmp_path):
    write_series(tmp_path / "a", ct_slices()[:5])
    write_series(tmp_path / "b", ct_slices()[5:])
    assert_is_the_chest(read_only_scan(tmp_path))


def test_scans_that_share_an_id_get_suffixes_that_survive_a_move(tmp_path):
    for folder in ("x", "y"):
        write_series(tmp_path / "here" / folder)
        write_volume(tmp_path / "here" / folder / "ct.1.2.nii.gz")
    ids = [source.scan_id for source in find_scans(tmp_path / "here")]
    assert len(set(ids)) == 4
    assert [scan_id.partition("~")[0] for scan_id in ids] == ["1.2.3", "ct.1.2"] * 2
    assert [source.scan_id for source in find_scans(shutil.move(tmp_path / "here", tmp_path / "there"))] == ids


def test_a_link_back_to_the_root_and_a_dangling_one_lose_and_double_nothing(tmp_path):
    write_volume(tmp_path / "a.nii")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "b.nii").symlink_to(tmp_path / "gone")
    assert [source.scan_id for source in find_scans(tmp_path)] == ["a", "b"]


def test_a_folder_that_may_not_be_listed_fails_as_one_scan(tmp_path, monkeypatch):
    write_series(tmp_path / "locked")
    write_volume(tmp_path / "a.nii")
    scandir = os.scandir

    def refuse(folder):  # permissions would not stop root
        if folder == tmp_path / "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refuse)
    _, locked = find_scans(tmp_path)
    with pytest.raises(LungdetError, match="Permission denied"):
        read_scan(locked)


def test_a_folder_without_scans_is_an_error(tmp_path):
    with pytest.raises(LungdetError, match="holds no scan"):
        find_scans(tmp_path)


def test_a_repeated_slice_is_used_once(tmp_path):
    write_series(tmp_path, ct_slices() + ct_slices()[3:5])
    assert_is_the_chest(read_only_scan(tmp_path), [("duplicate_slices", "ok")])


def test_a_picture_across_the_stack_is_passed_over(tmp_path):
    write_series(tmp_path, ct_slices() + ct_slices(orientation=(0, 1, 0, 0, 0, -1))[:1])
    assert_is_the_chest(read_only_scan(tmp_path), [("stray_slice", "ok")])


@pytest.mark.parametrize(("step", "status"), [(1, "recovered"), (2, "degenerate")])
def test_a_missing_slice_leaves_the_others_in_place(tmp_path, step, status):
    slices = ct_slices(step=(0, 0, step), SliceThickness=step)
    del slices[1]
    write_series(tmp_path, slices)
    scan = read_only_scan(tmp_path)
    assert kinds(scan.events) == [("uneven_slices", status)]
    assert brightest_mm(scan)[2] == pytest.approx(-100 + 3 * step)
    np.testing.assert_array_equal(scan.hu[:, :, 2:], chest()[:, :, 2:])
    np.testing.assert_allclose(scan.hu[:, :, 1], (chest()[:, :, 0] + chest()[:, :, 2]) / 2, atol=0.51)


@pytest.mark.parametrize(
    ("slices", "cause"),
    [
        (lambda: ct_slices() + ct_slices(chest(1)), "different images of one position"),
        (lambda: ct_slices()[:6] + ct_slices(PixelSpacing=[1, 1])[6:], "differ in"),
        (lambda: ct_slices()[:6] + ct_slices(step=(1, 0, 2))[6:], "shifted"),
        (lambda: ct_slices()[:6] + ct_slices(step=(0, 0, 20))[11:], "only 7 of about 111"),
        (lambda: ct_slices()[:1], "single slice"),
        (lambda: ct_slices(Rows=60_000, Columns=60_000), "more than the limit"),
        (lambda: ct_slices(RescaleIntercept=0), "offset by 1024"),
        (lambda: ct_slices(ImageOrientationPatient=[0] * 6), "cannot be read"),
        (lambda: ct_slices(PixelSpacing=None), "cannot be read"),
    ],
)
def test_slices_that_make_no_volume_are_refused_with_the_cause(tmp_path, slices, cause):
    write_series(tmp_path, slices())
    with pytest.raises(LungdetError, match=cause):
        read_only_scan(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [None, "JPEG"])
def test_the_last_slice_cut_off_anywhere_fails_its_series(tmp_path, kind):
    slices = ct_slices()[:4]
    if kind:
        compress(slices[-1], kind)
    last = write_series(tmp_path, slices)[-1]
    content = last.read_bytes()
    for length in range(0, len(content) - 10, 11):
        last.write_bytes(content[:length])
        with pytest.raises(LungdetError, match=last.name):
            read_only_scan(tmp_path)


def test_a_jpeg_stream_that_the_decoder_cannot_take_fails_the_scan_and_not_the_process(tmp_path):
    slices = ct_slices()
    compress(slices[5], "JPEG")
    slices[5].PixelData = encapsulate([b"\xff\xd8" + bytes(200)])
    broken = write_series(tmp_path, slices)[5]
    with pytest.raises(LungdetError, match=f"{broken.name} cannot be decoded"):
        read_only_scan(tmp_path)


def test_a_damaged_slice_fails_only_its_own_series_where_that_is_known(tmp_path):
    write_series(tmp_path, ct_slices(series="1.2.3"), "A")
    broken = write_series(tmp_path, ct_slices(series="1.2.4"), "B")[0]
    broken.write_bytes(broken.read_bytes()[:-50])
    whole, damaged = find_scans(tmp_path)
    assert_is_the_chest(read_scan(whole))
    with pytest.raises(LungdetError, match=broken.name):
        read_scan(damaged)


def test_no_identifying_tag_reaches_a_source_an_event_an_error_or_the_log(tmp_path, caplog, capfd):
    secrets = {"PatientID": "SECRET" * 20, "PatientName": "SECRET^" * 20, "PatientBirthDate": "SECRET"}
    with pydicom.config.disable_value_validation():
        write_series(tmp_path / "a", ct_slices(SliceThickness=5, **secrets)[::2] * 2)
        broken = write_series(tmp_path / "b", ct_slices(series="1.2.4", **secrets))[0]
    broken.write_bytes(broken.read_bytes()[:-50])
    with caplog.at_level(logging.INFO), warnings.catch_warnings(record=True, action="always") as caught:
        sources = find_scans(tmp_path)
        events = read_scan(sources[0]).events
        with pytest.raises(LungdetError) as error:
            read_scan(sources[1])
    assert events
    assert "SECRET" not in str([sources, events, error.value, caplog.text, [*map(str, caught)], capfd.readouterr()])


def test_the_real_lidc_series_reads_as_itk_reads_it(real_dicom):
    folder = real_dicom / "LIDC-IDRI-0001"
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    scan = read_only_scan(folder)
    assert np.array_equal(scan.hu.T, np.maximum(SimpleITK.GetArrayViewFromImage(image), -1024))
    assert (scan.affine @ (300, 200, 100, 1))[:3] == pytest.approx(image.TransformIndexToPhysicalPoint((300, 200, 100)))
    assert (scan.hu.dtype, scan.events) == (np.int16, ())


def test_the_real_thick_study_gives_two_scans_of_one_patient(real_dicom):
    sources = find_scans(real_dicom / "Lung_Dx-A0002")
    assert [(read_scan(source).events, open_scan(source).slice_thickness) for source in sources] == [((), 8)] * 2
    assert sources[0].patient == sources[1].patient
