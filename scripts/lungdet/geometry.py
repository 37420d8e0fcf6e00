"""The one place that converts between voxels and millimetres.

In files a box is centre and size in LPS millimetres. In the model it is corners in voxels. An affine takes the index
of a voxel's centre to LPS millimetres, as in the model zoo.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # and back
_POINTS_AT_ONCE = 2**14  # for more, NumPy's BLAS starts threads, which then spin on the network's cores


def transform_points(points: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """(N, 3) or (3,) points under a 4 x 4 affine."""
    if np.ndim(points) == 2 and len(points) > _POINTS_AT_ONCE:
        parts = np.array_split(points, 1 + len(points) // _POINTS_AT_ONCE)
        return np.concatenate([transform_points(part, affine) for part in parts])
    return points @ affine[:3, :3].T + affine[:3, 3]


def to_indices(points_mm: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """From LPS mm to voxel indices, which are not rounded."""
    return transform_points(points_mm, np.linalg.inv(affine))


def voxel_spacing(affine: np.ndarray) -> np.ndarray:
    """The length of a voxel along each of the array's axes."""
    return np.linalg.norm(affine[:3, :3], axis=0)


def voxel_extent(affine: np.ndarray) -> np.ndarray:
    """The length of a voxel along each of the patient's axes."""
    return np.linalg.norm(affine[:3, :3], axis=1)


def coarser_affine(affine: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """The affine of a grid that fills the same space with voxels `factors` times as long."""
    scaling = np.diag([*factors, 1.0])
    scaling[:3, 3] = (factors - 1) / 2
    return affine @ scaling


def shifted_affine(affine: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The affine of the part of a grid that begins at index `start`."""
    shifted = affine.copy()
    shifted[:3, 3] = transform_points(start, affine)
    return shifted


def grid_corners(shape: Sequence[int], affine: np.ndarray, margin: float = 0.0) -> np.ndarray:
    """(8, 3): the centres of a grid's corner voxels or, with a `margin` of 0.5, the corners of the grid itself."""
    indices = itertools.product(*((-margin, side - 1 + margin) for side in shape))
    return transform_points(np.array(list(indices)), affine)


def transform_sizes(sizes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The size of the box around the ellipsoid inside each box, after a 3 x 3 `matrix`.

    The box around the rotated corners would make a round nodule up to 1.7 times too large.
    """
    return np.sqrt(sizes**2 @ (matrix**2).T)


def transform_boxes(boxes: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Centre-and-size boxes under any affine."""
    return np.hstack([transform_points(boxes[:, :3], affine), transform_sizes(boxes[:, 3:], affine[:3, :3])])


def corners(boxes: np.ndarray) -> np.ndarray:
    """From (N, 6) centre and size to the two corners."""
    return np.hstack([boxes[:, :3] - boxes[:, 3:] / 2, boxes[:, :3] + boxes[:, 3:] / 2])


def from_corners(boxes: np.ndarray) -> np.ndarray:
    """From (N, 6) corners to centre and size."""
    return np.hstack([(boxes[:, :3] + boxes[:, 3:]) / 2, boxes[:, 3:] - boxes[:, :3]])


def to_voxels(boxes_mm: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """From the boxes of files to those of the model."""
    return corners(transform_boxes(boxes_mm, np.linalg.inv(affine)))


def to_world(boxes: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """From the boxes of the model to those of files."""
    return transform_boxes(from_corners(boxes.astype(np.float64)), affine)


def ellipsoid(shape: tuple[int, ...], centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """A mask of `shape`. The centre and the radii are in voxels."""
    x, y, z = ((np.arange(shape[axis]) - centre[axis]) / radii[axis] for axis in range(3))
    return x[:, None, None] ** 2 + y[:, None] ** 2 + z**2 <= 1


def ball_diameter(volume: Any) -> Any:
    """That of a ball of this volume, for a number or an array."""
    return np.cbrt(6 / np.pi * volume)
