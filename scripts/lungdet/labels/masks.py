"""Labels from a mask volume, which is placed by its own affine and need not share the scan's grid."""

from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import voxel_extent
from lungdet.records import Findings
from lungdet.scans.formats import open_image
from lungdet.scans.grid import Grid


def read_mask(path: Path) -> Findings:
    """One box for each component: voxels of one value that touch at a face, an edge or a corner."""
    from scipy import ndimage

    image = open_image(path)
    mask = image.read()
    if not (mask.min() >= 0 and mask.max() < 2**16) or (mask.dtype.kind == "f" and np.any(mask % 1)):
        raise LungdetError(f"{path} is not a mask. It must hold whole numbers: 0 outside the nodules, more inside.")
    mask = mask.astype(np.uint16)
    boxes = []
    for value, region in enumerate(ndimage.find_objects(mask), 1):
        if region is not None:
            components, _ = ndimage.label(mask[region] == value, np.ones((3, 3, 3)))
            for number, part in enumerate(ndimage.find_objects(components), 1):
                start = [outer.start + inner.start for outer, inner in zip(region, part, strict=True)]
                boxes.append(_box_around(np.argwhere(components[part] == number) + start, image.grid))
    return Findings.of(boxes)


def _box_around(voxels: np.ndarray, grid: Grid) -> np.ndarray:
    points = grid.to_world(voxels)
    low, high = points.min(axis=0), points.max(axis=0)
    return np.concatenate([(low + high) / 2, high - low + voxel_extent(grid.affine)])
