"""Labels from a DICOM segmentation (SEG): binary, fractional or a label map."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import to_indices, transform_points
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, require_complete, require_scan
from lungdet.labels.formats.dicom_files import (
    find_frame,
    frames_by_uid,
    image_of,
    items,
    name_in,
    plane_affine,
    reading,
    references,
)
from lungdet.labels.formats.lidc import READERS, as_ball
from lungdet.labels.regions import annotations_of, connected_regions, with_skipped_slices
from lungdet.labels.slices import Slices, opened, slices_through, slices_under
from lungdet.labels.words import meaning, reader_in, with_coded_type
from lungdet.records import Event, Source
from lungdet.scans.dicom import Frame
from lungdet.scans.grid import require_size

WHAT = "a DICOM segmentation"
# TCIA made one SEG of each outline in LIDC-IDRI's XML, and gave them all the same creator.
LIDC_LABEL = re.compile(r"(Nodule \d+) - Annotation .+")

Patch = tuple[np.ndarray, np.ndarray]  # values within their bounding box, and the first one's column, row and slice


def open_seg(path: Path, options: LabelOptions) -> list[Labels]:
    """Only the header is read now. Each connected region of a segment becomes one annotation."""
    with reading(path, WHAT) as dataset:
        is_lidc = any(LIDC_LABEL.fullmatch(name_in(one, "SegmentLabel")) for one in items(dataset, "SegmentSequence"))
        fields = references(dataset, path) | {"is_export": dataset.get("Manufacturer") == "lungdet"}
        return [Labels(path, lambda source: _content(path, source), rank="copy" if is_lidc else "ordinary", **fields)]


def _content(path: Path, source: Source | None) -> Content:
    annotations, readers = [], 0
    with reading(path, WHAT, pixels=True) as dataset:
        if is_export := dataset.get("Manufacturer") == "lungdet":
            require_complete(name_in(dataset, "SeriesDescription"), path)
        frames = items(dataset, "PerFrameFunctionalGroupsSequence") or [{}]
        slices, starts = _geometry(dataset, frames, path, source)
        segments = {int(item.SegmentNumber): _names(item) for item in dataset.SegmentSequence}
        for number, patches in sorted(_patches(dataset, frames, starts, path).items()):
            names = segments[number]
            values, start = _assemble(patches, path)
            inside = values >= _least_inside(dataset, values)
            reader = reader_in(names[0]) or name_in(dataset, "ContentCreatorName")
            like = Annotation(np.zeros(6), names=names, value=number, reader=reader, layer=f"{path} {number}")
            if not inside.any():
                problem = (
                    f"{path} is fractional, and no voxel of {names[0]!r} reaches half of its MaximumFractionalValue. "
                    "Save it as a binary segmentation."
                )
                annotations.append(replace(like, problem=problem))
            elif lidc := LIDC_LABEL.fullmatch(names[0]):
                readers = READERS
                annotations.append(
                    replace(as_ball(inside, start, slices), names=names, reader=names[0], nodule=lidc[1])
                )
            else:
                if not slices.are_acquired:
                    inside = with_skipped_slices(inside, start, slices, path)
                annotations += annotations_of(connected_regions(inside, start, slices, path), like, path)
    listed, warning = [names for number, names in segments.items() if number], None
    if not annotations and not is_export and any(meaning(*names) == "nodule" for names in listed):
        warning = Event("empty_segment", f"{path} has a segment for nodules, but is empty. Its scan counts as healthy.")
    return Content(annotations, "segments", listed, readers, warning=warning)


def _names(segment: Any) -> tuple[str, ...]:
    types = [name_in(code, "CodeMeaning") for code in items(segment, "SegmentedPropertyTypeCodeSequence")]
    own = [name_in(segment, "SegmentLabel"), name_in(segment, "SegmentDescription")]
    return (*with_coded_type([*filter(None, own)], types), str(segment.SegmentNumber))


def _group(dataset: Any, frame: Any, *sequences: str) -> Any:
    """A frame's own functional group, or else the shared one. None if it has neither."""
    return next(iter(items(frame, *sequences) + items(dataset, "SharedFunctionalGroupsSequence", *sequences)), None)


