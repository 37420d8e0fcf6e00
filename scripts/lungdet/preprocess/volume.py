"""The network's input: a scan that is resampled, cropped to the lungs and scaled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lungdet.anatomy.lungs import lungs_of
from lungdet.geometry import shifted_affine
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Event, Lungs, Scan
from lungdet.scans.grid import Grid

_WORTH_CROPPING = 0.9
_MIN_LUNGS_ML = 500
MIN_PAIR_MM = 190  # anything narrower may be one lung beside an airless one
_MARGIN_MM = 15.0  # the centre of a 30 mm tumour in the wall

Values = TypeVar("Values", Tensor, np.ndarray)


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan as the networks see it."""

    image: Tensor  # (X, Y, Z), 0..1
    affine: np.ndarray  # voxel to LPS mm
    events: tuple[Event, ...]
    note: str  # for the log: how much of the scan it holds
    lungs: Lungs | None = field(default=None, kw_only=True)  # the scan's

    def find_lungs(self, window_hu: Sequence[float]) -> Lungs:
        """The scan's lungs. Only where a host has brought a bare image, that is segmented."""
        return self.lungs or lungs_of(Scan(to_hu(self.image.cpu().numpy(), window_hu), self.affine))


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
    """`multiple` is the network's stride, and `crop` keeps only the box around the lungs where that is safe."""
    grid, note = covering_grid(scan, spacing_mm), "whole volume"
    if crop:
        grid, note = _cropped(scan, grid, multiple)
    image = scaled(torch.from_numpy(resample(scan, grid)), window_hu)
    return Volume(image, grid.affine, scan.events, note, lungs=scan.lungs)


def _cropped(scan: Scan, grid: Grid, multiple: Sequence[int]) -> tuple[Grid, str]:
    # The lungs' box is no guide where a lung is airless, or where the scan is not what it should be.
    # A wrong spacing leaves the lungs visible, and can make the whole volume many times larger.
    unusable = any(event.status == "degenerate" and event.kind != "odd_spacing" for event in scan.events)
    if unusable or any(event.kind in ("one_lung", "interrupted_lungs") for event in scan.events):
        return grid, "whole volume, as the lungs may not all be visible"
    if (lungs := crop_to_lungs(scan, grid, multiple)) is None:
        return grid, "whole volume, as no pair of lungs was found that is large enough to crop to"
    share = math.prod(lungs.shape) / math.prod(grid.shape)
    if share > _WORTH_CROPPING:
        return grid, "whole volume, as it is already cropped"
    return lungs, f"lungs, {share:.0%} of the volume"


def crop_to_lungs(scan: Scan, grid: Grid, multiple: Sequence[int]) -> Grid | None:
    """The part of `grid` around the lungs' bounding box, or None if no pair of lungs is found.

    It starts on a multiple of the network's stride, so that anchors fall where they would without the crop.
    """
    lungs = lungs_of(scan)
    if lungs.volume_ml < _MIN_LUNGS_ML or np.ptp(lungs.points()[:, 0]) < MIN_PAIR_MM:
        return None
    voxels = grid.to_indices(lungs.points(lungs.air))
    margin = _MARGIN_MM / grid.spacing
    start = np.floor((voxels.min(0) - margin) / multiple).clip(0) * multiple
    stop = np.minimum(np.ceil((voxels.max(0) + margin) / multiple) * multiple, grid.shape)
    return Grid(tuple(int(side) for side in stop - start), shifted_affine(grid.affine, start))
