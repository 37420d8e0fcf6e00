"""The outlines that label files hold: from voxels, from contours, and from several readers."""

from collections.abc import Callable, Sequence

import numpy as np

from lungdet.geometry import grid_corners, shifted_affine, to_indices, transform_points
from lungdet.records import Outline, PackedOutline

CONTOUR_PIXEL_MM = 0.5
_MOST_CONTOUR_PIXELS = 256  # across one structure


def from_mask(inside: np.ndarray, affine: np.ndarray, start: np.ndarray) -> Outline:
    """`inside` begins at index `start` of the grid that has `affine`. The outline gets an empty border."""
    return PackedOutline(np.pad(inside, 1), shifted_affine(affine, start - 1))


def from_points(points_mm: np.ndarray, affine: np.ndarray) -> Outline:
    """The voxels of a grid whose centres are `points_mm`."""
    indices = np.round(to_indices(points_mm, affine)).astype(int)
    start = indices.min(axis=0)
    inside = np.zeros(np.ptp(indices, axis=0) + 1, bool)
    inside[tuple((indices - start).T)] = True
    return from_mask(inside, affine, start)


def from_contours(contours: Sequence[np.ndarray], normal: np.ndarray, step: float) -> Outline | None:
    """Closed contours in LPS mm, on slices `step` apart. A contour inside another is a hole. None if they are empty."""
    across = np.eye(3)[np.abs(normal).argmin()]
    across = across - (across @ normal) * normal
    axes = np.column_stack([across, np.cross(normal, across), normal])
    axes /= np.linalg.norm(axes, axis=0)
    along_axes = np.vstack(contours) @ axes
    extent = np.ptp(along_axes, axis=0)
    pixel = max(CONTOUR_PIXEL_MM, extent.max() / _MOST_CONTOUR_PIXELS)
    affine = np.eye(4)
    affine[:3, :3] = axes * (pixel, pixel, step)
    affine[:3, 3] = axes @ (along_axes.min(axis=0) + np.array([pixel, pixel, 0]) / 2)
    inside = np.zeros(np.round(extent / (pixel, pixel, step)).astype(int) + 1, bool)
    for contour in contours:
        indices = to_indices(contour, affine)
        depth = min(round(indices[:, 2].mean()), inside.shape[2] - 1)
        inside[..., depth] ^= _filled(indices[:, :2], inside.shape[:2])
    return from_mask(inside, affine, np.zeros(3)) if inside.any() else None


def _filled(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres are inside. Pillow would add all that the edge touches, which inflates a nodule."""
    (x0, y0), (x1, y1) = polygon.T, np.roll(polygon, -1, axis=0).T
    rows = np.arange(shape[1])[:, None]
    row, edge = np.nonzero((y0 <= rows) != (y1 <= rows))
    x = x0[edge] + (row - y0[edge]) / (y1 - y0)[edge] * (x1 - x0)[edge]
    crossings = np.zeros((shape[0] + 1, shape[1]), int)
    np.add.at(crossings, (np.clip(np.ceil(x).astype(int), 0, shape[0]), row), 1)
    return crossings.cumsum(axis=0)[:-1] % 2 == 1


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
    return from_mask(inside, affine, start)
