import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lungdet.preprocess.resampling import needed_block
from lungdet.training.augment.insertion import _aligning, _turn
from lungdet.training.augment.resampling import Block, blur_quickly, sample_batch, sample_stamp

VALUES = np.random.default_rng(0).uniform(-1000, 400, (21, 18, 15)).astype(np.float32)
SHAPE = (12, 14, 10)


def placed(seed):
    """An affine that leaves part of the patch outside, and the places that it samples."""
    affine = np.eye(4)
    affine[:3, :3] = 1.2 * Rotation.random(random_state=seed).as_matrix() if seed else np.diag([1, -1, 1])
    affine[:3, 3] = np.array([10.2, 12.1, 11.3]) - affine[:3, :3] @ SHAPE / 2
    return affine, np.einsum("ab,b...->a...", affine[:3, :3], np.indices(SHAPE)) + affine[:3, 3, None, None, None]


def test_each_patch_of_a_batch_is_scipys_with_air_outside():
    scans = [VALUES, VALUES[::-1, 2:], VALUES[:, :, 4:], VALUES[:, :14]]
    needed = [needed_block(scan, placed(seed)[0], SHAPE) for seed, scan in enumerate(scans)]
    starts = np.cumsum([0, *(values.size for values, _ in needed)])
    blocks = [Block(start, values.shape, affine) for start, (values, affine) in zip(starts, needed, strict=False)]
    flat = torch.from_numpy(np.concatenate([values for values, _ in needed], axis=None))
    for seed, (scan, hu, valid) in enumerate(zip(scans, *sample_batch(flat, blocks, SHAPE), strict=True)):
        places = placed(seed)[1]
        inside = (np.abs(places.T + 0.5 - (half := np.array(scan.shape) / 2)) <= half).all(3).T
        assert 0 < inside.mean() < 1
        assert np.array_equal(valid, inside)
        expected = np.where(inside, ndimage.map_coordinates(scan, places, order=1, mode="nearest"), -1024)
        np.testing.assert_allclose(hu, expected, atol=0.2)


def test_a_block_one_voxel_thick_is_not_read_past_its_end():
    hu, valid = sample_batch(torch.tensor([7, 9]), [Block(0, (1, 2, 1), np.eye(4))], (2, 2, 1))
    assert (hu.flatten().tolist(), valid.flatten().tolist()) == ([7, 9, -1024, -1024], [True, True, False, False])


def test_a_stamp_is_scipys_with_nothing_outside():
    (affine, places), stamp = placed(1), np.asfortranarray(np.pad(VALUES[1:-1, 1:-1, 1:-1], 1))
    expected = ndimage.map_coordinates(stamp, places, order=1, mode="grid-constant")
    np.testing.assert_allclose(sample_stamp(stamp, affine, SHAPE), expected, atol=0.2)


@pytest.mark.parametrize("sigmas", [(0.4, 0, 1.3), (2, 5, 9)])  # the widest reaches past the array
def test_the_quick_blur_is_scipys(sigmas):
    expected = ndimage.gaussian_filter(VALUES, sigmas, mode="constant")
    blurred = blur_quickly(VALUES, np.array(sigmas))
    np.testing.assert_allclose(blurred, expected, atol=0.01)


def test_rotations_are_scipys():
    assert _turn(2.1, -0.4) == pytest.approx(Rotation.from_euler("zx", [2.1, -0.4]).as_matrix())
    start, end = Rotation.random(2, random_state=0).as_matrix()[:, 0]
    assert _aligning(start, end) == pytest.approx(Rotation.align_vectors(end, start)[0].as_matrix())
