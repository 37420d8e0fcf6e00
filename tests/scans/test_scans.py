import gzip
import json

import nibabel
import numpy as np
import pytest
import SimpleITK

from lungdet.anatomy.reading import checked_scan, read_scan
from lungdet.errors import LungdetError
from lungdet.records import Source
from lungdet.scans.discovery import find_scans
from lungdet.scans.reading import stored_files
from tests.writing import (
    MARK_MM,
    brightest_mm,
    chest,
    itk_image,
    kinds,
    read_only_scan,
    write_volume,
)

pytestmark = pytest.mark.usefixtures("without_plausibility")

SUFFIXES = [".hdr", ".nii", ".nii.gz", ".mhd", ".mha", ".nrrd", ".nhdr"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("axes", ["LPS", "RAS", "SRA", "PIL"])
def test_a_voxel_keeps_its_place_in_every_format_and_axis_order(tmp_path, suffix, axes):
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(itk_image(chest()), axes), tmp_path / f"a{suffix}")
    scan = read_only_scan(tmp_path)
    assert brightest_mm(scan) == pytest.approx(MARK_MM, abs=1e-4)
    assert (scan.hu.dtype, scan.hu.sum(), scan.events) == (np.int16, chest().sum(), ())


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_an_oblique_volume_with_a_trailing_axis_is_placed_as_itk_places_it(tmp_path, suffix):
    image = itk_image(chest())
    image.SetDirection(SimpleITK.Euler3DTransform((0, 0, 0), 0.3, -0.2, 0.5).GetMatrix())
    SimpleITK.WriteImage(SimpleITK.JoinSeries([image]), tmp_path / f"a{suffix}")
    scan = read_only_scan(tmp_path)
    assert brightest_mm(scan) == pytest.approx(image.TransformIndexToPhysicalPoint((5, 9, 3)), abs=1e-3)


def test_nifti_scaling_and_units_are_applied(tmp_path):
    stored = ((chest() + 1024) // 8).astype(np.uint8)
    image = nibabel.Nifti1Image(stored, np.diag([0.001, 0.001, 0.002, 1]))
    image.header.set_slope_inter(8, -1024)
    image.header.set_xyzt_units("meter")
    nibabel.save(image, tmp_path / "a.nii")
    scan = read_only_scan(tmp_path)
    assert scan.hu.dtype == np.int16
    np.testing.assert_array_equal(scan.hu, stored.astype(int) * 8 - 1024)
    np.testing.assert_allclose(scan.affine, np.diag([-1, -1, 2, 1]), atol=1e-6)


def test_a_nifti_without_orientation_is_flagged(tmp_path):
    nibabel.save(nibabel.Nifti1Image(chest(), None), tmp_path / "a.nii")
    assert kinds(read_only_scan(tmp_path).events) == [("no_orientation", "ok")]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.95])
def test_a_file_cut_short_is_refused(tmp_path, suffix, compress, kept):
    source = Source("a", write_volume(tmp_path / f"a{suffix}", compress=compress))
    data = stored_files(source)[-1]
    data.write_bytes(data.read_bytes()[: int(kept * data.stat().st_size)])
    with pytest.raises(LungdetError, match=f"a{suffix}"):
        read_scan(source)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".mhd", ".nrrd"])
def test_damage_inside_compressed_voxels_is_refused(tmp_path, suffix):
    source = Source("a", write_volume(tmp_path / f"a{suffix}", compress=True))
    data = stored_files(source)[-1]
    content = bytearray(data.read_bytes())
    content[-900] ^= 0x10
    data.write_bytes(content)
    with pytest.raises(LungdetError, match="damaged"):
        read_scan(source)


def test_a_header_without_its_data_names_the_missing_file(tmp_path):
    source = Source("a", write_volume(tmp_path / "a.mhd"))
    assert stored_files(source) == [tmp_path / "a.mhd", tmp_path / "a.raw"]
    (tmp_path / "a.raw").unlink()
    with pytest.raises(LungdetError, match=r"a\.raw does not exist"):
        read_scan(source)


