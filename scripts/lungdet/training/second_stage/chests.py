"""A whole scan at the mass network's resolution, with a mask of its lungs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungdet.geometry import to_indices, transform_points, voxel_spacing
from lungdet.preprocess.volume import Volume, to_hu
from lungdet.records import Findings
from lungdet.second_stage.mass_network import COARSE_MM, coarsen

_LUNG_HU, _HILUM_MM = -350.0, 35.0
_GAS_HU, _LEAST_GAS, _LUNG_CLEARANCE_VOXELS = -500.0, 0.25, 4
_LUMP_SIZES_MM, _LUMP_SCORE = (6.0, 9.0, 14.0), 0.15  # as if the detector had given them these


@dataclass(frozen=True, eq=False)
class Chest:
    """Arrays on the coarse grid, and its affine."""

    hu: np.ndarray
    lungs: np.ndarray  # with their vessels
    in_body: np.ndarray
    affine: np.ndarray

    @property
    def lung_points(self) -> np.ndarray:
        """(N, 3) in LPS mm."""
        return transform_points(np.argwhere(self.lungs), self.affine)

    @property
    def abdomen(self) -> np.ndarray:
        """What has lung above it and none below, under the lungs' middle. The third axis runs to the head."""
        below = self.lungs.cumsum(2)
        is_low = below.sum((0, 1)) < 0.4 * self.lungs.sum()
        return (below == 0) & self.lungs.any(2, keepdims=True) & is_low

    @property
    def hila(self) -> np.ndarray:
        """A tube from side to side, in which the bronchi and vessels enter the lungs."""
        _, y, z = ndimage.center_of_mass(self.lungs) if self.lungs.any() else (0, 0, 0)
        _, rows, levels = np.indices(self.lungs.shape)
        return np.hypot(rows - y, (levels - z) / 1.3) * COARSE_MM < _HILUM_MM

    @property
    def mediastinum(self) -> np.ndarray:
        """What has lung on its left and on its right, and is thicker than a vessel."""
        between = _between(self.lungs, 0) & ~self.lungs & ~self.abdomen
        return between & ndimage.maximum_filter(ndimage.minimum_filter(between, (3, 1, 3)), (3, 3, 3))


def coarse_chest(volume: Volume, window_hu: Sequence[float]) -> Chest:
    """`volume` was scaled from `window_hu`. Its lung mask is grown to the wall on the coarse grid."""
    image, to_volume = coarsen(volume.image, voxel_spacing(volume.affine))
    hu, affine = to_hu(image.numpy(), window_hu), volume.affine @ to_volume
    points = to_indices(volume.find_lungs(window_hu).points(), affine)
    lungs = np.zeros(hu.shape, bool)
    lungs[tuple(points.round().astype(int).clip(0, np.array(hu.shape) - 1).T)] = True
    lungs = ndimage.binary_propagation(lungs, mask=ndimage.binary_dilation(lungs, iterations=2) & (hu < _LUNG_HU))
    thick = ndimage.binary_erosion(hu >= _LUNG_HU, border_value=1)
    parts, _ = ndimage.label(thick)
    body = parts == 1 + np.bincount(parts.ravel(), minlength=2)[1:].argmax()
    in_body = _between(body, 0) & _between(body, 1)
    vessels = ndimage.binary_closing(lungs, iterations=2) & ~ndimage.binary_dilation(thick)
    return Chest(hu, lungs | vessels, in_body, affine)


def lumps_in_gas(chest: Chest) -> Findings:
    """Tissue that bowel gas surrounds, most surrounded first. It looks like a nodule, and chests show little of it."""
    far_from_lungs = ~ndimage.binary_dilation(chest.lungs, iterations=_LUNG_CLEARANCE_VOXELS)
    gas = ndimage.uniform_filter(((chest.hu < _GAS_HU) & chest.in_body & far_from_lungs).astype(np.float32), 3)
    gas *= (chest.hu >= _GAS_HU) & chest.in_body & far_from_lungs
    peaks = (gas >= _LEAST_GAS) & (gas == ndimage.maximum_filter(gas, 2))
    centres = transform_points(np.argwhere(peaks)[np.argsort(-gas[peaks], kind="stable")], chest.affine)
    sizes = np.resize(_LUMP_SIZES_MM, len(centres))
    return Findings.of(np.c_[centres, sizes, sizes, sizes], scores=np.full(len(centres), _LUMP_SCORE))


def _between(mask: np.ndarray, axis: int) -> np.ndarray:
    """The voxels that have some of `mask` on both sides along `axis`."""
    before = mask.cumsum(axis)
    return (before > 0) & (before < mask.sum(axis, keepdims=True))
