"""Noise, density and slice thickness, for all networks. Each chooses its own ranges."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate


def add_noise(image: Tensor, deviation: float, rng: np.random.Generator) -> Tensor:
    """White Gaussian noise, drawn on the image's device."""
    if image.is_cpu:
        return image + deviation * torch.from_numpy(rng.standard_normal(image.shape, np.float32))
    generator = torch.Generator(image.device).manual_seed(int(rng.integers(2**63)))
    return image + deviation * torch.empty_like(image).normal_(generator=generator)


def smooth_noise(shape: Sequence[int], grain: float, rng: np.random.Generator) -> Tensor:
    """Noise with a standard deviation near 1, whose features are `grain` voxels across."""
    knots = torch.from_numpy(rng.standard_normal([int(side / grain) + 2 for side in shape], np.float32))
    return 1.7 * interpolate(knots[None, None], tuple(shape), mode="trilinear", align_corners=True)[0, 0]


def shift_density(image: Tensor, lung: float | Tensor, tissue: float, levels: tuple[float, float]) -> Tensor:
    """Another depth of breath and dose of contrast agent: a linear shift, of `lung` and `tissue` at their `levels`."""
    lung_level, tissue_level = levels
    return image + lung + (tissue - lung) * (image - lung_level) / (tissue_level - lung_level)


def blend_neighbours(image: Tensor, axis: int, weight: float) -> Tensor:
    """Give `weight` to each of a voxel's two neighbours along `axis`. Under 0 it sharpens."""
    distance = _distances(image, axis)
    return _filter(image, axis, (distance == 0) * (1 - 2 * weight) + (distance == 1) * weight)


def thicken_slices(image: Tensor, width: float) -> Tensor:
    """A triangular slice profile. `width` is its full width at half maximum, in voxels."""
    return _filter(image, 2, (1 - _distances(image, 2) / max(width, 1)).clamp_min(0))


def _distances(image: Tensor, axis: int) -> Tensor:
    indices = torch.arange(image.shape[axis], device=image.device)
    return (indices[:, None] - indices).abs()


def _filter(image: Tensor, axis: int, weights: Tensor) -> Tensor:
    weights = weights / weights.sum(1, keepdim=True)
    if axis == 0:
        return torch.einsum("ai,ijk->ajk", weights, image)
    if axis == 1:
        return weights @ image
    return image @ weights.T
