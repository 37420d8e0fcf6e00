"""Whether an outline holds only a small part of the opacity that it lies in."""

import numpy as np
from scipy import ndimage

from lungdet.measurement.crops import CROP_SHAPE, CROP_SIDE, centre_and_length, centred_affine, resample
from lungdet.measurement.outlines import equivalent_diameter_mm, interpolated
from lungdet.records import Outline, Scan

_MIN_DIAMETER_MM = 8.0  # under it, a vessel or a fold of the wall is as large as the nodule
_WINDOW_PER_DIAMETER = 5.5
_DENSE_HU = -500
_MAX_BURIED = 0.62  # of what lies around it. For a nodule that is half in the wall it is 0.5
_MIN_FILLED = 0.45


def fills_little_of_opacity(scan: Scan, outline: Outline) -> bool:
    """True if it is mostly buried in dense tissue, or is part of a much larger lump that ends within the lung."""
    if (diameter_mm := equivalent_diameter_mm(outline)) < _MIN_DIAMETER_MM:
        return False
    affine = centred_affine(centre_and_length(outline)[0], np.eye(3) * _WINDOW_PER_DIAMETER * diameter_mm / CROP_SIDE)
    inside = interpolated(outline, CROP_SHAPE, affine) > 0.5
    dense = resample(scan.hu, scan.affine, affine).numpy() > _DENSE_HU
    near = ndimage.binary_dilation(inside)
    if not inside.any() or dense[ndimage.binary_dilation(near) & ~near].mean() > _MAX_BURIED:
        return bool(inside.any())
    parts, _ = ndimage.label(ndimage.binary_opening(dense, iterations=2))  # without vessels
    lump = np.isin(parts, parts[inside & (parts > 0)])
    ends = lump[1:-1, 1:-1, 1:-1].sum() == lump.sum()
    return bool(ends and inside.sum() < _MIN_FILLED * lump.sum())
