"""Labels from a DICOM structured report: a measurement report (TID 1500), or a Chest CAD report (TID 4100)."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, cube, require_scan
from lungdet.labels.contours import FEWEST_SLICES, outlined
from lungdet.labels.formats.dicom_files import (
    find_frame,
    frames_by_uid,
    image_of,
    items,
    name_in,
    place_pixels,
    reading,
    references,
)
from lungdet.labels.formats.markups import line
from lungdet.labels.words import meaning, with_coded_type
from lungdet.records import Source

WHAT = "a structured report"
# Codes. Where there are two for one thing, they are those of SNOMED CT and of the older SNOMED RT.
_FINDINGS = ("125007", "111059", "111015")  # a measurement group; CAD's single image finding and composite feature
_NAMES = ("112039", "112024", "112023", "121071")  # tracking identifier; CAD's two modifiers; finding
_FINDING, _SITES = "121071", ("363698007", "G-C0E3")
_SIZES = (("81827009", "M-02550"), ("103339001", "G-A185", "103340004", "G-A186"), ("box_mm",))  # diameter; axes; ours
_CAD_SUMMARY, _CAD_SUCCEEDED = "111017", ("111241", "111242")
_RENDERING_INTENT, _NOT_FOR_PRESENTATION = "111056", "111152"
_TO_MM = {"um": 0.001, "mm": 1.0, "cm": 10.0, "m": 1000.0}
_IN_LUNG = re.compile(r"lung|lobe|pulmon|pleura|bronch|chest|thora", re.IGNORECASE)
_ARROW = re.compile(r"(?<![a-z])arrow", re.IGNORECASE)
_TURN = np.linspace(0, 2 * np.pi, 72, endpoint=False)[:, None]

Shape = tuple[str, np.ndarray]  # a graphic type, and its (N, 3) points in LPS mm


def open_report(path: Path, options: LabelOptions) -> list[Labels]:
    """Each finding becomes one annotation, or one for each of its outlines or points."""
    with reading(path, WHAT) as dataset:
        if "ContentSequence" not in dataset:
            raise EOFError
        findings = list(_findings(dataset))
        is_export, is_cad = dataset.get("Manufacturer") == "lungdet", bool(_values(dataset, _CAD_SUMMARY))
        fields = references(dataset, path) | {"is_export": is_export}
        if error := _why_unusable(dataset, findings, path, is_export=is_export):
            return [Labels.unreadable(path, error, **fields)]
        if is_export and not findings:
            raise ValueError("it lacks even its summary")
        if not any(map(_regions, findings)):
            if not is_export and (findings or not is_cad):  # such as LIDC-IDRI's, which rate the outline in a SEG
                error = (
                    f"{path} is {WHAT} without coordinates. Give the segmentation that it refers to, or other labels."
                )
                return [Labels.unreadable(path, error, rank="companion", **fields)]
            if dataset.get("VerificationFlag") != "VERIFIED":
                fields["unreviewed"] = "a report without findings, which no one has verified"
    return [Labels(path, lambda source: _content(path, source, is_export=is_export), **fields)]


def _why_unusable(dataset: Any, findings: Sequence[Any], path: Path, *, is_export: bool) -> str:
    has_failed = any(code.CodeValue not in _CAD_SUCCEEDED for code in _values(dataset, _CAD_SUMMARY))
    if has_failed or (is_export and dataset.get("CompletionFlag") != "COMPLETE"):
        return f"{path} is the report of a scan without a usable result. Label the scan, or leave it out."
    in_findings = sum("GraphicData" in item for finding in findings for item in _below(finding))
    if in_findings < sum("GraphicData" in item for item in _below(dataset)):
        title = "".join(name_in(code, "CodeMeaning") for code in items(dataset, "ConceptNameCodeSequence"))
        return (
            f"{path} is {WHAT} ('{title}') with coordinates that belong to no finding of the templates that are read: "
            "TID 1500 and Chest CAD. Export it as one of those, or give a table."
        )
    return ""


def _below(item: Any) -> Iterator[Any]:
    for child in items(item, "ContentSequence"):
        yield child
        yield from _below(child)


def _concept(item: Any) -> str:
    return next((str(code.get("CodeValue")) for code in items(item, "ConceptNameCodeSequence")), "")


def _values(parent: Any, *concepts: str) -> list[Any]:
    """The codes that the children with these concepts have as their values."""
    children = [item for item in items(parent, "ContentSequence") if _concept(item) in concepts]
    return [code for item in children for code in items(item, "ConceptCodeSequence")]


def _findings(parent: Any) -> Iterator[Any]:
    """The outermost ones: a composite feature holds the findings on single images that it was made from."""
    for item in items(parent, "ContentSequence"):
        yield from [item] if _concept(item) in _FINDINGS else _findings(item)


def _regions(finding: Any) -> list[Any]:
    """A finding's own regions, or else those on which its measurements were taken."""
    own = [item for item in items(finding, "ContentSequence") if "GraphicData" in item]
    return own or [item for item in _below(finding) if "GraphicData" in item]


def _content(path: Path, source: Source | None, *, is_export: bool) -> Content:
    frames = cache(lambda: frames_by_uid(require_scan(source, path)))

    def shape_of(region: Any) -> Shape:
        if region.ValueType == "SCOORD3D":
            return region.GraphicType, np.reshape(region.GraphicData, (-1, 3))
        image = _followed(region.ContentSequence[0], dataset).ReferencedSOPSequence[0]
        pixels = np.reshape(region.GraphicData, (-1, 2)) - 0.5  # a report counts from the first pixel's corner
        return region.GraphicType, place_pixels(pixels, find_frame(frames(), path, *image_of(image)))

    with reading(path, WHAT) as dataset:
        annotations = [one for finding in _findings(dataset) for one in _annotations(finding, shape_of, path)]
        has_sites = any(map(_sites_elsewhere, _findings(dataset)))
    has_organs = has_sites or (not is_export and any(meaning(*one.names) == "anatomy" for one in annotations))
    return Content(annotations, "segments" if has_organs else "notes")


