"""Boxes between files (centre and size, LPS millimetres) and the model (corners, voxels).

A whole voxel coordinate is the centre of that voxel, as in an affine and in the model zoo.
"""

import numpy as np

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # and back


def transform_points(points: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return points @ affine[:3, :3].T + affine[:3, 3]


def transform_boxes(boxes: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Centre-and-size boxes under any affine.

    The new box bounds the ellipsoid inside the old one. Bounding its corners would make a nodule grow as it turns.
    """
    sizes = np.sqrt(boxes[:, 3:] ** 2 @ (affine[:3, :3] ** 2).T)
    return np.hstack([transform_points(boxes[:, :3], affine), sizes])


def corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :3] - boxes[:, 3:] / 2, boxes[:, :3] + boxes[:, 3:] / 2])


def to_voxels(boxes_mm: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return corners(transform_boxes(boxes_mm, np.linalg.inv(affine)))


def to_world(boxes: np.ndarray, affine: np.ndarray) -> np.ndarray:
    low, high = boxes[:, :3].astype(np.float64), boxes[:, 3:].astype(np.float64)
    return transform_boxes(np.hstack([(low + high) / 2, high - low]), affine)
