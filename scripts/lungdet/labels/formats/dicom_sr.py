"""Labels from a DICOM structured report (TID 1500) whose findings have coordinates, such as lungdet's own."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, cube, require_scan
from lungdet.labels.contours import outlined
from lungdet.labels.formats.dicom_files import find_frame, frames_by_uid, items, place_pixels, reading, references
from lungdet.labels.formats.markups import line
from lungdet.records import Source

WHAT = "a structured report"
MEASUREMENT_GROUP, TRACKING_IDENTIFIER, FINDING = "125007", "112039", "121071"
DIAMETERS = ("81827009", "M-02550")  # in SNOMED CT, and in the older SNOMED RT
TO_MM = {"mm": 1.0, "cm": 10.0}


def open_report(path: Path, options: LabelOptions) -> list[Labels]:
    """Each measurement group with coordinates becomes one annotation."""
    with reading(path, WHAT) as dataset:
        if "ContentSequence" not in dataset:
            raise EOFError
        groups = _groups(dataset)
        has_regions = any(map(_regions, groups))
        fields = references(dataset) | {"is_export": dataset.get("Manufacturer") == "lungdet"}
        if fields["is_export"]:
            if dataset.get("CompletionFlag") != "COMPLETE":
                error = f"{path} is the report of a scan without a usable result. Label the scan, or leave it out."
                return [Labels.unreadable(path, error, **fields)]
            if not groups:
                raise ValueError("it lacks even its summary")
            if not has_regions and dataset.get("VerificationFlag") != "VERIFIED":
                fields["unreviewed"] = "a report without findings, which no one has verified"
        elif not has_regions:  # such as LIDC-IDRI's, which rate the outline in a SEG
            error = f"{path} is {WHAT} without coordinates. Give the segmentation that it refers to, or other labels."
            return [Labels.unreadable(path, error, rank="companion", **fields)]
    return [Labels(path, lambda source: _content(path, source), **fields)]


def _below(item: Any) -> Iterator[Any]:
    for child in items(item, "ContentSequence"):
        yield child
        yield from _below(child)


def _concept(item: Any) -> str:
    return next((str(code.get("CodeValue")) for code in items(item, "ConceptNameCodeSequence")), "")


def _groups(dataset: Any) -> list[Any]:
    return [item for item in _below(dataset) if _concept(item) == MEASUREMENT_GROUP]


def _regions(group: Any) -> list[Any]:
    """A finding's own regions, or else those on which its measurements were taken."""
    own = [item for item in items(group, "ContentSequence") if "GraphicData" in item]
    return own or [item for item in _below(group) if "GraphicData" in item]


def _content(path: Path, source: Source | None) -> Content:
    frames = cache(lambda: frames_by_uid(require_scan(source, path)))

    def points_of(region: Any) -> np.ndarray:
        if region.ValueType == "SCOORD3D":
            return np.reshape(region.GraphicData, (-1, 3))
        image = items(region, "ContentSequence", "ReferencedSOPSequence")[0]
        index = int(image.get("ReferencedFrameNumber") or 1) - 1
        frame = find_frame(frames(), path, str(image.ReferencedSOPInstanceUID), index)
        pixels = np.reshape(region.GraphicData, (-1, 2)) - 0.5  # a report counts from the first pixel's corner
        return place_pixels(pixels, frame)

    annotations = []
    with reading(path, WHAT) as dataset:
        for group in _groups(dataset):
            if regions := _regions(group):
                points = np.vstack([points_of(region) for region in regions])
                found = _annotation(points, regions[0].GraphicType)
                if diameter := _diameter(group):
                    found = Annotation(cube(found.box[:3], diameter))
                annotations.append(replace(found, names=_names(group)))
    return Content(annotations)


def _annotation(points: np.ndarray, shape: str) -> Annotation:
    if len(points) == 1:
        return Annotation(cube(points[0]), measured=False)
    if shape == "CIRCLE":  # its centre, and a point on it
        return Annotation(line(2 * points[0] - points[1], points[1]))
    return Annotation(line(*points)) if len(points) == 2 else outlined(points)


def _diameter(group: Any) -> float | None:
    numbers = (item for item in items(group, "ContentSequence") if _concept(item) in DIAMETERS)
    for value in (value for item in numbers for value in items(item, "MeasuredValueSequence")):
        if to_mm := TO_MM.get(value.MeasurementUnitsCodeSequence[0].CodeValue):
            return float(value.NumericValue) * to_mm
    return None


def _names(group: Any) -> tuple[str, ...]:
    content = items(group, "ContentSequence")
    tracking = [item.TextValue for item in content if _concept(item) == TRACKING_IDENTIFIER]
    findings = [item.ConceptCodeSequence[0].CodeMeaning for item in content if _concept(item) == FINDING]
    return tuple(map(str, (*tracking, *findings)))