def _followed(item: Any, dataset: Any) -> Any:
    """The item itself, or the one elsewhere in the report that it stands for."""
    if "ReferencedContentItemIdentifier" not in item:
        return item
    for number in np.ravel(item.ReferencedContentItemIdentifier)[1:]:
        dataset = dataset.ContentSequence[number - 1]
    return dataset


def _annotations(finding: Any, shape_of: Callable[[Any], Shape], path: Path) -> list[Annotation]:
    # Each measurement may repeat the region that it was taken on.
    names = _names(finding)
    shapes = list(
        {(kind, points.tobytes()): (kind, points) for kind, points in map(shape_of, _regions(finding))}.values()
    )
    units = {_unit(value) for item in _below(finding) for value in items(item, "MeasuredValueSequence")}
    if not shapes and not (units or _values(finding, _FINDING) or items(finding, "ConceptCodeSequence")):
        return []  # a remark on the whole scan
    if any(map(_ARROW.search, names)):
        shapes = [("POINT", points) for _, points in shapes]
    elif units & _TO_MM.keys():  # two points with a length are the ends of an axis
        shapes = [("POLYLINE" if (kind, len(own)) == ("MULTIPOINT", 2) else kind, own) for kind, own in shapes]
    found = _drawn(shapes)
    if not found or "deg" in units:
        what = "an angle, a bent line or an unknown shape" if shapes else "no coordinates"
        problem = (
            f"{path} has a finding with {what}, which does not place a nodule: {next(iter(names), 'unnamed')!r}. "
            "Mark it with a point, a line, an ellipse or an outline, or leave it out with --structures."
        )
        return [Annotation(np.zeros(6), names=names, problem=problem)]
    if (size := _stated_size(finding)) and (len(found) == 1 or found[0].measured):
        found = [Annotation(cube(np.mean([one.box[:3] for one in found], axis=0), size))]
    layer = f"{path} {id(finding)}" if len(found) > 1 else ""  # so that its shapes do not count as several readers
    is_hidden = any(code.CodeValue == _NOT_FOR_PRESENTATION for code in _values(finding, _RENDERING_INTENT))
    return [replace(one, names=names, role="excluded" if is_hidden else "nodule", layer=layer) for one in found]


def _drawn(shapes: Sequence[Shape]) -> list[Annotation]:
    """By the shapes that say most: outlines, else lines, else points. Nothing if one is not understood."""
    outlines, lines, centres, points = [], [], [], []
    for kind, own in shapes:
        if kind == "POINT":  # with a second position it is an arrow, whose tip comes first
            centres.append(own[0])
        elif kind == "MULTIPOINT":
            points += list(own)
        elif kind == "CIRCLE":  # its centre, and a point on it
            lines.append(line(2 * own[0] - own[1], own[1]))
        elif kind == "POLYLINE" and len(own) == 2:
            lines.append(line(*own))
        elif kind == "ELLIPSE":  # the ends of its two axes, which may be slanted
            outlines.append(own.mean(0) + (np.cos(_TURN) * (own[1] - own[0]) + np.sin(_TURN) * (own[3] - own[2])) / 2)
        elif kind == "ELLIPSOID":
            return [Annotation(np.r_[own.mean(0), np.linalg.norm(own[1::2] - own[::2], axis=0)])]
        elif kind in ("POLYLINE", "POLYGON") and len(own) > 3 and _closes(own):
            outlines.append(own)
        else:
            return []
    if outlines:  # `join_slices` makes one nodule of a stack
        return [*map(outlined, outlines)] if len(outlines) >= FEWEST_SLICES else [outlined(np.vstack(outlines))]
    if lines:  # a long and a short axis
        return [Annotation(np.mean(lines, axis=0))]
    if centres:  # one on each of its slices
        points.append(np.mean(centres, axis=0))
    return [Annotation(cube(point), measured=False) for point in points]


def _closes(points: np.ndarray) -> bool:
    """Whether a line returns to its start. Viewers leave out the last side of a rectangle."""
    return bool(np.linalg.norm(points[0] - points[-1]) <= 1.5 * np.linalg.norm(np.diff(points, axis=0), axis=1).max())


def _unit(value: Any) -> str:
    return str(value.MeasurementUnitsCodeSequence[0].CodeValue)


def _stated_size(finding: Any) -> float | None:
    """Its diameter, else the mean of its axes."""
    for concepts in _SIZES:
        numbers = [item for item in _below(finding) if _concept(item) in concepts]
        values = [value for item in numbers for value in items(item, "MeasuredValueSequence")]
        if sizes := [float(value.NumericValue) * _TO_MM[_unit(value)] for value in values if _unit(value) in _TO_MM]:
            return float(np.mean(sizes))
    return None


def _sites_elsewhere(finding: Any) -> tuple[str, ...]:
    sites = (name_in(code, "CodeMeaning") for code in _values(finding, *_SITES))
    return tuple(site for site in sites if not _IN_LUNG.search(site))


def _names(finding: Any) -> tuple[str, ...]:
    """A finding outside the lungs goes by its site, as it is no lung nodule whatever it is called."""
    tracking = [name_in(item, "TextValue") for item in items(finding, "ContentSequence") if _concept(item) in _NAMES]
    codes = [*_values(finding, *_NAMES), *items(finding, "ConceptCodeSequence")]
    types = [name_in(code, "CodeMeaning") for code in codes]
    return _sites_elsewhere(finding) or with_coded_type([*filter(None, tracking)], types)
