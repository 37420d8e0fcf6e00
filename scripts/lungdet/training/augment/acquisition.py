"""Intensity augmentation: the patch as another scanner or protocol might have given it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lungdet.training.augment import intensity
from lungdet.training.augment.patches import Patch

Range = tuple[float, float]
_LEVELS_HU = (-850, 50)  # of lung and tissue, where their shifts apply in full
_LUNG_WINDOW_HU, _LUNG_VOXEL_MM = 1300, 0.7  # no built-in architecture has a narrower window, or finer voxels


@dataclass
class Acquisition:
    """What was drawn for one patch. The defaults change nothing."""

    noise_hu: float = 0.0
    noise_start: int = 0
    kernel_weight: float = 0.0
    thickness: float = 0.0  # in voxels
    lung_shift_hu: np.ndarray = field(default_factory=lambda: np.zeros((3, 3, 3)))  # across the patch
    tissue_shift_hu: float = 0.0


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
        drawn = self.draw(patch.spacing_mm, patch.window_hu, patch.rng)
        return patch.with_hu(acquired(patch.hu[None], [drawn])[0])

    def draw(self, spacing_mm: np.ndarray, window_hu: Sequence[float], rng: np.random.Generator) -> Acquisition:
        """For `acquired`."""
        hu_scale = mm_scale = 1.0
        if self.follow_plan:
            hu_scale = min(1.0, (window_hu[1] - window_hu[0]) / _LUNG_WINDOW_HU)
            mm_scale = min(1.0, spacing_mm.min() / _LUNG_VOXEL_MM)
        drawn = Acquisition()
        if rng.random() < self.noise_prob:
            drawn.noise_hu = hu_scale * rng.uniform(*self.noise_hu) * rng.random() ** 0.5
            drawn.noise_start = intensity.noise_start(rng)
        if rng.random() < self.kernel_prob:
            drawn.kernel_weight = rng.uniform(*self.kernel_weight)
        if rng.random() < self.thickness_prob:
            drawn.thickness = mm_scale * rng.uniform(*self.thickness_mm) / spacing_mm[2]
        if rng.random() < self.density_prob:
            drawn.lung_shift_hu += hu_scale * rng.uniform(*self.lung_shift_hu)
            drawn.tissue_shift_hu = hu_scale * rng.uniform(*self.tissue_shift_hu)
            if rng.random() < self.uneven_prob:
                drawn.lung_shift_hu += hu_scale * rng.normal(0, self.uneven_hu, (3, 3, 3))
        return drawn


def acquired(hu: Tensor, drawn: Sequence[Acquisition]) -> Tensor:
    """Patches (B, X, Y, Z), each with its own acquisition. It works on any device, and never waits for it."""
    shape = hu.shape[1:]

    def column(values: Any, dtype: type = np.float32) -> Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(hu.device, non_blocking=True)

    if any(one.noise_hu for one in drawn):  # first, so that the kernel filters it too
        noise = intensity.stored_noise(shape, hu.device)[column([one.noise_start for one in drawn], np.int64)]
        hu = hu.addcmul(noise.view(hu.shape), column([one.noise_hu for one in drawn]).view(-1, 1, 1, 1))
    if any(one.kernel_weight for one in drawn):
        for axis in (0, 1):
            filters = [intensity.neighbour_filter(shape[axis], one.kernel_weight) for one in drawn]
            hu = intensity.filtered(hu, axis, torch.stack(filters))
    if any(one.thickness for one in drawn):
        hu = intensity.filtered(hu, 2, torch.stack([intensity.slice_filter(shape[2], one.thickness) for one in drawn]))
    if any(one.tissue_shift_hu or one.lung_shift_hu.any() for one in drawn):
        lung = interpolate(column([one.lung_shift_hu for one in drawn])[None], shape, mode="trilinear")[0]
        tissue = column([one.tissue_shift_hu for one in drawn]).view(-1, 1, 1, 1)
        hu = intensity.shift_density(hu, lung, tissue, _LEVELS_HU)
    return hu