def _geometry(dataset: Any, frames: list[Any], path: Path, source: Source | None) -> tuple[Slices, np.ndarray]:
    """The slices that the frames lie on, and the column, row and slice of each frame's first pixel."""
    images = cache(lambda: frames_by_uid(require_scan(source, path)))
    planes = np.array([_plane(dataset, frame, path, images) for frame in frames])
    if not np.allclose(planes[:, :3, :2], planes[0, :3, :2], atol=2e-3):
        raise LungdetError(f"{path} is {WHAT} whose frames differ in orientation or pixel size. Export it as a mask.")
    # A patch of each frame shows its plane. Over a whole frame, rounded cosines would add up to a tilt.
    corners = np.array([[0, 0, 0], [64, 0, 0], [0, 64, 0]])
    outlines = [transform_points(corners, plane) for plane in planes]
    measures = _group(dataset, frames[0], "PixelMeasuresSequence") or {}
    stated_mm = abs(float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0))
    slices, positions = slices_under(outlines, opened(source)), planes[:, :3, 3]
    if slices is None or _is_coarser(positions, stated_mm, slices):
        slices = _following_tilt(slices_through(outlines, stated_mm), positions)
    slices = slices.with_pixels(positions[0], planes[0, :3, :2])
    pixels = np.rint(to_indices(positions, slices.affine)[:, :2]).astype(int)
    return slices, np.c_[pixels, slices.number_at(slices.depth_of(positions))]


def _plane(dataset: Any, frame: Any, path: Path, images: Callable[[], dict[tuple[str, int], Frame]]) -> np.ndarray:
    """From a frame's column and row to LPS mm. One without a position lies on the image that it was derived from."""
    if position := _group(dataset, frame, "PlanePositionSequence"):
        orientation = _group(dataset, frame, "PlaneOrientationSequence").ImageOrientationPatient
        spacing = _group(dataset, frame, "PixelMeasuresSequence").PixelSpacing[::-1]
        return plane_affine(position.ImagePositionPatient, orientation, (*map(float, spacing), 1))
    if reference := _group(dataset, frame, "DerivationImageSequence", "SourceImageSequence"):
        image = find_frame(images(), path, *image_of(reference))
        if image.shape == (dataset.Columns, dataset.Rows):
            return plane_affine(image.position, image.orientation, (*image.spacing, 1))
    raise LungdetError(f"{path} is {WHAT} whose frames have no position in the patient. Give that of a CT.")


def _is_coarser(positions: np.ndarray, stated_mm: float, slices: Slices) -> bool:
    """Whether it was resampled to thicker slices than the scan's, and so lies on every second or third of them."""
    gaps = np.diff(np.unique(slices.number_at(slices.depth_of(positions))))
    return bool(stated_mm > 1.5 * np.median(np.diff(slices.depths)) and len(gaps) and gaps.min() > 1)


def _following_tilt(slices: Slices, positions: np.ndarray) -> Slices:
    depths, affine = slices.depth_of(positions), slices.affine.copy()
    if np.ptp(depths) > 0.1:
        affine[:3, 2] = (positions[depths.argmax()] - positions[depths.argmin()]) / np.ptp(depths)
    return replace(slices, affine=affine)


def _pixels(dataset: Any, path: Path) -> Iterator[np.ndarray]:
    from pydicom.pixels import get_decoder, iter_pixels

    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        supported = get_decoder(syntax).is_available
    except NotImplementedError:
        supported = False
    if not supported:
        raise LungdetError(f"{path} is {WHAT} in the unsupported transfer syntax {syntax.name}. Save it uncompressed.")
    require_size((dataset.Columns, dataset.Rows, 64), str(path))
    if dataset.BitsAllocated == 1 and dataset.Rows * dataset.Columns % 8:  # such frames begin within a byte
        return iter(dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns))
    return iter_pixels(dataset, raw=True)


def _patches(dataset: Any, frames: list[Any], starts: np.ndarray, path: Path) -> dict[int, list[Patch]]:
    """Each segment's part of each frame."""
    patches = defaultdict(list)
    for frame, start, pixels in zip(frames, starts, _pixels(dataset, path), strict=True):
        if dataset.SegmentationType == "LABELMAP":
            parts = {int(number): pixels == number for number in np.unique(pixels) if number}
        else:
            parts = {int(_group(dataset, frame, "SegmentIdentificationSequence").ReferencedSegmentNumber): pixels}
        for number, values in parts.items():
            rows, columns = np.flatnonzero(values.any(axis=1)), np.flatnonzero(values.any(axis=0))
            if len(rows):
                patch = values[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].T[..., None].copy()
                patches[number].append((patch, np.add(start, (columns[0], rows[0], 0))))
    return patches


def _least_inside(dataset: Any, values: np.ndarray) -> float:
    """Half of a fractional segment's maximum. Some programs call a segment of only 0 and 1 fractional too."""
    if dataset.SegmentationType != "FRACTIONAL" or values.max() == 1:
        return 1
    return float(dataset.MaximumFractionalValue) / 2


def _assemble(patches: list[Patch], path: Path) -> Patch:
    low = np.min([start for _, start in patches], axis=0)
    shape = np.max([start + patch.shape for patch, start in patches], axis=0) - low
    require_size(shape, str(path))
    values = np.zeros(shape, patches[0][0].dtype)
    for patch, start in patches:
        part = values[tuple(map(slice, start - low, start - low + patch.shape))]
        np.maximum(part, patch, out=part)
    return values, low
