"""Checks that labels fit their scans and classes, and that no patient is on both sides. Nothing here reads a file."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import from_corners, grid_corners
from lungdet.labels.common import MOST_ANNOTATIONS, Annotation, Unlabelled, from_ras, from_voxels, listed, problem
from lungdet.labels.consensus import merge
from lungdet.records import Case, Event, Scan, Source
from lungdet.scans.grid import Grid

SIZE_MM = (0.1, 250.0)  # of a box's sides
MISFITS = ("box_outside", "box_without_size")
EMPTY_BELOW_HU = -800  # even ground glass has a voxel denser than this


def box_problems(case: Case, shape: Sequence[int], affine: np.ndarray) -> list[Event]:
    """An event for each box that lies outside the scan or has no size, and one for a scan without known labels.

    Excluded findings are not checked: outside the scan they do no harm.
    """
    if isinstance(case, Unlabelled):
        return [case.problem]
    grid, boxes = Grid(tuple(shape), affine), case.nodules.boxes
    sized, inside = have_size(boxes), _inside(boxes, grid)
    if (sized & inside).all():
        return []
    readings = {
        '"coordinates": "ras"': from_ras(boxes),
        '"coordinates": "voxel"': from_voxels(boxes, grid),
        '"box_format": "corners"': from_corners(boxes),
        '"coordinates": "voxel", "box_format": "corners"': from_voxels(from_corners(boxes), grid),
    }
    fits_as = [name for name, other in readings.items() if (have_size(other) & _inside(other, grid)).all()]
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

    rows = [row for row in np.flatnonzero(have_size(boxes) & _inside(boxes, grid)).tolist() if is_empty(boxes[row])]
    fits_as = []
    if rows and not any(map(is_empty, from_ras(boxes[rows]))):
        fits_as = ['"coordinates": "ras"']
    what = f"holds only air. {_remedy(fits_as)}"
    return [problem("box_in_air", case.source, f"{_name(boxes, r)} {what}", box=r + 1, fits_as=fits_as) for r in rows]


def coinciding_box_problems(case: Case) -> list[Event]:
    """A warning if boxes that a data list gives seem to be one nodule. Those from label files are merged instead."""
    boxes = [Annotation(box, label=label) for box, label in zip(case.nodules.boxes, case.nodules.labels, strict=True)]
    if len(boxes) > MOST_ANNOTATIONS or not (count := merge([boxes]).merged):
        return []
    message = f"{count} of its boxes coincide with another, and each counts as a nodule. Give one box for each nodule."
    return [problem("boxes_coincide", case.source, message, "ok")]


def class_problems(cases: Sequence[Case], classes: Sequence[str] | None) -> list[Event]:
    """A warning for classes without a box, and one for labels without a class."""
    used = {label for case in cases for label in case.nodules.labels.tolist()}
    events = []
    if cases and (empty := [name for number, name in enumerate(classes or ()) if number not in used]):
        message = (
            f"The class(es) {listed(empty)} have no box, so they cannot be learned or scored. Mask values count the "
            "classes from 1, and a label column from 0; markups and segments are matched by name."
        )
        events.append(Event("empty_class", message, details={"classes": empty}))
    if unnamed := sorted(label for label in used if label >= len(classes or ["nodule"])):
        message = (
            f"The label(s) {listed([*map(str, unnamed)])} have no class. Name every class, from 0, with --classes a,b, "
            "or choose the labels that are nodules with --structures."
        )
        events.append(Event("unknown_class", message, details={"labels": unnamed}))
    return events


def overlap_problems(training: Sequence[Case], validation: Sequence[Case]) -> list[Event]:
    """A warning for each validation scan whose patient is trained on."""
    trained = {key: case.source.scan_id for case in reversed(training) for key in _keys(case.source)}
    events = []
    for source in (case.source for case in validation):
        if other := next((trained[key] for key in _keys(source) if key in trained), None):
            message = (
                f"this validation scan's patient is in training too ({other}), which makes every score too high. "
                "Keep each patient on one side."
            )
            events.append(problem("patient_overlap", source, message, "ok", training_scan_id=other))
    return events


def require_labels_fit(cases_with_boxes: int, misfits: Sequence[Event]) -> None:
    """Raise where the events of `box_problems` and `empty_box_problems` are more than a few single mistakes."""
    require_right_convention(cases_with_boxes, misfits)
    scans = {event.details["scan_id"] for event in misfits if event.kind in MISFITS}
    if len(scans) > cases_with_boxes / 2:
        raise _misfit_error(len(scans), cases_with_boxes, [])


def require_right_convention(cases_with_boxes: int, misfits: Sequence[Event]) -> None:
    """Raise if another convention cures the misfits. Under a wrong one, most boxes still fall inside their scans."""
    outside = {e.details["scan_id"]: e.details["fits_as"] for e in misfits if e.kind in MISFITS}
    in_air = {e.details["scan_id"]: e.details["fits_as"] for e in misfits if e.kind == "box_in_air"}
    # A mirrored box often lands on tissue by chance, so boxes in air are evidence only in several scans.
    for cures, least in ((outside, 1), (in_air, max(2, cases_with_boxes / 10))):
        votes = Counter(name for names in cures.values() for name in names)
        # A few true mistakes must not hide a cure for all the rest.
        enough = max(least, min(len(cures), max(3, 0.75 * len(cures))))
        if agreed := [name for name, count in votes.items() if count >= enough]:
            raise _misfit_error(len(cures), cases_with_boxes, agreed)


def _misfit_error(count: int, cases_with_boxes: int, fits_as: Sequence[str]) -> LungdetError:
    return LungdetError(
        f"The labels do not fit the scans: {count} of {cases_with_boxes} scans with boxes have one that is outside, "
        f"in air or without size. {_remedy(fits_as)} `lungdet check` lists them all and draws them."
    )


def _keys(source: Source) -> list[str]:
    return [source.scan_id, *sorted(source.identities)]


def have_size(boxes: np.ndarray) -> np.ndarray:
    """(N,) bool: whether all sides of each box are within `SIZE_MM`."""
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
    remedy = "declare it in the data list"
    if flags := [name for name in ("ras", "voxel") if f'"coordinates": "{name}"' in fits_as]:
        remedy = f"give --coordinates {flags[0]} or {remedy}"
    fit = " or as ".join(readings)
    return f"The boxes would fit if read as {fit}. If that is their convention, {remedy}; if not, correct them."
