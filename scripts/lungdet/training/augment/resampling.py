"""Resampling and blurring for training on a GPU: on that device, or in a quicker way on the CPU."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from lungdet.geometry import grid_corners
from lungdet.preprocess.resampling import AIR_HU, needed_block, sample, sample_rotated


def sample_on_device(block: Tensor, to_block: np.ndarray, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A patch in HU and its mask, on the device of `block`. It never waits for that device."""
    hu, inside = sample_rotated(block.float(), to_block, shape)
    return hu.masked_fill(~inside, AIR_HU), inside


def sample_quickly(values: np.ndarray, to_source: np.ndarray, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A patch in HU and its mask, on the CPU."""
    block, to_block = needed_block(values, to_source, shape)
    if np.count_nonzero(to_source[:3, :3]) == 3 or min(block.shape) < 2:  # not rotated, which is quick already
        return sample(block, to_block, shape)
    points = _points(to_block, shape)
    inside = np.ones(points[0].shape, bool)
    ends = grid_corners(shape, to_block)
    for along, side, least, most in zip(points, block.shape, ends.min(0), ends.max(0), strict=True):
        if least < -0.5 or most > side - 0.5:
            inside &= (along >= -0.5) & (along <= side - 0.5)
    hu = _interpolate(block.astype(np.float32), points)
    hu[~inside] = AIR_HU
    return torch.from_numpy(hu), torch.from_numpy(inside)


def sample_stamp(values: np.ndarray, to_source: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The outermost voxels of `values` must be 0, as is all outside."""
    return _interpolate(values, _points(to_source, shape))


def blur_quickly(values: np.ndarray, sigmas: np.ndarray, *, wrap: bool = False, truncate: float = 4.0) -> np.ndarray:
    """A Gaussian filter by matrix products, with 0 outside unless it wraps. SciPy's takes several times as long."""
    for sigma in sigmas.tolist():
        side, radius = len(values), int(truncate * sigma + 0.5)
        offsets = np.arange(-radius, radius + 1)
        taps = np.exp(-0.5 / max(sigma, 1e-3) ** 2 * offsets**2)
        period = side if wrap else side + radius  # long enough that nothing comes round
        kernel = np.bincount(offsets % period, taps / taps.sum(), period).astype(np.float32)
        weights = kernel[_differences(side)]
        values = (values.reshape(side, -1).T @ weights).reshape(*values.shape[1:], side)  # that axis moves to the end
    return values


@functools.cache
def _differences(side: int) -> np.ndarray:
    return np.subtract.outer(np.arange(side), np.arange(side))


def _points(to_source: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    x, y, z = (np.arange(side, dtype=np.float32) for side in shape)
    return [(a * x + d)[:, None, None] + (b * y[:, None] + c * z) for a, b, c, d in to_source[:3].tolist()]


def _interpolate(values: np.ndarray, points: list[np.ndarray]) -> np.ndarray:
    """Torch vectorises only 2D interpolation on a CPU. So the planes along x are laid end to end as one image, and
    each point is taken from two of them. It overwrites `points`."""
    x, y, z = map(torch.from_numpy, points)
    planes, rows, columns = values.shape
    plane = x.clamp_(0, planes - 1).floor().clamp_(max=planes - 2)
    row = y.clamp_(0, rows - 1).add_(plane, alpha=rows).mul_(2 / ((planes - 1) * rows - 1)).sub_(1)
    grid = torch.complex(z.mul_(2 / (columns - 1)).sub_(1), row)  # the quickest way to interleave them
    # The second channel is the same image, one plane further on.
    flat = torch.from_numpy(np.ascontiguousarray(values))
    image = flat.as_strided((1, 2, (planes - 1) * rows, columns), (0, rows * columns, columns, 1))
    both = grid_sample(image, torch.view_as_real(grid).view(1, 1, -1, 2), padding_mode="border", align_corners=True)
    below, above = both.view(2, *x.shape).unbind()
    return below.lerp_(above, x.sub_(plane)).numpy()
