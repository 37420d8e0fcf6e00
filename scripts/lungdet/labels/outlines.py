"""The outlines that label files hold: from voxels, and from several readers."""

from collections.abc import Callable, Sequence

import numpy as np

from lungdet.geometry import grid_corners, shifted_affine, to_indices, transform_points
from lungdet.records import Outline, PackedOutline


def from_mask(fraction: np.ndarray, affine: np.ndarray) -> Outline:
    """Packed, and with an empty border."""
    return PackedOutline(np.pad(fraction, 1), shifted_affine(affine, np.full(3, -1)))


def consensus(drawings: Sequence[Callable[[], Outline | None]]) -> Outline | None:
    """The voxels that most readers drew, as many as their mean volume, on the first reader's grid."""
    outlines = [outline for draw in drawings if (outline := draw()) is not None]
    if len(outlines) < 2:
        return next(iter(outlines), None)
    from scipy import ndimage

    masks, affine = [(outline.fraction, outline.affine) for outline in outlines], outlines[0].affine
    corners = to_indices(np.vstack([grid_corners(mask.shape, own) for mask, own in masks]), affine)
    start, stop = np.round(corners.min(axis=0)).astype(int), np.round(corners.max(axis=0)).astype(int) + 1
    points = transform_points(np.moveaxis(np.indices(stop - start), 0, -1) + start, affine)
    votes = np.sum(
        [ndimage.map_coordinates(mask, np.moveaxis(to_indices(points, own), -1, 0), order=1) for mask, own in masks], 0
    )
    mean_volume = np.mean([mask.sum() * abs(np.linalg.det(own)) for mask, own in masks])
    count = max(1, round(mean_volume / abs(np.linalg.det(affine))))
    rank = votes + ndimage.gaussian_filter(votes, 1.0) / (len(masks) + 1)  # among equal votes, the more central first
    inside = np.zeros(votes.shape, bool)
    inside.flat[np.argsort(-rank, axis=None, kind="stable")[:count]] = True
    return from_mask(inside, shifted_affine(affine, start))
