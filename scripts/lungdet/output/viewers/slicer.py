"""Findings as ROI markups for 3D Slicer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lungdet.files import write_json
from lungdet.labels.markups import NO_FINDINGS
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.records import Result

SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/"
    "Modules/Loadable/Markups/Resources/Schema/markups-schema-v1.0.3.json#"
)
COLOUR = [1.0, 0.6, 0.0]


def write_markups(path: Path, result: Result, classes: Sequence[str]) -> None:
    """One ROI per finding. Point lists without points state an unusable result, no findings, and each warning."""
    findings, markups = result.findings, []
    if not result.usable:
        markups.append(_notice(f"INCOMPLETE ({result.status}): nodules may have been missed"))
    elif not len(findings):  # Slicer cannot load a file without any markup
        markups.append(_notice(NO_FINDINGS))
    for row, (box, label, score) in enumerate(zip(findings.boxes, findings.labels, findings.scores, strict=True)):
        name = f"{classes[label]} {row + 1}: {findings.diameters[row]:.1f} mm, score {score:.2f}"
        markups.append(_roi(name, box[:3].tolist(), box[3:].tolist()))
    markups += [_notice(f"WARNING: {message}") for message in shareable_warnings(result)]
    write_json(path, {"@schema": SCHEMA, "markups": markups})


def _notice(text: str) -> dict[str, Any]:
    return {"type": "Fiducial", "name": text, "coordinateSystem": "LPS", "controlPoints": []}


def _roi(name: str, centre: list[float], size: list[float]) -> dict[str, Any]:
    return {
        "type": "ROI",
        "name": name,
        "coordinateSystem": "LPS",
        "coordinateUnits": "mm",
        "roiType": "Box",
        "center": centre,
        "orientation": [-1.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0, 1.0],  # Slicer's own axes, which are RAS
        "size": size,
        "controlPoints": [{"id": "1", "label": name, "position": centre, "positionStatus": "defined"}],
        "display": {"color": COLOUR, "selectedColor": COLOUR},
    }
