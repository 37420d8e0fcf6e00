"""Resampling and blurring for training: a batch of patches on a GPU, and stamps on the CPU."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import grid_sample

from lungdet.preprocess.resampling import AIR_HU, open_grid

_SIGMA_STEPS = 20  # to a voxel, so that the filters can be kept
_CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))


class Block(NamedTuple):
    """The part of a flat array that one patch is cut from."""

    start: int
    shape: Sequence[int]
    to_block: np.ndarray  # from the patch's voxels

    def of(self, values: Tensor) -> np.ndarray:
        """A view of it, on the CPU."""
        return values.numpy()[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


def sample_batch(values: Tensor, blocks: Sequence[Block], shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Patches (B, X, Y, Z) in HU and their masks, on the device of `values`. It never waits for that device.

    `grid_sample` would need the blocks padded to one shape.
    """
    sides = np.array([block.shape for block in blocks])
    strides = np.stack([sides[:, 1] * sides[:, 2], sides[:, 2], np.ones(len(blocks), int)], 1) * (sides > 1)
    firsts = np.array([[block.start] for block in blocks]) + strides @ _CORNERS.T
    affines = np.array([block.to_block[:3] for block in blocks])
    floats = np.dstack([affines, sides - 1, (sides - 2).clip(0)]).astype(np.float32)
    step_x, step_y, step_z, origin, last, last_cell = _on(values, floats).unbind(2)
    steps, firsts = _on(values, np.hstack([strides, firsts])).split([3, 8], 1)

    x, y, z = open_grid(shape, values.device)
    wanted = origin.addcmul(step_x, x) + (step_y * y).addcmul(step_z, z)
    points = wanted.clamp_min(0).minimum(last)
    inside = wanted.sub_(points).abs_().amax(1) <= 0.5
    cells = points.floor().minimum(last_cell)
    hu = values.take(firsts + (cells.long() * steps).sum(1, keepdim=True)).float()
    for weight in points.sub_(cells).split(1, 1):
        below, above = hu.chunk(2, 1)
        hu = below.lerp(above, weight)
    return hu[:, 0].where(inside, AIR_HU), inside


def _on(values: Tensor, table: np.ndarray) -> Tensor:
    return torch.from_numpy(table).to(values.device, non_blocking=True)[..., None, None, None]


def sample_stamp(values: np.ndarray, to_source: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The outermost voxels of `values` must be 0, as is all outside.

    Torch vectorises only 2D interpolation on a CPU. So the planes along x are laid end to end as one image, and each
    point is taken from two of them.
    """
    planes, rows, columns = values.shape
    x, y, z = _points(to_source, shape)
    x, y = x.clip(0, planes - 1), y.clip(0, rows - 1)
    plane = np.minimum(np.floor(x), planes - 2)
    grid = np.empty((1, 1, len(x), 2), np.float32)
    grid[..., 0] = z * (2 / (columns - 1)) - 1
    grid[..., 1] = (plane * rows + y) * (2 / ((planes - 1) * rows - 1)) - 1
    # The second channel is the same image, one plane further on.
    flat = torch.from_numpy(np.ascontiguousarray(values))
    image = flat.as_strided((1, 2, (planes - 1) * rows, columns), (0, rows * columns, columns, 1))
    below, above = grid_sample(image, torch.from_numpy(grid), align_corners=True).numpy().reshape(2, -1)
    return (below + (above - below) * (x - plane)).reshape(shape)


def blur_quickly(values: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """A Gaussian filter by matrix products, with 0 outside. SciPy's takes several times as long."""
    for sigma in sigmas.tolist():
        side = len(values)
        weights = _gaussian(side, round(sigma * _SIGMA_STEPS))
        values = (values.reshape(side, -1).T @ weights).reshape(*values.shape[1:], side)  # that axis moves to the end
    return values


@functools.cache
def _gaussian(side: int, steps: int) -> np.ndarray:
    return ndimage.gaussian_filter(np.eye(side, dtype=np.float32), (steps / _SIGMA_STEPS, 0), mode="constant")


def _points(to_source: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """(3, voxels). NumPy is slow on short rows, so two axes are added as one."""
    x, y, z = (np.arange(side, dtype=np.float32) for side in shape)
    step_x, step_y, step_z, origin = to_source[:3].T.astype(np.float32)[..., None, None]
    in_plane = (step_y * y[:, None] + step_z * z).reshape(3, 1, -1)
    return (step_x * x[:, None] + origin + in_plane).reshape(3, -1)