@pytest.mark.parametrize(("slices", "cause"), [(2001, "more than the limit"), (2000, "more voxels than it can hold")])
def test_a_header_that_promises_too_much_is_refused_before_reading(tmp_path, slices, cause):
    header = nibabel.Nifti1Image(chest(), np.eye(4)).header
    header.set_data_shape((1024, 1024, slices))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    (tmp_path / "b.mha").write_text(
        f"NDims = 3\nDimSize = 1024 1024 {slices}\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    for source in find_scans(tmp_path):
        with pytest.raises(LungdetError, match=cause):
            read_scan(source)


@pytest.mark.parametrize("name", ["absent.nii.gz", "absent", "notes.txt"])
def test_what_is_no_scan_is_refused_by_name(tmp_path, name):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(LungdetError, match=name):
        read_scan(Source("a", tmp_path / name))


def padded(hu, value):
    hu = hu.astype(np.int32)
    hu[:, :3] = value
    return hu


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda hu: hu * 0, "blank"),
        (lambda hu: hu * 0 - 1000, "blank"),
        (lambda hu: hu > -500, "mask"),
        (lambda hu: (hu + 1024) / 2048, r"0\.\.1"),
        (lambda hu: (hu - hu.mean()) / hu.std(), "normalised"),
        (lambda hu: (hu + 1024) // 8, r"0\.\.255"),
        (lambda hu: hu + 1024, "offset by 1024"),
        (lambda hu: padded(hu + 1024, -2000), "offset by 1024"),
        (lambda hu: hu - 1024, "offset by -1024"),
        (lambda hu: (hu + 1000) // 3, "MR"),
        (lambda hu: np.where(hu < -500, np.nan, hu), "NaN"),
    ],
)
def test_values_that_are_not_hounsfield_units_are_refused_with_the_cause(change, cause):
    with pytest.raises(LungdetError, match=cause):
        checked_scan(change(chest()), np.eye(4), "a")


def test_a_soft_tissue_window_never_passes_as_whole():
    assert kinds(checked_scan(chest().clip(-160, 240), np.eye(4), "a").events) == [("no_air", "degenerate")]


@pytest.mark.parametrize(
    "hu",
    [
        chest().clip(-1024, 400),
        np.where(chest() > -500, 40, -1000),
        np.random.default_rng(0).normal(-800, 200, (32, 32, 32)),
        np.random.default_rng(0).uniform(-1000, 1000, (32, 32, 32)),
    ],
)
def test_clipped_clean_and_noisy_volumes_pass(hu):
    scan = checked_scan(hu, np.eye(4), "a")
    assert scan.events == ()
    np.testing.assert_allclose(scan.hu, np.maximum(hu, -1024), atol=1e-3)


@pytest.mark.parametrize("value", [-2000, -2048, -3024, -32768, 32767, 63536])
def test_padding_becomes_air_and_the_given_array_is_left_alone(value):
    given = padded(chest(), value)
    scan = checked_scan(given, np.eye(4), "a")
    np.testing.assert_array_equal(scan.hu, padded(chest(), -1024))
    assert (given[0, 0, 0], scan.hu.dtype) == (value, np.int16)


def test_a_few_nonfinite_voxels_are_filled_from_their_neighbours():
    hu = chest().astype(np.float32)
    hu[15, 5, 5], hu[2, 2, 2] = np.nan, np.inf
    scan = checked_scan(hu, np.eye(4), "a")
    assert kinds(scan.events) == [("nonfinite_voxels", "recovered")]
    assert -50 <= scan.hu[15, 5, 5] <= 100
    assert -1000 <= scan.hu[2, 2, 2] <= -850
    json.dumps(scan.events[0].details, allow_nan=False)


@pytest.mark.parametrize(("side", "status"), [(2, "recovered"), (3, "degenerate"), (9, "degenerate")])
def test_a_hole_that_could_hide_a_nodule_is_degenerate(side, status):
    hu = np.tile(chest(), (3, 3, 3)).astype(np.float32)
    hu[10 : 10 + side, 10 : 10 + side, 10 : 10 + side] = np.nan
    scan = checked_scan(hu, np.eye(4), "a")
    assert kinds(scan.events) == [("nonfinite_voxels", status)]
    assert np.isfinite(scan.hu).all()


def test_a_lost_slab_is_degenerate():
    hu = chest().astype(np.float32)
    hu[:, :, :3] = np.nan
    scan = checked_scan(hu, np.eye(4), "a")
    assert kinds(scan.events) == [("nonfinite_voxels", "degenerate")]
    assert np.isfinite(scan.hu).all()


@pytest.mark.parametrize(
    ("hu", "affine", "cause"),
    [
        (chest()[:, :, 0], np.eye(4), "one 3D volume"),
        (chest()[:, :, :1], np.eye(4), "one 3D volume"),
        (np.stack([chest()] * 2, axis=-1), np.eye(4), "one 3D volume"),
        (chest(), np.eye(3), "affine"),
        (chest(), np.diag([1, 1, 0, 1]), "affine"),
        (chest(), np.diag([1, 1, np.nan, 1]), "affine"),
        (chest(), np.diag([0.001, 0.001, 0.002, 1]), "millimetres"),
    ],
)
def test_an_impossible_grid_is_refused(hu, affine, cause):
    with pytest.raises(LungdetError, match=cause):
        checked_scan(hu, affine, "a")


def test_no_real_crop_is_refused_or_flagged(real_data):
    sources = find_scans(real_data / "cubes")
    assert len(sources) == 45
    assert [source.scan_id for source in sources if read_scan(source).events] == []
