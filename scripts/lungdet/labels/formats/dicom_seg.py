"""Labels from a DICOM segmentation (SEG): binary, fractional or a label map."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import ball_diameter
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, cube, require_complete
from lungdet.labels.contours import THICKEST_SLICE_MM
from lungdet.labels.formats.dicom_files import items, plane_affine, reading, references
from lungdet.labels.formats.lidc import READERS
from lungdet.labels.formats.masks import connected_regions
from lungdet.labels.outlines import from_mask
from lungdet.labels.words import reader_in
from lungdet.scans.grid import Grid, require_size

WHAT = "a DICOM segmentation"
# TCIA made one SEG of each outline in LIDC-IDRI's XML, and gave them all the same creator.
LIDC_LABEL = re.compile(r"(Nodule \d+) - Annotation .+")

Patch = tuple[np.ndarray, np.ndarray]  # a frame's pixels within their bounding box, and the first one's index


def open_seg(path: Path, options: LabelOptions) -> list[Labels]:
    """Only the header is read now. Each connected region of a segment becomes one annotation."""
    with reading(path, WHAT) as dataset:
        is_lidc = any(LIDC_LABEL.fullmatch(str(item.get("SegmentLabel"))) for item in items(dataset, "SegmentSequence"))
        fields = references(dataset) | {"is_export": dataset.get("Manufacturer") == "lungdet"}
        return [Labels(path, lambda _: _content(path), rank="copy" if is_lidc else "ordinary", **fields)]


def _content(path: Path) -> Content:
    annotations, readers = [], 0
    with reading(path, WHAT, pixels=True) as dataset:
        if dataset.get("Manufacturer") == "lungdet":
            require_complete(str(dataset.get("SeriesDescription") or ""), path)
        grid, starts = _geometry(dataset, path)
        segments = {int(item.SegmentNumber): _names(item) for item in dataset.SegmentSequence}
        for number, patches in sorted(_patches(dataset, starts, path).items()):
            names = segments[number]
            inside, start = _assemble(patches, path)
            if lidc := LIDC_LABEL.fullmatch(names[0]):
                centre = grid.to_world(np.argwhere(inside).mean(axis=0) + start)
                box = cube(centre, ball_diameter(inside.sum() * grid.spacing.prod()))
                readers = READERS
                whole = partial(from_mask, inside, grid.affine, start)
                annotations.append(Annotation(box, names=names, reader=names[0], nodule=lidc[1], draw=whole))
                continue
            reader = reader_in(names[0]) or str(dataset.get("ContentCreatorName") or "")
            layer = f"{path} {number}"
            for box, draw in connected_regions(inside, grid, start, path):
                annotations.append(Annotation(box, names=names, value=number, reader=reader, layer=layer, draw=draw))
    return Content(annotations, "segments", [names for number, names in segments.items() if number], readers)


def _names(segment: Any) -> tuple[str, ...]:
    types = [code.get("CodeMeaning") for code in items(segment, "SegmentedPropertyTypeCodeSequence")]
    texts = (segment.get("SegmentLabel"), segment.get("SegmentDescription"), *types, segment.SegmentNumber)
    return tuple(dict.fromkeys(str(text) for text in texts if text is not None and text != ""))


def _group(dataset: Any, frame: Any, sequence: str) -> Any:
    """A frame's own functional group, or else the shared one."""
    return [*items(frame, sequence), *items(dataset, "SharedFunctionalGroupsSequence", sequence)][0]


def _geometry(dataset: Any, path: Path) -> tuple[Grid, np.ndarray]:
    """A grid that holds all frames, and the index in it of each frame's first pixel. Empty frames may be left out."""
    frames = dataset.PerFrameFunctionalGroupsSequence
    shared = items(dataset, "SharedFunctionalGroupsSequence")
    if not any(items(group, "PlanePositionSequence") for group in (frames[0], *shared)):
        raise LungdetError(f"{path} is {WHAT} whose frames have no position in the patient. Give that of a CT.")
    positions = np.array([_group(dataset, f, "PlanePositionSequence").ImagePositionPatient for f in frames], np.float64)
    orientation = _group(dataset, frames[0], "PlaneOrientationSequence").ImageOrientationPatient
    measures = _group(dataset, frames[0], "PixelMeasuresSequence")
    affine = plane_affine(positions[0], orientation, (*map(float, measures.PixelSpacing[::-1]), 1))
    depths = (positions - positions[0]) @ affine[:3, 2]
    steps = np.diff(np.sort(depths))
    stated = abs(float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0))
    step = steps[steps > 0.05].min(initial=np.inf)
    # Slices may be thinner than their distance. Otherwise such a gap is one of empty frames that were left out.
    is_regular = step <= THICKEST_SLICE_MM and np.count_nonzero(np.abs(steps - step) < 0.05) > 1
    if stated and step > 1.5 * stated and not is_regular:
        step = stated
    if not np.isfinite(step):
        raise LungdetError(f"{path} is {WHAT} of one slice that does not say how thick it is. Export it again.")
    if len(slices := np.unique(np.round(depths / step))) > 1:  # from end to end, which also follows a tilted gantry
        affine[:3, 2] = (positions[depths.argmax()] - positions[depths.argmin()]) / np.ptp(slices)
    else:
        affine[:3, 2] *= step
    grid = Grid((int(dataset.Columns), int(dataset.Rows), len(frames)), affine)
    return grid, np.round(grid.to_indices(positions)).astype(int)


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


def _patches(dataset: Any, starts: np.ndarray, path: Path) -> dict[int, list[Patch]]:
    """Each segment's part of each frame."""
    kind, patches = dataset.SegmentationType, defaultdict(list)
    least = float(dataset.MaximumFractionalValue) / 2 if kind == "FRACTIONAL" else 1
    frames = dataset.PerFrameFunctionalGroupsSequence
    for frame, start, pixels in zip(frames, starts, _pixels(dataset, path), strict=True):
        if kind == "LABELMAP":
            parts = {int(number): pixels == number for number in np.unique(pixels) if number}
        else:
            number = _group(dataset, frame, "SegmentIdentificationSequence").ReferencedSegmentNumber
            parts = {int(number): pixels >= least}
        for number, inside in parts.items():
            rows, columns = np.flatnonzero(inside.any(axis=1)), np.flatnonzero(inside.any(axis=0))
            if len(rows):
                patch = inside[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].T[..., None].copy()
                patches[number].append((patch, np.add(start, (columns[0], rows[0], 0))))
    return patches


def _assemble(patches: list[Patch], path: Path) -> Patch:
    low = np.min([start for _, start in patches], axis=0)
    shape = np.max([start + patch.shape for patch, start in patches], axis=0) - low
    require_size(shape, str(path))
    inside = np.zeros(shape, bool)
    for patch, start in patches:
        inside[tuple(map(slice, start - low, start - low + patch.shape))] |= patch
    return inside, low
