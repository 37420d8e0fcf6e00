"""Outlines that were drawn on single slices: those that overlap from slice to slice are one nodule."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from lungdet.geometry import to_indices
from lungdet.labels.common import Annotation, box_around
from lungdet.labels.regions import Region, connected_parts, with_skipped_slices
from lungdet.labels.slices import THICKEST_SLICE_MM, Slices, slices_through, slices_under
from lungdet.scans.image import Image

FLAT = 0.25  # an outline that is thinner than this share of its width was drawn on one slice
FEWEST_SLICES = 3  # outlines on fewer slices show a nodule's width, but not its depth
_PIXEL_MM, _MOST_PIXELS = 0.5, 256  # that contours are filled with; across one nodule


class Contour(NamedTuple):
    """A closed line on one slice."""

    points: np.ndarray  # (N, 3) in LPS mm
    cuts: Literal["overlap", "inside", "never"] = "inside"  # where it makes a hole in another


def outlined(points: np.ndarray, names: tuple[str, ...] = ()) -> Annotation:
    """A nodule drawn on one slice is taken to be as deep as it is wide, unless `join_slices` finds more slices."""
    box = box_around(points)
    thinnest, width = 3 + box[3:].argmin(), np.sort(box[3:])[1:].mean()
    if box[thinnest] < FLAT * width:
        box[thinnest] = width
        return Annotation(box, names=names, outline=points)
    spreads = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)
    if len(points) > 3 and spreads[2] < 0.02 * spreads[1]:  # on an oblique slice
        box[3:] = width
        return Annotation(box, names=names, outline=points)
    return Annotation(box, names=names)


def join_slices(files: Sequence[Sequence[Annotation]], scan: Callable[[], Image | None]) -> list[list[Annotation]]:
    """The annotations of a scan's files, with one in place of each stack of outlines. A file may hold one slice."""
    alike = defaultdict(list)
    for one in (annotation for own in files for annotation in own):
        if one.outline is not None:
            normal = np.linalg.svd(one.outline - one.outline.mean(axis=0), full_matrices=False)[2][-1]
            alike[one.role, one.reader, one.label, np.abs(normal).argmax()].append((one, one.outline))
    joined: dict[Annotation, list[Annotation]] = {}
    for pairs in alike.values():
        annotations, outlines = zip(*pairs, strict=True)
        if len(outlines) < FEWEST_SLICES:
            continue
        slices = slices_under(outlines, scan()) or slices_through(outlines)
        numbers = _numbers(outlines, slices)
        for near in _stacks(outlines, slices, slices.depth_at(numbers), THICKEST_SLICE_MM + 0.1):
            steps = np.diff(np.unique(numbers[near]))
            usual = np.quantile(steps, 0.5, method="lower") if len(steps) else 1  # they may be on every second slice
            for stack in _stacks([outlines[index] for index in near], slices, numbers[near], usual + 1):
                group = near[stack]
                if len(set(numbers[group])) >= FEWEST_SLICES:
                    box = box_on_slices([outlines[index] for index in group], slices)
                    joined |= {annotations[index]: [] for index in group}
                    joined[annotations[group[0]]] = [replace(annotations[group[0]], box=box, outline=None)]
    return [[new for annotation in own for new in joined.get(annotation, [annotation])] for own in files]


def box_on_slices(outlines: Sequence[np.ndarray], slices: Slices) -> np.ndarray:
    """The box around outlines that each fill the depth of their slice."""
    faces = slices.depth_at(_numbers(outlines, slices)[:, None] + [-0.5, 0.5])
    moved = (
        points + np.outer(face - slices.depth_of(points), slices.affine[:3, 2])
        for points, own in zip(outlines, faces, strict=True)
        for face in own
    )
    return box_around(np.vstack(list(moved)))


def contour_regions(contours: Sequence[Contour], slices: Slices, path: Path) -> list[Region]:
    """What one structure's contours enclose. A contour that encloses nothing gives a region without volume."""
    outlines = [contour.points for contour in contours]
    depths = slices.depth_at(_numbers(outlines, slices))
    # Each group is filled on its own grid, as one around a whole structure would be too coarse.
    groups = _stacks(outlines, slices, depths, THICKEST_SLICE_MM + 0.1)
    return [one for group in groups for one in _regions([contours[index] for index in group], slices, path)]


