"""Intensity augmentation: the patch as another scanner or protocol might have given it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lungdet.training.augment.intensity import add_noise, blend_neighbours, shift_density, thicken_slices
from lungdet.training.augment.patches import Patch

Range = tuple[float, float]
_LEVELS_HU = (-850, 50)  # of lung and tissue, where their shifts apply in full
_LUNG_WINDOW_HU, _LUNG_VOXEL_MM = 1300, 0.7  # no built-in architecture has a narrower window, or finer voxels


@dataclass(frozen=True, kw_only=True)
class RandAcquisitiond:
    """Random noise, reconstruction kernel, slice thickness and density. Nothing moves, so boxes stay as they are.

    Args:
        noise_prob: The probability of Gaussian noise.
        noise_hu: The range of its standard deviation. That is then multiplied by the root of a uniform number, so
            that faint noise is common.
        kernel_prob: The probability of a softer or sharper kernel in the axial plane.
        kernel_weight: The range of the weight of each of a voxel's two neighbours. Under 0 it sharpens.
        thickness_prob: The probability of thicker slices.
        thickness_mm: The range of their thickness.
        density_prob: The probability of a shift in density.
        lung_shift_hu: The range of the shift at -850 HU, as from the depth of breath.
        tissue_shift_hu: The range of the shift at 50 HU, as from contrast agent.
        uneven_prob: The probability that the lung's shift varies with position, as from gravity or trapped air.
        uneven_hu: The standard deviation of that variation.
        follow_plan: The values above are for lung CT. Shrink those in HU with a narrower window, and those in mm with
            finer voxels.
    """

    noise_prob: float = 0.5
    noise_hu: Range = (5, 55)
    kernel_prob: float = 0.5
    kernel_weight: Range = (-0.25, 0.22)
    thickness_prob: float = 0.25
    thickness_mm: Range = (1.5, 3.5)
    density_prob: float = 0.6
    lung_shift_hu: Range = (-50, 80)
    tissue_shift_hu: Range = (-40, 70)
    uneven_prob: float = 0.4
    uneven_hu: float = 30
    follow_plan: bool = True

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {**data, **self.on_patch(Patch.from_dict(data)).to_dict()}

    def on_patch(self, patch: Patch) -> Patch:
        """The same as a call, without the conversion to and from MONAI's dictionary."""
        return patch.with_hu(self.apply(patch.hu, patch.spacing_mm, patch.rng, patch.window_hu))

    def apply(self, hu: Tensor, spacing_mm: np.ndarray, rng: np.random.Generator, window_hu: Sequence[float]) -> Tensor:
        """On any device, without waiting for it."""
        hu_scale = mm_scale = 1.0
        if self.follow_plan:
            hu_scale = min(1.0, (window_hu[1] - window_hu[0]) / _LUNG_WINDOW_HU)
            mm_scale = min(1.0, spacing_mm.min() / _LUNG_VOXEL_MM)
        if rng.random() < self.noise_prob:  # first, so that the kernel filters it too
            deviation = hu_scale * rng.uniform(*self.noise_hu) * rng.random() ** 0.5
            hu = add_noise(hu, deviation, rng)
        if rng.random() < self.kernel_prob:
            weight = rng.uniform(*self.kernel_weight)
            for axis in (0, 1):
                hu = blend_neighbours(hu, axis, weight)
        if rng.random() < self.thickness_prob:
            thickness_mm = mm_scale * rng.uniform(*self.thickness_mm)
            hu = thicken_slices(hu, thickness_mm / spacing_mm[2])
        if rng.random() < self.density_prob:
            lung: float | Tensor = rng.uniform(*self.lung_shift_hu)
            tissue = rng.uniform(*self.tissue_shift_hu)
            if rng.random() < self.uneven_prob:
                coarse = torch.from_numpy(rng.normal(lung, self.uneven_hu, (1, 1, 3, 3, 3)).astype(np.float32))
                lung = interpolate(coarse.to(hu.device, non_blocking=True), hu.shape, mode="trilinear")[0, 0]
            hu = shift_density(hu, hu_scale * lung, hu_scale * tissue, _LEVELS_HU)
        return hu
