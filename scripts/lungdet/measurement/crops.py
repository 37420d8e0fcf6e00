"""The crops that the outline network sees. Their side follows the nodule's length, so every nodule fills them alike."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d

from lungdet.geometry import coarser_affine, shifted_affine, transform_points, voxel_spacing
from lungdet.preprocess.resampling import needed_block, open_grid, sample_grid, sample_mirrored
from lungdet.records import Outline

CROP_SIDE = 32
CROP_SHAPE = (CROP_SIDE,) * 3
_SIDE_PER_LENGTH, _CONTEXT_MM = 1.5, 9.0


def crop_side_mm(length_mm: float) -> float:
    """The side of the crop for a nodule of this length."""
    return _SIDE_PER_LENGTH * length_mm + _CONTEXT_MM


def centred_affine(centre_mm: np.ndarray, steps_mm: np.ndarray, shape: Sequence[int] = CROP_SHAPE) -> np.ndarray:
    """The affine of a grid around `centre_mm`. Each column of the 3 x 3 `steps_mm` leads to the next voxel."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = steps_mm, centre_mm - steps_mm @ ((np.array(shape) - 1) / 2)
    return affine


def centre_and_length(outline: Outline) -> tuple[np.ndarray, float]:
    """The centre of mass, and the longest axis of the ellipsoid that has the same second moments."""
    inside = outline.fraction > 0
    points, weights = transform_points(np.argwhere(inside), outline.affine), outline.fraction[inside]
    spread = np.cov(points.T, aweights=weights, bias=True) + np.eye(3) * voxel_spacing(outline.affine).min() ** 2 / 12
    return np.average(points, axis=0, weights=weights), float(2 * np.sqrt(5 * np.linalg.eigvalsh(spread)[-1]))


def cut_block(
    values: np.ndarray, affine: np.ndarray, shape: Sequence[int], target: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The part of `values` that a grid of `shape` and affine `target` needs, with its affine. It is never empty."""
    to_values = np.linalg.inv(affine) @ target
    block, to_block = needed_block(values, to_values, shape, margin=1)
    start = np.rint(to_values - to_block)[:3, 3]
    return block, shifted_affine(affine, start)


def resample(
    values: np.ndarray,
    affine: np.ndarray,
    target: np.ndarray,
    shape: Sequence[int] = CROP_SHAPE,
    *,
    mirror: bool = True,
) -> Tensor:
    """`values` on the grid of `shape` and affine `target`. Past their edges they are mirrored, or else 0.

    Voxels that are much smaller than the grid's are averaged first, so noise and fine detail do not alias.
    """
    block, affine = cut_block(values, affine, shape, target)
    image = torch.from_numpy(np.array(block, np.float32, order="C"))
    voxels_per_step = np.linalg.norm((np.linalg.inv(affine) @ target)[:3, :3], axis=1)
    factors = np.maximum(voxels_per_step + 0.25, 1).astype(int)
    if (factors > 1).any():
        missing = [(0, -side % factor) for side, factor in zip(block.shape, factors, strict=True)]
        padded = np.pad(image.numpy(), missing, "edge") if mirror else np.pad(image.numpy(), missing)
        image = avg_pool3d(torch.from_numpy(padded)[None, None], factors.tolist())[0, 0]
        affine = coarser_affine(affine, factors)

    to_image = (np.linalg.inv(affine) @ target)[:3]
    if mirror and np.array_equal(to_image[:, :3], np.diag(to_image.diagonal())):
        places = (to_image[axis, 3] + to_image[axis, axis] * np.arange(side) for axis, side in enumerate(shape))
        return sample_mirrored(image, places)
    return sample_grid(image, to_image, open_grid(shape), "reflection" if mirror else "zeros")[0]


def grid_points(shape: Sequence[int], affine: np.ndarray) -> Tensor:
    """(X, Y, Z, 3) float32: where `affine` takes each voxel of a grid."""
    columns = torch.from_numpy(affine[:3].T.astype(np.float32))
    x, y, z = (torch.arange(side)[:, None] * columns[axis] for axis, side in enumerate(shape))
    return (columns[3] + x[:, None, None] + y[:, None]) + z
