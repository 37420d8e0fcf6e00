"""Which of the lumps that the mass network outlines are masses: tissue that takes the place of lung, and ends."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungdet.geometry import ball_diameter

MIN_MASS_MM, MAX_MASS_MM = 28.0, 125.0  # diameters of a ball of equal volume
# Where a mass lies against an organ the network is unsure, so its edge is followed down to a low probability.
EDGE_PROBABILITY, INSIDE = 0.1, 0.5
_DENSE_HU, _FAT_HU = -450, (-150, -55)
_CORE_ML = 4.0  # a ball of 20 mm
_DOUBTFUL_SCORE, _MASS_SCORE, _CLEAR_SCORE = 0.3, 0.5, 0.75
_MIN_LUNG_AROUND, _MIN_LUNG_AROUND_DOME, _MAX_FAT = 0.35, 0.5, 0.6
_UPRIGHT_COSINE = 0.8


@dataclass(frozen=True, eq=False)
class Lump:
    """A part of the coarse grid that may be a mass."""

    inside: np.ndarray
    score: float  # the probability that its core reaches
    is_mass: bool  # if not, it cannot be told from an organ or an airless lobe

    @property
    def is_clear(self) -> bool:
        """Whether it is a mass that needs no warning."""
        return self.is_mass and self.score >= _CLEAR_SCORE

    @property
    def box(self) -> np.ndarray:
        """Centre and size in voxels, of the ellipsoid with the same spread, which a thin spur does not stretch."""
        voxels = np.argwhere(self.inside)
        return np.r_[voxels.mean(0), 2 * np.sqrt(5 * voxels.var(0))]


def find_lumps(probability: np.ndarray, hu: np.ndarray, voxel_ml: float) -> list[Lump]:
    """Those of a mass's size or more, from the network's `probability` of a mass in each voxel."""
    parts, _ = ndimage.label((probability > INSIDE) | ((probability > EDGE_PROBABILITY) & (hu > _DENSE_HU)))
    sizes_mm = ball_diameter(1000 * voxel_ml * np.bincount(parts.ravel())[1:])
    lumps = []
    for index in np.flatnonzero(sizes_mm >= MIN_MASS_MM):
        inside = parts == index + 1
        score = float(np.sort(probability[inside])[-round(_CORE_ML / voxel_ml)])
        if score >= _DOUBTFUL_SCORE:
            is_mass = score >= _MASS_SCORE and sizes_mm[index] <= MAX_MASS_MM and _is_like_a_mass(inside, hu)
            lumps.append(Lump(inside, score, bool(is_mass)))
    return lumps


def _is_like_a_mass(inside: np.ndarray, hu: np.ndarray) -> bool:
    """An organ goes on into other tissue on most sides, a dome has lung only above it, and fat has its own density."""
    near = ndimage.binary_dilation(inside)
    around = ndimage.binary_dilation(near) & ~near
    lung = around & (hu < _DENSE_HU)
    if lung.sum() <= _MIN_LUNG_AROUND * around.sum():
        return False
    to_lung = np.argwhere(lung).mean(0) - np.argwhere(around).mean(0)  # the third axis runs to the head
    if to_lung[2] > _UPRIGHT_COSINE * np.linalg.norm(to_lung) and lung.sum() < _MIN_LUNG_AROUND_DOME * around.sum():
        return False
    interior_hu = hu[ndimage.binary_erosion(inside)]
    fat = np.count_nonzero((interior_hu > _FAT_HU[0]) & (interior_hu < _FAT_HU[1]))
    return bool(fat <= _MAX_FAT * len(interior_hu))
