"""A scan as another reconstruction of it would look."""

import numpy as np
from scipy import ndimage

from lungdet.anatomy.sampling import axial_axis
from lungdet.geometry import voxel_spacing
from lungdet.records import Scan
from lungdet.scans.grid import Grid

_MIN_SLICES = 4


def resliced(scan: Scan, thickness_mm: float, step_mm: float, phase: float = 0.0) -> Scan:
    """Each new axial slice is the mean over `thickness_mm`. The first starts `phase` steps into the scan.

    The scan is unchanged if its slices are as thick already, or if too few would be left.
    """
    axis = axial_axis(Grid(scan.hu.shape, scan.affine))
    length, own_mm = scan.hu.shape[axis], voxel_spacing(scan.affine)[axis]
    width, step = thickness_mm / own_mm, step_mm / own_mm
    starts = np.arange(phase * step, length - width + 1e-6, step)
    if width <= 1 or len(starts) < _MIN_SLICES:
        return scan
    slices = np.arange(length)
    shared = np.minimum(starts[:, None] + width, slices + 1) - np.maximum(starts[:, None], slices)
    weights = (shared.clip(0) / width).astype(np.float32)
    hu = np.moveaxis(np.tensordot(scan.hu.astype(np.float32), weights, (axis, 1)), -1, axis)
    to_scan = np.eye(4)
    to_scan[axis, axis], to_scan[axis, 3] = step, starts[0] + (width - 1) / 2
    return Scan(hu, scan.affine @ to_scan)


def sharpened(scan: Scan, amount: float) -> Scan:
    """An unsharp mask in the axial plane. An `amount` under 0 softens."""
    axis = axial_axis(Grid(scan.hu.shape, scan.affine))
    hu = scan.hu.astype(np.float32)
    blurred = ndimage.uniform_filter(hu, np.where(np.arange(3) == axis, 1, 3))
    return Scan(hu + np.float32(amount) * (hu - blurred), scan.affine)
