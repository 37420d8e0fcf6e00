"""Separating the acquisitions that share one DICOM series.

No single tag does that: GE changes the AcquisitionNumber within one stack, and anonymisers remove it. So each clue
cuts the series into pieces, and pieces that continue one another, rather than cover the same range, are joined again.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lungdet.records import Source
from lungdet.scans.dicom import Frame
from lungdet.scans.dicom_files import read_dataset

SAME_PLACE_MM = 0.01
_MIN_SLICES = 3
_PAUSE_SECONDS = 2.0
_OTHER_REGION_MM = 50.0

Stack = list[Frame]


@dataclass(frozen=True)
class Acquisition(Source):
    """One of several scans in a DICOM series."""

    number: int = 1
    count: int = 1
    frames: tuple[tuple[Path, int], ...] = ()  # file and index; given only if the acquisitions share a file


def normal(frame: Frame) -> np.ndarray:
    """The unit vector at a right angle to the slice, in LPS."""
    return np.cross(frame.orientation[:3], frame.orientation[3:])


def depths(frames: Sequence[Frame], reference: Frame | None = None) -> np.ndarray:
    """Positions in mm along the normal of `reference`, by default the first frame."""
    return np.array([frame.position for frame in frames]) @ normal(reference or frames[0])


def split_acquisitions(frames: Sequence[Frame]) -> list[Stack]:
    """The stacks among the frames of one series, in the order of their acquisition."""
    planes = _by_plane(list(frames))
    stacks = [plane for plane in planes if len(plane) >= _MIN_SLICES]
    if not stacks:
        return [list(frames)]
    for cut in (_by_numbering, _by_acquisition_number, _by_tags, _by_time, _by_folder, _by_repeated_numbers):
        stacks = [part for stack in stacks for part in _separate(stack, cut)]
    # Reading the scan will report the odd images of another plane.
    stacks[0] += [frame for plane in planes if len(plane) < _MIN_SLICES for frame in plane]
    stacks = _join_copies(stacks)
    return sorted(stacks, key=lambda stack: min((f.acquisition[-1:], f.seconds or 0, f.number or 0) for f in stack))


def _join_copies(stacks: list[Stack]) -> list[Stack]:
    """Slices that were stored twice under new numbers are no second acquisition."""
    kept: list[Stack] = []
    for stack in sorted(stacks, key=len, reverse=True):
        if original := next((other for other in kept if _is_copy(stack, other)), None):
            original += stack
        else:
            kept.append(stack)
    return kept


def _is_copy(stack: Stack, original: Stack) -> bool:
    at = {frame.position: frame for frame in original}
    if any(frame.position not in at or frame.index for frame in stack):
        return False
    frame = stack[len(stack) // 2]
    twin = at[frame.position]
    try:
        first, second = (read_dataset(one.path, pixels=True).PixelData for one in (frame, twin))
    except Exception:  # reading the scan will report the damage
        return False
    return (first, frame.slope, frame.intercept) == (second, twin.slope, twin.intercept)


def _separate(frames: Stack, cut: Callable[[Stack], list[Stack]]) -> list[Stack]:
    """Cut a stack by one clue, and join the pieces that continue one another."""
    if len(frames) < 2 * _MIN_SLICES:
        return [frames]
    pieces = cut(frames)
    if len(pieces) < 2:
        return [frames]
    stacks = [pieces[0]]
    for piece in pieces[1:]:
        fitting = next((stack for stack in reversed(stacks) if _continues(stack, piece)), None)
        if fitting is None:
            stacks.append(piece)
        else:
            fitting += piece
    if len(stacks) == 1 or min(map(len, stacks)) < _MIN_SLICES or _is_one_stack(frames, stacks):
        return [frames]
    return stacks


def _continues(stack: Stack, piece: Stack) -> bool:
    """Whether two pieces belong to one volume. They may share one position, at their seam."""
    if min(len(stack), len(piece)) == 1:
        return True
    # A change of grid within one acquisition is a contradiction, which reading the series reports.
    is_other = not {f.acquisition for f in stack} & {f.acquisition for f in piece}
    if is_other and (not _same_grid(stack[0], piece[0]) or _is_other_region(stack, piece)):
        return False
    ours, theirs = depths(stack), depths(piece, stack[0])
    return min(_count_within(ours, theirs), _count_within(theirs, ours)) < 2


def _is_other_region(stack: Stack, piece: Stack) -> bool:
    """Whether two pieces lie far apart, like a chest and a pelvis, and their numbers show no files lost in between."""
    ours, theirs = depths(stack), depths(piece, stack[0])
    if max(ours.min() - theirs.max(), theirs.min() - ours.max()) < _OTHER_REGION_MM:
        return False
    numbers = np.unique([frame.number or 0 for frame in (*stack, *piece)])
    return len(numbers) > 1 and bool(np.diff(numbers).max() == 1)


def _count_within(values: np.ndarray, bounds: np.ndarray) -> int:
    """How many distinct depths among `values` lie within the range of `bounds`."""
    inside = values[(values > bounds.min() - SAME_PLACE_MM) & (values < bounds.max() + SAME_PLACE_MM)]
    return int(np.count_nonzero(np.diff(np.sort(inside), prepend=-np.inf) > SAME_PLACE_MM))


def _is_one_stack(frames: Stack, stacks: list[Stack]) -> bool:
    """Whether overlapping pieces are one evenly spaced volume after all, with odd numbers or odd tags."""
    along = depths(frames)
    if not _is_even(along) or not all(_same_grid(stacks[0][0], stack[0]) for stack in stacks):
        return False
    if not any(_is_even(depths(stack)) for stack in stacks):  # the clue was noise
        return True
    order = np.argsort(along)
    if np.diff(along[order]).mean() < 0.75 * frames[0].thickness:
        return False
    steps = np.diff([frames[index].number or 0 for index in order])
    if np.all(steps > 0) or np.all(steps < 0):  # numbered as one stack
        return True
    return frames[0].thickness > 0 and len({(frame.acquisition, frame.seconds) for frame in frames}) == 1


def _is_even(along: np.ndarray) -> bool:
    gaps = np.diff(np.sort(along))
    return bool(gaps.min() > max(0.75 * gaps.max(), SAME_PLACE_MM))


def _same_grid(first: Frame, second: Frame) -> bool:
    """Whether the pixels of two slices line up."""
    values = [(*frame.spacing, *frame.orientation) for frame in (first, second)]
    return first.shape == second.shape and np.allclose(values[0], values[1], atol=2e-3)


def _group(frames: Stack, keys: Sequence) -> list[Stack]:
    groups = defaultdict(list)
    for frame, key in zip(frames, keys, strict=True):
        groups[key].append(frame)
    return [groups[key] for key in sorted(groups)]


def _by_plane(frames: Stack) -> list[Stack]:
    """Axial, coronal and sagittal images."""
    axes = {frame.orientation: frame for frame in frames}
    nearest = {orientation: -int(np.abs(normal(frame)).argmax()) for orientation, frame in axes.items()}
    return _group(frames, [nearest[frame.orientation] for frame in frames])


def _by_numbering(frames: Stack) -> list[Stack]:
    """Runs in which the position changes evenly with the Instance Number."""
    numbers = {frame.number for frame in frames}
    if None in numbers or len(numbers) < len({(frame.number, frame.position) for frame in frames}):
        return []
    groups = _group(frames, [frame.number for frame in frames])
    firsts = [group[0] for group in groups]
    slopes = np.diff(depths(firsts)) / np.diff([frame.number or 0 for frame in firsts])
    runs, start = [groups[0]], 0
    for index, slope in enumerate(slopes):
        if index > start and abs(slope - slopes[start]) > 0.2 * abs(slopes[start]) + SAME_PLACE_MM:
            runs.append([])
            start = index + 1
        runs[-1] += groups[index + 1]
    is_orderly = sum(len(run) for run in runs if len(run) >= _MIN_SLICES) >= 0.9 * len(frames)
    return runs if is_orderly else []


def _by_acquisition_number(frames: Stack) -> list[Stack]:
    return _group(frames, [frame.acquisition[-1:] for frame in frames])


def _by_tags(frames: Stack) -> list[Stack]:
    return _group(frames, [(frame.thickness, frame.shape, frame.spacing, frame.acquisition) for frame in frames])


def _by_time(frames: Stack) -> list[Stack]:
    if any(frame.seconds is None for frame in frames):
        return []
    seconds = np.array([frame.seconds for frame in frames])
    times = np.unique(seconds)
    starts = times[1:][np.diff(times) > _PAUSE_SECONDS]
    return _group(frames, np.searchsorted(starts, seconds, side="right").tolist())


def _by_folder(frames: Stack) -> list[Stack]:
    """Only where the numbers repeat: else the folders hold the parts of one series, divided in any way."""
    if len({frame.number for frame in frames}) == len(frames) or frames[0].number is None:
        return []
    return _group(frames, [frame.path.parent for frame in frames])


def _by_repeated_numbers(frames: Stack) -> list[Stack]:
    """Acquisitions that are each numbered from 1, and in which nothing but the positions differs."""
    groups = _group(frames, [frame.number or 0 for frame in frames])
    if len(groups) < _MIN_SLICES or len({len(group) for group in groups}) > 1 or len(groups[0]) == 1:
        return []
    ordered = [[group[index] for index in np.argsort(depths(group, frames[0]))] for group in groups]
    if any(np.diff(depths(group)).min() <= SAME_PLACE_MM for group in ordered):
        return []
    pieces = [list(piece) for piece in zip(*ordered, strict=True)]
    return pieces if all(len(_by_numbering(piece)) == 1 for piece in pieces) else []
