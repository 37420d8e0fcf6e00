"""Each effect alone, with its range narrowed to one value, against SciPy or a calculation by hand."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from lungdet import RandAcquisitiond
from lungdet.training.augment.acquisition import acquired

OFF = {"noise_prob": 0, "kernel_prob": 0, "thickness_prob": 0, "density_prob": 0, "uneven_prob": 0}
HU = np.random.default_rng(0).uniform(-1000, 400, (12, 14, 16)).astype(np.float32)
INSIDE = (slice(3, -3),) * 3


def apply(hu, spacing_mm=(1, 1, 1), seed=0, **arguments):
    drawn = RandAcquisitiond(**OFF | arguments).draw(np.array(spacing_mm), (-1024, 400), np.random.default_rng(seed))
    return acquired(torch.from_numpy(hu)[None], [drawn])[0].numpy()


def test_with_every_probability_at_zero_nothing_changes():
    assert np.array_equal(apply(HU), HU)


@pytest.mark.parametrize("weight", [0.2, -0.25])
def test_the_kernel_filters_the_axial_plane_only(weight):
    taps = np.array([weight, 1 - 2 * weight, weight])
    expected = ndimage.convolve(HU, np.outer(taps, taps)[:, :, None])
    result = apply(HU, kernel_prob=1, kernel_weight=(weight, weight))
    np.testing.assert_allclose(result[INSIDE], expected[INSIDE], atol=0.01)


def test_slices_of_3_mm_average_voxels_of_1_5_mm_by_one_two_one():
    result = apply(HU, (1, 1, 1.5), thickness_prob=1, thickness_mm=(3, 3))
    np.testing.assert_allclose(result[INSIDE], ndimage.convolve1d(HU, [0.25, 0.5, 0.25], axis=2)[INSIDE], atol=0.01)


def test_filters_leave_a_uniform_patch_as_it_is_up_to_its_edges():
    np.testing.assert_allclose(apply(np.full_like(HU, -700), kernel_prob=1, thickness_prob=1), -700, atol=0.01)


def test_the_density_shift_runs_from_the_lungs_to_the_tissues():
    hu = np.array([-850, -400, 50], np.float32).reshape(3, 1, 1)
    result = apply(hu, density_prob=1, lung_shift_hu=(40, 40), tissue_shift_hu=(-20, -20))
    assert result.ravel() == pytest.approx([-810, -390, 30])


def test_an_uneven_shift_moves_lung_but_not_tissue():
    lung, tissue = (apply(np.full_like(HU, hu), density_prob=1, uneven_prob=1) for hu in (-850, 50))
    assert lung.std() > 5
    assert tissue.std() < 0.01


def test_noise_has_zero_mean_and_on_average_two_thirds_of_its_nominal_deviation():
    noises = [apply(HU, seed=seed, noise_prob=1, noise_hu=(30, 30)) - HU for seed in range(300)]
    assert np.mean(noises) == pytest.approx(0, abs=0.1)
    assert np.mean([noise.std() for noise in noises]) == pytest.approx(20, rel=0.05)  # the mean root of a uniform


def test_each_patch_of_a_batch_gets_its_own_effects():
    rng = np.random.default_rng(0)
    drawn = [RandAcquisitiond().draw(np.ones(3), (-1024, 400), rng) for _ in range(12)]
    patches = torch.from_numpy(rng.uniform(-1000, 400, (12, *HU.shape)).astype(np.float32))
    alone = [acquired(patch[None], [one]) for patch, one in zip(patches, drawn, strict=True)]
    torch.testing.assert_close(acquired(patches, drawn), torch.cat(alone), atol=0.01, rtol=0)
