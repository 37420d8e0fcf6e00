"""How far a point lies from the lungs, which tells bowel and clothing from nodules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from lungdet.anatomy.segmentation import segment
from lungdet.geometry import to_indices
from lungdet.preprocess.volume import Volume, to_hu
from lungdet.scans.grid import Grid

_STEP = 2  # the segmentation reads one voxel in every 4 mm
_MIN_LUNGS_ML, _MIN_WIDTH_MM = 1000, 190
_DOUBTS = ("crop", "one_lung", "interrupted_lungs")


@dataclass(frozen=True, eq=False)
class LungDistance:
    distances_mm: np.ndarray
    affine: np.ndarray

    @classmethod
    def of(cls, volume: Volume, window_hu: Sequence[float]) -> Self | None:
        """None unless a whole pair of lungs is found: a part that was missed would count as far away."""
        if any(event.is_error or event.kind in _DOUBTS for event in volume.events):
            return None
        hu = to_hu(volume.image[::_STEP, ::_STEP, ::_STEP].cpu().numpy(), window_hu)
        grid = Grid(hu.shape, volume.affine @ np.diag([_STEP, _STEP, _STEP, 1]))
        if (grid.spacing * grid.shape).max() < _MIN_WIDTH_MM:
            return None
        cells = segment(hu, grid)
        points = cells.lung_points
        if len(points) * cells.grid.spacing.prod() < _MIN_LUNGS_ML * 1000 or np.ptp(points[:, 0]) < _MIN_WIDTH_MM:
            return None
        return cls(ndimage.distance_transform_edt(~cells.lungs, sampling=cells.grid.spacing), cells.grid.affine)

    def __call__(self, points_mm: np.ndarray) -> np.ndarray:
        return ndimage.map_coordinates(self.distances_mm, to_indices(points_mm, self.affine).T, order=1, mode="nearest")
