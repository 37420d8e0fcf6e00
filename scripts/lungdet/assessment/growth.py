"""Whether a nodule has changed by more than its measurement does by chance."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from lungdet.assessment.lung_rads import GROWTH_MM, Size
from lungdet.geometry import ball_diameter
from lungdet.measurement.density import GROUND_GLASS, SOLID

Change = Literal[
    "baseline", "new", "stable", "growing", "shrinking", "resolved", "absent", "indeterminate", "not_covered"
]

# The least rise in volume that is growth, at each diameter. docs/follow_up.md derives them.
_DIAMETERS_MM = (4.0, 6.0, 8.0, 12.0)
_SOLID_LIMITS, _SUBSOLID_LIMITS = (0.65, 0.45, 0.35, 0.25), (0.8, 0.6, 0.5, 0.4)
_THIN_SLICE_MM = 2.5  # in thicker slices a nodule is measured like a smaller one
_CONFIRMING_SHARE = 0.35  # of the loss of opacity that the two volumes predict
_SAME_OPACITY = 0.75  # an unchanged nodule keeps more than this share of it
_SOLID_PART_HU = 200.0


class Measured(NamedTuple):
    """A nodule in one of two scans."""

    volume_mm3: float
    size: Size
    kept: float | None = None  # the share of its opacity that the other scan has too, where the images can tell
    denser_hu: float = 0.0  # the most by which it exceeds the other scan


@dataclass(frozen=True)
class Comparison:
    """A nodule in two scans that have been made comparable."""

    before: Measured
    after: Measured
    slice_mm: float = 1.0  # the thicker
    note: str = ""  # how they were made so

    def reversed(self) -> Self:
        """With the other scan as the earlier one."""
        return type(self)(self.after, self.before, self.slice_mm, self.note)

    @property
    def percent(self) -> float:
        """The change in volume."""
        return 100 * (self.after.volume_mm3 / self.before.volume_mm3 - 1)


class Verdict(NamedTuple):
    """What `judge` makes of a comparison."""

    change: Change
    note: str = ""
    has_volume_grown: bool = False
    size_rise: Size | None = None  # the earlier type and the rise of each size, as far as they are real


def growth_limit(volume_mm3: float, kind: str, slice_mm: float) -> float:
    """The least rise, as a share of the smaller volume, that is a change."""
    diameter_mm = ball_diameter(volume_mm3) * min(1, math.sqrt(_THIN_SLICE_MM / slice_mm))
    return float(np.interp(diameter_mm, _DIAMETERS_MM, _SOLID_LIMITS if kind == SOLID else _SUBSOLID_LIMITS))


def doubling_days(before_mm3: float, after_mm3: float, days: float) -> float:
    """For exponential growth."""
    return days * math.log(2) / math.log(after_mm3 / before_mm3)


def judge(comparison: Comparison, days: int) -> Verdict:
    """A change needs two witnesses: volumes that differ by over the limit, and images that differ as they predict."""
    before, after = comparison.before, comparison.after
    smaller, larger = sorted((before, after), key=lambda one: one.volume_mm3)
    ratio = smaller.volume_mm3 / larger.volume_mm3
    kind = SOLID if SOLID in (before.size.type, after.size.type) else before.size.type
    volumes_differ = 1 / ratio - 1 > growth_limit(smaller.volume_mm3, kind, comparison.slice_mm)
    images_differ = any(one.kept is not None and one.kept < _SAME_OPACITY for one in (before, after))

    change: Change = "stable"
    note = ""
    if volumes_differ and larger.kept is None:
        return Verdict("indeterminate", "The volumes differ, but the images cannot confirm it. Compare them yourself.")
    if volumes_differ and larger.kept is not None and 1 - larger.kept > _CONFIRMING_SHARE * (1 - ratio):
        change = "growing" if larger is after else "shrinking"
    has_volume_grown = change == "growing"
    has_solid_grown = _has_solid_part_grown(before, after)
    if change == "stable" and has_solid_grown:
        change, note = "growing", "Its solid part is new or has grown."
    if change == "stable" and images_differ:
        return Verdict("indeterminate", "The images differ here by more than the outlines show. Compare them yourself.")
    if change == "stable" and volumes_differ:
        return Verdict(change, "The outlines differ, but the images do not.", size_rise=Size(after.size.type, 0, 0))
    if change != "stable" and days == 0:
        return Verdict("indeterminate", "It differs between two scans of one day, so one measurement is wrong.")
    return Verdict(
        change, note, has_volume_grown, _real_rise(before.size, after.size, has_volume_grown, has_solid_grown)
    )


def _has_solid_part_grown(before: Measured, after: Measured) -> bool:
    """The type of a small nodule flips easily, so the image must be denser too."""
    if (
        before.size.type == after.size.type == SOLID
        or after.size.type == GROUND_GLASS
        or after.denser_hu < _SOLID_PART_HU
    ):
        return False
    return before.size.type == GROUND_GLASS or after.size.solid_mm - before.size.solid_mm > GROWTH_MM


def _real_rise(before: Size, after: Size, has_volume_grown: bool, has_solid_grown: bool) -> Size:
    """An axis can jump when an outline takes in a vessel. Lung-RADS must not count that as growth."""
    total_mm, solid_mm = after.total_mm - before.total_mm, after.solid_mm - before.solid_mm
    if not has_volume_grown and total_mm > GROWTH_MM:
        total_mm = 0
    if has_solid_grown:
        return Size(before.type, total_mm, solid_mm)
    if after.type == SOLID:
        return Size(SOLID, total_mm, total_mm)
    is_plausible = before.type == after.type and solid_mm <= GROWTH_MM
    return Size(after.type, total_mm, solid_mm if is_plausible else 0)
