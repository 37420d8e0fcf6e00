"""A scan as the network takes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lungdet.preprocess.lungs import crop_to_lungs
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Event, Scan

_WORTH_CROPPING = 0.9


@dataclass(frozen=True, eq=False)
class Volume:
    image: Tensor  # (X, Y, Z), 0..1
    affine: np.ndarray  # voxel to LPS mm
    events: tuple[Event, ...]
    note: str  # for the log: how much of the scan it holds


def scaled(hu: Tensor, window_hu: Sequence[float]) -> Tensor:
    """To 0..1, in place."""
    low, high = window_hu
    return hu.sub_(low).div_(high - low).clamp_(0, 1)


def to_volume(
    scan: Scan, spacing_mm: Sequence[float], window_hu: Sequence[float], multiple: Sequence[int], *, crop: bool
) -> Volume:
    grid, note = covering_grid(scan, spacing_mm), "whole volume"
    if crop:
        lungs = crop_to_lungs(scan, grid, multiple)
        if lungs is None:
            note += ", as no pair of lungs was found"
        elif (share := math.prod(lungs.shape) / math.prod(grid.shape)) > _WORTH_CROPPING:
            note += ", as it is already cropped"
        else:
            grid, note = lungs, f"lungs, {share:.0%} of the volume"
    return Volume(scaled(torch.from_numpy(resample(scan, grid)), window_hu), grid.affine, scan.events, note)
