"""Sparse samples of a scan. They keep the cost of the checks nearly independent of its number of voxels."""

from collections.abc import Sequence

import numpy as np

from lungdet.geometry import shifted_affine
from lungdet.scans.grid import Grid

Region = tuple[slice, ...]  # a start and a stop on each axis of the array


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
