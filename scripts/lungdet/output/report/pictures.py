"""Slices through a finding, in radiological orientation. The page draws outlines and labels over the pixels."""

import io
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from lungdet.errors import LungdetError
from lungdet.geometry import grid_corners, to_indices
from lungdet.records import Scan, Source

logger = logging.getLogger(__name__)

Reader = Callable[[Source], Scan]

MAX_SCANS, MAX_PICTURES = 40, 120  # a scan takes a second or two to read, and a picture about 20 kB
PIXELS = 200
WINDOW_HU = (-1350, 150)
# Each plane's rightward and downward direction in LPS, and the letters for its left and top edges.
PLANES = {
    "Axial": (np.array([[1, 0, 0], [0, 1, 0]]), "RA"),
    "Coronal": (np.array([[1, 0, 0], [0, 0, -1]]), "RS"),
    "Sagittal": (np.array([[0, 1, 0], [0, 0, -1]]), "AS"),
}


@dataclass(frozen=True, eq=False)
class Location:
    """What one picture shows: a labelled nodule, a detection, or a nodule with the detection that hit it."""

    source: Source
    nodule: np.ndarray | None = None  # centre and size
    detection: np.ndarray | None = None  # centre and size; the size is 0 where a tool gives none
    score: float | None = None
    note: str = ""

    @property
    def boxes(self) -> dict[str, np.ndarray]:
        return {kind: box for kind, box in (("nodule", self.nodule), ("detection", self.detection)) if box is not None}

    @property
    def box(self) -> np.ndarray:
        return next(iter(self.boxes.values()))


@dataclass(frozen=True)
class Panel:
    name: str
    edges: str
    scale_mm: int
    scale_pixels: float
    outlines: dict[str, tuple[float, float, float, float]]  # by kind: left, top, right and bottom in pixels


@dataclass(frozen=True)
class Picture:
    jpeg: bytes  # the panels side by side
    panels: list[Panel]
    outside: bool  # the location's centre is not in the scan


def render_pictures(locations: Iterable[Location], read: Reader | None) -> dict[Location, Picture | str]:
    """Pictures of the first locations, up to the limits. For an unreadable scan the value is the error message."""
    if read is None:
        return {}
    by_scan: dict[Source, list[Location]] = {}
    remaining = MAX_PICTURES
    for location in locations:
        if remaining and (location.source in by_scan or len(by_scan) < MAX_SCANS):
            by_scan.setdefault(location.source, []).append(location)
            remaining -= 1

    pictures: dict[Location, Picture | str] = {}
    for source, chosen in by_scan.items():
        try:
            scan = read(source)
        except LungdetError as error:
            logger.warning("The report has no pictures of %s: %s", source.scan_id, error)
            pictures.update(dict.fromkeys(chosen, str(error)))
        else:
            pictures.update({location: picture(scan, location) for location in chosen})
            del scan  # or two would be in memory while the next is read
    return pictures


def picture(scan: Scan, location: Location) -> Picture:
    """The whole axial slice, then a close-up in each plane."""
    centre = location.box[:3]
    extent = np.vstack([grid_corners(scan.hu.shape, scan.affine, 0.5), centre])[:, :2]
    middle = np.append((extent.min(axis=0) + extent.max(axis=0)) / 2, centre[2])
    close_up_mm = max(50.0, 2.5 * location.box[3:].max())
    views = [("Axial", middle, np.ptp(extent, axis=0).max()), *((plane, centre, close_up_mm) for plane in PLANES)]

    jpeg = io.BytesIO()
    Image.fromarray(np.hstack([_slice(scan, *view) for view in views])).save(jpeg, "JPEG", quality=85)
    index = to_indices(centre, scan.affine)
    outside = (index < -0.5).any() or (index > np.array(scan.hu.shape) - 0.5).any()
    return Picture(jpeg.getvalue(), [_panel(location, *view) for view in views], bool(outside))


def _slice(scan: Scan, plane: str, centre: np.ndarray, width_mm: float) -> np.ndarray:
    """Sampled along the patient's axes, so the order and tilt of the voxels make no difference."""
    right, down = PLANES[plane][0]
    steps = ((np.arange(PIXELS) + 0.5) / PIXELS - 0.5) * width_mm
    points = centre + steps[None, :, None] * right + steps[:, None, None] * down
    indices = np.moveaxis(to_indices(points, scan.affine), -1, 0)
    hu = ndimage.map_coordinates(scan.hu, indices, output=np.float32, order=1, cval=WINDOW_HU[0])
    return np.interp(hu, WINDOW_HU, (0, 255)).round().astype(np.uint8)


def _panel(location: Location, plane: str, centre: np.ndarray, width_mm: float) -> Panel:
    directions, edges = PLANES[plane]
    zoom = PIXELS / width_mm
    outlines = {}
    for kind, box in location.boxes.items():
        middle = PIXELS / 2 + directions @ (box[:3] - centre) * zoom
        # The outline is larger than the box, so that it does not hide the finding's margin.
        half_size = np.maximum(abs(directions) @ box[3:] * 0.6, 3.0) * zoom + 6
        (left, top), (right, bottom) = (middle - half_size).round(1).tolist(), (middle + half_size).round(1).tolist()
        outlines[kind] = (left, top, right, bottom)
    scale_mm = 10 if width_mm < 150 else 50
    return Panel(plane, edges, scale_mm, round(scale_mm * zoom, 1), outlines)
