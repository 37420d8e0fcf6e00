"""Labels from the JSON markups of 3D Slicer and MONAI Label: ROIs, points, lines and curves."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import RAS_TO_LPS, transform_points
from lungdet.labels.common import (
    INCOMPLETE,
    Annotation,
    Content,
    LabelOptions,
    Labels,
    cube,
    findings_of,
    from_ras,
    turned_sizes,
)
from lungdet.labels.contours import outlined
from lungdet.labels.text import decode, first_bytes, read_json
from lungdet.records import Findings

NO_FINDINGS = "No finding at or over the threshold"  # names the one markup in the export of a healthy scan
# The names that lungdet gives its markups. 3D Slicer keeps them when it saves the file.
_EXPORTED = re.compile(rf'{NO_FINDINGS}|{INCOMPLETE} \(| \d+: [\d.]+ mm, score [\d.]+"')
KINDS = {kind.lower(): kind for kind in ("ROI", "Fiducial", "Line", "Curve", "ClosedCurve")}
UNPLACED = ("undefined", "preview", "missing")


def read_markups(path: Path) -> Findings:
    return findings_of([a for a in _content(path, None).annotations if a.role == "nodule"])


def open_markups(path: Path, options: LabelOptions) -> list[Labels]:
    is_export = _EXPORTED.search(decode(first_bytes(path))) is not None
    return [Labels(path, lambda _: _content(path, options.coordinates), is_export=is_export)]


def line(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The box of a nodule whose diameter was measured from `start` to `end`."""
    return cube((start + end) / 2, float(np.linalg.norm(end - start)))


def _content(path: Path, coordinates: str | None) -> Content:
    document, annotations, used = read_json(path), [], False
    try:
        for markup in document["markups"]:
            system = markup.get("coordinateSystem", "RAS" if coordinates == "ras" else "LPS").strip().lower()
            used |= system == coordinates
            for annotation in _annotations(path, markup):
                if not np.isfinite(annotation.box).all():
                    raise ValueError("a number is not finite")
                box = {"lps": annotation.box, "ras": from_ras(annotation.box[None])[0]}[system]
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
            yield annotation(np.hstack([centre, turned_sizes(size, axes)])[0], controls[0] if controls else {})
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
