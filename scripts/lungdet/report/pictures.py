"""Slices through a location, in radiological orientation. The page draws outlines and labels over the pixels."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from lungdet.geometry import grid_corners, to_indices, voxel_spacing
from lungdet.records import Outline, Scan
from lungdet.report.locations import Location

SIDE = 200  # of a panel, in the units in which the page draws
LUNG_WINDOW = (-1350, 150)
# Each plane's rightward and downward direction in LPS, and the letters for its left and top edges.
PLANES = {
    "Axial": (np.array([[1, 0, 0], [0, 1, 0]]), "RA"),
    "Coronal": (np.array([[1, 0, 0], [0, 0, -1]]), "RS"),
    "Sagittal": (np.array([[0, 1, 0], [0, 0, -1]]), "AS"),
}
_PIXEL_MM, _PIXELS = 0.3, (128, 288)  # the browser enlarges a close-up, which is finer than its scan anyway
_CONTOUR_SAMPLES = 80
_SCALE_BARS_MM = {25: 1, 150: 10, np.inf: 50}  # a view that is narrower than the key gets a bar of this length


@dataclass(frozen=True)
class Picture:
    """All that needs the scan's voxels: the whole axial slice, then a close-up in each plane."""

    jpegs: list[bytes]
    overview: list[float]  # the centre and the width of the whole slice, in mm
    outside: bool  # the location's centre is not in the scan


@dataclass(frozen=True)
class Panel:
    """One slice as the page draws it. Positions and `scale_length` are in the units of `SIDE`."""

    name: str
    edges: str
    jpeg: bytes
    scale_mm: int
    scale_length: float
    boxes: dict[str, tuple[float, float, float, float]]  # by kind: left, top, right and bottom
    contours: dict[str, str]  # by kind: an SVG path
    axes: str  # an SVG path


@dataclass(frozen=True, eq=False)
class _View:
    """A square along the patient's axes, so the order and tilt of the voxels make no difference."""

    plane: str
    centre: np.ndarray
    width_mm: float

    def sample(self, values: np.ndarray, affine: np.ndarray, pixels: int, outside: float) -> np.ndarray:
        centre, *ends = to_indices(self.centre + np.vstack([np.zeros(3), PLANES[self.plane][0]]), affine)
        right, down = (ends - centre)[:, :, None, None]
        steps = ((np.arange(pixels) + 0.5) / pixels - 0.5) * self.width_mm
        indices = centre[:, None, None] + right * steps + down * steps[:, None]
        return ndimage.map_coordinates(values, indices, output=np.float32, order=1, mode="grid-constant", cval=outside)

    def project(self, points_mm: np.ndarray) -> np.ndarray:
        return SIDE * (0.5 + (points_mm - self.centre) @ PLANES[self.plane][0].T / self.width_mm)


def picture_window(provenance: Mapping[str, Any]) -> Sequence[float]:
    """Lesions that are not lung nodules may be invisible in the lung window, so they are shown in the network's."""
    plan = provenance.get("plan")
    if plan and plan["domain"] != "lung_nodules":
        return plan["window_hu"]
    return LUNG_WINDOW


def picture(scan: Scan, location: Location, window_hu: Sequence[float] = LUNG_WINDOW) -> Picture:
    """Sample the scan at a location, as JPEGs with nothing drawn on them."""
    centre = np.array(location.view[:3])
    extent = np.vstack([grid_corners(scan.hu.shape, scan.affine, 0.5), centre])[:, :2]
    overview = [*((extent.min(axis=0) + extent.max(axis=0)) / 2), centre[2], np.ptp(extent, axis=0).max()]
    index = to_indices(centre, scan.affine)
    outside = (index < -0.5).any() or (index > np.array(scan.hu.shape) - 0.5).any()
    jpegs = [_jpeg(scan, view, window_hu) for view in _views(location, overview)]
    return Picture(jpegs, list(map(float, overview)), bool(outside))


def panels(picture: Picture, location: Location, *, axial_only: bool = False) -> list[Panel]:
    """Add the markers and outlines, which needs no scan. With `axial_only`, only the axial close-up."""
    views = _views(location, picture.overview)
    chosen = [1] if axial_only else range(len(views))
    return [_panel(location, views[index], picture.jpegs[index], is_overview=index == 0) for index in chosen]


def _views(location: Location, overview: list[float]) -> list[_View]:
    close_ups = (_View(plane, np.array(location.view[:3]), location.view[3]) for plane in PLANES)
    return [_View("Axial", np.array(overview[:3]), overview[3]), *close_ups]


def _jpeg(scan: Scan, view: _View, window_hu: Sequence[float]) -> bytes:
    low, high = window_hu
    pixel_mm = min(_PIXEL_MM, float(voxel_spacing(scan.affine).min()))
    hu = view.sample(scan.hu, scan.affine, int(np.clip(view.width_mm / pixel_mm, *_PIXELS)), low)
    grey = (np.clip(hu, low, high) - low) * (255 / (high - low))
    stream = io.BytesIO()
    Image.fromarray(grey.round().astype(np.uint8)).save(stream, "JPEG", quality=85, optimize=True)
    return stream.getvalue()


def _panel(location: Location, view: _View, jpeg: bytes, *, is_overview: bool) -> Panel:
    directions, edges = PLANES[view.plane]
    zoom = SIDE / view.width_mm
    outlines = {} if is_overview else location.outlines
    contours = {kind: path for kind, outline in outlines.items() if (path := _contour(outline, view))}
    boxes = {}
    for kind, box in location.boxes.items():
        if kind not in outlines:
            # The marker is larger than the box, so that it does not hide the finding's margin.
            half_size = np.maximum(abs(directions) @ box[3:] * 0.55, min(3.0, 0.075 * view.width_mm)) * zoom + 7
            middle = view.project(box[:3])
            left, top, right, bottom = np.round([*(middle - half_size), *(middle + half_size)], 1).tolist()
            boxes[kind] = (left, top, right, bottom)
    axes = ""
    if (measured := location.measurement) and view.plane == "Axial" and not is_overview:
        ends = (measured.long_axis_points_mm, measured.short_axis_points_mm)
        axes = "".join(_path(view.project(points)) for points in ends if points is not None)
    scale_mm = next(length for below_mm, length in _SCALE_BARS_MM.items() if view.width_mm < below_mm)
    name = "Overview" if is_overview else view.plane
    return Panel(name, edges, jpeg, scale_mm, round(scale_mm * zoom, 1), boxes, contours, axes)


def _contour(outline: Outline, view: _View) -> str:
    from contourpy import contour_generator

    fraction = view.sample(outline.fraction, outline.affine, _CONTOUR_SAMPLES, 0)
    lines = contour_generator(z=fraction, line_type="Separate").lines(0.5)
    return "".join(_path((np.asarray(line) + 0.5) * SIDE / _CONTOUR_SAMPLES) for line in lines)


def _path(points: np.ndarray) -> str:
    return "M" + " ".join(f"{value:g}" for value in points.round(1).ravel().tolist())
