"""Trilinear interpolation, and resampling a scan to the network's grid: along R, A and S, at the recipe's spacing."""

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
    block, to_block = needed_block(values, to_source, shape)
    steps = np.abs(to_block[:3, :3])
    drift = (steps.sum(0) - steps.max(0)) @ shape  # in voxels, away from the block's axes
    if drift < 0.01:
        result, inside = _along_axes(block, to_block, shape, reach)
    else:
        result, inside = sample_rotated(torch.from_numpy(block.astype(np.float32)), to_block, shape, reach)
    if not inside.all():
        result.masked_fill_(~inside, outside)
    return result, inside.expand(result.shape).contiguous()


def needed_block(
    values: np.ndarray, to_source: np.ndarray, shape: Sequence[int], margin: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The part of `values` that a grid is interpolated from, and `to_source` for that part. It is never empty."""
    ends = grid_corners(shape, to_source, margin)
    start, end = np.clip([np.floor(ends.min(0)), np.ceil(ends.max(0))], 0, np.array(values.shape) - 1).astype(int)
    to_block = to_source.copy()
    to_block[:3, 3] -= start
    return values[tuple(map(slice, start, end + 1))], to_block


def _along_axes(block: np.ndarray, to_block: np.ndarray, shape: Sequence[int], reach: float) -> tuple[Tensor, Tensor]:
    """Where the grids' axes agree, interpolating one axis at a time is several times faster."""
    sources = np.abs(to_block[:3, :3]).argmax(0).tolist()
    if abs(block.strides[sources[2]]) > min(map(abs, block.strides)):
        block = block.copy("K")  # a packed block is transposed twice as fast
    values = torch.from_numpy(block.transpose(sources).astype(np.float32, order="C"))
    inside = torch.tensor(True)
    for axis, source in enumerate(sources):
        wanted = to_block[source, 3] + to_block[source, axis] * np.arange(shape[axis])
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


def sample_rotated(
    image: Tensor, to_image: np.ndarray, shape: Sequence[int], reach: float = 0.5
) -> tuple[Tensor, Tensor]:
    """As `sample`, for any affine and on any device. What lies outside takes the nearest voxel's value."""
    values, points = sample_grid(image, to_image, open_grid(shape, image.device), "border")
    limits = [1 + (2 * reach - 1) / side for side in reversed(image.shape)]
    z, y, x = (along <= limit for along, limit in zip(points.abs_(), limits, strict=True))
    return values, x & y & z


def open_grid(shape: Sequence[int], device: torch.device | None = None) -> list[Tensor]:
    """The indices along each axis, shaped so that they broadcast to `shape`."""
    return [torch.arange(side, device=device).view(along) for side, along in zip(shape, _ALONG, strict=True)]


def sample_grid(image: Tensor, to_image: np.ndarray, grid: Iterable[Tensor], padding: str) -> tuple[Tensor, Tensor]:
    """An (X, Y, Z) or (C, X, Y, Z) image at the voxels `to_image @ (x, y, z, 1)`. It never waits for the device.

    `grid` is x, y and z, which broadcast to the result's shape. `padding` is torch's `padding_mode`. The second result
    is the (3, ...) points in `grid_sample`'s frame: -1 and 1 are the image's outer faces, and the last axis is first.
    """
    sides = np.array(image.shape[-3:])[:, None]
    to_frame = (to_image[:3] + np.array([0, 0, 0, 0.5])) * 2 / sides - [0, 0, 0, 1]
    columns = torch.from_numpy(to_frame[::-1].T.astype(np.float32)).to(image.device, non_blocking=True)
    step_x, step_y, step_z, origin = columns[..., None, None, None]
    x, y, z = grid
    points = (step_x * x + origin) + (step_y * y + step_z * z)  # in this order, only the last sum has the full size
    batch = image.reshape(1, -1, *image.shape[-3:])
    values = grid_sample(batch, points.movedim(0, 3)[None], padding_mode=padding, align_corners=False)
    return values.view(*image.shape[:-3], *points.shape[1:]), points
