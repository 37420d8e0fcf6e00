"""Labels from LIDC-IDRI's XML: each radiologist's outlines and points, in pixels of the original series.

As in LUNA16, an outline gives its centre of mass and the diameter of a ball of its volume. Nodules under 3 mm and
"non-nodules" have only a point, and become excluded findings.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import ball_diameter, grid_corners, transform_points
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, cube, require_scan
from lungdet.labels.formats.dicom_files import frames_by_uid, plane_affine
from lungdet.labels.outlines import from_mask
from lungdet.labels.slices import Slices, scan_slices
from lungdet.labels.text import decode, first_bytes, read_xml
from lungdet.records import Source
from lungdet.scans.grid import Grid
from lungdet.scans.reading import open_scan

READERS = 4  # of every scan
SLICE_SHAPE = (512, 512)  # of every scan


def open_lidc(path: Path, options: LabelOptions) -> list[Labels]:
    """The header is searched and not parsed, so that a damaged file still says which scan has lost its labels."""
    series = re.findall(r"<(?:\w+:)?(?:CT)?SeriesInstanceUid>\s*([\d.]+)", decode(first_bytes(path)), re.IGNORECASE)
    return [Labels(path, lambda source: _content(path, source), series=tuple(series[:1]), rank="original")]


def _content(path: Path, source: Source | None) -> Content:
    sessions = read_xml(path).findall("{*}readingSession")
    if not sessions:
        raise LungdetError(f"{path} is LIDC XML without a reading session. Give the file with the readers' outlines.")
    scan = require_scan(source, path)
    image = open_scan(scan)
    grid = _original_grid(scan, image.grid, path)
    slices = scan_slices(replace(image, grid=grid))
    height = _height_finder(scan, grid, path)
    annotations = []
    try:
        for number, session in enumerate(sessions, 1):
            for nodule in session.findall("{*}unblindedReadNodule") or session.findall("{*}blindedReadNodule"):
                rois = [(height(roi), _pixels(roi, "edgeMap"), _is_included(roi)) for roi in nodule.findall("{*}roi")]
                if rois:
                    annotations.append(replace(_nodule(rois, grid, slices), reader=f"session {number}"))
            for other in session.findall("{*}nonNodule"):
                centre = _placed(_pixels(other, "locus"), height(other), grid)[0]
                annotations.append(Annotation(cube(centre), role="excluded"))
    except (LookupError, TypeError, ValueError) as error:
        raise LungdetError(f"{path} has an outline without its slice or its points. Copy it again.") from error
    return Content(annotations, readers=len(sessions))


def _original_grid(source: Source, grid: Grid, path: Path) -> Grid:
    """A grid whose first two axes are the columns and rows of the DICOM series."""
    if source.files:
        return grid
    directions = np.diag(grid.affine)[:3] / grid.spacing
    if grid.shape[:2] != SLICE_SHAPE or np.abs(directions).min() < 0.999:
        raise LungdetError(
            f"{path} counts pixels of the original series, but {source.path} was cropped, resampled or turned. "
            "Give the DICOM series, or take the labels from the DICOM SEG files or LUNA16's annotations.csv."
        )
    if source.path.suffix.lower() == ".mhd":  # LUNA16 keeps the series' own axes, which a few scans have reversed
        return grid
    corner = grid_corners(grid.shape, grid.affine).min(axis=0)  # converters often reverse the rows
    return Grid(grid.shape, plane_affine(corner, (1, 0, 0, 0, 1, 0), grid.spacing))


def _height_finder(source: Source, grid: Grid, path: Path) -> Callable[[Element], float]:
    """An outline's z. In a few files the stated one is not that of the series, and the slice's UID decides."""
    frames = cache(lambda: frames_by_uid(source))
    heights = grid.to_world(np.outer(np.arange(grid.shape[2]), (0, 0, 1)))[:, 2]

    def height(element: Element) -> float:
        if frame := frames().get((element.findtext("{*}imageSOP_UID", "").strip(), 0)):
            return frame.position[2]
        stated = float(element.findtext("{*}imageZposition", ""))
        if not np.abs(heights - stated).min() <= grid.spacing[2] and len(element.findall("{*}edgeMap")) > 1:
            raise LungdetError(
                f"{path} has an outline at z = {stated:g}, where {source.path} has no slice. Give it whole."
            )
        return stated

    return height


def _pixels(element: Element, tag: str) -> np.ndarray:
    points = [[point.findtext(f"{{*}}{axis}Coord") for axis in "xy"] for point in element.findall(f"{{*}}{tag}")]
    pixels = np.array(points, np.float64)
    if pixels.ndim != 2 or not (np.abs(pixels) < 4096).all():
        raise ValueError("no points, or points far outside a slice")
    return np.round(pixels).astype(int)


def _is_included(roi: Element) -> bool:
    return roi.findtext("{*}inclusion", "TRUE").strip().upper() != "FALSE"


def _placed(pixels: np.ndarray, height: float, grid: Grid) -> np.ndarray:
    points = grid.to_world(np.pad(pixels, ((0, 0), (0, 1))))
    points[:, 2] = height
    return points


def _drawn(outline: np.ndarray, shape: tuple[int, ...], *, with_line: bool) -> np.ndarray:
    """The pixels inside an outline, and perhaps those on it."""
    from PIL import Image, ImageDraw

    picture = Image.new("1", (shape[0], shape[1]))
    corners = [(int(x), int(y)) for x, y in (*outline, outline[0])]
    ImageDraw.Draw(picture).polygon(corners, fill=1)
    ImageDraw.Draw(picture).line(corners, fill=int(with_line))
    return np.array(picture).T


def _nodule(rois: list[tuple[float, np.ndarray, bool]], grid: Grid, slices: Slices) -> Annotation:
    """The radiologists drew on the first pixels that are not nodule, around it and around its holes alike."""
    edges = [_placed(pixels, height, grid) for height, pixels, _ in rois]
    if all(len(points) == 1 for points in edges):
        return Annotation(cube(np.vstack(edges).mean(axis=0)), role="excluded")
    numbers = slices.number_at([slices.depth_of(points).mean() for points in edges])
    pixels = np.vstack([own for _, own, _ in rois])
    start = np.append(pixels.min(axis=0), numbers.min())
    inside, holes, lines = np.zeros((3, *np.ptp(pixels, axis=0) + 1, np.ptp(numbers) + 1), bool)
    for (_, own, is_included), depth in zip(rois, numbers - start[2], strict=True):
        (inside if is_included else holes)[..., depth] |= _drawn(
            own - start[:2], inside.shape, with_line=not is_included
        )
        lines[(*(own - start[:2]).T, depth)] = True
    inside &= ~holes
    return as_ball(inside if inside.any() else lines, start, slices)


def as_ball(inside: np.ndarray, start: np.ndarray, slices: Slices) -> Annotation:
    """The centre of mass and the diameter of a ball of the same volume, for a mask as in `Slices.on_even_grid`."""
    fraction, affine = slices.on_even_grid(inside, start)
    centre = transform_points(np.average(np.argwhere(fraction), axis=0, weights=fraction[fraction > 0]), affine)
    diameter = ball_diameter(fraction.sum() * abs(np.linalg.det(affine)))
    return Annotation(cube(centre, diameter), draw=partial(from_mask, fraction, affine))
