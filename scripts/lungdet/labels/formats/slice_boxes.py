"""Labels from rectangles on DICOM slices: Pascal VOC's XML as in Lung-PET-CT-Dx, and Sybil's JSON for NLST."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, require_scan
from lungdet.labels.contours import outlined
from lungdet.labels.formats.dicom_files import UID, find_frame, frames_by_uid, place_pixels
from lungdet.labels.text import read_json, read_xml
from lungdet.records import Source
from lungdet.scans.dicom import Frame


def open_voc(path: Path, options: LabelOptions) -> list[Labels]:
    """One file for each slice, named after its SOPInstanceUID."""
    root = read_xml(path)
    names = (path.stem, *(PureWindowsPath(root.findtext(tag, "")).name for tag in ("filename", "path")))
    uid = next((found[0] for name in names if (found := re.match(UID, name))), None)
    if uid is None:
        raise LungdetError(
            f"{path} is XML with Pascal VOC's boxes on one picture, and does not say which slice that is. "
            "Name the file after the slice's SOPInstanceUID."
        )

    def read(source: Source | None) -> Content:
        frame = find_frame(frames_by_uid(require_scan(source, path)), path, uid)
        try:
            size = tuple(float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
            if all(size) and size != frame.shape:
                raise ValueError("it was drawn on a picture of another size than the slice")
            annotations = []
            for box in root.findall("object"):
                edges = [float(box.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")]
                annotations.append(_rectangle(np.reshape(edges, (2, 2)), frame, box.findtext("name", "").strip()))
        except ValueError as error:
            raise LungdetError(f"{path} has a box that cannot be placed ({error}). Correct it.") from error
        return Content(annotations)

    return [Labels(path, read, series=(uid,), names_slice=True)]


def is_sybil(content: Any) -> bool:
    """Boxes by SeriesInstanceUID and then by SOPInstanceUID, in shares of the slice's width and height."""
    if not isinstance(content, dict) or not content:
        return False
    return all(re.fullmatch(UID, key) and isinstance(value, dict) for key, value in content.items())


def open_sybil(path: Path, options: LabelOptions) -> list[Labels]:
    """One `Labels` for each series in the file."""
    return [Labels(path, partial(_sybil, path, own), series=(series,)) for series, own in read_json(path).items()]


def _sybil(path: Path, slices: Mapping[str, Any], source: Source | None) -> Content:
    frames = frames_by_uid(require_scan(source, path))
    annotations = []
    try:
        for uid, box in ((uid, box) for uid, boxes in slices.items() for box in boxes):
            corners = np.cumsum([[box["x"], box["y"]], [box["width"], box["height"]]], axis=0, dtype=np.float64)
            if np.abs(corners).max() > 1.5:
                raise ValueError("it is in pixels")
            frame = find_frame(frames, path, uid)
            annotations.append(_rectangle(corners * frame.shape, frame))
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise LungdetError(f"{path}: each box needs x, y, width and height, from 0 to 1 ({error!r}).") from error
    return Content(annotations)


def _rectangle(corners: np.ndarray, frame: Frame, name: str = "") -> Annotation:
    """`corners` are two opposite ones, in pixels from the slice's corner."""
    if not np.isfinite(corners).all():
        raise ValueError("a number is not finite")
    pixels = np.array([(x, y) for x in corners[:, 0] for y in corners[:, 1]]) - 0.5
    return outlined(place_pixels(pixels, frame), (name,) if name else ())
