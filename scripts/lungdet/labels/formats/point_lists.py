"""Labels from 3D Slicer's older text files: point lists (.fcsv) and annotations (.acsv)."""

import csv
import re
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, cube, from_ras
from lungdet.labels.formats.markups import line
from lungdet.labels.text import read_text, require_small

LARGEST_MB = 10
FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
STATUS_CELL, PLACED = 14, "2"  # Slicer 5 adds each point's status after the named columns


def open_point_list(path: Path, options: LabelOptions) -> list[Labels]:
    def read(_: object) -> Content:
        require_small(path, LARGEST_MB)
        text = read_text(path)
        header = {key.lower(): value.strip() for key, value in re.findall(r"^#\s*(\w+)\s*=(.*)", text, re.MULTILINE)}
        rows = [row for row in text.splitlines() if row.strip(" ,") and not row.lstrip('" ').startswith("#")]
        # Slicer wrote RAS until it began to name the system.
        stated = header.get("coordinatesystem", "lps" if options.coordinates == "lps" else "ras").strip(" ,").lower()
        try:
            system = {"0": "ras", "ras": "ras", "1": "lps", "lps": "lps"}[stated]
            found = (_annotation if path.suffix.lower() == ".acsv" else _points)(header, rows, system)
            if not text.strip() or not all(np.isfinite(annotation.box).all() for annotation in found):
                raise ValueError("it is empty, or a number is not finite")
        except (LookupError, ValueError, csv.Error) as error:
            raise LungdetError(
                f"{path} is not a list of RAS or LPS points as 3D Slicer writes it ({error!r}). Save it as .mrk.json."
            ) from error
        return Content(found, used_coordinates=system == options.coordinates)

    return [Labels(path, read)]


def _in_lps(box: np.ndarray, system: str) -> np.ndarray:
    return from_ras(box[None])[0] if system == "ras" else box


def _points(header: dict[str, str], rows: list[str], system: str) -> list[Annotation]:
    names = [name.strip().lower() for name in header.get("columns", FCSV_COLUMNS).split(",")]
    found = []
    for cells in csv.reader(rows):
        if len(cells) <= max(STATUS_CELL, len(names)) or cells[STATUS_CELL].strip() in (PLACED, ""):
            point = dict(zip(names, map(str.strip, cells), strict=False))
            box = _in_lps(cube([float(point[axis]) for axis in "xyz"]), system)
            texts = tuple(filter(None, (point.get("label"), point.get("desc"))))
            found.append(Annotation(box, False, "hidden" if point.get("vis") == "0" else "nodule", texts))
    return found


def _annotation(header: dict[str, str], rows: list[str], system: str) -> list[Annotation]:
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
    return [Annotation(_in_lps(box, system), len(points) == 2, names=(header["name"],) if "name" in header else ())]
