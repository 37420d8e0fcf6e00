"""The one lung mask of a scan. It bounds the search, tells the side, and places pasted nodules."""

import numpy as np
from scipy import ndimage

from lungdet.anatomy.chest import is_small
from lungdet.anatomy.segmentation import Segmentation, neighbours, segment
from lungdet.records import Lungs, Scan
from lungdet.scans.grid import Grid

_AERATED_HU = (-950, -600)  # room air and gas are darker
_MIN_POCKET_ML = 5
_ENCLOSED = 5  # of the six directions, those in which there is tissue


def lungs_of(scan: Scan) -> Lungs:
    """Those that were found when the scan was checked. Only a scan without them is segmented."""
    return scan.lungs or find_lungs(segment(scan.hu, Grid(scan.hu.shape, scan.affine)))


def find_lungs(cells: Segmentation) -> Lungs:
    """Where the scan's edge cuts a lung open, no tissue encloses it. That part is known by its density."""
    low, high = _AERATED_HU
    aerated = cells.air & (neighbours((cells.hu > low) & (cells.hu < high)) > 13)
    if is_small(cells.grid):  # a crop has no table, whose foam is as dense as lung
        mask = cells.lungs | aerated
    else:
        mask = ndimage.binary_propagation(cells.lungs, mask=cells.lungs | aerated)
    return Lungs(mask, mask | _pockets_beside(mask, cells), cells.tissue, cells.grid.affine)


def _pockets_beside(lungs: np.ndarray, cells: Segmentation) -> np.ndarray:
    """The other air in the body. A pocket that lies mostly below the lungs is stomach or bowel."""
    if not lungs.any():
        return lungs
    base_mm = cells.grid.to_world(np.argwhere(lungs))[:, 2].min()
    air = cells.air & (cells.walls >= _ENCLOSED) & ~lungs
    labels, count = ndimage.label(air)
    owners = labels[air]
    heights_mm = cells.grid.to_world(np.argwhere(air))[:, 2] - base_mm
    volumes_ml = np.bincount(owners, minlength=count + 1) * cells.grid.spacing.prod() / 1000
    is_beside = np.bincount(owners, heights_mm, minlength=count + 1) >= 0
    return (is_beside & (volumes_ml >= _MIN_POCKET_ML))[labels]
