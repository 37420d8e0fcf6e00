"""Labels from the markups of 3D Slicer and MONAI Label: ROIs, points, lines and curves.

They come as JSON, in Slicer's older text files (.fcsv, .acsv), or with segmentations in a scene bundle (.mrb).
"""

import csv
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import RAS_TO_LPS, transform_points
from lungdet.labels import common
from lungdet.labels.common import INCOMPLETE, Annotation, Content, LabelOptions, Labels, cube
from lungdet.labels.contours import outlined
from lungdet.labels.formats.masks import open_mask
from lungdet.labels.text import LARGEST_FILE_MB, decode, first_bytes, opening, read_json, read_text, require_small

NO_FINDINGS = "No finding at or over the threshold"  # names the one markup in the export of a healthy scan
# The names that lungdet gives its markups. 3D Slicer keeps them when it saves the file.
_EXPORTED = re.compile(rf'{NO_FINDINGS}|{INCOMPLETE} \(| \d+: [\d.]+ mm, score [\d.]+"')
KINDS = {kind.lower(): kind for kind in ("ROI", "Fiducial", "Line", "Curve", "ClosedCurve")}
UNPLACED = ("undefined", "preview", "missing")
LARGEST_POINT_LIST_MB = 10
FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
STATUS_CELL, PLACED = 14, "2"  # Slicer 5 adds each point's status after the named columns
TRANSFORMS = (".h5", ".tfm", ".mat")


def open_markups(path: Path, options: LabelOptions) -> list[Labels]:
    """A markup that does not state its coordinate system is in LPS, unless `coordinates` says RAS."""
    is_export = _EXPORTED.search(decode(first_bytes(path))) is not None
    return [Labels(path, lambda _: _content(path, options.coordinates), is_export=is_export)]


