import numpy as np
import pytest
from scipy import ndimage

from lungdet.anatomy.segmentation import dilated, eroded


@pytest.mark.parametrize("shape", [(9, 8, 7), (1, 5, 2)])
@pytest.mark.parametrize("share", [0.1, 0.9])
def test_dilation_and_erosion_are_those_of_scipy(shape, share):
    mask = np.random.default_rng(0).random(shape) < share
    np.testing.assert_array_equal(dilated(mask), ndimage.binary_dilation(mask))
    np.testing.assert_array_equal(eroded(mask), ndimage.binary_erosion(mask))
