"""Puts an outline on another grid. It needs no torch, because scoring and the exports use it."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from lungdet.geometry import ball_diameter, coarser_affine, grid_corners, shifted_affine
from lungdet.records import Outline


def volume_mm3(outline: Outline) -> float:
    """Each voxel counts with its fraction."""
    return float(outline.fraction.sum(dtype=np.float64) * abs(np.linalg.det(outline.affine)))


def equivalent_diameter_mm(outline: Outline) -> float:
    """That of a ball with the outline's volume."""
    return float(ball_diameter(volume_mm3(outline)))


def trimmed(outline: Outline) -> Outline:
    """The outline with one empty voxel around it and no more. It must not be empty."""
    fraction = outline.fraction
    (part,) = ndimage.find_objects((fraction > 0).view(np.uint8))
    start = np.array([side.start - 1 for side in part])
    return Outline(np.pad(fraction[part], 1).astype(np.float32), shifted_affine(outline.affine, start))


def covering_range(outline: Outline, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(start, stop): the indices of an endless grid with `affine` whose voxels cover the outline's own grid."""
    reached = grid_corners(outline.fraction.shape, np.linalg.inv(affine) @ outline.affine, margin=0.5)
    return np.floor(reached.min(0) + 0.5).astype(int), np.floor(reached.max(0) + 0.5).astype(int) + 1


def interpolated(outline: Outline, shape: Sequence[int], affine: np.ndarray) -> np.ndarray:
    """The outline's fraction at the centre of each voxel of another grid."""
    to_own = (np.linalg.inv(outline.affine) @ affine).round(9)
    return ndimage.affine_transform(outline.fraction, to_own, output_shape=tuple(shape), order=1)


def outline_on_grid(outline: Outline, shape: Sequence[int], affine: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
    """(slices, inside): a part of the grid of `shape` and `affine`, and which of its voxels the outline has.

    They are the fullest voxels, as many as make up the outline's volume, and at least one. A fixed threshold would
    lose a small nodule between thick slices. An outline that is empty or misses the grid gives an empty array.
    """
    nothing = (slice(0, 0),) * 3, np.zeros((0, 0, 0), bool)
    if not outline.fraction.any():
        return nothing
    outline = trimmed(outline)
    start, stop = covering_range(outline, affine)
    low, high = start.clip(0, shape), stop.clip(0, shape)
    if (high <= low).any():
        return nothing
    shares = _shares(outline, stop - start, shifted_affine(affine, start))
    inside = _largest(shares, max(1, round(volume_mm3(outline) / abs(np.linalg.det(affine)))))
    within = tuple(map(slice, low - start, high - start))
    inside = inside[within]
    if not inside.any():
        inside = _largest(shares[within], 1)
    if not inside.any():
        return nothing
    return tuple(map(slice, low.tolist(), high.tolist())), inside


def _shares(outline: Outline, shape: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """How much of each voxel the outline fills. A voxel that is larger than the outline's is sampled in parts."""
    lengths = np.linalg.norm((np.linalg.inv(outline.affine) @ affine)[:3, :3], axis=0)
    parts = np.ceil(lengths - 0.01).astype(int).clip(1)
    samples = interpolated(outline, (shape * parts).tolist(), coarser_affine(affine, 1 / parts))
    return samples.reshape(np.column_stack([shape, parts]).ravel()).mean((1, 3, 5))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` largest values over 0. Ties go to the lower index."""
    candidates = np.flatnonzero(values > 0)
    chosen = np.zeros(values.shape, bool)
    chosen.flat[candidates[np.argsort(-values.flat[candidates], kind="stable")[:count]]] = True
    return chosen
