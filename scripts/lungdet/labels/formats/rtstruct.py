"""Labels from the contours of a DICOM RT structure set."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, cube
from lungdet.labels.contours import slicing, stacks
from lungdet.labels.formats.dicom_files import items, reading, references
from lungdet.labels.outlines import from_contours
from lungdet.labels.words import reader_in

WHAT = "an RT structure set"


def open_rtstruct(path: Path, options: LabelOptions) -> list[Labels]:
    """Each point, and each stack of contours that overlap, becomes one annotation."""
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
        normal, step = slicing([points for contours in drawn.values() for points in contours if len(points) > 2])
        annotations = []
        for number, contours in drawn.items():
            own: dict[str, Any] = {"names": (names[number],), "reader": reader_in(names[number])}
            annotations += [Annotation(cube(points[0]), False, **own) for points in contours if len(points) == 1]
            lines = [points for points in contours if len(points) > 1]
            for group, box in stacks(lines, normal, step):
                stack = [lines[index] for index in group]
                own_step = slicing(stack)[1] if len(stack) > 2 else step  # they may be on every second slice
                draw = partial(from_contours, stack, normal, own_step)
                annotations.append(Annotation(box, layer=f"{path} {number}", draw=draw, **own))
    # A structure without contours is left out of the names, so that choosing it does not make the scan healthy.
    return Content(annotations, "structures", [(names[number],) for number, contours in drawn.items() if contours])


def _points(contour: Any) -> np.ndarray:
    stored = contour.get_item("ContourData").value  # pydicom takes seconds to convert the outline of a body
    points = np.array(stored.strip(b"\0 ").split(b"\\") if isinstance(stored, bytes) else stored, np.float64)
    if not np.isfinite(points).all() or len(points) < 3 * int(contour.get("NumberOfContourPoints") or 1):
        raise ValueError("a contour is incomplete")
    return points.reshape(-1, 3)
