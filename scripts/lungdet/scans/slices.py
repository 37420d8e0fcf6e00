"""Decoding the slices of a DICOM series into Hounsfield units, and the faults that only their pixels show."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.records import Event
from lungdet.scans.dicom import Frame
from lungdet.scans.hounsfield import AIR, rescale
from lungdet.scans.pixels import Padding, read_pixels

_TISSUE_HU = -500
_BODY_HU = (-990, 300)  # from the lungs to the vessels
_CLEARLY_CLOSER_HU = 30.0


def read_stack(places: Sequence[Sequence[Frame]], is_original: bool, name: str) -> tuple[np.ndarray, list[Event]]:
    """HU as (slices, rows, columns), from the first frame at each position. Each file is decoded once."""
    by_file: dict[Path, list[tuple[int, Frame]]] = defaultdict(list)
    for depth, frames in enumerate(places):
        for frame in frames:
            by_file[frame.path].append((depth, frame))
    stack = np.empty((len(places), *places[0][0].shape[::-1]), np.int16)
    repeats: list[tuple[int, int]] = []  # the position, and a hash of the image
    zeroed = np.zeros(len(places), bool)
    paddings = {}
    for path, stored, padding in read_pixels(by_file):
        for depth, frame in by_file[path]:
            pixels = stored[frame.index]
            hu = rescale(pixels, frame.slope, frame.intercept)
            if len(places[depth]) > 1:
                repeats.append((depth, hash(hu.tobytes())))
            if frame is places[depth][0]:
                stack = stack.astype(np.promote_types(stack.dtype, hu.dtype), copy=False)
                stack[depth] = hu
                zeroed[depth] = not (pixels[len(pixels) // 2].any() or pixels.any())
                if (outside := _padded(pixels, frame, padding)) is not None:
                    paddings[depth] = np.packbits(outside)

    events = _repeat_events(places, repeats, name)
    stack, rescale_events = _reconcile_rescale(stack, [frames[0] for frames in places], name)
    for depth, bits in paddings.items():
        outside = np.unpackbits(bits, count=stack[depth].size).reshape(stack.shape[1:]).view(bool)
        stack[depth][outside] = AIR
    return stack, [*events, *rescale_events, *_zeroed_events(stack, zeroed, is_original, name)]


def _padded(pixels: np.ndarray, frame: Frame, padding: Padding | None) -> np.ndarray | None:
    """The pixels that are padding, unless they will become air anyway."""
    if padding is None:
        return None
    low, high = sorted(value * frame.slope + frame.intercept for value in padding)
    if high <= AIR and frame.has_rescale:
        return None
    outside = (pixels >= padding[0]) & (pixels <= padding[1])
    if not outside[[0, -1]].any() and not outside[:, [0, -1]].any():  # such as metal at the top of the scale
        return None
    if low < _BODY_HU[1] and high > _BODY_HU[0]:  # tissue has this value too, so take only what joins a corner
        from scipy import ndimage

        regions, _ = ndimage.label(outside)
        return outside & np.isin(regions, regions[[0, 0, -1, -1], [0, -1, 0, -1]])
    return outside


def _repeat_events(places: Sequence[Sequence[Frame]], repeats: list[tuple[int, int]], name: str) -> list[Event]:
    images = Counter(depth for depth, _ in set(repeats))
    seams = sorted(depth for depth, count in images.items() if count > 1)
    unexplained = [depth for depth in seams if len({frame.acquisition for frame in places[depth]}) == 1]
    if len(unexplained) > max(1, len(places) // 20) or 1 in np.diff(seams):
        raise LungdetError(
            f"{name} holds different images of one position, as several phases or reconstructions in one series do, "
            "and their headers do not tell them apart. Export each as a series of its own, or put its files in a "
            "folder of their own."
        )
    events = []
    if copies := len(repeats) - len(set(repeats)):
        message = f"{name} holds {copies} repeated slice(s); each position was used once."
        events.append(Event("duplicate_slices", message, "ok", {"slices": copies}))
    if seams:
        message = (
            f"{name} holds different images at {len(seams)} position(s), as at the seam of two acquisitions; one image "
            "of each was used. If the patient breathed in between, a nodule at the seam may be missed or doubled."
        )
        events.append(Event("overlapping_slices", message, "ok", {"slices": len(seams)}))
    return events


def _reconcile_rescale(stack: np.ndarray, frames: Sequence[Frame], name: str) -> tuple[np.ndarray, list[Event]]:
    """Slices may each have their own slope and intercept. Where these are absent or wrong, neighbours disagree."""
    stated = np.flatnonzero([frame.has_rescale for frame in frames])
    if not len(stated):
        message = (
            f"{name} lacks a valid RescaleSlope or RescaleIntercept, which were taken as {frames[0].slope:g} and "
            f"{frames[0].intercept:g}. Check that air is near -1000 HU and water near 0, or export the series again."
        )
        return stack, [Event("no_rescale", message)]
    events = []
    scales = [(frame.slope, frame.intercept) for frame in frames]
    absent = [depth for depth, frame in enumerate(frames) if not frame.has_rescale]
    for depth in absent:
        nearest = stated[np.abs(stated - depth).argmin()]
        borrowed = _converted(stack[depth], scales[depth], scales[nearest])
        if _offset(borrowed, stack[nearest]) <= _offset(stack[depth], stack[nearest]):
            stack = stack.astype(np.promote_types(stack.dtype, borrowed.dtype), copy=False)
            stack[depth], scales[depth] = borrowed, scales[nearest]
    if absent:
        message = (
            f"{len(absent)} slice(s) of {name} lack a valid RescaleSlope or RescaleIntercept. "
            "They were scaled to match their neighbours."
        )
        events.append(Event("no_rescale", message, "recovered", {"slices": len(absent)}))

    def contradicts(depth: int) -> bool:
        """Whether a slice is clearly closer to the one before it when both have that one's rescale."""
        alike = _converted(stack[depth], scales[depth], scales[depth - 1])
        return 2 * _offset(alike, stack[depth - 1]) + _CLEARLY_CLOSER_HU < _offset(stack[depth], stack[depth - 1])

    if jumps := sum(scales[depth] != scales[depth - 1] and contradicts(depth) for depth in range(1, len(frames))):
        message = (
            f"The RescaleSlope or RescaleIntercept of {name} changes at {jumps} place(s) where its stored values do "
            "not, so some slices have wrong Hounsfield units. Export the series again."
        )
        events.append(Event("conflicting_rescale", message, "degenerate", {"places": jumps}))
    return stack, events


