"""The images that scans are aligned and compared by."""

import numpy as np
from scipy import ndimage

from lungdet.geometry import coarser_affine, shifted_affine
from lungdet.measurement.crops import resample
from lungdet.records import Scan
from lungdet.scans.grid import Grid

_AIR_HU, _WALL_HU = -1000.0, -100.0  # clipped to these, ribs that slide and contrast agent make no difference
_PADDING_HU = (-1024, -1000)
_DETAIL_MM, _BACKGROUND_MM = 1.3, 4.0
_FAINT_HU = 12.0  # weaker detail is mostly noise
_SLAB = 48  # slices that are resampled at a time, which bounds the memory


def sampled(scan: Scan, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The HU on `grid`, and which of its voxels were scanned."""
    hu = np.empty(grid.shape, np.float32)
    for start in range(0, grid.shape[2], _SLAB):
        slab = hu[..., start : start + _SLAB]
        slab[:] = resample(scan.hu, scan.affine, shifted_affine(grid.affine, np.array([0, 0, start])), slab.shape)
    as_one_voxel = coarser_affine(scan.affine, np.array(scan.hu.shape))
    inside = on_grid(np.ones((1, 1, 1), bool), as_one_voxel, grid)
    padding = ndimage.binary_opening(np.isin(hu.round(), _PADDING_HU))
    return hu, inside & ~padding


def on_grid(mask: np.ndarray, affine: np.ndarray, grid: Grid) -> np.ndarray:
    """A mask on another grid. Nothing is set outside its own."""
    to_mask = np.linalg.inv(affine) @ grid.affine
    return ndimage.affine_transform(mask, to_mask, output_shape=grid.shape, order=0, mode="grid-constant")


def lung_window(hu: np.ndarray) -> np.ndarray:
    """From 0 for air to 1 for tissue."""
    return (hu.clip(_AIR_HU, _WALL_HU) - _AIR_HU) / (_WALL_HU - _AIR_HU)


def texture(hu: np.ndarray, voxel_mm: float) -> np.ndarray:
    """The fine detail at an even contrast, so that a small vessel counts nearly as much as the chest wall."""

    def smoothed(image: np.ndarray, sigma_mm: float) -> np.ndarray:
        return ndimage.gaussian_filter(image, sigma_mm / voxel_mm, truncate=2.5)

    detail = smoothed(hu.clip(_AIR_HU, _WALL_HU), _DETAIL_MM)
    detail -= smoothed(detail, _BACKGROUND_MM)
    return detail / np.sqrt(smoothed(detail**2, _BACKGROUND_MM) + _FAINT_HU**2)


def correlations(
    first: np.ndarray, first_mask: np.ndarray, second: np.ndarray, second_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For every shift of `first` over `second`: their correlation where both masks are set, and that voxel count.

    The shift is an entry's index, less the last index of `first`.
    """
    from scipy import signal  # which takes half a second, and `detect` does without

    def sums(of_first: np.ndarray, of_second: np.ndarray) -> np.ndarray:
        return signal.correlate(of_second * second_mask, of_first * first_mask, method="fft")

    first, second, one = first.astype(np.float64), second.astype(np.float64), np.ones(())
    count = sums(one, one).clip(1)
    first_sum, second_sum = sums(first, one), sums(one, second)
    covariance = sums(first, second) - first_sum * second_sum / count
    variances = (sums(first**2, one) - first_sum**2 / count) * (sums(one, second**2) - second_sum**2 / count)
    return covariance / np.sqrt(variances.clip(1e-6)), count


def between_sides(mask: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """The mask with all that it has both to the left and to the right. For the lungs, that adds the mediastinum."""
    axis = int(np.abs(affine[0, :3]).argmax())
    return np.logical_or.accumulate(mask, axis) & np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
