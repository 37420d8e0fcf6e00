"""Labels from the contours of a DICOM RT structure set."""

from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, box_around, cube
from lungdet.labels.dicom_files import items, reading, references
from lungdet.labels.words import reader_in

WHAT = "an RT structure set"
THICKEST_SLICE_MM = 10.0  # contours further apart than this are not on neighbouring slices
LONE_SLICE_MM = 3.0  # the depth of a contour where no two show the slice spacing


def open_rtstruct(path: Path, options: LabelOptions) -> list[Labels]:
    with reading(path, WHAT, tags=["PatientID", "ReferencedFrameOfReferenceSequence"]) as dataset:
        return [Labels(path, lambda _: _content(path), **references(dataset))]


def _content(path: Path) -> Content:
    with reading(path, WHAT) as dataset:
        names = {int(r.ROINumber): str(r.get("ROIName") or r.ROINumber) for r in dataset.StructureSetROISequence}
        drawn = {
            int(structure.ReferencedROINumber): [_points(contour) for contour in items(structure, "ContourSequence")]
            for structure in dataset.ROIContourSequence
        }
        if "RTROIObservationsSequence" not in dataset and names.keys() - drawn.keys():
            raise LungdetError(f"{path} is {WHAT} that is cut short. Copy it again.")
        normal, step = _slices([points for contours in drawn.values() for points in contours if len(points) > 2])
        annotations = []
        for number, contours in drawn.items():
            own: dict[str, Any] = {"names": (names[number],), "reader": reader_in(names[number])}
            annotations += [Annotation(cube(points[0]), False, **own) for points in contours if len(points) == 1]
            for box in _stacks([points for points in contours if len(points) > 1], normal, step):
                annotations.append(Annotation(box, layer=f"{path} {number}", **own))
    # A structure without contours is left out of the names, so that choosing it does not make the scan healthy.
    return Content(annotations, "structures", [(names[number],) for number, contours in drawn.items() if contours])


def _points(contour: Any) -> np.ndarray:
    stored = contour.get_item("ContourData").value  # pydicom takes seconds to convert the outline of a body
    points = np.array(stored.strip(b"\0 ").split(b"\\") if isinstance(stored, bytes) else stored, np.float64)
    if not np.isfinite(points).all() or len(points) < 3 * int(contour.get("NumberOfContourPoints") or 1):
        raise ValueError("a contour is incomplete")
    return points.reshape(-1, 3)


def _slices(contours: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """The direction across the slices on which the contours were drawn, and their usual distance."""
    if not contours:
        return np.array([0.0, 0.0, 1.0]), LONE_SLICE_MM
    longest = max(contours, key=len)
    normal = np.linalg.svd(longest - longest.mean(axis=0), full_matrices=False)[2][-1]
    steps = np.diff(np.sort([points.mean(axis=0) @ normal for points in contours]))
    steps = steps[(steps > 0.1) & (steps <= THICKEST_SLICE_MM + 0.1)]
    return normal, float(np.quantile(steps, 0.5, method="lower")) if len(steps) else LONE_SLICE_MM


def _stacks(contours: list[np.ndarray], normal: np.ndarray, step: float) -> list[np.ndarray]:
    """One box for each stack of contours that overlap from slice to slice: a structure may have several parts."""
    from scipy.sparse.csgraph import connected_components

    if not contours:
        return []
    own_step = max(step, _slices(contours)[1]) if len(contours) > 2 else step  # it may be drawn on every second slice
    reach = np.array([box_around(points, 1.5 * own_step * np.abs(normal)) for points in contours])
    touching = [(np.abs(reach[:, :3] - box[:3]) <= (reach[:, 3:] + box[3:]) / 2).all(axis=1) for box in reach]
    count, stack_of = connected_components(np.array(touching), directed=False)
    stacks = (np.vstack([contours[index] for index in np.flatnonzero(stack_of == stack)]) for stack in range(count))
    return [box_around(points, step * np.abs(normal)) for points in stacks]
