"""Where the planes of a mask lie in its scan."""

from itertools import product
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import grid_corners
from lungdet.labels.slices import Slices, scan_slices
from lungdet.records import Event
from lungdet.scans.grid import Grid, format_sizes
from lungdet.scans.image import Image

_NO_GEOMETRY = ("no_spacing", "no_orientation")


def mask_slices(path: Path, mask: Image, scan: Image | None, *, is_export: bool) -> tuple[Slices, Event | None]:
    """Where the mask's planes lie, and a warning if its header does not say."""
    broken = [event.message for event in mask.events if event.is_error]
    own = Slices.of_grid(mask.grid.affine)
    if scan and not is_export and (real := _on_real_slices(mask.grid, scan)):
        return real, None
    if not broken and scan and _fills_same_space(mask.grid, scan.grid):
        return own, None
    is_bare = any(event.kind in _NO_GEOMETRY for event in mask.events) or _is_identity(mask.grid)
    same_shape = scan is not None and mask.grid.shape == scan.grid.shape
    if not is_bare and not (same_shape and not mask.grid.affine[:3, 3].any()):
        return own, None
    lacks = f"{path} lacks its scan's geometry (spacing, origin and direction)"
    if scan and same_shape and scan.slice_places is None:
        message = f"{lacks}, but has its shape. It was laid on it voxel for voxel: look at the result."
        return scan_slices(scan), Event("mask_without_geometry", message)
    if not broken and scan is None:
        return own, Event("mask_without_geometry", f"{lacks}, unless that has 1 mm voxels and starts at the origin.")
    if not broken and scan and np.allclose(mask.grid.affine, scan.grid.affine, atol=1e-3):
        return own, None
    if scan and not same_shape:
        lacks += f" and its shape ({format_sizes(mask.grid.shape)} against {format_sizes(scan.grid.shape)})"
    raise LungdetError(
        f"{lacks}, so its voxels could be in any order. Save it with the scan's header, as "
        "with SimpleITK's CopyInformation."
    )


def _is_identity(grid: Grid) -> bool:
    return bool(np.allclose(np.abs(grid.affine), np.eye(4)))


def _fills_same_space(mask: Grid, scan: Grid) -> bool:
    ends = [np.quantile(grid_corners(grid.shape, grid.affine), [0, 1], axis=0) for grid in (mask, scan)]
    return bool(np.abs(ends[0] - ends[1]).max() <= max(mask.spacing.max(), scan.spacing.max()))


def _on_real_slices(mask: Grid, scan: Image) -> Slices | None:
    """For a mask whose planes stand for the slices of a DICOM series, one for one. It may be cropped.

    Viewers show a series as an even, upright stack from one of its ends, whatever its gaps and its tilt.
    """
    if (places := scan.slice_places) is None:
        return None
    affine, last = scan.grid.affine, len(places) - 1
    span, normal = places[-1] * affine[:3, 2], scan_slices(scan).normal
    steps_mm = [np.linalg.norm(span) / last, span @ normal / last]
    if mask.shape[2] == len(places):  # some take the step from the first two slices
        steps_mm.append(mask.spacing[2])
    for step_mm, start in product(steps_mm, (0, last)):
        stack = affine.copy()
        stack[:3, 2] = normal * step_mm
        stack[:3, 3] += span * start / last - stack[:3, 2] * start
        to_stack = np.linalg.solve(stack, mask.affine)
        signs, offsets = np.sign(to_stack.diagonal()[:3]), to_stack[:3, 3].round()
        numbers = (offsets[2] + signs[2] * np.arange(mask.shape[2])).astype(int)
        is_part = (
            np.allclose(to_stack[:3, :3], np.diag(signs), atol=2e-3) and np.abs(to_stack[:3, 3] - offsets).max() < 0.05
        )
        if is_part and len(numbers) > 1 and 0 <= numbers.min() <= numbers.max() <= last:
            to_scan = np.diag([*signs, 1.0])
            to_scan[:2, 3] = offsets[:2]
            return Slices.of_grid(affine @ to_scan, signs[2] * places[numbers], are_acquired=True)
    return None
