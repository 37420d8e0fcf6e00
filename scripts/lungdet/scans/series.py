"""A DICOM series as one volume. Slices are placed by their position, never by their name or number."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from lungdet.errors import LungdetError
from lungdet.records import Event, Source
from lungdet.scans.acquisitions import SAME_PLACE_MM, Acquisition, depths, normal
from lungdet.scans.dicom import Frame, Header, read_header
from lungdet.scans.grid import THICK_SLICE_MM, Grid, checked_grid, require_size
from lungdet.scans.image import Image, conflicting_geometry
from lungdet.scans.slices import read_stack
from lungdet.scans.storage import require_ct_compression, stored_size

MAX_INTERPOLATED_SHARE = 0.25
_LONGEST_MISSING_END_MM = 700.0  # a larger first number is a numbering scheme, such as 3001 for series 3
_SCANNER_MATRICES = (256, 512, 768, 1024)  # any other size has been cropped or padded


def read_frames(source: Source) -> list[Frame]:
    """Every frame of a CT scan, in the order of its files."""
    return _frames(source, _read_headers(source))


def open_series(source: Source) -> Image:
    """Place the slices by their headers, and report what these show to be missing or contradictory."""
    name = str(source.path)
    headers = _read_headers(source)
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
    events += _gap_events(slices, grid.shape[2], bool(is_even), name)
    events += _spacing_events(slices, headers[0], float(np.median(np.diff(depths(slices)))), name)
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
        events += _missing_end_events(slices, headers, name)
    read_events: list[Event] = []

    def read() -> np.ndarray:
        stack, read_events[:] = read_stack(places, headers[0].is_original, name)
        if not is_even:
            stack = _interpolate(stack, indices, grid.shape[2])
        return stack.T

    return Image(grid, read, tuple(events), max(frame.thickness for frame in slices), read_events, slice_places=indices)


def _read_headers(source: Source) -> list[Header]:
    headers = [read_header(file) for file in source.files]
    if unusable := [header for header in headers if header.kind != "slices"]:
        first = unusable[0]
        problem = first.problem or (
            f"{first.path} cannot be read as a DICOM slice: it is empty, zeroed, damaged or cut short. "
            "Copy the series again, or remove the file if it is no part of the scan."
        )
        if len(unusable) > 1:
            problem += f" In all, {len(unusable)} of the {len(headers)} files cannot be used."
        raise LungdetError(problem)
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
    frames = [frame for header in headers for frame in header.frames]
    if isinstance(source, Acquisition) and source.frames:
        chosen = set(source.frames)
        return [frame for frame in frames if (frame.path, frame.index) in chosen]
    return frames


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
    if len(stack) == len(frames):
        return stack, []
    return stack, [Event("stray_slice", f"One image of {name} is not parallel to the others and was skipped.")]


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


def _gap_events(slices: Sequence[Frame], count: int, is_even: bool, name: str) -> list[Event]:
    """Gaps inside the stack. `slices` are in order of position, and go on a grid of `count` slices."""
    gaps = np.diff(depths(slices))
    thickness = max(frame.thickness for frame in slices)
    could_hide_nodule = gaps.max() > max(THICK_SLICE_MM, 1.5 * thickness) + SAME_PLACE_MM
    details = {"smallest_gap_mm": float(gaps.min()), "largest_gap_mm": float(gaps.max())}
    steps = _number_steps(slices)
    if not is_even:
        message = (
            f"The slices of {name} are {gaps.min():.3g} to {gaps.max():.3g} mm apart: some are missing, or the "
            "spacing is uneven. They were placed by position and the gaps interpolated."
        )
        if could_hide_nodule:
            message += " A nodule could hide there: copy the series again."
        elif steps is not None and len(slices) < (1 - MAX_INTERPOLATED_SHARE) * min(count, steps.sum() + 1):
            message += f" Only {len(slices)} of {count} slices are there: copy the series again."
        else:
            return [Event("uneven_slices", message, "recovered", details)]
        return [Event("uneven_slices", message, "degenerate", details)]
    if thickness <= 0 or gaps.mean() <= 1.5 * thickness + SAME_PLACE_MM:
        return []
    skips_numbers = steps is not None and steps.min() > 1
    cause = ", and their Instance Numbers skip: files are missing" if skips_numbers else ", so they leave gaps"
    message = (
        f"The slices of {name} are {thickness:.3g} mm thick but {gaps.mean():.3g} mm apart{cause}. "
        "A nodule between two slices is missed. Use the complete series, or one without gaps."
    )
    is_unusable = (skips_numbers and could_hide_nodule) or gaps.mean() - thickness > THICK_SLICE_MM
    return [Event("slice_gaps", message, "degenerate" if is_unusable else "ok", details)]


def _missing_end_events(slices: Sequence[Frame], headers: Sequence[Header], name: str) -> list[Event]:
    """Files that are absent from an end leave no gap, but the numbers of the others can show it."""
    steps = _number_steps(slices)
    if steps is None or steps.min() > 1:
        return []
    first, last = sorted((slices[0].number or 0, slices[-1].number or 0))
    gap_mm = float(np.ptp(depths(slices))) / (last - first)
    stated = {header.stated_files for header in headers}
    # The stated count is that of the raw acquisition in derived images, and of one table position in some scanners.
    is_stated = len(stated) == 1 and all(header.is_original and header.frame_count == 1 for header in headers)
    missing, numbers = 0, f"{first} to {last}"
    if first > 2 and first % 1000 > 1:  # a scout often takes the number 1
        missing += first - 1
    if is_stated and max(stated) > last + 1:
        missing += max(stated) - last
        numbers += f" of {max(stated)}"
    if not 0 < missing * gap_mm <= _LONGEST_MISSING_END_MM:
        return []
    message = (
        f"The Instance Numbers of {name} run from {numbers}, so about {missing} slices ({missing * gap_mm:.0f} mm) "
        "seem to be missing from an end of the series, and were not searched. Copy the whole series again."
    )
    return [Event("missing_slices", message, "ok", {"slices": missing})]


def _spacing_events(slices: Sequence[Frame], header: Header, gap_mm: float, name: str) -> list[Event]:
    """Tags that repeat the spacing, and disagree with the ones that place the pixels."""
    events = []
    frame = slices[0]
    # Some scanners put the table feed into SpacingBetweenSlices, so it counts only if the thickness disagrees too.
    stated = (header.stated_gap_mm, frame.thickness)
    if header.stated_gap_mm and not any(np.isclose(gap_mm, value, rtol=0.1) for value in stated):
        conflict = f"its slices lie {gap_mm:.3g} mm apart, but its SpacingBetweenSlices is {header.stated_gap_mm:.3g}"
        events.append(conflicting_geometry(name, conflict, "The positions were used."))
    width_mm = frame.shape[0] * frame.spacing[0]
    is_full_image = frame.shape[0] == frame.shape[1] and frame.shape[0] in _SCANNER_MATRICES and header.is_original
    if is_full_image and header.stated_width_mm > 0 and not np.isclose(width_mm, header.stated_width_mm, rtol=0.2):
        conflict = (
            f"its PixelSpacing makes it {width_mm:.0f} mm wide, but its ReconstructionDiameter is "
            f"{header.stated_width_mm:.0f}"
        )
        events.append(conflicting_geometry(name, conflict, "The PixelSpacing was used."))
    return events


def _number_steps(slices: Sequence[Frame]) -> np.ndarray | None:
    """From each Instance Number to the next, if the numbers follow the positions."""
    numbers = [frame.number for frame in slices if frame.number is not None]
    if len(numbers) < len(slices):
        return None
    steps = np.diff(numbers) * np.sign(numbers[-1] - numbers[0])
    return steps if steps.min() > 0 else None
