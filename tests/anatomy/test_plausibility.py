import json

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.spoilt_scans import ACCIDENTS, SHAPE, SPACING, X, Y, Z, adult_chest, affine, lung_mask, noise, replaced
from lungdet.anatomy.chest import check_anatomy
from lungdet.anatomy.plausibility import check_plausibility
from lungdet.anatomy.reading import checked_scan, read_scan
from lungdet.anatomy.segmentation import segment
from lungdet.anatomy.shape import measure_lungs
from lungdet.geometry import RAS_TO_LPS
from lungdet.measurement.location import sides
from lungdet.scans.discovery import find_scans
from lungdet.scans.grid import Grid
from lungdet.scans.phantoms import phantom

GRID = Grid(SHAPE, affine())


def events(hu, matrix=None):
    return checked_scan(hu, affine() if matrix is None else matrix, "a.nii").events


def kinds(hu, matrix=None):
    return [(event.kind, event.status) for event in events(hu, matrix)]


def turned(degrees):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return matrix


def cube():
    """50 mm of lung and chest wall."""
    return adult_chest()[15:48, 70:103, 50:70]


@pytest.mark.parametrize("name", ACCIDENTS)
def test_each_accident_gives_its_event(name):
    kind, status, change, matrix = ACCIDENTS[name]
    found = events(change(adult_chest()), matrix)
    # A doubled spacing makes the slices thick as well.
    assert [(e.kind, e.status) for e in found if e.kind == kind or e.kind != "thick_slices"] == [(kind, status)]
    assert all(event.message.startswith("a.nii ") and json.dumps(event.details, allow_nan=False) for event in found)


@pytest.mark.parametrize("name", ["A blank slab", "The second half blank", "Slices shuffled", "One lung full of fluid"])
def test_the_storage_order_does_not_change_the_event(name):
    kind, status, change, matrix = ACCIDENTS[name]
    stored = np.asfortranarray(change(adult_chest()).transpose(2, 0, 1)[::-1])
    assert kinds(stored, matrix[:, [2, 0, 1, 3]] * [-1, 1, 1, 1]) == [(kind, status)]


def test_a_message_numbers_the_slices_as_the_array_does():
    hu = np.pad(replaced(adult_chest(), np.s_[:, :, 60:70], 0), [(0, 0), (0, 0), (7, 0)], constant_values=-1024)
    (event,) = events(hu)
    assert "slices 67 to 76 of axis 2" in event.message


def in_lungs(hu, change):
    return np.where(lung_mask() & (hu < -500), change(hu), hu)


