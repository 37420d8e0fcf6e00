"""The numbers of a given outline. No network runs here."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.measurement_ellipsoids import CENTRE, GRIDS, LUNG_HU, drawn, true_sizes
from lungdet.geometry import transform_points
from lungdet.measurement.outlines import outline_on_grid
from lungdet.measurement.sizes import measure_outline
from lungdet.measurement.surroundings import fills_little_of_opacity
from lungdet.records import Outline, Scan, ScanInfo

FINE = np.eye(3) * 0.7
TILTED = Rotation.from_euler("zx", [30, 25], degrees=True).as_matrix() * [9, 5, 7]


def outline_of(axes, steps=FINE):
    scan = drawn(steps, (0, axes, LUNG_HU + 1), margin_mm=4)
    return Outline((scan.hu - LUNG_HU).clip(0, 1), scan.affine)


def test_the_axes_of_an_upright_ellipsoid_lie_along_its_own():
    axes = np.diag([5.0, 8.0, 11.0])
    found = measure_outline(drawn(FINE, (0, axes, 40)), outline_of(axes))
    assert found.volume_mm3 == pytest.approx(1843.1, rel=0.005)
    assert found.diameter_mm == pytest.approx(15.21, abs=0.05)
    assert (found.long_axis_mm, found.short_axis_mm) == pytest.approx((16, 10), abs=0.2)  # 22 mm is not axial
    assert np.abs(found.long_axis_points_mm - CENTRE) == pytest.approx(np.array([[0, 8, 0]] * 2), abs=0.8)
    assert np.abs(found.short_axis_points_mm - CENTRE) == pytest.approx(np.array([[5, 0, 0]] * 2), abs=0.8)
    assert np.diff(found.long_axis_points_mm, axis=0) @ np.diff(found.short_axis_points_mm, axis=0).T == pytest.approx(
        0
    )


@pytest.mark.parametrize("steps", GRIDS.values(), ids=GRIDS)
def test_a_binary_mask_on_any_grid_gives_the_sizes_in_the_patients_axial_plane(steps):
    scan = drawn(steps, (0, TILTED, 40), parts=1)
    found = measure_outline(scan, Outline(scan.hu > -400, scan.affine))
    volume, long, short = true_sizes(TILTED)
    assert found.volume_mm3 == pytest.approx(volume, rel=0.02)
    assert (found.long_axis_mm, found.short_axis_mm) == pytest.approx((long, short), abs=0.8)
    assert found.mean_hu == pytest.approx(40)


@pytest.mark.parametrize("blur_mm", [0, 0.8])
@pytest.mark.parametrize(
    ("outer_hu", "core", "core_hu", "kind", "solid_mm", "calcified"),
    [
        (30, 0.5, 30, "solid", 20, False),
        (-600, 0.5, -600, "ground-glass", 0, False),
        (-600, 0.25, 30, "part-solid", 5, False),
        (-500, 0.6, 30, "part-solid", 12, False),
        (30, 0.7, -950, "solid", 20, False),  # a cavity is not ground glass
        (30, 0.4, 900, "solid", 20, True),
    ],
)
def test_the_type_and_the_solid_part(outer_hu, core, core_hu, kind, solid_mm, calcified, blur_mm):
    axes = np.diag([10.0, 8.0, 9.0])
    scan = drawn(FINE, (0, axes, outer_hu), (0, axes * core, core_hu), blur_mm=blur_mm, noise_hu=30, margin_mm=4)
    found = measure_outline(scan, outline_of(axes))
    assert (found.type, found.calcified) == (kind, calcified)
    assert found.solid_mm == pytest.approx(solid_mm, abs=0.8)


def test_a_mask_of_one_voxel_is_measured():
    found = measure_outline(Scan(np.full((5, 5, 5), 20), np.eye(4)), Outline(np.ones((1, 1, 1)), np.eye(4)))
    assert (found.volume_mm3, found.mean_hu) == (1, 20)
    assert 0.7 < found.short_axis_mm <= found.long_axis_mm < 1.5


@pytest.mark.parametrize("outline", [outline_of(np.eye(3) * 3), Outline(np.zeros((3, 3, 3)), np.eye(4))])
def test_an_outline_without_a_voxel_of_the_scan_has_no_size(outline):
    found = measure_outline(Scan(np.zeros((9, 9, 9)), np.eye(4)), outline)
    assert set(found.values().values()) == {None}
    assert "outside the scan" in found.note


@pytest.mark.parametrize("steps", GRIDS.values(), ids=GRIDS)
def test_an_outline_keeps_its_volume_and_place_on_another_grid(steps):
    scan = drawn(steps, (0, TILTED, 40), parts=1)
    part, inside = outline_on_grid(outline_of(TILTED, np.eye(3) * 0.9), scan.hu.shape, scan.affine)
    assert inside.sum() * abs(np.linalg.det(steps)) == pytest.approx(true_sizes(TILTED)[0], rel=0.005)
    assert (scan.hu[part][inside] == 40).mean() > 0.97


def test_an_outline_between_thick_slices_keeps_a_voxel():
    affine = np.diag([2.0, 2.0, 8.0, 1.0])
    affine[:3, 3] = CENTRE - [10, 10, 20.5]
    part, inside = outline_on_grid(outline_of(np.eye(3)), (11, 11, 6), affine)
    (voxel,) = np.argwhere(inside) + np.array([side.start for side in part])
    assert transform_points(voxel, affine) == pytest.approx(CENTRE + np.array([0, 0, 3.5]))


def test_a_grid_that_cuts_an_outline_gets_only_its_own_part():
    affine = np.eye(4)
    affine[:3, 3] = CENTRE - [10, 10, -0.5]
    _, inside = outline_on_grid(outline_of(np.eye(3) * 6), (21, 21, 21), affine)
    assert inside.sum() == pytest.approx(904.8 / 2, rel=0.02)


def test_an_upright_nodule_has_its_length_in_the_mean_and_the_longest_axis():
    axes = np.diag([2.5, 2.5, 5.5])
    found = measure_outline(drawn(FINE, (0, axes, 40)), outline_of(axes))
    sizes = found.long_axis_mm, found.longest_axis_mm, found.mean_axis_mm, found.solid_mean_mm
    assert sizes == pytest.approx((5, 11, 8, 8), abs=0.2)


@pytest.mark.parametrize(("core_hu", "solid_mean_mm"), [(30, 7), (-600, 0)])
def test_a_solid_part_has_the_mean_of_its_axes_in_its_largest_plane(core_hu, solid_mean_mm):
    scan = drawn(FINE, (0, np.eye(3) * 11, -600), (0, np.diag([2.0, 2.0, 5.0]), core_hu), margin_mm=4)
    found = measure_outline(scan, outline_of(np.eye(3) * 11))
    assert (found.mean_axis_mm, found.solid_mean_mm) == pytest.approx((22, solid_mean_mm), abs=0.5)


@pytest.mark.parametrize(
    ("place", "axes", "calcified"),
    [((2, 0, 0), (0.8, 0.8, 0.8), False), ((3.5, 0, 0), (2, 2, 50), False), ((0, 0, 0), (2, 2, 2), True)],
    ids=["a speck", "a grazed vessel", "a core"],
)
def test_only_a_real_share_of_calcium_makes_a_nodule_calcified(place, axes, calcified):
    scan = drawn(FINE, (0, np.eye(3) * 3, 30), (np.array(place), np.diag(axes), 600), margin_mm=4)
    assert measure_outline(scan, outline_of(np.eye(3) * 3)).calcified is calcified


@pytest.mark.parametrize(("slice_mm", "radius", "is_noted"), [(2.5, 3, False), (5, 6, True), (5, 9, False)])
def test_slices_that_are_thick_for_the_nodule_are_noted(slice_mm, radius, is_noted):
    axes = np.eye(3) * radius
    apart = drawn(np.diag([0.7, 0.7, slice_mm]), (0, axes, 30))
    overlapping = replace(drawn(FINE, (0, axes, 30), margin_mm=4), info=ScanInfo(slice_mm=slice_mm))
    for scan in (apart, overlapping):
        assert ("too thick" in (measure_outline(scan, outline_of(axes)).note or "")) is is_noted


@pytest.mark.parametrize(
    ("offset", "radius", "is_part"),
    [(0, 9, False), (8, 20, True), (12, 20, True), (200, 200, False)],
    ids=["alone", "buried", "at the edge of a mass", "half in the wall"],
)
def test_an_outline_that_fills_little_of_its_opacity_is_noticed(offset, radius, is_part):
    nodule, other = (0, np.eye(3) * 9, 30), (np.array([offset, 0, 0]), np.eye(3) * radius, 30)
    scan = drawn(np.eye(3) * 2, nodule, other, margin_mm=55, parts=1)
    assert fills_little_of_opacity(scan, outline_of(np.eye(3) * 9)) is is_part
