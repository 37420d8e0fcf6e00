"""Noise, density and slice thickness, for all networks. Each chooses its own ranges."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

_NOISE_STARTS = 2**21


def add_noise(image: Tensor, deviation: float, rng: np.random.Generator) -> Tensor:
    """White Gaussian noise, drawn on the image's device."""
    if image.is_cpu:
        return image + deviation * torch.from_numpy(rng.standard_normal(image.shape, np.float32))
    generator = torch.Generator(image.device).manual_seed(int(rng.integers(2**63)))
    return image + deviation * torch.empty_like(image).normal_(generator=generator)


def noise_start(rng: np.random.Generator) -> int:
    """A row of `stored_noise`."""
    return int(rng.integers(_NOISE_STARTS))


def stored_noise(shape: Sequence[int], device: torch.device | None = None) -> Tensor:
    """(starts, voxels): overlapping stretches of one white noise. Looking it up is far quicker than drawing it."""
    voxels = math.prod(shape)
    return _noise(-(-voxels // _NOISE_STARTS), device or torch.device("cpu")).unfold(0, voxels, 1)


@functools.cache
def _noise(lengths: int, device: torch.device) -> Tensor:
    values = np.random.default_rng(0).standard_normal((1 + lengths) * _NOISE_STARTS, np.float32)
    return torch.from_numpy(values).to(device)


def smooth_noise(shape: Sequence[int], grain: float, rng: np.random.Generator) -> Tensor:
    """Noise with a standard deviation near 1, whose features are `grain` voxels across."""
    knots = torch.from_numpy(rng.standard_normal([int(side / grain) + 2 for side in shape], np.float32))
    return 1.7 * interpolate(knots[None, None], tuple(shape), mode="trilinear", align_corners=True)[0, 0]


def shift_density(image: Tensor, lung: float | Tensor, tissue: float | Tensor, levels: tuple[float, float]) -> Tensor:
    """Another depth of breath and dose of contrast agent: a linear shift, of `lung` and `tissue` at their `levels`."""
    lung_level, tissue_level = levels
    return image + lung + (tissue - lung) * (image - lung_level) / (tissue_level - lung_level)


def blend_neighbours(image: Tensor, axis: int, weight: float) -> Tensor:
    """Give `weight` to each of a voxel's two neighbours along `axis`. Under 0 it sharpens."""
    return filtered(image, axis, neighbour_filter(image.shape[axis], weight))


def thicken_slices(image: Tensor, width: float) -> Tensor:
    """A triangular slice profile. `width` is its full width at half maximum, in voxels."""
    return filtered(image, 2, slice_filter(image.shape[2], width))


def neighbour_filter(side: int, weight: float) -> Tensor:
    """The matrix of `blend_neighbours`."""
    distance = _distances(side)
    return (distance == 0) * (1 - 2 * weight) + (distance == 1) * weight


def slice_filter(side: int, width: float) -> Tensor:
    """The matrix of `thicken_slices`."""
    return (1 - _distances(side) / max(width, 1)).clamp_min(0)


def filtered(image: Tensor, axis: int, weights: Tensor) -> Tensor:
    """An (X, Y, Z) image and a matrix, or a batch of each. The matrix is on the CPU, and is normalised here."""
    weights = (weights / weights.sum(-1, keepdim=True)).to(image.device, non_blocking=True)
    if axis == 0:
        return (weights @ image.flatten(-2)).view(image.shape)
    if axis == 1:
        return weights.unsqueeze(-3) @ image
    return (image.flatten(-3, -2) @ weights.mT).view(image.shape)


def _distances(side: int) -> Tensor:
    indices = torch.arange(side)
    return (indices[:, None] - indices).abs()
