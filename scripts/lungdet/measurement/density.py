"""What the voxels inside an outline say: the nodule's type and its solid part."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from lungdet.geometry import shifted_affine, voxel_spacing
from lungdet.measurement.axes import Axes, axes_in_planes
from lungdet.measurement.outlines import equivalent_diameter_mm, outline_on_grid
from lungdet.records import Outline, Scan

SOLID, PART_SOLID, GROUND_GLASS = "solid", "part-solid", "ground-glass"
_MARGIN_MM = 2.0
_AIR_HU, _GROUND_GLASS_HU, _SOLID_HU, _TISSUE_HU = -780.0, -350.0, -300.0, 100.0
_EDGE_MM = 2.2  # nearer to the outline, a solid nodule's blur looks like ground glass
_MIN_INTERIOR_MM3, _MIN_CORE_MM3, _SMOOTHING_MM = 20.0, 8.0, 0.4
_CORE_EDGE_HU = (-450.0, -150.0)  # the range of the level at which a solid part ends
_CALCIUM = ((300, 0.2), (200, 0.5))  # (HU, the share that must be denser); either is enough
_THIN_SLICE_MM = 2.5  # the nodules that the rule was fitted to have slices up to this
_VOXELS_ACROSS = 40  # enough for the type of a mass


@dataclass(frozen=True, eq=False)
class Region:
    """The scan's own voxels in and around an outline."""

    hu: np.ndarray
    inside: np.ndarray
    affine: np.ndarray
    diameter_mm: float

    @classmethod
    def of(cls, scan: Scan, outline: Outline) -> Self | None:
        """None if the outline has no voxel of the scan."""
        part, chosen = outline_on_grid(outline, scan.hu.shape, scan.affine)
        if not chosen.any():
            return None
        (tight,) = ndimage.find_objects(chosen.view(np.uint8))
        first = np.array([outer.start + inner.start for outer, inner in zip(part, tight, strict=True)])
        margin = np.ceil(_MARGIN_MM / voxel_spacing(scan.affine)).astype(int)
        start, stop = (first - margin).clip(0), np.minimum(first + chosen[tight].shape + margin, scan.hu.shape)
        inside = np.zeros(stop - start, bool)
        inside[tuple(map(slice, first - start, first - start + chosen[tight].shape))] = chosen[tight]
        hu = scan.hu[tuple(map(slice, start, stop))].astype(np.float32)
        return cls(hu, inside, shifted_affine(scan.affine, start), equivalent_diameter_mm(outline))

    def thinned(self) -> Self:
        """Every few voxels of a large region."""
        x, y, z = np.maximum(1, self.diameter_mm / _VOXELS_ACROSS // voxel_spacing(self.affine)).astype(int)
        inside, affine = self.inside[::x, ::y, ::z], self.affine @ np.diag([x, y, z, 1])
        return type(self)(self.hu[::x, ::y, ::z], inside, affine, self.diameter_mm) if inside.any() else self


class TypeRule(NamedTuple):
    """A logistic regression on `type_features`. The defaults were fitted to 936 nodules of LIDC-IDRI."""

    density: float = -3.8
    smallness: float = -1.3
    ground_glass: float = 3.3
    offset: float = -1.2
    thick_slices: float = 0.0

    def is_subsolid(self, region: Region) -> bool:
        """Whether the nodule is part-solid or ground glass."""
        return bool(type_features(region) @ np.array(self) > 0)


def type_features(region: Region) -> np.ndarray:
    """The 90th percentile of HU, the inverse diameter, the interior's share of ground glass, 1, and the slices' blur.

    Blur lowers the HU of a small solid nodule, which is why the size and the slices are needed. All are scaled alike.
    """
    diameter_mm = max(region.diameter_mm, 3)
    blur = np.sqrt(max(voxel_spacing(region.affine).max() ** 2 - _THIN_SLICE_MM**2, 0)) / diameter_mm
    region = region.thinned()
    hu, spacing = region.hu.clip(max=_TISSUE_HU), voxel_spacing(region.affine)
    # A thick slice counts as a thin one, so that the first and the last slice are never interior.
    interior = ndimage.distance_transform_edt(region.inside, sampling=spacing.clip(max=2)) >= _EDGE_MM
    cavity_edge = (ndimage.minimum_filter(hu, 3) < _AIR_HU) & (ndimage.maximum_filter(hu, 3) > _SOLID_HU)
    ground_glass = interior & ~cavity_edge & (hu > _AIR_HU) & (hu < _GROUND_GLASS_HU)
    share = ground_glass.sum() / (interior.sum() + _MIN_INTERIOR_MM3 / spacing.prod())
    return np.array([np.percentile(hu[region.inside], 90) / 300, 6 / diameter_mm, 4 * share, 1, 2 * blur])


def solid_part_axes(region: Region) -> list[Axes]:
    """Those of the largest solid part of a subsolid nodule, as `axes_in_planes` gives them. Empty if it has none.

    The part ends midway between its own density and that of the ground glass, where blur moves an edge least.
    """
    region = region.thinned()
    spacing = voxel_spacing(region.affine)
    hu = ndimage.gaussian_filter(region.hu.clip(max=_TISSUE_HU), _SMOOTHING_MM / spacing)
    dense = _largest_part(region.inside & (hu > _SOLID_HU))
    if dense.sum() * spacing.prod() < _MIN_CORE_MM3:
        return []
    glass, solid = min(np.percentile(hu[region.inside], 35), _GROUND_GLASS_HU), np.percentile(hu[dense], 90)
    level = np.clip((glass + solid) / 2, *_CORE_EDGE_HU)
    core = _largest_part(region.inside & (hu > level))
    rim = ndimage.maximum_filter(core, 3) & (hu <= level)
    fraction = ((hu - level) / (solid - glass) + 0.5).clip(0, 1) * (core | rim)
    return axes_in_planes(Outline(fraction, region.affine), 0.5)


def is_calcified(region: Region) -> bool:
    """Whether calcium fills a real share of the innermost quarter, which a speck or a grazed vessel does not."""
    region = region.thinned()
    spacing = voxel_spacing(region.affine)
    depth = ndimage.gaussian_filter(region.inside.astype(np.float32), region.diameter_mm / 5 / spacing, mode="constant")
    inner_hu = region.hu[region.inside & (depth >= np.percentile(depth[region.inside], 75))]
    return any((inner_hu > hu).mean() >= share for hu, share in _CALCIUM)


def _largest_part(mask: np.ndarray) -> np.ndarray:
    parts, _ = ndimage.label(mask)
    return parts == 1 + np.bincount(parts.ravel(), minlength=2)[1:].argmax()
