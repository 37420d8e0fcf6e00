"""Every number of a finding, from its outline and its scan."""

import numpy as np

from lungdet.measurement.axes import axial_axes, length_mm
from lungdet.measurement.density import GROUND_GLASS, PART_SOLID, SOLID, Region, TypeRule, solid_part_mm
from lungdet.measurement.outlines import volume_mm3
from lungdet.records import Measurement, Outline, Scan

_CALCIUM = ((200, 0.1), (400, 0.02))  # (HU, the share of the voxels that must be denser); either is enough


def measure_outline(scan: Scan, outline: Outline, rule: TypeRule | None = None) -> Measurement:
    """The measurement of an outline on any grid, without side and slice. It is empty if the outline misses the scan."""
    outline = Outline(np.asarray(outline.fraction, np.float32), outline.affine)  # a packed one is unpacked once
    if (region := Region.of(scan, outline)) is None:
        return Measurement(note="Its outline is empty or lies outside the scan.")
    axes = axial_axes(outline)
    inside_hu = region.hu[region.inside]
    kind, solid_mm = SOLID, length_mm(axes.long)
    if (rule or TypeRule()).is_subsolid(region):
        solid_mm = min(solid_part_mm(region), solid_mm)
        kind = PART_SOLID if solid_mm else GROUND_GLASS
    return Measurement(
        volume_mm3=volume_mm3(outline),
        diameter_mm=region.diameter_mm,
        long_axis_mm=length_mm(axes.long),
        short_axis_mm=min(length_mm(axes.short), length_mm(axes.long)),
        mean_hu=float(inside_hu.mean(dtype=np.float64)),
        type=kind,
        solid_mm=solid_mm,
        calcified=any((inside_hu > hu).mean() >= share for hu, share in _CALCIUM),
        outline=outline,
        long_axis_points_mm=axes.long,
        short_axis_points_mm=axes.short,
    )
