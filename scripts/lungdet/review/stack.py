"""A scan as slices across the patient's three axes, whatever the order and tilt of its voxels."""

from itertools import permutations
from typing import Any

import numpy as np
from contourpy import contour_generator
from scipy import ndimage

from lungdet.anatomy.sampling import axial_axis
from lungdet.geometry import grid_corners, transform_points, voxel_spacing
from lungdet.measurement.location import slice_numbers
from lungdet.measurement.outlines import interpolated
from lungdet.records import Outline, Scan, Source
from lungdet.scans.grid import Grid

_OUTSIDE_HU = -1024
_MAX_DRIFT = 0.1  # in voxels, across the whole scan: up to this it counts as lying along the axes
_CONTOUR_PIXELS = 48


class Stack:
    """Its grid ascends along L, P and S. A scan that is not oblique keeps its own voxels."""

    def __init__(self, source: Source, scan: Scan) -> None:
        self.source, self.scan = source, scan
        steps = scan.affine[:3, :3]
        order = max(
            permutations(range(3)),
            key=lambda one: np.abs(steps[(0, 1, 2), one] / voxel_spacing(scan.affine)[[*one]]).sum(),
        )
        self.spacing = voxel_spacing(scan.affine)[[*order]]
        corners = grid_corners(scan.hu.shape, scan.affine)
        self.origin, self.shape = corners.min(0), np.round(np.ptp(corners, axis=0) / self.spacing).astype(int) + 1
        along = steps[:, order]
        drift = np.abs(along - np.diag(along.diagonal())) @ np.array(scan.hu.shape)[[*order]] / self.spacing
        self._voxels = None
        if drift.max() < _MAX_DRIFT:
            self._voxels = np.flip(scan.hu.transpose(order), tuple(np.flatnonzero(along.diagonal() < 0)))

    def describe(self) -> dict[str, Any]:
        """For the page. `slice_of` takes a point to its index in `slice_numbers`."""
        own = Grid(self.scan.hu.shape, self.scan.affine)
        axis = axial_axis(own)
        indices = np.tile(np.array(own.shape) // 2, (own.shape[axis], 1))
        indices[:, axis] = np.arange(own.shape[axis])
        return {
            **{name: getattr(self, name).tolist() for name in ("origin", "spacing", "shape")},
            "slice_of": np.linalg.inv(own.affine)[axis].tolist(),
            "slice_numbers": slice_numbers(self.source, self.scan, own.to_world(indices)),
        }

    def slice(self, axis: int, index: int, slab_mm: float = 0.0) -> np.ndarray:
        """Int16 HU, with the lower of the other two axes running fastest. With a slab it is their maximum."""
        maximum = self._slab(axis, index, slab_mm)[1].max(axis)
        return np.ascontiguousarray(np.rint(maximum.T).clip(-(2**15), 2**15 - 1), "<i2")

    def brightest(self, point: np.ndarray, axis: int, slab_mm: float) -> np.ndarray:
        """Where in a slab the voxel lies that its maximum shows at `point`."""
        voxel = np.rint((point - self.origin) / self.spacing).astype(int).clip(0, self.shape - 1)
        start, slab = self._slab(axis, voxel[axis], slab_mm)
        column = np.moveaxis(slab, axis, -1)[tuple(np.delete(voxel, axis))]
        return np.where(np.arange(3) == axis, self.origin + (start + column.argmax()) * self.spacing, point)

    def contours(self, outline: Outline) -> list[dict[int, str]]:
        """For each axis, by the index of each slice that cuts the outline: an SVG path in LPS mm."""
        outline = Outline(outline.fraction, outline.affine)  # a packed one is unpacked once
        corners = grid_corners(outline.fraction.shape, outline.affine, margin=1)
        low, high = corners.min(0), corners.max(0)
        found = []
        for axis in range(3):
            first, last = np.rint((np.array([low, high]) - self.origin) / self.spacing)[:, axis].astype(int)
            affine, shape = np.diag([*(high - low) / (_CONTOUR_PIXELS - 1), 1]), [_CONTOUR_PIXELS] * 3
            affine[:3, 3] = low
            affine[axis, axis], affine[axis, 3] = self.spacing[axis], self.origin[axis] + first * self.spacing[axis]
            shape[axis] = last - first + 1
            planes = np.moveaxis(interpolated(outline, shape, affine), axis, 0)
            level = min(0.5, 0.75 * planes.max())  # a small nodule may lie between two thick slices
            u, v = (np.linspace(low[other], high[other], _CONTOUR_PIXELS) for other in range(3) if other != axis)
            cut = [(first + step, plane) for step, plane in enumerate(planes) if plane.max() > level]
            found.append({int(index): _path(u, v, plane, level) for index, plane in cut})
        return found

    def _slab(self, axis: int, index: int, slab_mm: float) -> tuple[int, np.ndarray]:
        """Its first index, and its voxels."""
        reach = round(slab_mm / 2 / self.spacing[axis])
        start, stop = max(index - reach, 0), min(index + reach + 1, self.shape[axis])
        if self._voxels is not None:
            return start, self._voxels[(np.s_[:],) * axis + (np.s_[start:stop],)]
        affine, shape = np.diag([*self.spacing, 1]), self.shape.tolist()
        affine[:3, 3] = self.origin
        affine[:3, 3] = transform_points(start * np.eye(3)[axis], affine)
        shape[axis] = stop - start
        to_scan = np.linalg.inv(self.scan.affine) @ affine
        return start, ndimage.affine_transform(self.scan.hu, to_scan, output_shape=shape, order=1, cval=_OUTSIDE_HU)


def _path(u: np.ndarray, v: np.ndarray, plane: np.ndarray, level: float) -> str:
    lines = contour_generator(u, v, plane.T, line_type="Separate").lines(level)
    return "".join("M" + " ".join(f"{value:.2f}" for value in np.asarray(line).ravel()) for line in lines)
