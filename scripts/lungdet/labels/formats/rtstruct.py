"""Labels from the contours of a DICOM RT structure set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import voxel_extent
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, box_around, cube, place_text
from lungdet.labels.contours import Contour, contour_regions
from lungdet.labels.formats.dicom_files import (
    REFERENCE_TAGS,
    frames_by_uid,
    image_of,
    items,
    name_in,
    reading,
    references,
)
from lungdet.labels.regions import Region, annotations_of, is_beside
from lungdet.labels.slices import ROUNDING_MM, Slices, opened, slices_through, slices_under
from lungdet.labels.structures import may_be_chosen
from lungdet.labels.words import reader_in
from lungdet.records import Event, Source
from lungdet.scans.acquisitions import normal
from lungdet.scans.dicom import Frame, read_header
from lungdet.scans.grid import Grid

WHAT = "an RT structure set"
_CLOSED, _POINT = "CLOSED_PLANAR", "POINT"
_CUTS: dict[str, Literal["inside", "overlap"]] = {_CLOSED: "inside", "CLOSEDPLANAR_XOR": "overlap"}

Typed = tuple[str, np.ndarray]  # a contour's geometric type, and its (N, 3) points


def open_rtstruct(path: Path, options: LabelOptions) -> list[Labels]:
    """Each point, and each connected part of what a structure's closed contours enclose, becomes one annotation."""
    with reading(path, WHAT, tags=REFERENCE_TAGS) as dataset:
        return [Labels(path, lambda source: _content(path, source, options), **references(dataset, path))]


def _content(path: Path, source: Source | None, options: LabelOptions) -> Content:
    scan = opened(source)
    frames = frames_by_uid(source) if source and scan else {}
    with reading(path, WHAT) as dataset:
        names = {int(r.ROINumber): name_in(r, "ROIName") or str(r.ROINumber) for r in dataset.StructureSetROISequence}
        drawn: dict[int, list[Typed]] = {}
        for structure in dataset.ROIContourSequence:
            contours = [_typed(one, frames) for one in items(structure, "ContourSequence") if not _is_empty(one)]
            drawn.setdefault(int(structure.ReferencedROINumber), []).extend(contours)
        if "RTROIObservationsSequence" not in dataset and names.keys() - drawn.keys():
            raise LungdetError(f"{path} is {WHAT} that is cut short. Copy it again.")
        elsewhere = _in_other_spaces(dataset, source)
        # A structure without contours is left out, so that choosing it does not make the scan healthy.
        structures = {number: (names[number], contours) for number, contours in drawn.items() if contours}

    @cache
    def shared_slices() -> Slices:
        """Organs are drawn on every slice, so all structures together show the spacing best."""
        return slices_through([points for own in drawn.values() for _, points in own if len(points) > 2])

    def regions_of(contours: list[Contour]) -> list[Region] | None:
        """None if they do not lie on parallel slices."""
        if not (outlines := [contour.points for contour in contours if len(contour.points) > 2]):
            return []
        if scan and _are_rounded_together(outlines, scan.grid):  # one slice's would seem a hole in the next one's
            contours = [contour._replace(cuts="never") for contour in contours]
        elif slices := slices_under(outlines, scan):
            return contour_regions(contours, slices, path)
        slices = next((one for one in (shared_slices(), slices_through(outlines)) if one.holds(outlines)), None)
        return contour_regions(contours, slices, path) if slices else None

    annotations = []
    for number, (name, contours) in structures.items():
        whole = box_around(np.vstack([points for _, points in contours]))
        like = Annotation(whole, names=(name,), reader=reader_in(name), layer=f"{path} {number}")
        if number in elsewhere:
            problem = f"{path}: {name!r} lies in another frame of reference than the scan. Export it on this scan."
            annotations.append(replace(like, problem=problem))
        elif may_be_chosen(name, options):
            annotations += _annotations(contours, like, regions_of, path)
        else:  # filling the contours of every organ would take seconds
            annotations.append(like)
    return Content(annotations, "structures", [(name,) for name, _ in structures.values()])