def _converted(hu: np.ndarray, old: tuple[float, float], new: tuple[float, float]) -> np.ndarray:
    """What a slice would be with another slope and intercept."""
    factor = new[0] / old[0]
    return rescale(hu, factor, new[1] - factor * old[1])


def _offset(first: np.ndarray, second: np.ndarray) -> float:
    """How far two slices' histograms lie apart, in HU. Noise and slow changes of anatomy hardly move it."""
    levels = [np.sort(hu[::2, ::2], axis=None).astype(np.float32) for hu in (first, second)]
    return float(np.abs(levels[0] - levels[1]).mean())


def _zeroed_events(stack: np.ndarray, zeroed: np.ndarray, is_original: bool, name: str) -> list[Event]:
    """Files with a whole header and nothing but zeros after it, as an interrupted copy leaves them."""
    whole = np.flatnonzero(~zeroed)
    if not zeroed.any() or not len(whole):  # a scan that is all blank is refused later
        return []
    lost = int(np.count_nonzero(zeroed[whole[0] : whole[-1]]))
    for last, count in ((whole[0], whole[0]), (whole[-1], len(stack) - 1 - whole[-1])):
        # Blank slices at an end are normal in a reformatted series, and beyond the end of the body.
        if is_original and np.mean(stack[last] > _TISSUE_HU) > 0.05:
            lost += int(count)
    if not lost:
        return []
    message = (
        f"The pixels of {lost} of the {len(stack)} slices of {name} are all zero, and a nodule there cannot be found. "
        "Copy the series again."
    )
    return [Event("zeroed_slices", message, "degenerate", {"slices": lost})]
