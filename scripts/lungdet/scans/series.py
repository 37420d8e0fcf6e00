"""A DICOM series as one volume. Slices are placed by their position, never by their name or number."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.records import Event, Source
from lungdet.scans.dicom import Frame, read_header
from lungdet.scans.formats import Image
from lungdet.scans.grid import THICK_SLICE_MM, Grid, checked_grid, require_size
from lungdet.scans.hounsfield import rescale
from lungdet.scans.pixels import read_pixels

SAME_PLACE_MM = 0.01


def read_frames(source: Source) -> list[Frame]:
    """Every frame of a CT series, in the order of its files."""
    frames: list[Frame] = []
    for header in map(read_header, source.files):
        if header.kind != "slices":
            raise LungdetError(
                f"{header.path} cannot be read as a DICOM slice: it is missing, damaged or cut short, or gives no "
                "position. Copy the series again, or remove the file if it is no part of the scan."
            )
        if header.modality != "CT":
            raise LungdetError(f"{source.path} is not CT: its modality is {header.modality}. Give a chest CT.")
        frames += header.frames
    return frames


def open_series(source: Source) -> Image:
    name = str(source.path)
    frames, events = _parallel_frames(read_frames(source), name)
    require_size((*frames[0].shape, len(frames)), name)
    places = _group_by_place(frames)
    if len(places) < 2:
        raise LungdetError(f"{name} holds a single slice. Give the folder with the whole series.")
    if repeats := len(frames) - len(places):
        message = f"{name} holds {repeats} repeated slice(s); each position was used once."
        events.append(Event("duplicate_slices", message, "ok", {"slices": repeats}))
    slices = [place[0] for place in places]
    grid, depths = _fit_grid(slices, name)
    even = len(slices) == grid.shape[2] and np.abs(depths - np.arange(len(slices))).max() < 1e-6
    if not even:
        events.append(_uneven_event(slices, np.diff(depths) * grid.spacing[2], name))

    def read() -> np.ndarray:
        stack = _read_stack(places, name)
        return (stack if even else _interpolate(stack, depths, grid.shape[2])).T

    return Image(grid, read, tuple(events), max(frame.thickness for frame in slices))


def _parallel_frames(frames: list[Frame], name: str) -> tuple[list[Frame], list[Event]]:
    """The frames that make a stack. Scanners add to a reformatted series one picture of how it was cut."""
    usual = Counter(frame.orientation for frame in frames).most_common(1)[0][0]
    stack = [frame for frame in frames if np.allclose(frame.orientation, usual, atol=2e-3)]
    first = stack[0]
    if len(frames) - len(stack) > 1 or any(
        frame.shape != first.shape or not np.allclose(frame.spacing, first.spacing, rtol=1e-3) for frame in stack
    ):
        raise LungdetError(
            f"The slices of {name} differ in orientation, size or pixel spacing, so they are not one volume. "
            "Export each reconstruction as a series of its own."
        )
    message = f"One image of {name} lies across the others and was passed over."
    return stack, [Event("stray_slice", message)] if len(stack) < len(frames) else []


def _normal(frame: Frame) -> np.ndarray:
    return np.cross(frame.orientation[:3], frame.orientation[3:])


def _group_by_place(frames: Sequence[Frame]) -> list[list[Frame]]:
    """The frames at each position, in order along the normal."""
    depths = np.array([frame.position for frame in frames]) @ _normal(frames[0])
    order = np.argsort(depths, kind="stable")
    starts = np.flatnonzero(np.diff(depths[order]) > SAME_PLACE_MM) + 1
    return [[frames[index] for index in group] for group in np.split(order, starts)]


def _fit_grid(slices: Sequence[Frame], name: str) -> tuple[Grid, np.ndarray]:
    """An even grid from the first slice to the last, and each slice's index in it. Gantry tilt makes it sheared."""
    first = slices[0]
    offsets = np.array([frame.position for frame in slices]) - first.position
    along = offsets @ _normal(first) / (offsets[-1] @ _normal(first))  # from 0 to 1
    if np.abs(offsets - np.outer(along, offsets[-1])).max() > max(first.spacing):
        raise LungdetError(
            f"The slices of {name} are shifted against each other, so they are not one volume. "
            "Export each reconstruction as a series of its own."
        )
    count = len(slices)
    if np.abs(along * (count - 1) - np.arange(count)).max() < 0.1:  # positions are stored rounded
        depths = np.arange(count, dtype=np.float64)
    else:
        count = round(1 / np.quantile(np.diff(along), 0.5, method="lower")) + 1
        depths = along * (count - 1)
    if count > 3 * len(slices):
        raise LungdetError(f"{name} has only {len(slices)} of about {count} slices. Copy the whole series again.")
    affine = np.eye(4)
    affine[:3, :2] = np.reshape(first.orientation, (2, 3)).T * first.spacing
    affine[:3, 2] = offsets[-1] / (count - 1)
    affine[:3, 3] = first.position
    return checked_grid((*first.shape, count), affine, name), depths


def _uneven_event(slices: Sequence[Frame], gaps_mm: np.ndarray, name: str) -> Event:
    details = {"smallest_gap_mm": float(gaps_mm.min()), "largest_gap_mm": float(gaps_mm.max())}
    message = (
        f"The slices of {name} are {gaps_mm.min():.3g} to {gaps_mm.max():.3g} mm apart: some are missing, or the "
        "spacing is uneven. They were placed by position and the gaps interpolated."
    )
    if gaps_mm.max() <= max(THICK_SLICE_MM, 1.5 * max(frame.thickness for frame in slices)) + SAME_PLACE_MM:
        return Event("uneven_slices", message, "recovered", details)
    return Event("uneven_slices", f"{message} A nodule could hide there: copy the series again.", "degenerate", details)


def _read_stack(places: Sequence[Sequence[Frame]], name: str) -> np.ndarray:
    """Hounsfield units as (slices, rows, columns). Each file is decoded once."""
    by_file: dict[Path, list[tuple[int, Frame]]] = defaultdict(list)
    for depth, frames in enumerate(places):
        for frame in frames:
            by_file[frame.path].append((depth, frame))
    stack = np.empty((len(places), *places[0][0].shape[::-1]), np.int16)
    filled = set()
    for path, stored in read_pixels(by_file):
        for depth, frame in by_file[path]:
            hu = rescale(stored[frame.index], frame.slope, frame.intercept)
            if depth in filled and not np.array_equal(hu, stack[depth]):
                raise LungdetError(
                    f"{name} holds different images of one position, as several phases or reconstructions in one "
                    "series do. Put each in a folder of its own."
                )
            stack = stack.astype(np.promote_types(stack.dtype, hu.dtype), copy=False)
            stack[depth] = hu
            filled.add(depth)
    return stack


def _interpolate(stack: np.ndarray, depths: np.ndarray, count: int) -> np.ndarray:
    even = np.empty((count, *stack.shape[1:]), stack.dtype)
    for depth, place in enumerate(np.interp(np.arange(count), depths, np.arange(len(stack)))):
        below = min(int(place), len(stack) - 2)
        blend = (below + 1 - place) * stack[below] + (place - below) * stack[below + 1]
        even[depth] = blend if stack.dtype.kind == "f" else np.rint(blend)
    return even