def _regions(contours: Sequence[Contour], slices: Slices, path: Path) -> list[Region]:
    outlines = [contour.points for contour in contours]
    slices = _with_pixels_over(outlines, slices)
    polygons = [to_indices(points, slices.affine)[:, :2] for points in outlines]
    numbers = _numbers(outlines, slices)
    start = np.array([0, 0, numbers.min()])
    inside = np.zeros((*np.ceil(np.vstack(polygons).max(0) + 1).astype(int), np.ptp(numbers) + 1), bool)
    areas = [_filled(polygon, inside.shape[:2]) for polygon in polygons]
    enclosing: dict[int, list[np.ndarray]] = defaultdict(list)
    for index in np.argsort([-np.count_nonzero(area) for area in areas], kind="stable"):
        area, plane, larger = areas[index], inside[..., numbers[index] - start[2]], enclosing[numbers[index]]
        is_nested = any(not (area & ~other).any() for other in larger)
        is_copy = any(np.array_equal(area, other) for other in larger)
        if contours[index].cuts == "overlap" or (contours[index].cuts == "inside" and is_nested and not is_copy):
            plane ^= area
        elif not is_copy:
            plane |= area
        larger.append(area)

    regions = [Region(box_around(points)) for points, area in zip(outlines, areas, strict=True) if not area.any()]
    for own, corner in connected_parts(with_skipped_slices(inside, start, slices, path), path):
        window = tuple(map(slice, corner[:2], corner[:2] + own.shape[:2]))
        edges = [
            points
            for points, area, depth in zip(outlines, areas, numbers - start[2] - corner[2], strict=True)
            if 0 <= depth < own.shape[2] and area[window].sum() == area.sum() and (area[window] & own[..., depth]).any()
        ]
        region = Region.of(own, start + corner, slices)
        regions.append(replace(region, box=box_on_slices(edges, slices)) if edges else region)
    return regions


def _with_pixels_over(outlines: Sequence[np.ndarray], slices: Slices) -> Slices:
    """Square pixels, the first of which lies at the outlines' corner."""
    normal = slices.normal
    across = np.eye(3)[np.abs(normal).argmin()]
    across = across - (across @ normal) * normal
    axes = np.column_stack([across, np.cross(normal, across)]) / np.linalg.norm(across)
    slices = slices.with_pixels(outlines[0][0], axes)
    points_mm = to_indices(np.vstack(outlines), slices.affine)[:, :2]
    pixel_mm = max(_PIXEL_MM, np.ptp(points_mm, axis=0).max() / _MOST_PIXELS)
    return slices.with_pixels(outlines[0][0] + axes @ (points_mm.min(0) + pixel_mm / 2), axes * pixel_mm)


def _filled(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres are inside. Pillow would add all that the edge touches, which inflates a nodule."""
    (x0, y0), (x1, y1) = polygon.T, np.roll(polygon, -1, axis=0).T
    rows = np.arange(shape[1])[:, None]
    row, edge = np.nonzero((y0 <= rows) != (y1 <= rows))
    x = x0[edge] + (row - y0[edge]) / (y1 - y0)[edge] * (x1 - x0)[edge]
    crossings = np.zeros((shape[0] + 1, shape[1]), int)
    np.add.at(crossings, (np.clip(np.ceil(x).astype(int), 0, shape[0]), row), 1)
    return crossings.cumsum(axis=0)[:-1] % 2 == 1


def _numbers(outlines: Sequence[np.ndarray], slices: Slices) -> np.ndarray:
    return slices.number_at([slices.depth_of(points).mean() for points in outlines])


def _stacks(outlines: Sequence[np.ndarray], slices: Slices, heights: np.ndarray, reach: float) -> list[np.ndarray]:
    """The indices of each group of outlines whose boxes overlap in the plane, at `heights` within `reach`."""
    from scipy.sparse.csgraph import connected_components

    flat = [to_indices(points, slices.affine)[:, :2] for points in outlines]
    margin = _PIXEL_MM / np.linalg.norm(slices.affine[:3, :2], axis=0)
    lows, highs = np.array([own.min(0) for own in flat]), np.array([own.max(0) + margin for own in flat])
    overlap = ((lows[:, None] <= highs) & (highs[:, None] >= lows)).all(axis=2)
    count, stack_of = connected_components(overlap & (np.abs(heights[:, None] - heights) <= reach), directed=False)
    return [np.flatnonzero(stack_of == stack) for stack in range(count)]
