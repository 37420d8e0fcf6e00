"""Whether labels fit their scans, and a split its purpose. Nothing here reads a file."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import from_corners, grid_corners
from lungdet.labels.common import Unlabelled, from_ras, from_voxels, problem
from lungdet.records import Case, Event, Scan
from lungdet.scans.grid import Grid

SIZE_MM = (0.1, 250.0)  # of a box's sides
EMPTY_BELOW_HU = -800  # even ground glass has a voxel denser than this


def box_problems(case: Case, shape: Sequence[int], affine: np.ndarray) -> list[Event]:
    """An event for each box that lies outside the scan or has no size, and one for a scan without known labels.

    Excluded findings are not checked: outside the scan they do no harm.
    """
    if isinstance(case, Unlabelled):
        return [case.problem]
    grid, boxes = Grid(tuple(shape), affine), case.nodules.boxes
    sized, inside = _sized(boxes), _inside(boxes, grid)
    if (sized & inside).all():
        return []
    readings = {
        '"coordinates": "ras"': from_ras(boxes),
        '"coordinates": "voxel"': from_voxels(boxes, grid),
        '"box_format": "corners"': from_corners(boxes),
        '"coordinates": "voxel", "box_format": "corners"': from_voxels(from_corners(boxes), grid),
    }
    fits_as = [name for name, other in readings.items() if (_sized(other) & _inside(other, grid)).all()]
    events = []
    for row in np.flatnonzero(~(sized & inside)).tolist():
        if sized[row]:
            kind, what = "box_outside", f"lies outside the scan, which spans {_span(grid)}"
        else:
            sides = " x ".join(f"{side:.4g}" for side in boxes[row, 3:])
            kind, what = "box_without_size", f"has no size that a nodule could have ({sides} mm)"
        message = f"{_name(boxes, row)} {what}. {_remedy(fits_as)}"
        events.append(problem(kind, case.source, message, box=row + 1, fits_as=fits_as))
    return events


def empty_box_problems(case: Case, scan: Scan) -> list[Event]:
    """An event for each box that holds only air. Mirrored boxes mostly stay inside a scan, but often land there."""
    grid, boxes = Grid(scan.hu.shape, scan.affine), case.nodules.boxes

    def is_empty(box: np.ndarray) -> bool:
        centre, reach = grid.to_indices(box[:3]), np.abs(np.linalg.inv(scan.affine[:3, :3])) @ box[3:] / 2
        low, high = np.clip([np.floor(centre - reach), np.ceil(centre + reach) + 1], 0, grid.shape).astype(int)
        return bool(scan.hu[tuple(map(slice, low, high))].max(initial=-1024) < EMPTY_BELOW_HU)

    rows = [row for row in np.flatnonzero(_sized(boxes) & _inside(boxes, grid)).tolist() if is_empty(boxes[row])]
    fits_as = [] if not rows or any(map(is_empty, from_ras(boxes[rows]))) else ['"coordinates": "ras"']
    return [
        problem("box_in_air", case.source, f"{_name(boxes, row)} holds only air. {_remedy(fits_as)}", box=row + 1)
        for row in rows
    ]


def overlap_problems(training: Sequence[Case], validation: Sequence[Case]) -> list[Event]:
    """A warning for each validation scan whose patient is trained on."""
    trained = defaultdict(list)
    for case in training:
        for key in (case.source.group, case.source.scan_id):
            trained[key].append(case.source.scan_id)
    events = []
    for source in (case.source for case in validation):
        if others := trained.get(source.scan_id) or trained.get(source.group):
            message = (
                f"this validation scan's patient is in training too ({others[0]}), which flatters every score. "
                "Keep each patient on one side."
            )
            events.append(problem("patient_overlap", source, message, "ok", training_scan_id=others[0]))
    return events


def require_labels_fit(cases_with_boxes: int, misfits: Sequence[Event]) -> None:
    """Raise where the events of `box_problems` point to a wrong convention rather than to a few slips."""
    by_scan = {event.details["scan_id"]: event for event in misfits if "fits_as" in event.details}
    votes = Counter(name for event in by_scan.values() for name in event.details["fits_as"])
    agreed = [name for name, count in votes.items() if count == len(by_scan)]
    # Under a wrong convention many boxes still fall inside their scans, so a shared cure counts for more.
    if len(by_scan) > cases_with_boxes / 2 or (agreed and len(by_scan) > max(2, cases_with_boxes / 10)):
        raise LungdetError(
            f"The labels do not fit the scans: {len(by_scan)} of {cases_with_boxes} scans with boxes have one that "
            f"is outside or without size. {_remedy(agreed)} `lungdet check` lists them all and draws them."
        )


def _sized(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 3:].min(axis=1) >= SIZE_MM[0]) & (boxes[:, 3:].max(axis=1) <= SIZE_MM[1])


def _inside(boxes: np.ndarray, grid: Grid) -> np.ndarray:
    centres = grid.to_indices(boxes[:, :3])
    return ((centres >= -0.5) & (centres <= np.array(grid.shape) - 0.5)).all(axis=1)


def _name(boxes: np.ndarray, row: int) -> str:
    return f"box {row + 1}, at ({', '.join(f'{value:.1f}' for value in boxes[row, :3])}) mm,"


def _span(grid: Grid) -> str:
    corners = grid_corners(grid.shape, grid.affine, 0.5)
    return ", ".join(f"{axis} {c.min():.0f} to {c.max():.0f}" for axis, c in zip("xyz", corners.T, strict=True))


def _remedy(fits_as: Sequence[str]) -> str:
    if not fits_as:
        return "A box is its centre and size in LPS millimetres: correct it, or remove it."
    words = {'"ras"': "RAS", '"voxel"': "voxels", '"corners"': "corners"}
    readings = (f"{' and '.join(word for key, word in words.items() if key in name)} ({name})" for name in fits_as)
    return f"The boxes would fit if read as {' or as '.join(readings)}: declare that in the data list, or convert them."
