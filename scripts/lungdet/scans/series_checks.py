"""What the headers of a DICOM series show to be missing or contradictory."""

from collections.abc import Sequence

import numpy as np

from lungdet.records import Event
from lungdet.scans.acquisitions import SAME_PLACE_MM, depths
from lungdet.scans.dicom import Frame, Header
from lungdet.scans.grid import THICK_SLICE_MM
from lungdet.scans.image import conflicting_geometry

MAX_INTERPOLATED_SHARE = 0.25
_LONGEST_MISSING_END_MM = 700.0  # a larger first number is a numbering scheme, such as 3001 for series 3
_SCANNER_MATRICES = (256, 512, 768, 1024)  # any other size has been cropped or padded


def gap_events(slices: Sequence[Frame], count: int, is_even: bool, name: str) -> list[Event]:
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
    message = (
        f"The slices of {name} are {thickness:.3g} mm thick but {gaps.mean():.3g} mm apart"
        + (", and their Instance Numbers skip: files are missing." if skips_numbers else ", so they leave gaps.")
        + " A nodule between two slices is missed. Use the complete series, or one without gaps."
    )
    is_unusable = (skips_numbers and could_hide_nodule) or gaps.mean() - thickness > THICK_SLICE_MM
    return [Event("slice_gaps", message, "degenerate" if is_unusable else "ok", details)]


def missing_end_events(slices: Sequence[Frame], headers: Sequence[Header], name: str) -> list[Event]:
    """Files that are absent from an end leave no gap, but the numbers of the others can show it."""
    steps = _number_steps(slices)
    if steps is None or steps.min() > 1:
        return []
    first, last = sorted((slices[0].number or 0, slices[-1].number or 0))
    gap_mm = float(np.ptp(depths(slices))) / (last - first)
    stated = {header.stated_files for header in headers}
    # The stated count is that of the raw acquisition in derived images, and of one table position in some scanners.
    is_stated = len(stated) == 1 and all(header.is_original and header.frame_count == 1 for header in headers)
    before = first - 1 if first > 2 and first % 1000 > 1 else 0  # a scout often takes the number 1
    after = max(stated) - last if is_stated and max(stated) > last + 1 else 0
    if not 0 < (before + after) * gap_mm <= _LONGEST_MISSING_END_MM:
        return []
    message = (
        f"The Instance Numbers of {name} run from {first} to {last}{f' of {max(stated)}' if after else ''}, so about "
        f"{before + after} slices ({(before + after) * gap_mm:.0f} mm) seem to be missing from an end of the series, "
        "and were not searched. Copy the whole series again."
    )
    return [Event("missing_slices", message, "ok", {"slices": before + after})]


def spacing_events(slices: Sequence[Frame], header: Header, gap_mm: float, name: str) -> list[Event]:
    """Tags that repeat the spacing, and disagree with the ones that place the pixels."""
    events, frame = [], slices[0]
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
