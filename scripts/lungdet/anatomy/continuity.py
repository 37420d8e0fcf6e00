"""Checks that each slice continues the one before it: none is blank, repeated, missing or out of order."""

import numpy as np
from scipy import ndimage

from lungdet.anatomy.sampling import Region, axial_axis, is_textured, slice_samples
from lungdet.records import Event
from lungdet.scans.grid import Grid

_SIDE = 40  # points along each side of a slice
_NOISE_HU, _CONTRAST_HU = 100, 700  # a difference counts from the first, and fully once it is the second larger
_MIN_JUMP = 0.045  # of a slice's area, over its neighbours' change. Real thin slices reach 0.015
_MIN_TWO_WAY_JUMP = 0.02
_DIAPHRAGM, _DIAPHRAGM_PER_MM = 0.2, 0.015  # more change than a flat diaphragm makes from one slice to the next
_STEP_MM, _GAP_MM = 8.0, 15.0  # a jump like that over this distance is a warning, and unusable
_NEARBY_MM = 25.0
_MAX_ZIGZAG = 0.12  # the share of slices that resemble the next but one clearly more than the next
_AXIAL_ZIGZAG = 0.005  # how much more, for the axial slices of a whole scan
_OTHER_ZIGZAG = 0.06  # for other slices and for crops, which streaks of noise can fill
_MAX_REPEATED_MM = 4.0
_MIN_REGULAR_RUNS = 5  # this many short runs of equal slices are nearest-neighbour resampling
_MAX_REGULAR_MM = 10.0
_HEADLINES = {
    "blank_slices": "has lost a part of its image",
    "repeated_slices": "has repeated slices",
    "slice_order": "has slices that are missing, damaged or out of order",
    "slice_step": "is not continuous",
}
_REMEDY = "Copy or convert the scan again from its original."


def check_continuity(
    hu: np.ndarray, region: Region, grid: Grid, first: list[int], name: str, *, crop: bool
) -> tuple[list[Event], float]:
    """The events within `region`, and the slice thickness in mm that regularly repeated slices amount to.

    `first` is the index of `hu`'s first voxel in the user's array. Jumps are not looked for in a `crop`,
    where one flat surface can fill a slice.
    """
    events, thickness = [], 0.0
    spacing, axial = grid.spacing, axial_axis(grid)
    for axis in sorted(range(3), key=lambda axis: axis != axial):
        stack = _Stack(hu[region], axis, float(spacing[axis]), first[axis] + region[axis].start, name, crop=crop)
        thickness = max(thickness, stack.regular_thickness)
        margin = _AXIAL_ZIGZAG if axis == axial and not crop else _OTHER_ZIGZAG
        event = stack.blank() or stack.shuffled(margin)
        if event is None and not crop:
            event = stack.jump(axial=axis == axial)
        found = [event for event in (stack.repeated(), event) if event]
        if unusable := [event for event in found if event.is_error]:
            return unusable[:1], thickness
        events += found
    first_of_kind = {event.kind: event for event in reversed(events)}
    return list(first_of_kind.values()), thickness


