"""Every number of a finding, from its outline and its scan."""

import numpy as np

from lungdet.geometry import voxel_spacing
from lungdet.measurement.axes import axes_in_planes
from lungdet.measurement.density import GROUND_GLASS, PART_SOLID, SOLID, Region, TypeRule, is_calcified, solid_part_axes
from lungdet.measurement.outlines import volume_mm3
from lungdet.records import Measurement, Outline, Scan

THICK_SLICES = "The slices are too thick for a reliable size and type."
_MIN_SLICES, _THIN_SLICE_MM, _MIN_THICK_SLICES = 1.5, 2.6, 3.0  # across a nodule, in thin and in thicker slices


def measure_outline(scan: Scan, outline: Outline, rule: TypeRule | None = None) -> Measurement:
    """The measurement of an outline on any grid, without side and slice. It is empty if the outline misses the scan."""
    outline = Outline(np.asarray(outline.fraction, np.float32), outline.affine)  # a packed one is unpacked once
    if (region := Region.of(scan, outline)) is None:
        return Measurement(note="Its outline is empty or lies outside the scan.")
    planes = axes_in_planes(outline)
    axial, mean_axis_mm = planes[0], max(axes.mean_mm for axes in planes)
    kind, solid_mm, solid_mean_mm = SOLID, axial.long_mm, mean_axis_mm
    if (rule or TypeRule()).is_subsolid(region):
        kind, solid_mm, solid_mean_mm = GROUND_GLASS, 0.0, 0.0
        if core := solid_part_axes(region):
            kind, solid_mm = PART_SOLID, min(core[0].long_mm, axial.long_mm)
            solid_mean_mm = min(max(axes.mean_mm for axes in core), mean_axis_mm)
    return Measurement(
        volume_mm3=volume_mm3(outline),
        diameter_mm=region.diameter_mm,
        long_axis_mm=axial.long_mm,
        short_axis_mm=axial.short_mm,
        mean_hu=float(region.hu[region.inside].mean(dtype=np.float64)),
        type=kind,
        solid_mm=solid_mm,
        calcified=is_calcified(region),
        note=THICK_SLICES if _has_too_few_slices(region.diameter_mm, scan) else None,
        outline=outline,
        long_axis_points_mm=axial.long,
        short_axis_points_mm=axial.short,
        mean_axis_mm=mean_axis_mm,
        solid_mean_mm=solid_mean_mm,
        longest_axis_mm=max(axes.long_mm for axes in planes),
    )


def _has_too_few_slices(diameter_mm: float, scan: Scan) -> bool:
    slice_mm = max(voxel_spacing(scan.affine).max(), scan.info.slice_mm or 0)  # slices may overlap
    return bool(diameter_mm < slice_mm * (_MIN_SLICES if slice_mm < _THIN_SLICE_MM else _MIN_THICK_SLICES))
