"""Findings as ROI markups for 3D Slicer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.files import write_json
from lungdet.labels.formats.markups import NO_FINDINGS
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.output.viewers.summaries import finding_name, measurement_of, measurement_text
from lungdet.records import Measurement, Result

SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/"
    "Modules/Loadable/Markups/Resources/Schema/markups-schema-v1.0.3.json#"
)
COLOUR = [1.0, 0.6, 0.0]


def write_markups(path: Path, result: Result, classes: Sequence[str], annotated: bool = False) -> None:
    """One ROI per finding. Point lists without points state an unusable result, no findings, and each warning."""
    findings = result.findings
    markups = []
    if not result.usable:
        markups.append(_notice(f"INCOMPLETE ({result.status}): nodules may have been missed"))
    elif not len(findings):  # Slicer cannot load a file without any markup
        markups.append(_notice(NO_FINDINGS))
    for index, box in enumerate(findings.boxes):
        name = finding_name(result, classes, index)
        if not annotated:  # an annotation has no score, and a point has no size
            name += f": {findings.diameters[index]:.1f} mm, score {findings.scores[index]:.2f}"
        markups.append(_markup(name, box, measurement_of(result, index)))
    markups += [_notice(f"WARNING: {message}") for message in shareable_warnings(result)]
    write_json(path, {"@schema": SCHEMA, "markups": markups})


def _notice(text: str) -> dict[str, Any]:
    return {"type": "Fiducial", "name": text, "coordinateSystem": "LPS", "controlPoints": []}


def _markup(name: str, box: np.ndarray, measurement: Measurement) -> dict[str, Any]:
    """An ROI, or a point for an annotation that has no size."""
    centre, size = box[:3].tolist(), box[3:].tolist()
    point = {"id": "1", "label": name, "position": centre, "positionStatus": "defined"}
    point["description"] = measurement_text(measurement)
    if not any(size):
        return {**_notice(name), "controlPoints": [point]}
    return {
        "type": "ROI",
        "name": name,
        "coordinateSystem": "LPS",
        "coordinateUnits": "mm",
        "roiType": "Box",
        "center": centre,
        "orientation": [-1.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0, 1.0],  # Slicer's own axes, which are RAS
        "size": size,
        "controlPoints": [point],
        "measurements": _measurements(measurement),
        "display": {"color": COLOUR, "selectedColor": COLOUR},
    }


def _measurements(measurement: Measurement) -> list[dict[str, Any]]:
    """Slicer's measurements are numbers. They are named as in findings.csv: "volume" is Slicer's own, of the box."""
    values = measurement.values()
    return [
        {
            "name": name,
            "enabled": True,
            "value": values[name],
            "units": column.unit.replace("³", "3"),
            "printFormat": f"%.{column.decimals}f %s",
        }
        for name, column in Measurement.columns().items()
        if column.decimals is not None and values[name] is not None
    ]
