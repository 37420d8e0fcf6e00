"""Labels from a mask volume or a 3D Slicer segmentation. It is placed by its own affine, so it may be cropped."""

import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels import common
from lungdet.labels.common import MOST_ANNOTATIONS, Annotation, Content, LabelOptions, Labels
from lungdet.labels.formats.mask_geometry import mask_slices
from lungdet.labels.regions import Region, annotations_of, connected_regions
from lungdet.labels.slices import Slices, opened
from lungdet.labels.text import first_bytes, read_json
from lungdet.labels.words import reader_in
from lungdet.records import Source
from lungdet.scans.formats import open_layers, stem
from lungdet.scans.image import Image
from lungdet.scans.storage import exists

EXPORTED_MASK = rb"\x1f\x8b\x08\x10.{6}lungdet\x00"  # a gzip comment, which is lost when a viewer saves the mask
EXPORT_DESCRIPTION = "lungdet finding numbers"  # ends its description, which most programs keep
_NIFTI_DESCRIPTION = slice(148, 228)


def open_mask(path: Path, options: LabelOptions) -> list[Labels]:
    """Only the header is read now. Each connected region of one value becomes one annotation."""
    is_export = EXPORT_DESCRIPTION in _description(path)
    return [Labels(path, lambda source: _content(path, source, options.value_names), is_export=is_export)]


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


def _content(path: Path, source: Source | None, value_names: Mapping[int, str]) -> Content:
    image, is_export = open_layers(path), EXPORT_DESCRIPTION in _description(path)
    if re.match(EXPORTED_MASK, first_bytes(path), re.DOTALL):
        common.require_complete(_description(path), path)
    slices, warning = mask_slices(path, image, opened(source), is_export=is_export)
    like = Annotation(np.zeros(6), layer=str(path), warning=warning)
    if any(re.match(r"Segment\d+_", key) for key in image.fields):
        return _segmentation(path, image, slices, like)
    layers, instances = image.read(), _instances(path)
    if len(layers) > 1:
        raise LungdetError(
            f"{path} has {len(layers)} channels, which have no names. Save one value a voxel, or a .seg.nrrd."
        )
    if instances is not None:  # nnDetection's dataset.json counts the classes from 0
        value_names = {number + 1: name for number, name in value_names.items()}
    annotations = []
    for value, regions in _regions(layers[0], slices, path, whole=instances is not None):
        number = value
        if instances is not None:
            if value not in instances:
                raise LungdetError(f"{instance_file(path)} gives no class for the value {value} of its mask. Add it.")
            number = instances[value] + 1
        names = (value_names[number], str(number)) if number in value_names else (str(number),)
        annotations += annotations_of(regions, replace(like, names=names, value=number), path)
    return Content(annotations, "values", [(name, str(value)) for value, name in value_names.items() if value])


def _regions(mask: np.ndarray, slices: Slices, path: Path, whole: bool = False) -> Iterator[tuple[int, list[Region]]]:
    """Each value with its regions. With `whole`, a value is one nodule even where it is in pieces."""
    from scipy import ndimage

    if not (mask.min() >= 0 and mask.max() < 2**16) or (mask.dtype.kind == "f" and np.any(mask % 1)):
        raise LungdetError(f"{path} is not a mask. It must hold whole numbers: 0 outside the nodules, more inside.")
    mask = mask.astype(np.uint16)
    count = 0
    for value, part in enumerate(ndimage.find_objects(mask), 1):
        if part is not None:
            inside, start = mask[part] == value, np.array([side.start for side in part])
            regions = [Region.of(inside, start, slices)] if whole else connected_regions(inside, start, slices, path)
            count += len(regions)
            if count > MOST_ANNOTATIONS:
                raise LungdetError(f"{path} has over {MOST_ANNOTATIONS} regions, so it is not a mask of nodules.")
            yield value, regions


def _instances(mask: Path) -> dict[int, int] | None:
    file = instance_file(mask)
    content = read_json(file) if exists(file) else None
    if not isinstance(content, dict) or "instances" not in content:
        return None
    try:
        return {int(value): int(number) for value, number in content["instances"].items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise LungdetError(f'{file}: "instances" must give a class number for each value, as in {{"1": 0}}.') from error


def _segmentation(path: Path, image: Image, slices: Slices, like: Annotation) -> Content:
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
        for value, regions in _regions(mask, slices, path):
            listed = segments.get((str(depth), str(value))) or segments.get((str(depth), ""))
            index, name = listed or (depth, f"Segment_{value}")
            number = value if len(layers) == 1 else index + 1
            own = replace(like, names=(name, str(number)), value=number, reader=reader_in(name))
            annotations += annotations_of(regions, replace(own, layer=f"{path} {depth}"), path)
    return Content(annotations, "segments", [(name,) for _, name in segments.values()])
