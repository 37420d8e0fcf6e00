"""From a structure's voxels on slices to its nodules. Masks, SEG and RTSTRUCT all take this path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import transform_points, voxel_extent
from lungdet.labels.common import MOST_ANNOTATIONS, Annotation, box_around, place_text
from lungdet.labels.outlines import from_mask
from lungdet.labels.slices import THICKEST_SLICE_MM, Slices
from lungdet.records import Event, Outline

_TOUCHING = np.ones((3, 3, 3))  # at a face, an edge or a corner
_CRUMB_MM3, _CRUMB_VOXELS, _CRUMB_SHARE, _CRUMB_REACH_MM = 8.0, 16, 0.02, 5.0
_FEW_VOXELS, _FEW_SHARE = 4, 0.1
_TAPERED = 0.9  # of its largest area: a nodule's last slice has less


@dataclass(frozen=True, eq=False)
class Region:
    """One nodule, or a crumb."""

    box: np.ndarray
    volume_mm3: float = 0.0  # 0 for a contour that encloses nothing
    voxels: int = 0
    draw: Callable[[], Outline | None] = lambda: None

    @classmethod
    def of(cls, inside: np.ndarray, start: np.ndarray, slices: Slices) -> Self:
        """`inside` begins at the column, row and slice `start`."""
        fraction, affine = slices.on_even_grid(inside, start)
        # Only the two ends of each row can be a box's extreme, and a whole lung has millions of voxels.
        filled = fraction > 0
        i, j = np.nonzero(filled.any(axis=2))
        first, last = filled.argmax(axis=2)[i, j], filled.shape[2] - 1 - filled[..., ::-1].argmax(axis=2)[i, j]
        ends = np.vstack([np.column_stack([i, j, k]) for k in (first, last)])
        box = box_around(transform_points(ends, affine), voxel_extent(affine))
        volume_mm3 = float(fraction.sum() * abs(np.linalg.det(affine)))
        return cls(box, volume_mm3, int(np.count_nonzero(inside)), partial(from_mask, fraction, affine))


def connected_parts(inside: np.ndarray, path: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each group of voxels that touch, within its bounding box, and the index at which that begins."""
    from scipy import ndimage

    numbers, count = ndimage.label(inside, _TOUCHING)
    if count > MOST_ANNOTATIONS:
        raise LungdetError(f"{path} has {count} separate regions, so it is no mask of nodules. Give the right file.")
    boxes = enumerate(ndimage.find_objects(numbers), 1)
    return [(numbers[box] == number, np.array([side.start for side in box])) for number, box in boxes]


def connected_regions(inside: np.ndarray, start: np.ndarray, slices: Slices, path: Path) -> list[Region]:
    """One for each group of voxels that touch. Neighbouring slices touch, however far apart they are."""
    return [Region.of(own, start + corner, slices) for own, corner in connected_parts(inside, path)]


def annotations_of(regions: Sequence[Region], like: Annotation, path: Path) -> list[Annotation]:
    """One for each of a structure's regions, with the names and numbers of `like`.

    A crumb is a tiny region of a structure that has a far larger one. Beside that it is a part of its edge, and
    elsewhere it is an excluded finding.
    """
    largest_mm3 = max((region.volume_mm3 for region in regions), default=0)
    limit_mm3 = min(_CRUMB_MM3, _CRUMB_SHARE * largest_mm3)
    crumbs = {one for one in regions if one.volume_mm3 < limit_mm3 and one.voxels <= _CRUMB_VOXELS}
    # On thick slices a few voxels have a nodule's volume, so only their place shows that they are none.
    few = {one for one in regions if one.voxels <= _FEW_VOXELS and one.volume_mm3 < _FEW_SHARE * largest_mm3}
    others = np.array([region.box for region in regions if region not in crumbs | few])
    crumbs |= {one for one in few if is_beside(one.box, others)}
    annotations = []
    for region in regions:
        annotation = replace(like, box=region.box, draw=region.draw, volume_mm3=region.volume_mm3)
        if region not in crumbs:
            annotations.append(annotation)
        elif not is_beside(region.box, others):
            message = (
                f"{path} has a speck at {place_text(region.box)}, far from the rest of its structure. It is an "
                "excluded finding. If it is a nodule, give it a value or a structure of its own."
            )
            annotations.append(replace(annotation, is_speck=True, warning=Event("stray_speck", message)))
    return annotations


def is_beside(box: np.ndarray, others: np.ndarray) -> bool:
    """Whether `box` reaches to within a few millimetres of one of the (N, 6) `others`."""
    gaps = np.abs(others[:, :3] - box[:3]) - (others[:, 3:] + box[3:]) / 2
    return bool((gaps.max(axis=1, initial=0) <= _CRUMB_REACH_MM).any())


def with_skipped_slices(inside: np.ndarray, start: np.ndarray, slices: Slices, path: Path) -> np.ndarray:
    """Fill in the slices on which an outline was left out.

    Two parts that face each other across empty slices are one nodule, unless both taper off towards the gap.
    """
    parts = connected_parts(inside, path)
    pixel_mm2 = np.linalg.norm(np.cross(*slices.affine[:3, :2].T))
    lows = np.array([corner for _, corner in parts]).reshape(-1, 3)
    highs = lows + np.array([own.shape for own, _ in parts]).reshape(-1, 3)
    filled = inside.copy()
    for index, (lower, _) in enumerate(parts):
        top = highs[index, 2] - 1
        gaps_mm = slices.depth_at(start[2] + lows[:, 2]) - slices.depth_at(start[2] + top)
        is_above = (lows[:, :2] < highs[index, :2]).all(1) & (highs[:, :2] > lows[index, :2]).all(1)
        for other in np.flatnonzero(is_above & (lows[:, 2] > top + 1) & (gaps_mm <= THICKEST_SLICE_MM + 0.1)):
            upper, bottom = parts[other][0], lows[other, 2]
            faces = np.zeros((2, *inside.shape[:2]), bool)
            faces[0][tuple(map(slice, lows[index, :2], highs[index, :2]))] = lower[..., -1]
            faces[1][tuple(map(slice, lows[other, :2], highs[other, :2]))] = upper[..., 0]
            shared = faces.all(0)
            width_mm = 2 * np.sqrt(faces.sum((1, 2)).max() * pixel_mm2 / np.pi)
            is_gap = shared.any() and not inside[shared, top + 1 : bottom].any()
            if is_gap and gaps_mm[other] <= width_mm and not (_ends(lower[..., ::-1]) and _ends(upper)):
                filled[..., top + 1 : bottom] |= _between(faces, bottom - top - 1)
    return filled


def _ends(part: np.ndarray) -> bool:
    """Whether a part's first slice looks like the end of a nodule: smaller than the others, or that of a block."""
    areas = part.sum((0, 1))
    return bool(areas[0] < _TAPERED * areas.max() or (len(areas) > 1 and not np.ptp(areas)))


def _between(faces: np.ndarray, count: int) -> np.ndarray:
    """(X, Y, count): shapes that pass evenly from the first face to the second."""
    from scipy.ndimage import distance_transform_edt as distance

    padded = np.pad(faces, ((0, 0), (1, 1), (1, 1)))
    first, second = ((distance(face) - distance(~face))[1:-1, 1:-1, None] for face in padded)
    return first + (second - first) * np.arange(1, count + 1) / (count + 1) > 0
