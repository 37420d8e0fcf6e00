"""Resampling a scan to the network's grid: axes along R, A and S, at the recipe's spacing."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from lungdet.errors import LungdetError
from lungdet.geometry import grid_corners
from lungdet.records import Scan
from lungdet.scans.grid import Grid, format_sizes, is_excessive_upsampling

AIR_HU = -1024.0
_MAX_VOXELS = 2**31  # a whole body at the zoo's spacing has 2**30
_SLAB_VOXELS = 2**21  # worked on at a time, which bounds memory and stays in the processor's cache
_ALONG = ((-1, 1, 1), (1, -1, 1), (1, 1, -1))  # the shape of a vector that lies along each axis


def covering_grid(scan: Scan, spacing_mm: Sequence[float]) -> Grid:
    """The grid that starts at the scan's left, posterior, inferior corner, however the scan was stored."""
    world = grid_corners(scan.hu.shape, scan.affine)
    low, high = world.min(0), world.max(0)
    affine = np.diag([-spacing_mm[0], -spacing_mm[1], spacing_mm[2], 1.0])
    affine[:3, 3] = high[0], high[1], low[2]
    shape = np.round((high - low) / spacing_mm + 1)
    if shape.prod() > _MAX_VOXELS or is_excessive_upsampling(scan.hu.shape, shape.tolist()):
        raise LungdetError(
            f"The scan spans {format_sizes(np.round(high - low))} mm, which is too large to resample to voxels of "
            f"{format_sizes(spacing_mm)} mm. Correct the spacing in its header, or crop it."
        )
    return Grid(tuple(int(side) for side in shape), affine)


def resample(scan: Scan, grid: Grid) -> np.ndarray:
    """Trilinear interpolation, to float32 HU. What an oblique scan does not cover is air."""
    to_scan = np.linalg.solve(scan.affine, grid.affine)
    reach = 0.5 + np.abs(to_scan[:3, :3]).max() / 2  # the grid's last voxel may lie half a step past the scan's
    result = np.empty(grid.shape, np.float32)
    thickness = max(1, _SLAB_VOXELS // (grid.shape[1] * grid.shape[2]))
    for start in range(0, grid.shape[0], thickness):
        slab = result[start : start + thickness]
        shifted = to_scan.copy()
        shifted[:3, 3] += start * to_scan[:3, 0]
        slab[:] = sample(scan.hu, shifted, slab.shape, reach=reach)[0].numpy()
    return result


def sample(
    values: np.ndarray, to_source: np.ndarray, shape: Sequence[int], *, outside: float = AIR_HU, reach: float = 0.5
) -> tuple[Tensor, Tensor]:
    """`values` at `to_source @ index` for each index within `shape`, and the mask of those that fall inside it.

    Inside means within `reach` voxels of the outermost centres. Only the part that is needed is read, so `values`
    may be a large memory map.
    """
    ends = grid_corners(shape, to_source)
    last = np.array(values.shape) - 1
    low, high = np.floor(ends.min(0)).clip(0, last).astype(int), np.ceil(ends.max(0)).clip(0, last).astype(int)
    block = values[tuple(map(slice, low, high + 1))]
    matrix, offset = to_source[:3, :3], to_source[:3, 3] - low
    drift = (np.abs(matrix).sum(0) - np.abs(matrix).max(0)) @ shape
    result, inside = (_along_axes if drift < 0.01 else _point_by_point)(block, matrix, offset, shape, reach)
    if not inside.all():
        result.masked_fill_(~inside, outside)
    return result, inside.expand(result.shape).contiguous()


def _along_axes(
    block: np.ndarray, matrix: np.ndarray, offset: np.ndarray, shape: Sequence[int], reach: float
) -> tuple[Tensor, Tensor]:
    """Where the grids' axes agree, interpolating one axis at a time is several times faster."""
    sources = np.abs(matrix).argmax(0).tolist()
    if abs(block.strides[sources[2]]) > min(map(abs, block.strides)):
        block = block.copy("K")  # a packed block is transposed twice as fast
    values = torch.from_numpy(block.transpose(sources).astype(np.float32, order="C"))
    inside = torch.tensor(True)
    for axis, source in enumerate(sources):
        wanted = offset[source] + matrix[source, axis] * np.arange(shape[axis])
        places = wanted.clip(0, values.shape[axis] - 1)
        if not (is_near := np.abs(wanted - places) <= reach).all():
            inside = inside & torch.from_numpy(is_near).view(_ALONG[axis])
        values = _interpolate(values, axis, places)
    return values, inside


def sample_mirrored(values: Tensor, places: Iterable[np.ndarray]) -> Tensor:
    """`values` at every combination of the three axes' `places`, in voxels. Past their edges they are mirrored."""
    for axis, wanted in enumerate(places):
        side = values.shape[axis]
        folded = side - 0.5 - np.abs((wanted + 0.5) % (2 * side) - side)
        values = _interpolate(values, axis, folded.clip(0, side - 1))
    return values


def _interpolate(values: Tensor, axis: int, places: np.ndarray) -> Tensor:
    def select(indices: np.ndarray) -> Tensor:
        chosen = torch.as_tensor(indices.astype(np.int64), device=values.device)
        if axis == 2:  # here `index_select` takes three times as long
            return values.gather(axis, chosen.expand(*values.shape[:2], -1))
        return values.index_select(axis, chosen)

    lower, weights = select(places), (places % 1).astype(np.float32).reshape(_ALONG[axis])
    if not weights.any():
        return lower
    return lower.lerp_(select(np.ceil(places)), torch.as_tensor(weights, device=values.device))


def _point_by_point(
    block: np.ndarray, matrix: np.ndarray, offset: np.ndarray, shape: Sequence[int], reach: float
) -> tuple[Tensor, Tensor]:
    # In grid_sample's frame -1 and 1 are the block's outer faces, and the last axis comes first.
    scale = 2 / np.array(block.shape)
    steps = torch.from_numpy((matrix * scale[:, None])[::-1].astype(np.float32))
    start = torch.from_numpy(((offset + 0.5) * scale - 1)[::-1].astype(np.float32))
    x, y, z = (steps[:, axis, None] * torch.arange(side) for axis, side in enumerate(shape))
    points = (x + start[:, None])[:, :, None, None] + (y[:, :, None] + z[:, None])[:, None]
    image = torch.from_numpy(block.astype(np.float32))
    values = grid_sample(image[None, None], points.movedim(0, 3)[None], padding_mode="border", align_corners=False)
    i, j, k = (along <= limit for along, limit in zip(points.abs_(), (1 + (reach - 0.5) * scale)[::-1], strict=True))
    return values[0, 0], i & j & k
