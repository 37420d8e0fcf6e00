"""A DICOM series as one volume. Slices are placed by their position, never by their name or number."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from lungdet.errors import LungdetError
from lungdet.records import Event, Source
from lungdet.scans.acquisitions import SAME_PLACE_MM, Acquisition, depths, normal
from lungdet.scans.dicom import Frame, Header, read_header
from lungdet.scans.grid import Grid, checked_grid, require_size
from lungdet.scans.image import Image
from lungdet.scans.series_checks import gap_events, missing_end_events, spacing_events
from lungdet.scans.slices import read_stack
from lungdet.scans.storage import require_ct_compression, stored_size


def read_frames(source: Source) -> list[Frame]:
    """Every frame of a CT scan, in the order of its files."""
    return _frames(source, _read_headers(source))


def open_series(source: Source) -> Image:
    name, headers = str(source.path), _read_headers(source)
    frames, events = _parallel_frames(_frames(source, headers), name)
    require_size((*frames[0].shape, len(frames)), name)
    places = _group_by_place(frames)
    if len(places) < 2:
        raise LungdetError(f"{name} holds a single slice. Give the folder with the whole series.")
    slices = [place[0] for place in places]
    grid, indices = _fit_grid(slices, name)
    voxel_bytes = 2 * math.prod(frames[0].shape) * sum(header.frame_count for header in headers)
    require_ct_compression(voxel_bytes, sum(map(stored_size, source.files)), name)
    is_even = len(slices) == grid.shape[2] and np.abs(indices - np.arange(len(slices))).max() < 1e-6
    events += gap_events(slices, grid.shape[2], bool(is_even), name)
    events += spacing_events(slices, headers[0], float(np.median(np.diff(depths(slices)))), name)
    if len({header.patient for header in headers}) > 1:
        message = (
            f"The slices of {name} differ in their PatientID, as an anonymiser may leave them. They were read as one "
            "scan of an unknown patient. For a split by patient, name the patient in a table or a data list."
        )
        events.append(Event("mixed_patient_ids", message))
    if isinstance(source, Acquisition):
        message = (
            f"The series in {name} holds {source.count} acquisitions or reconstructions, which were separated. "
            f"This is number {source.number}."
        )
        events.append(Event("several_acquisitions", message, "ok", {"number": source.number, "count": source.count}))
    else:
        events += missing_end_events(slices, headers, name)
    read_events: list[Event] = []

    def read() -> np.ndarray:
        stack, read_events[:] = read_stack(places, headers[0].is_original, name)
        return (stack if is_even else _interpolate(stack, indices, grid.shape[2])).T

    return Image(grid, read, tuple(events), max(frame.thickness for frame in slices), read_events)


def _read_headers(source: Source) -> list[Header]:
    headers = [read_header(file) for file in source.files]
    if unusable := [header for header in headers if header.kind != "slices"]:
        first = unusable[0]
        problem = first.problem or (
            f"{first.path} cannot be read as a DICOM slice: it is empty, zeroed, damaged or cut short. "
            "Copy the series again, or remove the file if it is no part of the scan."
        )
        others = f" In all, {len(unusable)} of the {len(headers)} files cannot be used." if len(unusable) > 1 else ""
        raise LungdetError(problem + others)
    for header in headers:
        if header.modality != "CT":
            raise LungdetError(f"{source.path} is not CT: its modality is {header.modality}. Give a chest CT.")
        if header.derived:
            raise LungdetError(
                f"{source.path} is a derived series, not CT slices in Hounsfield units: it is {header.derived}. "
                "Give the original axial series."
            )
    return headers


def _frames(source: Source, headers: Sequence[Header]) -> list[Frame]:
    chosen = set(source.frames) if isinstance(source, Acquisition) else set()
    return [frame for header in headers for frame in header.frames if not chosen or (frame.path, frame.index) in chosen]


def _parallel_frames(frames: list[Frame], name: str) -> tuple[list[Frame], list[Event]]:
    """The frames that make a stack. Scanners add to a reformatted series one picture of how it was cut."""
    usual = Counter(frame.orientation for frame in frames).most_common(1)[0][0]
    parallel = {one for one in {frame.orientation for frame in frames} if np.allclose(one, usual, atol=2e-3)}
    stack = [frame for frame in frames if frame.orientation in parallel]
    spacings = np.array([frame.spacing for frame in stack])
    is_one_size = len({frame.shape for frame in stack}) == 1 and np.allclose(spacings, spacings[0], rtol=1e-3)
    if len(frames) - len(stack) > 1 or not is_one_size:
        raise LungdetError(
            f"The slices of {name} differ in orientation, size or pixel spacing, so they are not one volume. "
            "Export each reconstruction as a series of its own."
        )
    message = f"One image of {name} is not parallel to the others and was skipped."
    return stack, [Event("stray_slice", message)] if len(stack) < len(frames) else []


def _group_by_place(frames: Sequence[Frame]) -> list[list[Frame]]:
    """The frames at each position, in order along the normal. At a seam, the longer acquisition's comes first."""
    along = depths(frames)
    order = np.argsort(along, kind="stable")
    starts = np.flatnonzero(np.diff(along[order]) > SAME_PLACE_MM) + 1
    lengths = Counter(frame.acquisition for frame in frames)
    places = [[frames[index] for index in group] for group in np.split(order, starts)]
    return [sorted(place, key=lambda frame: (-lengths[frame.acquisition], frame.number or 0)) for place in places]


def _fit_grid(slices: Sequence[Frame], name: str) -> tuple[Grid, np.ndarray]:
    """An even grid from the first slice to the last, and each slice's index in it. Gantry tilt makes it sheared."""
    first = slices[0]
    offsets = np.array([frame.position for frame in slices]) - first.position
    along = offsets @ normal(first) / (offsets[-1] @ normal(first))  # from 0 to 1
    if np.abs(offsets - np.outer(along, offsets[-1])).max() > max(first.spacing):
        raise LungdetError(
            f"The slices of {name} are shifted against each other, so they are not one volume. "
            "Export each reconstruction as a series of its own."
        )
    count = len(slices)
    if np.abs(along * (count - 1) - np.arange(count)).max() < 0.1:  # positions are stored rounded
        indices = np.arange(count, dtype=np.float64)
    else:
        count = round(1 / np.quantile(np.diff(along), 0.5, method="lower")) + 1
        indices = along * (count - 1)
    if count > 3 * len(slices):
        raise LungdetError(f"{name} has only {len(slices)} of about {count} slices. Copy the whole series again.")
    affine = np.eye(4)
    affine[:3, :2] = np.reshape(first.orientation, (2, 3)).T * first.spacing
    affine[:3, 2] = offsets[-1] / (count - 1)
    affine[:3, 3] = first.position
    return checked_grid((*first.shape, count), affine, name), indices


def _interpolate(stack: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
    even = np.empty((count, *stack.shape[1:]), stack.dtype)
    for depth, place in enumerate(np.interp(np.arange(count), indices, np.arange(len(stack)))):
        below = min(int(place), len(stack) - 2)
        blend = (below + 1 - place) * stack[below] + (place - below) * stack[below + 1]
        even[depth] = blend if stack.dtype.kind == "f" else np.rint(blend)
    return even
