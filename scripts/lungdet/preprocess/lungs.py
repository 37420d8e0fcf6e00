"""Approximate lung locations. They bound the search and place pasted nodules, and never discard a finding."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from lungdet.anatomy.morphology import dilated, eroded
from lungdet.anatomy.segmentation import segment
from lungdet.geometry import transform_points, voxel_spacing
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Scan
from lungdet.scans.grid import Grid

MASK_MM = 3.0
_TISSUE_HU = -400
_MIN_LUNGS_ML, _MIN_POCKET_ML = 500, 5
_MIN_WIDTH_MM = 190  # anything narrower may be one lung beside an airless one
_MAX_SHARE_OUTSIDE = 0.002  # the trachea may reach beyond the box
_MAX_CHECKED_POINTS = 20_000
_MARGIN_MM = 15.0  # the centre of a 30 mm tumour in the wall


def lung_points(scan: Scan, *, least_share: float = 0.0) -> np.ndarray:
    """(N, 3) points in LPS mm, `MASK_MM` apart, that fill the air inside the body.

    Pockets under `least_share` of the largest are left out. That drops all bowel, but may drop a collapsed lung.

    Air is inside the body if its axial slice encloses it. Where the field of view cuts through a lung, that lung
    is open to the outside in some slices; it is recovered as air that is denser than the room's.
    """
    thinning = np.maximum(1, MASK_MM // voxel_spacing(scan.affine)).astype(int)
    thinned = Scan(scan.hu[:: thinning[0], :: thinning[1], :: thinning[2]], scan.affine @ np.diag([*thinning, 1]))
    grid = covering_grid(thinned, (MASK_MM,) * 3)
    hu = resample(thinned, grid)
    air = hu < _TISSUE_HU

    in_plane = np.zeros((3, 3, 3), bool)
    in_plane[:, :, 1] = ndimage.generate_binary_structure(2, 1)
    regions, count = ndimage.label(air, in_plane)
    open_air = np.zeros(count + 1, bool)
    open_air[regions[[0, -1]]] = open_air[regions[:, [0, -1]]] = True
    areas = np.bincount(regions[air], minlength=count + 1)
    aerated = np.bincount(regions[(hu > -950) & (hu < -600)], minlength=count + 1) > 0.5 * areas
    inside = air & (~open_air | aerated).take(regions)

    # Opening removes the thin gaps in the table and under clothes.
    inside = dilated(eroded(inside))
    cells, owners = np.flatnonzero(inside), ndimage.label(inside)[0][inside]
    volumes_ml = np.bincount(owners, minlength=1) * MASK_MM**3 / 1000
    kept = volumes_ml >= max(_MIN_POCKET_ML, least_share * volumes_ml.max())
    if kept.any():  # a small pocket that lies mostly below both lungs is stomach or bowel
        heights = cells % grid.shape[2]
        base = heights[(kept & (volumes_ml >= 0.2 * volumes_ml.max()))[owners]].min()
        kept &= np.bincount(owners, heights - base) >= 0
    return transform_points(np.column_stack(np.unravel_index(cells[kept[owners]], grid.shape)), grid.affine)


def crop_to_lungs(scan: Scan, grid: Grid, multiple: Sequence[int]) -> Grid | None:
    """The part of `grid` around the lungs' bounding box, or None if no pair of lungs is found.

    It starts on a multiple of the network's stride, so that anchors fall where they would without the crop.
    """
    points = lung_points(scan)
    if len(points) * MASK_MM**3 < _MIN_LUNGS_ML * 1000 or np.ptp(points[:, 0]) < _MIN_WIDTH_MM:
        return None
    voxels = grid.to_indices(points)
    low, high = voxels.min(0), voxels.max(0)
    margin = _MARGIN_MM / grid.spacing
    # The scan's status describes the lungs that the plausibility checks found, so those must be searched too.
    found = scan.lung_points
    if found is None:
        found = segment(scan.hu, Grid(scan.hu.shape, scan.affine)).lung_points
    checked = grid.to_indices(found[:: 1 + len(found) // _MAX_CHECKED_POINTS])
    if not len(checked):
        return None
    if ((checked < low - margin / 2) | (checked > high + margin / 2)).any(axis=1).mean() > _MAX_SHARE_OUTSIDE:
        low, high = np.minimum(low, checked.min(0)), np.maximum(high, checked.max(0))
    start = np.floor((low - margin) / multiple).clip(0) * multiple
    stop = np.minimum(np.ceil((high + margin) / multiple) * multiple, grid.shape)
    return Grid(tuple(int(side) for side in stop - start), np.c_[grid.affine[:, :3], grid.affine @ [*start, 1]])
