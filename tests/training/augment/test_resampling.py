import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lungdet.preprocess.resampling import needed_block
from lungdet.training.augment.insertion import _aligning, _turn
from lungdet.training.augment.resampling import blur_quickly, sample_on_device, sample_quickly, sample_stamp

VALUES = np.random.default_rng(0).uniform(-1000, 400, (21, 18, 15)).astype(np.float32)
SHAPE = (12, 14, 10)


def placed(seed):
    """An affine that leaves part of the patch outside, and the places that it samples."""
    affine = np.eye(4)
    affine[:3, :3] = 1.2 * Rotation.random(random_state=seed).as_matrix() if seed else np.diag([1, -1, 1])
    affine[:3, 3] = np.array([10.2, 12.1, 11.3]) - affine[:3, :3] @ SHAPE / 2
    return affine, np.einsum("ab,b...->a...", affine[:3, :3], np.indices(SHAPE)) + affine[:3, 3, None, None, None]


def on_device(values, affine, shape):
    block, to_block = needed_block(values, affine, shape)
    return sample_on_device(torch.from_numpy(block), to_block, shape)


@pytest.mark.parametrize("sampler", [on_device, sample_quickly])
@pytest.mark.parametrize("seed", range(4))
def test_a_patch_is_scipys_with_air_outside(sampler, seed):
    affine, places = placed(seed)
    inside = (np.abs(places.T + 0.5 - (half := np.array(VALUES.shape) / 2)) <= half).all(3).T
    hu, valid = sampler(VALUES, affine, SHAPE)
    assert 0 < inside.mean() < 1
    assert np.array_equal(valid, inside)
    expected = np.where(inside, ndimage.map_coordinates(VALUES, places, order=1, mode="nearest"), -1024)
    np.testing.assert_allclose(hu, expected, atol=0.2)


def test_a_stamp_is_scipys_with_nothing_outside():
    (affine, places), stamp = placed(1), np.asfortranarray(np.pad(VALUES[1:-1, 1:-1, 1:-1], 1))
    expected = ndimage.map_coordinates(stamp, places, order=1, mode="grid-constant")
    np.testing.assert_allclose(sample_stamp(stamp, affine, SHAPE), expected, atol=0.2)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
@pytest.mark.parametrize("sigmas", [(0.4, 0, 1.3), (2, 5, 9)])  # the widest reaches past the array
def test_the_quick_blur_is_scipys(sigmas, mode):
    expected = ndimage.gaussian_filter(VALUES, sigmas, mode=mode, truncate=2.5)
    blurred = blur_quickly(VALUES, np.array(sigmas), wrap=mode == "wrap", truncate=2.5)
    np.testing.assert_allclose(blurred, expected, atol=0.01)


def test_rotations_are_scipys():
    assert _turn(2.1, -0.4) == pytest.approx(Rotation.from_euler("zx", [2.1, -0.4]).as_matrix())
    start, end = Rotation.random(2, random_state=0).as_matrix()[:, 0]
    assert _aligning(start, end) == pytest.approx(Rotation.align_vectors(end, start)[0].as_matrix())
