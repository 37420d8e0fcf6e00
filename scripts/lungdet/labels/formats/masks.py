"""Labels from a mask volume or a 3D Slicer segmentation. It is placed by its own affine, so it may be cropped."""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import corners, voxel_extent
from lungdet.labels import common
from lungdet.labels.common import MOST_ANNOTATIONS, Annotation, Content, LabelOptions, Labels, box_around
from lungdet.labels.outlines import from_mask
from lungdet.labels.text import first_bytes, read_json
from lungdet.labels.words import reader_in
from lungdet.records import Outline
from lungdet.scans.formats import open_layers, stem
from lungdet.scans.grid import Grid
from lungdet.scans.image import Image
from lungdet.scans.storage import exists

EXPORTED_MASK = rb"\x1f\x8b\x08\x10.{6}lungdet\x00"  # a gzip comment, which is lost when a viewer saves the mask
EXPORT_DESCRIPTION = "lungdet finding numbers"  # ends its description, which most programs keep
_NIFTI_DESCRIPTION = slice(148, 228)

Region = tuple[np.ndarray, Callable[[], Outline]]  # its box in LPS mm, and the function that draws its outline


def open_mask(path: Path, options: LabelOptions) -> list[Labels]:
    """Only the header is read now. Each connected region of one value becomes one annotation."""
    is_export = EXPORT_DESCRIPTION in _description(path)
    return [Labels(path, lambda _: _content(path, options.value_names), is_export=is_export)]


def _description(path: Path) -> str:
    """That of a compressed NIfTI file, or else nothing."""
    try:
        header = zlib.decompressobj(wbits=31).decompress(first_bytes(path), _NIFTI_DESCRIPTION.stop)
    except zlib.error:
        return ""
    return header[_NIFTI_DESCRIPTION].decode("latin-1")


def instance_file(mask: Path) -> Path:
    """Where nnDetection keeps the class of each of a mask's values."""
    return mask.with_name(f"{stem(mask.name)}.json")


def connected_regions(inside: np.ndarray, grid: Grid, start: np.ndarray, path: Path) -> list[Region]:
    """One for each group of voxels that touch at a face, an edge or a corner. `inside` begins at index `start`."""
    from scipy import ndimage

    components, count = ndimage.label(inside, np.ones((3, 3, 3)))
    if count > MOST_ANNOTATIONS:
        raise LungdetError(f"{path} has {count} separate regions, so it is no mask of nodules. Give the right file.")
    regions: list[Region] = []
    for number, part in enumerate(ndimage.find_objects(components), 1):
        own = components[part] == number
        # Only the two ends of each row can be a box's extreme, and a whole lung has millions of voxels.
        i, j = np.nonzero(own.any(axis=2))
        first, last = own.argmax(axis=2)[i, j], own.shape[2] - 1 - own[..., ::-1].argmax(axis=2)[i, j]
        corner = start + np.array([side.start for side in part])
        ends = np.vstack([np.column_stack([i, j, k]) for k in (first, last)]) + corner
        box = box_around(grid.to_world(ends), voxel_extent(grid.affine))
        regions.append((box, partial(from_mask, own, grid.affine, corner)))
    return regions


def _regions(mask: np.ndarray, grid: Grid, path: Path, whole: bool = False) -> Iterator[tuple[int, Region]]:
    """Each region with its value. With `whole`, a value is one nodule even where it is in pieces."""
    from scipy import ndimage

    if not (mask.min() >= 0 and mask.max() < 2**16) or (mask.dtype.kind == "f" and np.any(mask % 1)):
        raise LungdetError(f"{path} is not a mask. It must hold whole numbers: 0 outside the nodules, more inside.")
    mask = mask.astype(np.uint16)
    count = 0
    for value, part in enumerate(ndimage.find_objects(mask), 1):
        if part is not None:
            inside, start = mask[part] == value, np.array([side.start for side in part])
            regions = connected_regions(inside, grid, start, path)
            if whole:
                box = box_around(corners(np.array([one for one, _ in regions])).reshape(-1, 3))
                regions = [(box, partial(from_mask, inside, grid.affine, start))]
            count += len(regions)
            if count > MOST_ANNOTATIONS:
                raise LungdetError(f"{path} has over {MOST_ANNOTATIONS} regions, so it is not a mask of nodules.")
            yield from ((value, region) for region in regions)


def _content(path: Path, value_names: Mapping[int, str]) -> Content:
    image = open_layers(path)
    if broken := [event.message for event in image.events if event.is_error]:
        raise LungdetError(broken[0])
    if re.match(EXPORTED_MASK, first_bytes(path), re.DOTALL):
        common.require_complete(_description(path), path)
    if any(re.match(r"Segment\d+_", key) for key in image.fields):
        return _segmentation(path, image)
    layers, instances = image.read(), _instances(path)
    if len(layers) > 1:
        raise LungdetError(
            f"{path} has {len(layers)} channels, which have no names. Save one value a voxel, or a .seg.nrrd."
        )
    if instances is not None:  # nnDetection's dataset.json counts the classes from 0
        value_names = {number + 1: name for number, name in value_names.items()}
    annotations = []
    for value, (box, draw) in _regions(layers[0], image.grid, path, whole=instances is not None):
        number = value
        if instances is not None:
            if value not in instances:
                raise LungdetError(f"{instance_file(path)} gives no class for the value {value} of its mask. Add it.")
            number = instances[value] + 1
        names = (value_names[number], str(number)) if number in value_names else (str(number),)
        annotations.append(Annotation(box, names=names, value=number, layer=str(path), draw=draw))
    return Content(annotations, "values", [(name, str(value)) for value, name in value_names.items() if value])


def _instances(mask: Path) -> dict[int, int] | None:
    file = instance_file(mask)
    content = read_json(file) if exists(file) else None
    if not isinstance(content, dict) or "instances" not in content:
        return None
    try:
        return {int(value): int(number) for value, number in content["instances"].items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise LungdetError(f'{file}: "instances" must give a class number for each value, as in {{"1": 0}}.') from error


def _segmentation(path: Path, image: Image) -> Content:
    """Slicer keeps segments that overlap in separate layers."""
    header, layers = image.fields, image.read()
    segments = {}
    for found in filter(None, map(re.compile(r"Segment(\d+)_Name").fullmatch, header)):
        index = int(found[1])
        # Before Slicer 4.11 each segment had a layer of its own, and the header did not say so.
        layer = header.get(f"Segment{index}_Layer", str(index if len(layers) > 1 else 0))
        stated = header.get(f"Segment{index}_LabelValue", "")
        segments[layer.strip(), stated.strip()] = index, header[f"Segment{index}_Name"].strip()
    annotations = []
    for depth, mask in enumerate(layers):
        for value, (box, draw) in _regions(mask, image.grid, path):
            listed = segments.get((str(depth), str(value))) or segments.get((str(depth), ""))
            index, name = listed or (depth, f"Segment_{value}")
            number = value if len(layers) == 1 else index + 1
            annotation = Annotation(box, names=(name, str(number)), value=number, draw=draw)
            annotations.append(replace(annotation, reader=reader_in(name), layer=f"{path} {depth}"))
    return Content(annotations, "segments", [(name,) for _, name in segments.values()])