def line(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The box of a nodule whose diameter was measured from `start` to `end`."""
    return cube((start + end) / 2, float(np.linalg.norm(end - start)))


def _content(path: Path, coordinates: str | None) -> Content:
    document = read_json(path)
    default_system = "ras" if coordinates == "ras" else "lps"
    annotations, used = [], False
    try:
        for markup in document["markups"]:
            system = markup.get("coordinateSystem", default_system).strip().lower()
            used |= system == coordinates
            for annotation in _annotations(path, markup):
                if not np.isfinite(annotation.box).all():
                    raise ValueError("a number is not finite")
                box = {"lps": annotation.box, "ras": common.from_ras(annotation.box[None])[0]}[system]
                outline = annotation.outline
                if system == "ras" and outline is not None:
                    outline = transform_points(outline, RAS_TO_LPS)
                annotations.append(replace(annotation, box=box, outline=outline))
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise LungdetError(
            f"{path} holds a markup that lacks its center, size or points ({error!r}). Save it again from 3D Slicer."
        ) from error
    return Content(annotations, used_coordinates=used)


def _annotations(path: Path, markup: dict[str, Any]) -> Iterator[Annotation]:
    """In the markup's own coordinate system."""
    kind, name = KINDS.get(markup["type"].strip().lower(), markup["type"]), str(markup.get("name") or "")
    units = markup.get("coordinateUnits", "mm")
    to_mm = {"mm": 1.0, "um": 0.001}[units if isinstance(units, str) else units[0]]
    controls = [p for p in markup.get("controlPoints") or [] if p.get("positionStatus") not in UNPLACED]
    shown = (markup.get("display") or {}).get("visibility", True)
    label = markup.get("label")  # MONAI Label writes the class number here
    value = int(label["value"]) + 1 if isinstance(label, dict) and "value" in label else None

    def annotation(box: np.ndarray, point: dict[str, Any], measured: bool = True) -> Annotation:
        names = tuple(str(text) for text in (name, point.get("label"), point.get("description")) if text)
        visible = shown and (kind != "Fiducial" or point.get("visibility", True))
        return Annotation(box, measured, "nodule" if visible else "hidden", names, value=value)

    if name.startswith(INCOMPLETE) and not controls:
        raise LungdetError(f"{path} is the export of a scan without a usable result. Label the scan, or leave it out.")
    if kind == "ROI":
        centre = markup["center"] if "center" in markup or not controls else controls[0]["position"]
        centre, size = (np.array(values, np.float64).reshape(1, 3) * to_mm for values in (centre, markup["size"]))
        axes = np.array(markup.get("orientation", np.eye(3)), np.float64).reshape(3, 3)
        if controls or size.any():  # Slicer also saves an ROI that was never placed
            yield annotation(np.hstack([centre, common.turned_sizes(size, axes)])[0], controls[0] if controls else {})
        return
    points = np.array([point["position"] for point in controls], np.float64).reshape(len(controls), 3) * to_mm
    if kind == "Fiducial":
        for point, control in zip(points, controls, strict=True):
            yield annotation(cube(point), control, measured=False)
    elif kind in ("Line", "Curve") and len(points) == 2:
        yield annotation(line(*points), controls[0])
    elif kind in ("Curve", "ClosedCurve") and len(points) > 2:
        drawn = outlined(points)
        yield replace(annotation(drawn.box, controls[0]), outline=drawn.outline)
    elif len(points) or kind not in ("Line", "Curve", "ClosedCurve"):
        raise LungdetError(
            f"{path} holds a {kind} markup with {len(points)} point(s), which marks no nodule. "
            "Use an ROI, a point, a line across the nodule or a closed curve around it."
        )


def open_point_list(path: Path, options: LabelOptions) -> list[Labels]:
    """A file that does not state its coordinate system is in RAS, unless `coordinates` says LPS."""
    return [Labels(path, lambda _: _point_list(path, options.coordinates))]


def _point_list(path: Path, coordinates: str | None) -> Content:
    require_small(path, LARGEST_POINT_LIST_MB)
    text = read_text(path)
    header = {key.lower(): value.strip() for key, value in re.findall(r"^#\s*(\w+)\s*=(.*)", text, re.MULTILINE)}
    rows = [row for row in text.splitlines() if row.strip(" ,") and not row.lstrip('" ').startswith("#")]
    default_system = "lps" if coordinates == "lps" else "ras"  # Slicer wrote RAS until it began to name the system
    stated = header.get("coordinatesystem", default_system).strip(" ,").lower()
    try:
        system = {"0": "ras", "ras": "ras", "1": "lps", "lps": "lps"}[stated]
        found = [_acsv(header, rows)] if path.suffix.lower() == ".acsv" else _fcsv(header, rows)
        if not text.strip() or not all(np.isfinite(annotation.box).all() for annotation in found):
            raise ValueError("it is empty, or a number is not finite")
    except (LookupError, ValueError, csv.Error) as error:
        raise LungdetError(
            f"{path} is not a list of RAS or LPS points as 3D Slicer writes it ({error!r}). Save it as .mrk.json."
        ) from error
    if system == "ras":
        found = [replace(annotation, box=common.from_ras(annotation.box[None])[0]) for annotation in found]
    return Content(found, used_coordinates=system == coordinates)


def _fcsv(header: dict[str, str], rows: list[str]) -> list[Annotation]:
    names = [name.strip().lower() for name in header.get("columns", FCSV_COLUMNS).split(",")]
    found = []
    for cells in csv.reader(rows):
        if len(cells) <= max(STATUS_CELL, len(names)) or cells[STATUS_CELL].strip() in (PLACED, ""):
            point = dict(zip(names, map(str.strip, cells), strict=False))
            box = cube([float(point[axis]) for axis in "xyz"])
            texts = tuple(filter(None, (point.get("label"), point.get("desc"))))
            found.append(Annotation(box, False, "hidden" if point.get("vis") == "0" else "nodule", texts))
    return found


def _acsv(header: dict[str, str], rows: list[str]) -> Annotation:
    """One to a file: a point, a ruler between two points, or an ROI as its centre and half sizes."""
    points = np.array([row.split("|")[1:4] for row in rows if row.startswith("point|")], np.float64)
    if points.shape not in ((1, 3), (2, 3)):
        raise ValueError("it must have one point or two")
    if len(points) == 1:
        box = cube(points[0])
    elif any(row.startswith("line|") for row in rows) or any(key.startswith("ruler") for key in header):
        box = line(*points)
    else:
        box = np.append(points[0], 2 * points[1])
    names = (header["name"],) if "name" in header else ()
    return Annotation(box, measured=len(points) == 2, names=names)


def open_scene(path: Path, options: LabelOptions) -> list[Labels]:
    """All parts of the bundle are labels of one scan. It is unpacked only when they are read."""
    return [Labels(path, lambda _: _scene(path, options))]


def _scene(path: Path, options: LabelOptions) -> Content:
    openers = {r"\.mrk\.json": open_markups, r"\.[af]csv": open_point_list, r"(\.seg|-label(_\d+)?)\.nrrd": open_mask}
    try:
        with opening(path) as stream, zipfile.ZipFile(stream) as archive, tempfile.TemporaryDirectory() as folder:
            if any(name.lower().endswith(TRANSFORMS) for name in archive.namelist()):
                raise LungdetError(f"{path} holds a transform. Harden it in 3D Slicer, delete it, and save again.")
            parts = [
                (member, open_part)
                for member in archive.infolist()
                for pattern, open_part in openers.items()
                if re.search(f"{pattern}$", member.filename, re.IGNORECASE)
            ]
            if not parts or sum(member.file_size for member, _ in parts) > LARGEST_FILE_MB * 1e6:
                raise LungdetError(
                    f"{path} is a scene with no markups and no segmentation, or over {LARGEST_FILE_MB} MB of them. "
                    "Save the labels from 3D Slicer as .mrk.json or .seg.nrrd."
                )
            contents = []
            for number, (member, open_part) in enumerate(parts):
                file = Path(folder, f"{number}-{PurePosixPath(member.filename).name[-100:]}")
                with archive.open(member) as packed, file.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
                try:
                    contents += [labels.read(None) for labels in open_part(file, options)]
                except LungdetError as error:
                    raise LungdetError(str(error).replace(str(file), f"{member.filename} in {path}")) from error
    except RuntimeError as error:
        raise LungdetError(f"{path} is packed in a way that cannot be read. Save it again from 3D Slicer.") from error
    segmentation = next((content for content in contents if content.naming == "segments"), Content())
    return replace(segmentation, annotations=[a for content in contents for a in content.annotations])
