"""Where the planes of a mask lie in its scan."""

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
    """For a mask with one plane for each slice of a DICOM series.

    Viewers show such a series as an even, upright stack, whatever its gaps and its tilt, and save masks that way.
    """
    places = scan.slice_places
    if places is None or mask.shape != (*scan.grid.shape[:2], len(places)):
        return None
    middle = (np.array(mask.shape[:2]) - 1) / 2
    ends = scan.grid.to_indices(mask.to_world(np.array([[*middle, 0], [*middle, len(places) - 1]])))
    to_scan = np.linalg.solve(scan.grid.affine, mask.affine)
    is_parallel = np.allclose(np.abs(to_scan[:3, :2]), np.eye(3)[:, :2], atol=2e-3)
    # A stack without its shear meets the series at one end only.
    if not is_parallel or np.abs(ends[:, None] - np.c_[[middle] * 2, places[[0, -1]]]).max(axis=2).min() > 0.1:
        return None
    signs = np.sign(to_scan.diagonal()[:3])
    if np.abs(ends[:, 2] - ends[:, 2].clip(0, places[-1])).max() > places[-1] / 2:  # it leads away from the series
        return None
    turn = np.diag([*signs, 1.0])
    turn[:3, 3] = (signs < 0) * (np.array(scan.grid.shape) - 1)
    in_order = places if signs[2] > 0 else (places[-1] - places)[::-1]
    return Slices.of_grid(scan.grid.affine @ turn, in_order, are_acquired=True)
