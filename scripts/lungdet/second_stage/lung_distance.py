"""How far a point lies from the lungs, which tells bowel and clothing from nodules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from lungdet.geometry import to_indices, voxel_spacing
from lungdet.preprocess.volume import MIN_PAIR_MM, Volume

_MIN_LUNGS_ML = 1000
_DOUBTS = ("crop", "one_lung", "interrupted_lungs")


@dataclass(frozen=True, eq=False)
class LungDistance:
    """Call it with (N, 3) points in LPS mm."""

    distances_mm: np.ndarray
    affine: np.ndarray

    @classmethod
    def of(cls, volume: Volume, window_hu: Sequence[float]) -> Self | None:
        """None unless a whole pair of lungs is found: a part that was missed would count as far away."""
        if any(event.is_error or event.kind in _DOUBTS for event in volume.events):
            return None
        lungs = volume.find_lungs(window_hu)
        if lungs.volume_ml < _MIN_LUNGS_ML or np.ptp(lungs.points()[:, 0]) < MIN_PAIR_MM:
            return None
        return cls(ndimage.distance_transform_edt(~lungs.mask, sampling=voxel_spacing(lungs.affine)), lungs.affine)

    def __call__(self, points_mm: np.ndarray) -> np.ndarray:
        return ndimage.map_coordinates(self.distances_mm, to_indices(points_mm, self.affine).T, order=1, mode="nearest")
