"""The voxel grid that a header describes, and the limits on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import to_indices, transform_points, voxel_spacing

LARGEST_SCAN = (1024, 1024, 2000)  # limits the number of voxels, not each side
SPACING_MM = (0.02, 30.0)
LONGEST_SIDE_MM = 2500.0
THICK_SLICE_MM = 3.0


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    affine: np.ndarray  # (4, 4): the index of a voxel's centre to LPS mm

    @property
    def spacing(self) -> np.ndarray:
        return voxel_spacing(self.affine)

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        return transform_points(indices, self.affine)

    def to_indices(self, points: np.ndarray) -> np.ndarray:
        return to_indices(points, self.affine)


def require_size(shape: Sequence[int], name: str) -> None:
    """Call this before allocating what a header promises."""
    if math.prod(map(int, shape)) > math.prod(LARGEST_SCAN):
        raise LungdetError(
            f"{name} promises {_times(shape)} voxels, more than the limit of {_times(LARGEST_SCAN)}. "
            "Its header may be damaged; if the scan is really that large, crop it to the chest."
        )


def checked_grid(shape: Sequence[int], affine: np.ndarray, name: str) -> Grid:
    """The grid of one 3D volume of a person's size. Axes of length 1 after the third are dropped."""
    require_size(shape, name)
    if len(shape) < 3 or min(shape[:3]) < 2 or any(length != 1 for length in shape[3:]):
        raise LungdetError(f"{name} has the shape {_times(shape)}. Give one 3D volume with one value a voxel.")
    grid = Grid(tuple(map(int, shape[:3])), np.array(affine, dtype=np.float64))
    if (
        grid.affine.shape != (4, 4)
        or not np.isfinite(grid.affine).all()
        or abs(np.linalg.det(grid.affine[:3, :3])) <= 0.1 * grid.spacing.prod()
    ):
        raise LungdetError(f"{name} has no usable affine: it must be 4 x 4, finite and invertible. Export it again.")
    spacing, (finest, coarsest) = grid.spacing, SPACING_MM
    if spacing.min() < finest or spacing.max() > coarsest or (spacing * grid.shape).max() > LONGEST_SIDE_MM:
        raise LungdetError(
            f"{name} has {_times(grid.shape)} voxels of {_times(spacing)} mm, which is not the size of a CT scan. "
            "Correct the spacing in its header, which must be in millimetres."
        )
    return grid


def _times(numbers: Sequence[float] | np.ndarray) -> str:
    return " x ".join(f"{number:g}" for number in numbers)
