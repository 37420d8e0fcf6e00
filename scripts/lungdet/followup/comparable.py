"""Giving the sharper of two scans the other's slices and blur, so that a nodule is measured alike in both."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from lungdet.anatomy.sampling import axial_axis
from lungdet.followup.places import Alignment, Difference
from lungdet.geometry import shifted_affine, to_indices, transform_points, voxel_spacing
from lungdet.preprocess.reconstruction import resliced
from lungdet.records import Scan
from lungdet.scans.grid import Grid

_THICKER = 1.3  # by a smaller factor, volumes hardly change
_LEAST_BLUR_MM2, _MOST_BLUR_MM2 = (0.4, 1.6), (2.0, 6.0)  # variances that are made up for: in the plane, and across it
_CONTEXT_PER_RADIUS, _CONTEXT_MM = 3.0, 25.0  # what the measurer may look at


class Comparable(NamedTuple):
    """Two scans around one place. One that needed no change is the scan itself."""

    scans: tuple[Scan, Scan]
    difference: Difference
    note: str  # what was changed


def comparable(first: Scan, second: Scan, alignment: Alignment, centre: np.ndarray, radius_mm: float) -> Comparable:
    """The slices are known from the headers. The kernels' names say little, so the blur is read from the images."""
    there, notes = transform_points(centre, alignment.affine), []
    scans = (
        _with_slices_of(second, there, first, centre, radius_mm),
        _with_slices_of(first, centre, second, there, radius_mm),
    )
    if scans[0] is not first or scans[1] is not second:
        notes.append(f"in slices of {max(slice_mm(first), slice_mm(second)):.3g} mm")
    difference = Difference.of(*scans, alignment.affine, centre, radius_mm)
    blur_mm2 = np.where(np.abs(difference.blur_mm2) > _LEAST_BLUR_MM2, difference.blur_mm2, 0)
    if alignment.is_trusted and blur_mm2.any():
        scans = _blurred(scans[0], centre, radius_mm, blur_mm2), _blurred(scans[1], there, radius_mm, -blur_mm2)
        difference = Difference.of(*scans, alignment.affine, centre, radius_mm)
        notes.append("at the same sharpness")
    return Comparable(scans, difference, f"Compared with both scans {' and '.join(notes)}." if notes else "")


def slice_mm(scan: Scan) -> float:
    """The slices' thickness, which is more than their spacing where they overlap."""
    return max(float(voxel_spacing(scan.affine).max()), scan.info.slice_mm or 0)


def _part(scan: Scan, centre: np.ndarray, radius_mm: float) -> Scan:
    """At least two voxels a side, also if `centre` is outside the scan."""
    reach = (_CONTEXT_PER_RADIUS * radius_mm + _CONTEXT_MM) / voxel_spacing(scan.affine)
    middle = to_indices(centre, scan.affine)
    start = np.clip(middle - reach, 0, np.array(scan.hu.shape) - 2).astype(int)
    stop = np.maximum(middle + reach, start + 2).astype(int)
    return Scan(scan.hu[tuple(map(slice, start, stop))], shifted_affine(scan.affine, start))


def _with_slices_of(other: Scan, other_centre: np.ndarray, scan: Scan, centre: np.ndarray, radius_mm: float) -> Scan:
    """The new slices cut the place at the same heights as those of `other` do."""
    width_mm = slice_mm(other)
    if width_mm < _THICKER * slice_mm(scan):
        return scan
    part = _part(scan, centre, radius_mm)
    own_mm, own_depth_mm = _step_and_depth(part, centre)
    step_mm, depth_mm = _step_and_depth(other, other_centre)
    first_mm = (own_depth_mm - depth_mm - width_mm / 2 + own_mm / 2) % step_mm
    return resliced(part, width_mm, step_mm, first_mm / step_mm)


def _step_and_depth(scan: Scan, point: np.ndarray) -> tuple[float, float]:
    """The spacing of the axial slices, and how far `point` lies from the first."""
    axis = axial_axis(Grid(scan.hu.shape, scan.affine))
    step_mm = float(voxel_spacing(scan.affine)[axis])
    return step_mm, float(to_indices(point, scan.affine)[axis]) * step_mm


def _blurred(scan: Scan, centre: np.ndarray, radius_mm: float, blur_mm2: np.ndarray) -> Scan:
    """A negative variance is the other scan's to make up for."""
    in_plane, across = blur_mm2.clip(0, _MOST_BLUR_MM2)
    if not (in_plane or across):
        return scan
    part = _part(scan, centre, radius_mm)
    is_across = np.arange(3) == axial_axis(Grid(scan.hu.shape, scan.affine))
    sigmas = np.sqrt(np.where(is_across, across, in_plane)) / voxel_spacing(part.affine)
    return Scan(ndimage.gaussian_filter(part.hu.astype(np.float32), sigmas), part.affine)
