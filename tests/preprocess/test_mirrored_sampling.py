import numpy as np
import torch
from scipy import ndimage

from lungdet.preprocess.resampling import sample_mirrored


def test_mirrored_samples_are_those_of_scipy_however_far_outside():
    rng = np.random.default_rng(0)
    values = rng.random((6, 1, 9), np.float32)
    places = [rng.uniform(-25, 25, 30), rng.uniform(-3, 3, 4), np.arange(-12, 20, 0.5)]
    expected = ndimage.map_coordinates(values, np.meshgrid(*places, indexing="ij"), order=1, mode="reflect")
    np.testing.assert_allclose(sample_mirrored(torch.from_numpy(values), places), expected, atol=1e-6)