class _Stack:
    """The slices across one axis of the array."""

    def __init__(self, hu: np.ndarray, axis: int, spacing: float, first: int, name: str, *, crop: bool) -> None:
        self.axis, self.spacing, self.first, self.name = axis, spacing, first, name
        self.exact = slice_samples(hu, axis, _SIDE)
        self.smooth = (self.exact + slice_samples(hu, axis, _SIDE, -2) + slice_samples(hu, axis, _SIDE, 2)) / 3
        self.steps = _change(self.smooth[:-1], self.smooth[1:])

        same = _runs((self.exact[:-1] == self.exact[1:]).all(axis=1), inner=crop)
        self.constant = _runs(np.ptp(self.exact, axis=1) == 0, inner=crop)
        self.repeats = [(start, stop) for start, stop in same if is_textured(self.exact[start])]
        self.regular_thickness = self._regular_thickness()

    def _regular_thickness(self) -> float:
        """The distance between distinct slices if equal ones come at even intervals, and otherwise 0."""
        if len(self.repeats) < _MIN_REGULAR_RUNS:
            return 0.0
        starts, stops = np.transpose(self.repeats)
        copies = (stops - starts)[1:-1]  # the outer runs may be cut short
        period = float(np.diff(starts).mean())
        thickness = self.spacing * period / max(1.0, period - float(copies.mean()))
        even = np.ptp(np.diff(starts[1:])) <= 1 and np.ptp(copies) <= 1
        return thickness if even and thickness <= _MAX_REGULAR_MM else 0.0

    def blank(self) -> Event | None:
        for start, stop in self.constant:
            beside = [self.exact[k] for k in (start - 1, stop) if 0 <= k < len(self.exact)]
            if any(is_textured(other) and _change(other, self.exact[start]) > _MIN_JUMP for other in beside):
                what = f"{self._slices(start, stop - 1)} blank, so a nodule there cannot be found"
                return self._event("blank_slices", what, start, unusable=True)
        return None

    def repeated(self) -> Event | None:
        if not self.repeats or self.regular_thickness:
            return None
        start, stop = max(self.repeats, key=lambda run: run[1] - run[0])
        lost_mm = (stop - start) * self.spacing
        what = f"{self._slices(start, stop)} identical, so {lost_mm:.3g} mm of the scan may be missing"
        return self._event("repeated_slices", what, start, unusable=lost_mm > _MAX_REPEATED_MM)

    def shuffled(self, margin: float) -> Event | None:
        if len(self.smooth) < 8:
            return None
        over_two = _change(self.smooth[:-2], self.smooth[2:])
        over_one = np.maximum(self.steps[:-1], self.steps[1:])
        zigzag = np.flatnonzero(over_one > 1.25 * over_two + margin)
        if len(zigzag) < max(4, _MAX_ZIGZAG * len(over_two)):
            return None
        what = f"the slices along axis {self.axis} are not in anatomical order"
        return self._event("slice_order", what, int(zigzag[0]), unusable=True)

    def jump(self, *, axial: bool) -> Event | None:
        """The largest change between neighbours, judged by the distance over which the anatomy changes as much."""
        if len(self.smooth) < 8:
            return None
        # With regular repeats, most steps are 0.
        places = np.flatnonzero(self.steps > 0) if self.regular_thickness else np.arange(len(self.steps))
        if not len(places):
            return None
        steps = self.steps[places]
        natural = _DIAPHRAGM + _DIAPHRAGM_PER_MM * max(self.spacing, self.regular_thickness)
        if not axial:  # a back that lies on the table is flatter yet
            natural *= 2
        if steps.max() - np.median(steps) > natural:
            return self._gap(int(places[steps.argmax()]))
        excess = steps - ndimage.median_filter(steps, 9, mode="mirror")
        warning = None
        for n in np.argsort(-excess)[:4]:
            if excess[n] <= _MIN_JUMP:
                break
            k = int(places[n])
            if axial and self._turns_blank(k):
                what = f"a region turns blank {self._after(k)}, so a nodule there cannot be found"
                return self._event("blank_slices", what, k, unusable=True)
            # At the diaphragm, tissue only turns into lung. Across a gap, ribs and vessels both come and go.
            two_way = [self._two_way_change(place) for place in places[max(0, n - 3) : n + 4]]
            if self._two_way_change(k) - np.median(two_way) < _MIN_TWO_WAY_JUMP:
                continue
            if self.steps[k] > self._usual_change(k, max(3, round(_GAP_MM / self.spacing))):
                return self._gap(k)
            if not warning and self.steps[k] > self._usual_change(k, max(2, round(_STEP_MM / self.spacing))):
                what = (
                    f"the anatomy jumps {self._after(k)}. The patient may have moved, or a few slices are missing or "
                    "have artefacts"
                )
                warning = self._event("slice_step", what, k, unusable=False, remedy="Look at these slices.")
        return warning

    def _gap(self, k: int) -> Event:
        return self._event("slice_order", f"the anatomy jumps {self._after(k)}", k, unusable=True)

    def _two_way_change(self, k: int) -> float:
        before, after = self.smooth[k : k + 2]
        brighter = np.maximum(before, after)
        return 2 * float(min(_change(before, brighter), _change(after, brighter)))

    def _turns_blank(self, k: int) -> bool:
        """Whether nearly all that changes after slice `k` has one value on one side, and many on the other."""
        pair = self.exact[k : k + 2]
        changed = pair[:, np.abs(pair[0] - pair[1]) > _CONTRAST_HU / 2]
        return any(
            is_textured(other) and np.mean(side == np.median(side)) > 0.7 for side, other in (changed, changed[::-1])
        )

    def _after(self, k: int) -> str:
        return f"between slices {self.first + k} and {self.first + k + 1} of axis {self.axis}"

    def _usual_change(self, k: int, lag: int) -> float:
        """Over `lag` slices, on whichever side of the step after slice `k` changes more."""
        lag = min(lag, len(self.smooth) // 3)
        nearby = np.unique(np.linspace(0, _NEARBY_MM / self.spacing, 7).astype(int))
        sides = (k - lag - nearby, k + 1 + nearby)
        starts = [side[(side >= 0) & (side + lag < len(self.smooth))] for side in sides]
        return max(float(np.median(_change(self.smooth[s], self.smooth[s + lag]))) for s in starts if len(s))

    def _slices(self, first: int, last: int) -> str:
        if first == last:
            return f"slice {self.first + first} of axis {self.axis} is"
        return f"slices {self.first + first} to {self.first + last} of axis {self.axis} are"

    def _event(self, kind: str, what: str, index: int, *, unusable: bool, remedy: str = _REMEDY) -> Event:
        message = f"{self.name} {_HEADLINES[kind]}: {what}. {remedy}"
        details = {"axis": self.axis, "slice": self.first + index}
        return Event(kind, message, "degenerate" if unusable else "ok", details)


def _change(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """About the share of a slice's area that turns from lung to tissue or back."""
    difference = np.abs(a - b)
    return (difference.clip(_NOISE_HU, _NOISE_HU + _CONTRAST_HU, out=difference).mean(-1) - _NOISE_HU) / _CONTRAST_HU


def _runs(flags: np.ndarray, *, inner: bool) -> list[tuple[int, int]]:
    """The start and stop of each run of True. `inner` leaves out those at the ends."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    runs = zip(edges[::2], edges[1::2], strict=True)
    return [(start, stop) for start, stop in runs if not inner or (start > 0 and stop < len(flags))]
