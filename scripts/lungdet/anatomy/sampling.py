"""Sparse samples of a scan, which keep the checks cheap, and finding the scanned part inside its padding."""

from collections.abc import Sequence

import numpy as np

from lungdet.geometry import shifted_affine
from lungdet.scans.grid import Grid

Region = tuple[slice, ...]  # a start and a stop on each axis of the array
_SIDE = 24  # points along each side of a slice
_MIN_LEVELS = 12  # a slice with fewer distinct values is drawn or nearly empty, and may equal another by chance


def evenly(length: int, count: int) -> np.ndarray:
    """Up to `count` indices, at the centres of equal parts of `length`."""
    count = min(count, length)
    return ((np.arange(count) + 0.5) * length / count).astype(int)


def take(hu: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray:
    """`hu` at every combination of the three axes' `indices`, read in the order in which it is stored."""
    order = np.argsort(np.abs(hu.strides))[::-1]
    slow, middle, fast = (indices[axis] for axis in order)
    stored = hu.transpose(order)
    values = np.empty((len(slow), len(middle), len(fast)), hu.dtype)
    for place, index in enumerate(slow):
        values[place] = stored[index][middle][:, fast]
    return values.transpose(np.argsort(order))


def slice_samples(hu: np.ndarray, axis: int, side: int, shift: int = 0) -> np.ndarray:
    """(slices, points): the same `side` x `side` points of every slice across `axis`, moved `shift` voxels."""
    indices = [(evenly(length, side) + shift).clip(0, length - 1) for length in hu.shape]
    indices[axis] = np.arange(hu.shape[axis])
    return np.moveaxis(take(hu, indices), axis, 0).astype(np.float32, order="C").reshape(hu.shape[axis], -1)


def subgrid(grid: Grid, region: Region) -> Grid:
    """The grid of `hu[region]`."""
    affine = shifted_affine(grid.affine, np.array([part.start for part in region]))
    return Grid(tuple(part.stop - part.start for part in region), affine)


def axial_axis(grid: Grid) -> int:
    """The axis of the array that runs most nearly from the feet to the head."""
    return int(np.argmax(np.abs(grid.affine[2, :3]) / grid.spacing))


def scanned_region(hu: np.ndarray) -> Region:
    """The box inside the padding, or all of the array if it has none."""
    return tuple(_scanned_range(slice_samples(hu, axis, _SIDE)) for axis in range(3))


def is_textured(samples: np.ndarray) -> bool:
    """Whether the values vary like those of a real image."""
    return len(np.unique(samples)) >= _MIN_LEVELS


def _scanned_range(slices: np.ndarray) -> slice:
    filled = np.flatnonzero(np.ptp(slices, axis=1) > 0)
    if len(filled) < 2:
        return slice(0, len(slices))
    start, stop = int(filled[0]), int(filled[-1]) + 1

    same_as_next = (slices[:-1] == slices[1:]).all(axis=1)
    changes = start + np.flatnonzero(~same_as_next[start : stop - 1])
    if not len(changes):
        return slice(start, stop)
    if is_textured(slices[start]):
        start = int(changes[0])
    if is_textured(slices[stop - 1]):
        stop = int(changes[-1]) + 2

    # A mirror lies on a slice (a b c b a), or in a run of equal ones (a b c c b a).
    turns = np.flatnonzero((slices[changes[:-1]] == slices[changes[1:] + 1]).all(axis=1))
    starts, stops = [start], []
    for before, after in zip(changes[turns].tolist(), changes[turns + 1].tolist(), strict=True):
        if _is_mirror(slices[start:stop], before - start, after + 1 - start):
            stops.append(before + 2)
            starts.append(after)
    parts = map(slice, starts, [*stops, stop])
    return max(parts, key=lambda part: part.stop - part.start)


def _is_mirror(slices: np.ndarray, before: int, after: int) -> bool:
    """Whether the slices on one side reflect those on the other, all the way to the nearer end."""
    reach = min(before + 1, len(slices) - after)
    side = slices[after:][:reach]
    return reach > 1 and np.array_equal(slices[before::-1][:reach], side) and is_textured(side)
