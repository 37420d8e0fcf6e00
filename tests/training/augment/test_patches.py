from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lungdet.errors import LungdetError
from lungdet.identities import text_hash
from lungdet.preprocess.cache import Prepared
from lungdet.records import Case, Findings, Scan, Source
from lungdet.training.augment.insertion import Host, Inserter, paste
from lungdet.training.augment.pose import RandPosed
from lungdet.training.augment.stamps import library_stamps
from lungdet.training.augment.synthetic import KINDS, synthetic_nodule
from tests.training.augment.cutting import cut_patch

LUNG = -850.0


def host(resolution_mm=(1.0, 1.0, 1.0), noise=0.0, side=48):
    rng = np.random.default_rng(0)
    hu = (LUNG + noise * rng.standard_normal((side,) * 3)).astype(np.float32)
    return Host(hu, np.ones(3), np.array(resolution_mm), rng.uniform(8, side - 8, (200, 3)), [])


@pytest.mark.parametrize("seed", range(12))
def test_a_box_follows_its_ball_to_a_tenth_of_a_voxel(seed):
    affine, centre_mm = np.diag([-0.7, -0.7, 1.25, 1]), np.array([-17.3, -16.6, 18.2])
    distance = np.linalg.norm(np.moveaxis(np.indices((50, 50, 30)), 0, -1) * np.diag(affine)[:3] - centre_mm, axis=-1)
    scan = Scan(((6 - distance) / 1.5 + 0.5).clip(0, 1).astype(np.float32) * 1000, affine)
    case = Case(Source("a", Path("a")), Findings.of([[*centre_mm, 12, 12, 12]]))
    prepared = Prepared(scan, np.zeros((0, 3)), scan.hu.shape, affine)
    rng = np.random.default_rng(seed)
    pose = RandPosed().matrix(rng, np.array([0.7, 0.7, 1.25]))
    patch = cut_patch(case, prepared, centre_mm / np.diag(affine)[:3], pose, (64, 64, 40), (-1024, 400), rng)
    mass, (box,) = patch.hu.numpy().clip(0).astype(float), patch.boxes.numpy()
    centre = np.array(ndimage.center_of_mass(mass))
    variance = [
        np.average((index - centre[axis]) ** 2, weights=mass) for axis, index in enumerate(np.indices(mass.shape))
    ]
    assert (box[:3] + box[3:]) / 2 == pytest.approx(centre, abs=0.1)
    assert box[3:] - box[:3] == pytest.approx(2 * np.sqrt(5 * np.array(variance)), rel=0.04)  # as for any ellipsoid
    assert not patch.valid.all()
    assert (patch.hu[~patch.valid] == -1024).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_pasted_nodule_lies_in_its_box(kind):
    rng, lung = np.random.default_rng(1), host()
    assert paste(synthetic_nodule(rng, kind, 14), lung, np.array([20.4, 25.2, 23.7]), np.eye(3), 0, rng)
    shows = ndimage.binary_fill_holes(lung.hu > LUNG + 0.4 * (min(lung.hu.max(), 50) - LUNG))
    if kind == "part-solid":
        shows = lung.hu > LUNG + 90
    (box,) = lung.boxes
    assert box[:3] == pytest.approx(ndimage.center_of_mass(shows), abs=1.5)
    assert box[3] == pytest.approx(np.cbrt(6 / np.pi * shows.sum()), rel=0.25)


@pytest.mark.parametrize(("x", "shows"), [(14.0, True), (27.7, True), (32.2, False), (1.6, True), (-3.0, False)])
def test_pasting_gives_scipys_voxels_and_box_also_at_a_wall_or_an_edge(x, shows):
    stamp, lung = synthetic_nodule(np.random.default_rng(0), "lobulated", 12), host(resolution_mm=(0, 0, 0))
    centre, warp = np.array([x, 24.3, 23.6]), Rotation.random(random_state=0).as_matrix() * [0.9, 1.1, 1.3]
    lung.hu[30:] = 40
    assert paste(stamp, lung, centre, warp, 0, np.random.default_rng(0)) == shows
    if shows:
        matrix = np.linalg.inv(warp * stamp.spacing_mm)
        excess, core = (
            ndimage.affine_transform(values, matrix, stamp.middle - matrix @ centre, (30, 48, 48), order=1)
            for values in (stamp.excess, stamp.core)
        )
        np.testing.assert_allclose(lung.hu[:30], LUNG + excess, atol=1)
        assert lung.boxes[0][:3] == pytest.approx(ndimage.center_of_mass(core), abs=0.1)
        volume = (core.sum() + stamp.core.sum() / np.linalg.det(matrix)) / 2  # the mean of what shows, and the whole
        assert lung.boxes[0][3:] == pytest.approx(np.cbrt(6 / np.pi * volume), abs=0.1)


def test_a_pasted_nodule_takes_on_the_hosts_blur_and_noise():
    stamp, steepest, noise = synthetic_nodule(np.random.default_rng(0), "solid", 16), [], []
    for lung in (host(), host((1, 1, 4)), host(noise=40)):
        paste(stamp, lung, np.full(3, 24.0), np.eye(3), lung.hu.std(), np.random.default_rng(0))
        steepest.append(np.abs(np.diff(lung.hu, axis=2)).max())
        noise.append(lung.hu[21:27, 21:27, 21:27].std())
    assert steepest[1] < 0.6 * steepest[0]
    assert noise[0] < 5
    assert noise[2] == pytest.approx(40, rel=0.3)


def test_nothing_is_pasted_where_it_would_not_show():
    rng, wall = np.random.default_rng(0), host()
    wall.hu[:] = 40
    assert not paste(synthetic_nodule(rng, "solid", 8), wall, np.full(3, 24.0), np.eye(3), 0, rng)
    assert (wall.boxes, np.ptp(wall.hu)) == ([], 0)


def test_decoys_are_pasted_without_labels_and_real_labels_are_kept_clear():
    decoys = 0
    for seed in range(8):
        lung = host()
        lung.taken.append(np.array([24.0, 24, 24, 10, 10, 10]))
        Inserter([], synthetic=True)(lung, np.random.default_rng(seed))
        decoys += len(lung.taken) - 1 - len(lung.boxes)
        assert all(np.abs(box[:3] - 24).max() > 5 for box in lung.boxes)
    assert decoys >= 3


def test_a_library_is_read_in_its_documented_form(tmp_path):
    votes = np.zeros((4, 20, 20), np.uint8)
    votes[:, 6:14, 5:15] = 3
    np.savez(tmp_path / "nodules.npz", **{"a/hu": np.where(votes, 0, -850).astype(np.int16), "a/votes": votes})
    (tmp_path / "nodules.csv").write_text("name,patient,pixel_mm,dz_mm\na,p1,0.5,2\n")
    (stamp,) = library_stamps(tmp_path)
    assert stamp.core.sum() * stamp.spacing_mm.prod() == 5 * 4 * 8
    assert text_hash("p1") in stamp.patient
    assert [int(stamp.core.any(others).sum()) for others in ((1, 2), (0, 2), (0, 1))] == [10, 8, 4]
    (tmp_path / "nodules.csv").write_text("name,patient,pixel_mm,dz_mm\nb,p1,0.5,2\n")
    with pytest.raises(LungdetError, match="b/hu"):
        library_stamps(tmp_path)
