"""Where a finding is: the patient's side, and the slice as a viewer numbers it."""

from collections import Counter

import numpy as np
from scipy import ndimage

from lungdet.anatomy.lungs import lungs_of
from lungdet.anatomy.sampling import axial_axis
from lungdet.anatomy.segmentation import dilated, eroded
from lungdet.geometry import grid_corners
from lungdet.records import Lungs, Scan, Source
from lungdet.scans.acquisitions import depths, normal
from lungdet.scans.grid import Grid
from lungdet.scans.reading import hiding_names
from lungdet.scans.series import read_frames

_MOST_EROSIONS = 5  # of cells of about 4 mm, to part two lungs that touch
_MIN_SMALLER_LUNG = 0.08  # of the larger one's volume
_MIN_APART = 0.38  # the distance between two lungs' centres, over the width of both. Real pairs have 0.5
_MIN_PAIR_MM = 130.0  # the width of two lungs that the scan cuts off. Vessels can divide a narrower crop of one lung
_MIN_SINGLE_LUNG_ML = 300.0
_MIN_CHEST_MM = 250.0  # a wider piece of a body has both of its sides
_MARGIN_MM = 6.0  # of air beside a body that is not cut off
_NEAR_LUNG_MM = 25.0
_DOUBTS = ("no_orientation", "odd_orientation", "mirrored")  # the events that leave left and right unknown


def slice_numbers(source: Source, scan: Scan, points_mm: np.ndarray) -> list[int | None]:
    """For DICOM the Instance Number. Otherwise the index, from 0, along the axis that runs from head to foot."""
    grid = Grid(scan.hu.shape, scan.affine)
    indices, is_inside = _voxels(grid, points_mm)
    numbers: list[int | None] = indices[:, axial_axis(grid)].astype(int).tolist()
    if source.real.files:
        with hiding_names(source):
            frames = read_frames(source.real)
        ((usual, _),) = Counter(frame.orientation for frame in frames).most_common(1)
        frames = [frame for frame in frames if np.allclose(frame.orientation, usual, atol=0.01)]
        nearest = np.abs(depths(frames) - (points_mm @ normal(frames[0]))[:, None]).argmin(axis=1)
        numbers = [frames[index].number for index in nearest]
    return [number if inside else None for number, inside in zip(numbers, is_inside, strict=True)]


def sides(scan: Scan, points_mm: np.ndarray) -> list[str | None]:
    """The patient's "left" or "right": that of the nearest lung. None where the scan shows too little to tell.

    The sign of x says nothing: patients lie off centre, and converters move the origin.
    """
    grid = Grid(scan.hu.shape, scan.affine)
    lungs = lungs_of(scan)
    if any(event.kind in _DOUBTS for event in scan.events) or not lungs.mask.any():
        return [None] * len(points_mm)
    if (pair := _two_lungs(lungs)) is None:
        found = _beside_one_lung(lungs, grid, points_mm)
    else:
        right, left = pair
        found = ["left" if _distance(left, point) < _distance(right, point) else "right" for point in points_mm]
    return [side if inside else None for side, inside in zip(found, _voxels(grid, points_mm)[1], strict=True)]


def _voxels(grid: Grid, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each point's voxel, and whether that is in the scan."""
    indices = np.floor(grid.to_indices(points_mm) + 0.5)
    return indices, ((indices >= 0) & (indices < grid.shape)).all(axis=1)


def _distance(cloud: np.ndarray, point: np.ndarray) -> float:
    return float(np.sqrt(((cloud - point) ** 2).sum(axis=1).min()))


def _two_lungs(found: Lungs) -> tuple[np.ndarray, np.ndarray] | None:
    """The points of the right and of the left lung, if the scan shows both."""
    grid = Grid(found.mask.shape, found.affine)
    (box,) = ndimage.find_objects(found.mask.view(np.uint8))
    lungs = cores = found.mask[box]

    def points(mask: np.ndarray) -> np.ndarray:
        return grid.to_world(np.argwhere(mask) + np.array([side.start for side in box]))

    is_cut = any(found.mask.take([0, -1], axis).any() for axis in {0, 1, 2} - {axial_axis(grid)})
    width_mm = float(np.ptp(points(lungs)[:, 0]))
    if is_cut and width_mm < _MIN_PAIR_MM:
        return None
    for erosions in range(_MOST_EROSIONS + 1):
        labels, _ = ndimage.label(cores)
        sizes = np.bincount(labels.ravel(), minlength=3)[1:]
        largest = np.argsort(-sizes, kind="stable")[:2]
        if sizes[largest[1]] > _MIN_SMALLER_LUNG * sizes[largest[0]]:
            right, left = sorted((labels == index + 1 for index in largest), key=lambda one: points(one)[:, 0].mean())
            if _side_by_side(points(right), points(left), width_mm):
                for _ in range(3 * erosions):  # within the lungs, so that a thin tongue stays with its own
                    right = dilated(right) & lungs & ~left
                    left = dilated(left) & lungs & ~right
                return points(right), points(left)
        cores = eroded(cores)
    return None


def _side_by_side(right: np.ndarray, left: np.ndarray, width_mm: float) -> bool:
    """And not two lobes, or a lung and the stomach."""
    apart = np.abs(left.mean(axis=0) - right.mean(axis=0))
    across = apart.argmax() == 0 and apart[0] > _MIN_APART * width_mm
    return bool(across and np.quantile(right[:, 0], 0.85) < np.quantile(left[:, 0], 0.15))


def _beside_one_lung(lungs: Lungs, grid: Grid, points_mm: np.ndarray) -> list[str | None]:
    """The other lung is removed, airless or outside the scan, so the outline of the body must tell."""
    lung, tissue = lungs.points(), lungs.points(lungs.tissue)
    x = tissue[(tissue[:, 2] >= lung[:, 2].min()) & (tissue[:, 2] <= lung[:, 2].max()), 0]
    if not len(x) or lungs.volume_ml < _MIN_SINGLE_LUNG_ML:
        return [None] * len(points_mm)
    low, high = np.quantile(x, [0.002, 0.998])
    edges = grid_corners(grid.shape, grid.affine)[:, 0]
    has_right_flank = edges.min() + _MARGIN_MM < low < lung[:, 0].min()
    has_left_flank = lung[:, 0].max() < high < edges.max() - _MARGIN_MM
    is_near = np.array([_distance(lung, point) for point in points_mm]) < _NEAR_LUNG_MM
    if (has_left_flank and has_right_flank) or high - low > _MIN_CHEST_MM:
        midline, lung_x = (low + high) / 2, lung[:, 0].mean()
        is_single = abs(lung_x - midline) > 0.05 * (high - low)  # or else two that could not be parted
        # A single lung often reaches across the midline.
        xs = np.where(is_near & is_single, lung_x, points_mm[:, 0])
        return ["left" if one > midline else "right" for one in xs]
    if not (has_left_flank or has_right_flank):
        return [None] * len(points_mm)
    side = "left" if has_left_flank else "right"
    return [side if near else None for near in is_near]
