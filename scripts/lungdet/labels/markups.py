"""Labels from the ROI markups of 3D Slicer."""

from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.common import from_ras, read_json, turned_sizes
from lungdet.records import Findings

SUFFIX = ".mrk.json"
NO_FINDINGS = "No finding at or over the threshold"  # names the one markup in the export of a healthy scan


def read_markups(path: Path) -> Findings:
    content = read_json(path)
    try:
        markups = [m for m in content["markups"] if m.get("controlPoints") or m.get("name") != NO_FINDINGS]
        if others := {markup["type"] for markup in markups} - {"ROI"}:
            raise LungdetError(f"{path} holds a {min(others)} markup, which is no box. Draw an ROI around each nodule.")
        return Findings.of([_box(markup) for markup in markups])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise LungdetError(
            f"{path} does not hold ROI markups with a center and a size ({error!r}). Save it again from 3D Slicer."
        ) from error


def _box(markup: dict[str, Any]) -> np.ndarray:
    units = markup.get("coordinateUnits", "mm")
    to_mm = {"mm": 1.0, "um": 0.001}[units if isinstance(units, str) else units[0]]
    centre, size = (np.array(markup[key], dtype=np.float64).reshape(1, 3) * to_mm for key in ("center", "size"))
    axes = np.array(markup.get("orientation", np.eye(3)), dtype=np.float64).reshape(3, 3)
    box = np.hstack([centre, turned_sizes(size, axes)])
    if not np.isfinite(box).all():
        raise ValueError("a number is not finite")
    return {"LPS": box, "RAS": from_ras(box)}[markup.get("coordinateSystem", "LPS")]
