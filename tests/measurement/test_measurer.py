"""The shipped measurement weights, from a box to the numbers."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks.measurement_ellipsoids import CENTRE, GRIDS, drawn, true_sizes
from lungdet.errors import LungdetError
from lungdet.identities import text_hash
from lungdet.measurement.crops import centred_affine, grid_points, resample
from lungdet.measurement.measurer import Measurer, load_measurer
from lungdet.measurement.network import OutlineNetwork
from lungdet.measurement.weights import SHIPPED, read_measurement_weights
from lungdet.records import Scan

MM = np.eye(3)
SHAPE = Rotation.from_euler("zx", [30, 25], degrees=True).as_matrix() * [0.625, 0.4, 0.5]  # as a ball of 1 mm


@pytest.fixture(scope="module")
def measurer():
    return load_measurer(SHIPPED)


def measure(measurer, scan, side_mm, offset=0, **options):
    (found,) = measurer.measure(scan, np.r_[CENTRE + offset, [side_mm] * 3], **options)
    return found


def assert_empty(found, words):
    assert set(found.values().values()) == {None}
    assert found.outline is None
    assert words in found.note


@pytest.mark.parametrize("steps", GRIDS.values(), ids=GRIDS)
@pytest.mark.parametrize(("diameter", "blur_mm", "tolerance"), [(6, 0.7, 0.12), (14, 0, 0.05), (40, 0.7, 0.05)])
def test_volume_and_axes_match_those_of_a_drawn_ellipsoid(measurer, steps, diameter, blur_mm, tolerance):
    found = measure(measurer, drawn(steps, (0, SHAPE * diameter, 30), blur_mm=blur_mm, parts=2), diameter, 1)
    volume, long, short = true_sizes(SHAPE * diameter)
    assert found.volume_mm3 == pytest.approx(volume, rel=tolerance)
    assert (found.long_axis_mm, found.short_axis_mm) == pytest.approx((long, short), abs=0.6, rel=0.03)
    assert (found.type, found.note) == ("solid", None)


def test_a_part_solid_nodule_is_outlined_with_its_ground_glass(measurer):
    found = measure(measurer, drawn(MM, (0, SHAPE * 30, -600), (0, SHAPE * 15, 40), noise_hu=20), 30)
    assert found.volume_mm3 == pytest.approx(true_sizes(SHAPE * 30)[0], rel=0.07)
    assert found.mean_hu == pytest.approx(-600 + 640 / 8, abs=20)  # its core is an eighth
    assert (found.type, found.solid_mm) == ("part-solid", pytest.approx(true_sizes(SHAPE * 15)[1], abs=0.7))


@pytest.mark.parametrize("diameter", [7, 50])
def test_the_result_hardly_depends_on_the_box(measurer, diameter):
    scan = drawn(MM, (0, SHAPE * diameter, 30), blur_mm=0.6, parts=2)
    found = [measure(measurer, scan, diameter * factor, shift) for factor, shift in ((1, 0), (0.6, 1.5), (1.6, -1.5))]
    found.append(measure(measurer, scan, 10, 0.15 * diameter, is_point=[True]))
    assert [one.volume_mm3 for one in found] == pytest.approx([found[0].volume_mm3] * 4, rel=0.03)


def test_a_neighbour_and_the_wall_are_left_out(measurer):
    neighbour, wall = (np.array([11, 0, 0]), MM * 3.5, 30), (np.array([0, 204.5, 0]), MM * 200, 40)
    scan = drawn(MM * 0.8, (0, MM * 5, 30), neighbour, wall, blur_mm=0.5, margin_mm=20)
    assert measure(measurer, scan, 10).volume_mm3 == pytest.approx(523.6, rel=0.12)
    assert measure(measurer, scan, 7, neighbour[0]).volume_mm3 == pytest.approx(179.6, rel=0.12)


def test_a_size_is_never_invented(measurer):
    scan = drawn(MM, (0, MM * 6, 30), margin_mm=30, noise_hu=20, parts=1)
    assert_empty(measure(measurer, scan, 6, 20), "no nodule")
    assert_empty(measure(measurer, scan, 6, 20, is_point=[True]), "no nodule")
    assert_empty(measure(measurer, scan, 3.2), "past its box")
    assert_empty(measure(measurer, scan, 6, 100), "outside the scan")
    assert_empty(measure(measurer, scan, 6, np.nan), "not a number")
    assert_empty(measure(measurer, Scan(scan.hu[..., :39], scan.affine), 12), "runs out of the scan")
    assert_empty(measure(measurer, Scan(np.full_like(scan.hu, 40), scan.affine), 12), "")


def test_thick_slices_and_a_wrong_box_are_noted_beside_the_size(measurer):
    thick = measure(measurer, drawn(np.diag([0.7, 0.7, 6]), (0, MM * 4, 30)), 8)
    assert thick.volume_mm3 and "too thick" in thick.note
    large = measure(measurer, drawn(MM, (0, MM * 12, 30)), 10)
    assert large.diameter_mm == pytest.approx(24, abs=0.5)
    assert "its box" in large.note


@pytest.mark.parametrize(("bias", "words"), [(np.nan, "NaN"), (9, "broken"), (-9, "broken"), (None, "broken")])
def test_broken_weights_give_no_size(bias, words, caplog):
    weights = read_measurement_weights(SHIPPED)
    with torch.no_grad():
        if bias is None:
            weights.network.load_state_dict(OutlineNetwork().state_dict())
        else:
            weights.network.head.weight.zero_()
            weights.network.head.bias.copy_(torch.tensor([bias, 0]).repeat_interleave(8))
    assert_empty(measure(Measurer(weights), drawn(MM, (0, MM * 5, 30)), 10), words)
    assert "No finding is measured" in caplog.text


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"format": None}, "holds no measurement weights"),
        ({"format_version": 4}, "newer"),
        ({"network": {}}, "does not fit"),
        ({"type_rule": {}}, "incomplete"),
    ],
)
def test_a_wrong_weights_file_is_refused(tmp_path, edit, words):
    torch.save(torch.load(SHIPPED) | edit, tmp_path / "other.pt")
    with pytest.raises(LungdetError, match=f"other.pt .*{words}"):
        load_measurer(tmp_path / "other.pt")


def test_the_shipped_file_is_small_and_names_its_patients(measurer):
    assert SHIPPED.stat().st_size < 3 * 2**20
    assert text_hash("LIDC-IDRI-1001") in measurer.patients
    assert text_hash("LIDC-IDRI-0001") not in measurer.patients


@pytest.mark.parametrize("voxel_mm", [0.4, 1.7])
def test_a_crop_of_a_ramp_holds_each_voxels_own_position(voxel_mm):
    affine = centred_affine(CENTRE, Rotation.from_euler("y", 0.4).as_matrix() * [0.5, -0.7, 2], (91, 70, 25))
    slopes, crop = torch.tensor([3.0, -2.0, 1.0]), centred_affine(CENTRE + 1, MM * voxel_mm, (12, 12, 12))
    values = resample((grid_points((91, 70, 25), affine) @ slopes).numpy(), affine, crop, (12, 12, 12))
    assert values.numpy() == pytest.approx((grid_points((12, 12, 12), crop) @ slopes).numpy(), abs=0.01)