def _are_rounded_together(outlines: Sequence[np.ndarray], grid: Grid) -> bool:
    """Whether the heights are whole millimetres, which the scan's slices are too thin for and do not have."""
    if voxel_extent(grid.affine)[2] > 1.001 or any(np.any(points[:, 2] % 1) for points in outlines):
        return False
    numbers = grid.to_indices(np.array([points[0] for points in outlines]))[:, np.abs(grid.affine[2, :3]).argmax()]
    return bool(np.abs(numbers - numbers.round()).max() > 0.05)


def _in_other_spaces(dataset: Any, source: Source | None) -> set[int]:
    """The numbers of the structures that were drawn on a fused scan.

    Anonymisers often miss each structure's own UID. So it counts only if the file uses or lists the scan's beside it.
    """
    own = read_header(source.files[0]).space if source and source.files else ""
    spaces = {int(r.ROINumber): name_in(r, "ReferencedFrameOfReferenceUID") for r in dataset.StructureSetROISequence}
    listed = {name_in(one, "FrameOfReferenceUID") for one in items(dataset, "ReferencedFrameOfReferenceSequence")}
    others = {number: space for number, space in spaces.items() if own and space not in ("", own)}
    return {number for number, space in others.items() if own in spaces.values() or {own, space} <= listed}


def _annotations(
    contours: Sequence[Typed], like: Annotation, regions_of: Callable[[list[Contour]], list[Region] | None], path: Path
) -> list[Annotation]:
    """Those of one structure."""
    closed = [Contour(points, _CUTS[kind]) for kind, points in contours if kind in _CUTS]
    if (regions := regions_of(closed)) is None:
        problem = f"{path}: the contours of {like.names[0]!r} do not lie on parallel slices. Export it as a mask."
        return [replace(like, problem=problem)]
    points = [point for kind, own in contours if kind == _POINT for point in own]
    if not any(region.volume_mm3 for region in regions):  # too small to enclose anything, but it marks a place
        regions, points = [], points + [contour.points.mean(axis=0) for contour in closed]
    annotations = annotations_of(regions, like, path)

    boxes = np.reshape([region.box for region in regions if region.volume_mm3], (-1, 6))
    for kind, line in contours:
        if kind in (*_CUTS, _POINT):
            continue
        has = f"{path}: {like.names[0]!r} has an open contour ({kind}) at {place_text(box_around(line))}"
        if not is_beside(box_around(line), boxes):
            return [replace(like, problem=f"{has}, which encloses nothing. Close it or delete it.")]
        warning = Event("open_contour", f"{has}. It encloses nothing, so only the closed ones there count.")
        annotations[0] = replace(annotations[0], warning=warning)
    apart = [point for point in points if not is_beside(cube(point, 0), boxes)]
    return annotations + [replace(like, box=cube(point), measured=False, layer="") for point in apart]


def _is_empty(contour: Any) -> bool:
    return not int(contour.get("NumberOfContourPoints") or 0) and not getattr(
        contour.get_item("ContourData"), "value", 0
    )


def _typed(contour: Any, frames: Mapping[tuple[str, int], Frame]) -> Typed:
    stored = contour.get_item("ContourData").value  # pydicom takes seconds to convert the outline of a body
    points = np.array(stored.strip(b"\0 ").split(b"\\") if isinstance(stored, bytes) else stored, np.float64)
    if not np.isfinite(points).all() or len(points) < 3 * int(contour.get("NumberOfContourPoints") or 1):
        raise ValueError("a contour is incomplete")
    points = points.reshape(-1, 3)
    for uid, index in map(image_of, items(contour, "ContourImageSequence")[:1] if frames else ()):
        if frame := frames.get((uid, index or 0)):  # on thin slices, a rounded height alone could mean the next one
            offsets = (points - frame.position) @ normal(frame)
            if np.abs(offsets).max() <= ROUNDING_MM:
                points = points - np.outer(offsets, normal(frame))
    kind = name_in(contour, "ContourGeometricType").upper() or (_POINT if len(points) == 1 else _CLOSED)
    ends_at_start = len(points) > 3 and np.allclose(points[0], points[-1], rtol=0, atol=0.01)
    return _CLOSED if kind == "OPEN_PLANAR" and ends_at_start else kind, points
