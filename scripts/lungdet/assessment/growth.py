"""Whether a nodule has changed by more than its measurement does by chance."""

import math
from dataclasses import dataclass, replace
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
_SOLID_LIMITS, _SUBSOLID_LIMITS = (0.55, 0.4, 0.3, 0.25), (0.65, 0.5, 0.45, 0.4)
_THIN_SLICE_MM = 2.5  # in thicker slices a nodule is measured like a smaller one
_CONTRAST_HU, _CONTRAST_RISE = 80.0, 0.2  # contrast agent in one scan, and what that can add to a volume
_REFUTING, _CONFIRMING = 0.15, 0.35  # shares of the difference in opacity that the two volumes predict
_SAME_OPACITY = 0.75  # an unchanged nodule keeps more than this share of it
_SOLID_PART_HU = 200.0
_FILLED_IN, _FILLED_IN_MM = 0.85, 8.0  # a nodule of this size that had only this share of its opacity is denser too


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
    contrast_hu: float = 0.0  # by how much their blood differs
    note: str = ""  # how they were made so
    is_given: bool = False  # whether the sizes are the user's, which need no image to confirm them

    def reversed(self) -> Self:
        """With the other scan as the earlier one."""
        return replace(self, before=self.after, after=self.before)

    def then(self, later: Self) -> Self:
        """From this one's first scan to the second scan of the next comparison. Small steps add up."""
        volume_mm3 = self.after.volume_mm3 * later.after.volume_mm3 / later.before.volume_mm3
        before = self.before._replace(kept=_product(self.before.kept, later.before.kept))
        after = Measured(volume_mm3, later.after.size, _product(self.after.kept, later.after.kept))
        slice_mm, contrast_hu = max(self.slice_mm, later.slice_mm), max(self.contrast_hu, later.contrast_hu)
        return type(self)(before, after, slice_mm, contrast_hu)

    @property
    def percent(self) -> float:
        """The change in volume."""
        return 100 * (self.after.volume_mm3 / self.before.volume_mm3 - 1)


def _product(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first * second


class Verdict(NamedTuple):
    """What `judge` makes of a comparison."""

    change: Change
    note: str = ""
    has_volume_grown: bool = False
    size_rise: Size | None = None  # the earlier type and the rise of each size, as far as they are real
    has_solid_grown: bool = False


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
    kind = SOLID if SOLID in (before.size.type, after.size.type) else before.size.type
    past_limit = (
        larger.volume_mm3 / smaller.volume_mm3 - 1 - growth_limit(smaller.volume_mm3, kind, comparison.slice_mm)
    )
    has_solid_grown = _has_solid_part_grown(comparison)
    images_differ = any(one.kept is not None and one.kept < _SAME_OPACITY for one in (before, after))
    support = math.nan  # how far the images bear the volumes out
    if past_limit > 0 and larger.kept is not None:
        support = (1 - larger.kept) / (1 - smaller.volume_mm3 / larger.volume_mm3)
    has_volume_changed = support > _CONFIRMING or (comparison.is_given and past_limit > 0)

    if not (has_volume_changed or has_solid_grown):
        if images_differ:
            return _doubtful("The images differ here by more than the outlines show.")
        if past_limit <= 0:
            note = _ignored(before.size, after.size)
            return Verdict("stable", note, False, _real_rise(before.size, after.size, False, False))
        if support < _REFUTING:
            return Verdict("stable", "The outlines differ, but the images do not.", False, Size(after.size.type, 0, 0))
        return _doubtful("The volumes differ, but the images do not confirm it.")
    if days == 0:
        return _doubtful("It differs between two scans of one day.")
    if comparison.contrast_hu > _CONTRAST_HU and past_limit < _CONTRAST_RISE:
        return _doubtful("It differs, but so does the contrast agent in the two scans, which may be the cause.")
    has_volume_grown = has_volume_changed and larger is after
    rise = _real_rise(before.size, after.size, has_volume_grown, has_solid_grown)
    if has_volume_grown:
        return Verdict("growing", "", True, rise, has_solid_grown)
    if has_solid_grown:
        return Verdict("growing", "Its solid part is new or has grown.", False, rise, True)
    return Verdict("shrinking", size_rise=rise)


def _doubtful(cause: str) -> Verdict:
    return Verdict("indeterminate", f"{cause} Compare them yourself.")


def _ignored(before: Size, after: Size) -> str:
    """What the table shows of a stable nodule, and its category does not count."""
    if before.type != after.type:
        return f"It was measured as {before.type} before, but the images hardly differ."
    if after.total_mm - before.total_mm > GROWTH_MM:
        return "Its axes are longer, but its volume is not larger beyond chance."
    return ""


def _has_solid_part_grown(comparison: Comparison) -> bool:
    """The type of a small nodule flips easily, so the image must be denser too."""
    before, after = comparison.before, comparison.after
    # A sharper image gathers the same opacity in a smaller outline.
    limit = _FILLED_IN * min(1, after.volume_mm3 / before.volume_mm3)
    has_filled_in = after.kept is not None and after.kept < limit and after.size.total_mm >= _FILLED_IN_MM
    if not (comparison.is_given or has_filled_in or after.denser_hu > _SOLID_PART_HU):
        return False
    if before.size.type == after.size.type == SOLID or after.size.type == GROUND_GLASS:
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