ORDINARY = {
    "as it is": lambda hu: (hu, affine()),
    "float": lambda hu: (hu + noise(1), affine()),
    "flipped and permuted": lambda hu: (hu[::-1, :, ::-1].T, affine((-1, 1, -1))[:, [2, 1, 0, 3]]),
    "prone": lambda hu: (hu[::-1, ::-1], turned((0, 0, 180)) @ affine()),
    "oblique": lambda hu: (hu, turned((15, -10, 30)) @ affine()),
    "a round field of view": lambda hu: (np.where(np.hypot(X, Y) > 140, -3024, hu), affine()),
    "padded with water": lambda hu: (np.pad(hu, 10), affine()),
    "cropped to the lungs": lambda hu: (hu[22:-22, 20:-30, 10:-10], affine()),
    "clipped at 400": lambda hu: (hu.clip(-1000, 400), affine()),
    "low dose": lambda hu: (hu + noise(90), affine()),
    "emphysema": lambda hu: (in_lungs(hu, lambda hu: hu - 105), affine()),
    "expiration": lambda hu: (in_lungs(hu, lambda hu: hu + 280), affine((0.95, 0.9, 0.7))),
    "a small adult": lambda hu: (hu, affine((0.78, 0.8, 0.75))),
    "a large adult": lambda hu: (hu, affine((1.2, 1.25, 1.2))),
    "fat": lambda hu: (np.where(abs(hu - 45) < 60, hu - 150 * (Y < 40), hu), affine()),
    "contrast": lambda hu: (hu + 300 * ((hu > -50) & (np.hypot(X, Y + 20) < 60)), affine()),
    "a 90 mm mass": lambda hu: (np.where(np.sqrt((X + 70) ** 2 + Y**2 + Z**2) < 45, 40 + noise(18), hu), affine()),
    "a drawn nodule": lambda hu: (np.where(np.sqrt((X + 70) ** 2 + Y**2 + Z**2) < 13, 40, hu), affine()),
    "constant gas in the stomach": lambda hu: (replaced(hu, np.s_[130:160, 70:100, 1:11], -1024), affine()),
    "resampled to nearest": lambda hu: (hu[:, :, np.arange(150) * 4 // 5], affine((1, 1, 0.8))),
    "a blank slice below the lungs": lambda hu: (replaced(hu, np.s_[:, :, 2], 0), affine()),
    "a whole body": lambda hu: (np.concatenate([hu[:, :, np.arange(400) % 10], hu], axis=2), affine()),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_chest_gets_no_event(name):
    assert kinds(*ORDINARY[name](adult_chest())) == []


@pytest.mark.parametrize("degrees", [0, 30])
def test_the_lungs_are_measured_as_they_were_drawn(degrees):
    lungs = measure_lungs(segment(adult_chest(), Grid(SHAPE, turned((0, 0, degrees)) @ affine())))
    (box,) = ndimage.find_objects(lung_mask().astype(int))
    drawn_mm = np.multiply([part.stop - part.start for part in box], SPACING)
    assert lungs.size_mm == pytest.approx(drawn_mm, rel=0.12)
    aerated_ml = np.count_nonzero(lung_mask() & (adult_chest() < -400)) * np.prod(SPACING) / 1000
    assert lungs.volume_ml == pytest.approx(aerated_ml, rel=0.1)
    assert (lungs.pair_axis, lungs.cut_cm2.sum()) == (0, 0)


def test_noise_is_reported_at_its_standard_deviation():
    (event,) = events(np.where(lung_mask(), -650 + noise(150), adult_chest()))
    assert event.details["noise_hu"] == pytest.approx(150, rel=0.1)


@pytest.mark.parametrize(("slice_mm", "expected"), [(1.25, []), (2.5, [("heavy_noise", "ok")])])
def test_thin_slices_may_be_noisier(slice_mm, expected):
    count = round(2.5 / slice_mm)
    hu = np.where(lung_mask(), -650, adult_chest()).repeat(count, axis=2)
    assert kinds(hu + noise(140, hu.shape), affine((1, 1, 1 / count))) == expected


def test_lungs_that_break_off_are_reported():
    hu = np.where(lung_mask() & (abs(Z - 40) < 15), 15 + noise(18), adult_chest())
    assert "interrupted_lungs" in [e.kind for e in check_anatomy(measure_lungs(segment(hu, GRID)), GRID, "a")]


def test_a_scan_keeps_the_lungs_that_were_checked():
    hu = np.pad(adult_chest(), 20, constant_values=-1024)
    voxels = GRID.to_indices(checked_scan(hu, affine(), "a").lungs.points()).round().astype(int) - 20
    assert lung_mask()[tuple(voxels.T)].mean() > 0.95


@pytest.mark.parametrize(("thickness", "expected"), [(3, []), (5, ["thick_slices"])])
def test_overlapping_slices_are_judged_by_their_thickness(thickness, expected):
    found = check_plausibility(adult_chest(), Grid(SHAPE, affine()), thickness, "a").events
    assert [event.kind for event in found] == expected


@pytest.mark.parametrize(
    "how",
    [{"mode": "reflect"}, {"mode": "symmetric"}, {"mode": "edge"}, {"mode": "constant", "constant_values": -1024}],
)
def test_a_padded_crop_is_a_crop_of_its_own_size(how):
    (event,) = events(np.pad(cube(), [(70, 80), (65, 65), (40, 45)], **how))
    assert (event.kind, event.status, event.details) == ("crop", "ok", {"size_mm": pytest.approx([50, 50, 50], abs=2)})


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda hu: hu // 2, "odd_intensities"),
        (lambda hu: hu + 450, "odd_intensities"),
        (lambda hu: (hu + 1024) * 2 - 1024, "odd_intensities"),
        (lambda hu: hu.clip(-1000, -200), "odd_intensities"),
        (lambda hu: noise(10, hu.shape) - 1000, "odd_intensities"),
        (lambda hu: np.random.default_rng(0).uniform(-1000, 1000, hu.shape), "heavy_noise"),
        (lambda hu: replaced(hu, np.s_[:, :, 8:12], 0), "blank_slices"),
        (lambda hu: hu[np.random.default_rng(0).permutation(len(hu))], "slice_order"),
    ],
)
def test_a_spoilt_crop_is_degenerate(change, kind):
    assert kinds(change(cube()))[-1] == (kind, "degenerate")


def test_a_crop_in_centimetres_is_degenerate():
    assert kinds(cube(), np.diag([0.07, 0.07, 0.25, 1])) == [("odd_spacing", "degenerate")]


def test_a_soft_tissue_window_is_reported_once():
    assert kinds(adult_chest().clip(-160, 240)) == [("no_air", "degenerate")]


@pytest.mark.parametrize(("extent_mm", "expected"), [((220, 160, 140), []), ((96, 72, 64), [("crop", "ok")])])
def test_the_phantoms_stay_ok(extent_mm, expected):
    scan, _ = phantom(0, extent_mm=extent_mm)
    assert kinds(scan.hu, scan.affine) == expected


@given(
    st.tuples(*[st.sampled_from([2, 3, 9, 40])] * 3),
    st.tuples(*[st.sampled_from([0.2, 1, 8, 30])] * 3),
    st.sampled_from([1, 3, 6]),
)
def test_any_shape_and_spacing_gets_a_verdict(shape, spacing, step):
    hu = adult_chest()[::step, 40::step, 20::step][: shape[0], : shape[1], : shape[2]]
    found = check_plausibility(hu, Grid(hu.shape, np.diag([*spacing, 1.0])), 0, "a").events
    assert found or hu.min() > -300  # none is a whole chest; a scan without air is reported before these checks


def test_no_real_scan_is_degenerate_and_thin_chests_get_no_warning(real_data, real_dicom):
    paths = [*real_data.glob("scans/*.gz"), *real_data.glob("more_scans/*.gz"), real_dicom]
    sources = [source for path in paths if "mask" not in path.name for source in find_scans(path)]
    assert len(sources) == 15
    for source in sources:
        scan = read_scan(source)
        assert [e.kind for e in scan.events] == ["thick_slices"] * int(abs(scan.affine[2, 2]) > 3.01), source.path


def test_a_mirrored_chest_is_noticed_and_its_findings_get_no_side(real_dicom):
    scan = read_scan(find_scans(real_dicom / "LIDC-IDRI-0001")[0])
    mirrored = checked_scan(scan.hu[::-1], scan.affine, "a")
    assert "mirrored" in [event.kind for event in mirrored.events]
    leftmost = max(scan.lungs.points(), key=lambda point: point[0])
    assert [sides(one, leftmost[None]) for one in (scan, mirrored)] == [["left"], [None]]


def test_a_hole_over_the_lungs_is_degenerate_and_one_far_from_them_is_filled():
    for start, expected in (((60, 70, 55), "degenerate"), ((2, 2, 55), "recovered")):
        hole = tuple(slice(first, first + 3) for first in start)
        (event,) = events(replaced(adult_chest().astype(np.float32), hole, np.nan))
        assert (event.kind, event.status) == ("nonfinite_voxels", expected)
        assert event.details.get("centre_mm") == (pytest.approx([91.5, 106.5, 140], abs=3) if start[0] > 2 else None)


def test_a_small_hole_of_padding_in_a_lung_is_degenerate_and_padding_around_the_body_is_not():
    padded = np.where(np.hypot(X, Y) > 170, -2000, adult_chest())
    assert kinds(padded) == []
    assert kinds(replaced(padded, np.s_[60:64, 70:74, 55:58], -2000)) == [("blank_region", "degenerate")]


def test_real_cubes_are_crops(real_data):
    """`benchmarks.plausibility` runs all of them."""
    paths = sorted([*real_data.glob("cubes/*.gz"), *real_data.glob("luna_cubes/images/*.gz")])[::10]
    assert len(paths) > 100
    for image in map(nibabel.load, paths):
        found = kinds(np.pad(np.asarray(image.dataobj), 8, "reflect"), RAS_TO_LPS @ image.affine)
        assert found in ([("crop", "ok")], [("crop", "ok"), ("heavy_noise", "ok")]), image.get_filename()


def test_a_chest_that_lay_prone_under_a_supine_header_is_noticed():
    assert kinds(adult_chest()[::-1, ::-1]) == [("odd_orientation", "ok")]


def test_a_real_chest_with_its_spine_in_front_is_noticed(real_dicom):
    scan = read_scan(find_scans(real_dicom / "LIDC-IDRI-0001")[0])
    (event,) = checked_scan(scan.hu[:, ::-1], scan.affine, "a").events
    assert event.kind == "odd_orientation" and "front and back" in event.message


@pytest.mark.parametrize(("share", "added_hu"), [(0.03, 400), (0.3, 300), (0.3, 850)])
def test_patches_in_much_of_the_lungs_are_diffuse_disease(share, added_hu):
    waves = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), 7 / np.array(SPACING))
    patches = lung_mask() & (waves > np.quantile(waves[lung_mask()], 1 - share))
    found = [
        event.details["share"]
        for event in events(adult_chest() + added_hu * patches)
        if event.kind == "diffuse_disease"
    ]
    assert found == ([] if share < 0.1 else [pytest.approx(share, abs=0.12)])
