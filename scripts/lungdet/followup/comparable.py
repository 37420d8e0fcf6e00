"""Giving one scan the thicker slices of another, so that a nodule is measured alike in both."""

import numpy as np

from lungdet.anatomy.sampling import axial_axis
from lungdet.geometry import shifted_affine, to_indices, voxel_spacing
from lungdet.preprocess.reconstruction import resliced
from lungdet.records import Scan
from lungdet.scans.grid import Grid

_THICKER = 1.3  # by a smaller factor, volumes hardly change
_CONTEXT_PER_RADIUS, _CONTEXT_MM = 3.0, 25.0  # what the measurer may look at


def slice_mm(scan: Scan) -> float:
    """The slices' thickness, which is more than their spacing where they overlap."""
    return max(float(voxel_spacing(scan.affine).max()), scan.info.slice_mm or 0)


def with_slices_of(other: Scan, other_centre: np.ndarray, scan: Scan, centre: np.ndarray, radius_mm: float) -> Scan:
    """The part of `scan` around `centre`, cut as `other` cuts the same place. Or `scan`, unless its own are thinner."""
    if slice_mm(other) < _THICKER * slice_mm(scan):
        return scan
    reach = (_CONTEXT_PER_RADIUS * radius_mm + _CONTEXT_MM) / voxel_spacing(scan.affine)
    middle = to_indices(centre, scan.affine)
    start, stop = (np.clip(middle + side * reach, 0, scan.hu.shape).astype(int) for side in (-1, 1))
    if (stop - start).min() < 2:
        return scan
    part = Scan(scan.hu[tuple(map(slice, start, stop))], shifted_affine(scan.affine, start))

    own_mm, own_depth_mm = _step_and_depth(part, centre)
    step_mm, depth_mm = _step_and_depth(other, other_centre)
    width_mm = slice_mm(other)
    first_mm = (own_depth_mm - depth_mm - width_mm / 2 + own_mm / 2) % step_mm
    return resliced(part, width_mm, step_mm, first_mm / step_mm)


def _step_and_depth(scan: Scan, point: np.ndarray) -> tuple[float, float]:
    """The spacing of the axial slices, and how far `point` lies from the first."""
    axis = axial_axis(Grid(scan.hu.shape, scan.affine))
    step_mm = float(voxel_spacing(scan.affine)[axis])
    return step_mm, float(to_indices(point, scan.affine)[axis]) * step_mm
