"""Telling a crop from a whole scan, and surrounding it with its mirror image.

A crop is usually cut around a nodule, so a network that sees plain padding learns that an edge means a nodule.
A `bounds` is a (2, 3) integer array: the first voxel of a box, and the one after its last.
"""

import itertools

import numpy as np

from lungdet.anatomy.sampling import scanned_region
from lungdet.geometry import shifted_affine, to_indices, voxel_spacing
from lungdet.records import Scan

MARGIN_MM = 24.0  # of mirror image, for a search
SEAM_MM = 4.0  # nearer to a crop's face, a detection may be half of something and its mirror image
_ROOM_AIR_HU = -960  # the darkest of 1,034 real cubes has a corner at -907
_CORNER_VOXELS = 3


def is_crop(scan: Scan) -> bool:
    """Whether a checked scan was cut out of a body. A small phantom that has air all around it is a whole scan."""
    if not any(event.kind == "crop" for event in scan.events):
        return False
    axial = int(np.abs(scan.affine[2, :3] / voxel_spacing(scan.affine)).argmax())
    hu = np.moveaxis(scan.hu[scanned_region(scan.hu)], axial, 2)
    ends = (slice(_CORNER_VOXELS), slice(-_CORNER_VOXELS, None))
    return any(hu[x, y].mean() > _ROOM_AIR_HU for x, y in itertools.product(ends, ends))


def scanned_bounds(values: np.ndarray) -> np.ndarray:
    """The bounds of a crop without any padding that it was stored with."""
    return np.array([(part.start, part.stop) for part in scanned_region(values)]).T


def mirrored(values: np.ndarray, bounds: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The voxels within `wanted`, which may lie anywhere, if the part within `bounds` is mirrored without end."""
    values = values[tuple(map(slice, *bounds))]
    for axis, side in enumerate(values.shape):
        places = (np.arange(*wanted[:, axis]) - bounds[0, axis]) % (2 * side)
        values = values.take(np.minimum(places, 2 * side - 1 - places), axis)
    return values


def mirror_images(points: np.ndarray, bounds: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """(copies, N, 3): where `mirrored` repeats (N, 3) voxel positions, in every copy that reaches into `wanted`."""
    low, sides = bounds[0], bounds[1] - bounds[0]
    ranges = map(range, (wanted[0] - low) // sides, (wanted[1] - 1 - low) // sides + 1)
    copies = np.array([copy for copy in itertools.product(*ranges) if any(copy)]).reshape(-1, 1, 3)
    return low + copies * sides + np.where(copies % 2, sides - 1 - (points - low), points - low)


def mirror_padded(
    values: np.ndarray, affine: np.ndarray, margin_mm: float = MARGIN_MM
) -> tuple[np.ndarray, np.ndarray]:
    """A crop with a margin of its mirror image on every side, and the affine of that array."""
    bounds = scanned_bounds(values)
    margin = np.round(margin_mm / voxel_spacing(affine)).astype(int)
    wanted = bounds + np.array([-margin, margin])
    return mirrored(values, bounds, wanted), shifted_affine(affine, wanted[0])


def depth_mm(points_mm: np.ndarray, scan: Scan) -> np.ndarray:
    """The distance from each point to the crop's nearest face. It is negative outside."""
    low, high = scanned_bounds(scan.hu) - 0.5
    voxels = to_indices(points_mm, scan.affine)
    return (np.minimum(voxels - low, high - voxels) * voxel_spacing(scan.affine)).min(axis=1)
