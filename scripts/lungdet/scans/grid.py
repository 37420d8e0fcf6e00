"""The voxel grid that a header describes, and the limits on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import grid_corners, to_indices, transform_points, voxel_spacing

LARGEST_SCAN = (1024, 1024, 2000)  # limits the number of voxels, not each side
SPACING_MM = (0.02, 30.0)
LONGEST_SIDE_MM = 2500.0
THICK_SLICE_MM = 3.0
LARGEST_BODY_MM3 = 1.4e9  # 830 x 830 x 2000 mm, the widest field of view over a whole body
ALWAYS_RESAMPLED_VOXELS = 2**27  # a 512 mm cube at 1 mm
MAX_UPSAMPLING = 40  # voxels of 1.4 x 1.4 x 10 mm grow 20 times at 1 mm, and 32 times at the zoo's spacing


@dataclass(frozen=True, eq=False)
class Grid:
    """Where the voxels of an array lie in the patient."""

    shape: tuple[int, ...]
    affine: np.ndarray  # (4, 4): the index of a voxel's centre to LPS mm

    @property
    def spacing(self) -> np.ndarray:
        """(3,): mm between voxels along each axis of the array."""
        return voxel_spacing(self.affine)

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        """Voxel indices (..., 3) as points in LPS mm."""
        return transform_points(indices, self.affine)

    def to_indices(self, points: np.ndarray) -> np.ndarray:
        """Points in LPS mm (..., 3) as fractional voxel indices."""
        return to_indices(points, self.affine)


def require_size(shape: Sequence[int], name: str) -> None:
    """Call this before allocating what a header promises."""
    if math.prod(map(int, shape)) > math.prod(LARGEST_SCAN):
        raise LungdetError(
            f"{name} promises {format_sizes(shape)} voxels, more than the limit of {format_sizes(LARGEST_SCAN)}. "
            "Its header may be damaged; if the scan is really that large, crop it to the chest."
        )


def require_body_size(grid: Grid, name: str) -> None:
    """Refuse a scan whose spacing would make a huge volume at 1 mm, before anything resamples it."""
    extent = np.ptp(grid_corners(grid.shape, grid.affine), axis=0)
    if (grid.spacing * grid.shape).prod() > LARGEST_BODY_MM3 or is_excessive_upsampling(grid.shape, extent.tolist()):
        raise LungdetError(
            f"{name} has {format_sizes(grid.shape)} voxels of {format_sizes(grid.spacing)} mm, so it spans "
            f"{format_sizes(extent.round())} mm and would be too large once resampled. "
            "Correct the spacing in its header."
        )


def is_excessive_upsampling(shape: Sequence[int], resampled: Sequence[float]) -> bool:
    """Whether resampling would give a volume that is both huge and far larger than the scan."""
    return math.prod(resampled) > max(ALWAYS_RESAMPLED_VOXELS, MAX_UPSAMPLING * math.prod(shape))


def is_usable_affine(affine: np.ndarray) -> bool:
    """Whether it is 4 x 4, finite, and far from singular."""
    if affine.shape != (4, 4) or not np.isfinite(affine).all():
        return False
    return bool(abs(np.linalg.det(affine[:3, :3])) > 0.1 * voxel_spacing(affine).prod())


def checked_grid(shape: Sequence[int], affine: np.ndarray, name: str, *, layers: bool = False) -> Grid:
    """The grid of one 3D volume of a person's size. Axes of length 1 after the third are dropped.

    With `layers` it is a mask's, which may be one voxel thick and have further axes of any length.
    """
    require_size(shape, name)
    is_one_volume = min(shape[:3], default=0) >= 2 and all(length == 1 for length in shape[3:])
    if len(shape) < 3 or min(shape) < 1 or not (layers or is_one_volume):
        raise LungdetError(f"{name} has the shape {format_sizes(shape)}. Give one 3D volume with one value a voxel.")
    grid = Grid(tuple(map(int, shape[:3])), np.array(affine, dtype=np.float64))
    if not is_usable_affine(grid.affine):
        raise LungdetError(f"{name} has no usable affine: it must be 4 x 4, finite and invertible. Export it again.")
    spacing, (finest, coarsest) = grid.spacing, SPACING_MM
    if spacing.min() < finest or spacing.max() > coarsest or (spacing * grid.shape).max() > LONGEST_SIDE_MM:
        raise LungdetError(
            f"{name} has {format_sizes(grid.shape)} voxels of {format_sizes(spacing)} mm, which is not the size of a "
            "CT scan. Correct the spacing in its header, which must be in millimetres."
        )
    return grid


def format_sizes(numbers: Sequence[float] | np.ndarray) -> str:
    """As in "512 x 512 x 133"."""
    return " x ".join(f"{number:g}" for number in numbers)
