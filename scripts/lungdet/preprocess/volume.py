"""The network's input: a scan that is resampled, cropped to the lungs and scaled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lungdet.preprocess.lungs import crop_to_lungs
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Event, Scan

_WORTH_CROPPING = 0.9

Values = TypeVar("Values", Tensor, np.ndarray)


@dataclass(frozen=True, eq=False)
class Volume:
    image: Tensor  # (X, Y, Z), 0..1
    affine: np.ndarray  # voxel to LPS mm
    events: tuple[Event, ...]
    note: str  # for the log: how much of the scan it holds


def scaled(hu: Tensor, window_hu: Sequence[float]) -> Tensor:
    """Scale the window to 0..1 and clip, in place."""
    low, high = window_hu
    return hu.sub_(low).div_(high - low).clamp_(0, 1)


def to_hu(image: Values, window_hu: Sequence[float]) -> Values:
    """The inverse of `scaled`, as a copy."""
    low, high = window_hu
    return image * (high - low) + low


def to_volume(
    scan: Scan, spacing_mm: Sequence[float], window_hu: Sequence[float], multiple: Sequence[int], *, crop: bool
) -> Volume:
    grid, note = covering_grid(scan, spacing_mm), "whole volume"
    if crop:
        # The lungs' box is no guide where a lung is airless, or where the scan is not what it should be.
        # A wrong spacing leaves the lungs visible, and can make the whole volume many times larger.
        unusable = {event.kind for event in scan.events if event.status == "degenerate"} - {"odd_spacing"}
        doubted = bool(unusable) or any(event.kind in ("one_lung", "interrupted_lungs") for event in scan.events)
        lungs = None if doubted else crop_to_lungs(scan, grid, multiple)
        if doubted:
            note += ", as the lungs may not all be visible"
        elif lungs is None:
            note += ", as no pair of lungs was found that is large enough to crop to"
        elif (share := math.prod(lungs.shape) / math.prod(grid.shape)) > _WORTH_CROPPING:
            note += ", as it is already cropped"
        else:
            grid, note = lungs, f"lungs, {share:.0%} of the volume"
    return Volume(scaled(torch.from_numpy(resample(scan, grid)), window_hu), grid.affine, scan.events, note)
