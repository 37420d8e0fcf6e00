"""One place in two scans: aligned by what surrounds it, and then compared voxel by voxel."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from lungdet.followup.images import correlations, sampled, texture
from lungdet.followup.registration import Registration
from lungdet.measurement.crops import centred_affine
from lungdet.measurement.outlines import interpolated
from lungdet.records import Outline, Scan
from lungdet.scans.grid import Grid

_MIN_SIMILARITY = 0.5
_SURROUNDINGS_MM = (16.0, 30.0)  # the wider is for lung that has hardly a vessel
_SEARCH_MM, _GAP_MM = 6.0, 2.0
_MOST_VOXELS = 48  # along a side, so that a mass costs little more than a nodule
_COST_OF_MM2 = 0.004  # in correlation: along a smooth wall, any shift would fit
_CONTEXT_MM, _SMOOTHING_MM = 11.0, 0.9
_TISSUE_HU, _LUNG_HU = 60.0, -600.0
_OBSCURED_HU = 170.0
_MIN_CONTRAST_HU, _FADED = 50.0, 0.55


class Alignment(NamedTuple):
    """How the neighbourhood of one place lies in the other scan."""

    affine: np.ndarray  # from LPS mm to LPS mm
    similarity: float  # the correlation of the surroundings' fine detail

    @property
    def is_trusted(self) -> bool:
        """Whether the two scans show the same surroundings."""
        return self.similarity >= _MIN_SIMILARITY


def align(first: Scan, second: Scan, registration: Registration, centre: np.ndarray, radius_mm: float) -> Alignment:
    """Refine `registration` around `centre`. The ball of `radius_mm` has no say, as it may have changed."""
    for width_mm in _SURROUNDINGS_MM:
        alignment = _aligned(first, second, registration, centre, radius_mm, radius_mm + width_mm)
        if alignment.is_trusted:
            break
    return alignment


def _aligned(
    first: Scan, second: Scan, registration: Registration, centre: np.ndarray, radius_mm: float, outer_mm: float
) -> Alignment:
    grid, distances = _cube(centre, outer_mm + _SEARCH_MM, 2.0)
    voxel_mm = grid.spacing[0]
    shell = (distances > radius_mm + _GAP_MM) & (distances < outer_mm)
    points = grid.to_world(np.argwhere(shell)[:: 1 + shell.sum() // 200])
    affine = np.eye(4)
    affine[:3] = np.linalg.lstsq(np.c_[points, np.ones(len(points))], registration(points), rcond=None)[0].T

    ours, we_scanned = sampled(first, grid)
    theirs, they_scanned = sampled(second, Grid(grid.shape, affine @ grid.affine))
    scores, counts = correlations(texture(ours, voxel_mm), shell & we_scanned, texture(theirs, voxel_mm), they_scanned)
    scores[counts < 0.15 * shell.sum()] = 0
    reach = int(np.ceil(_SEARCH_MM / voxel_mm))
    scores = scores[(slice(grid.shape[0] - 1 - reach, grid.shape[0] + reach),) * 3]
    shifts_mm = (np.indices(scores.shape) - reach) * voxel_mm
    peak = _peak(scores - _COST_OF_MM2 * (shifts_mm**2).sum(0))
    affine[:3, 3] += affine[:3, :3] @ ((peak - reach) * voxel_mm)
    return Alignment(affine, float(scores[tuple(peak.round().astype(int))]))


def _cube(centre: np.ndarray, half_mm: float, finest_mm: float) -> tuple[Grid, np.ndarray]:
    """A grid around `centre`, and each voxel's distance from it."""
    voxel_mm = max(finest_mm, 2 * half_mm / _MOST_VOXELS)
    half = round(half_mm / voxel_mm)
    shape = (2 * half + 1,) * 3
    distances = np.linalg.norm(np.indices(shape) - half, axis=0) * voxel_mm
    return Grid(shape, centred_affine(centre, np.eye(3) * voxel_mm, shape)), distances


def _peak(scores: np.ndarray) -> np.ndarray:
    """The place of the maximum, between voxels by a parabola along each axis."""
    index = np.array(np.unravel_index(scores.argmax(), scores.shape))
    padded, peak = np.pad(scores, 1, "reflect"), index.astype(float)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        before, at, after = (padded[tuple(index + 1 + side * step)] for side in (-1, 0, 1))
        peak[axis] += 0.5 * (after - before) / max(2 * at - before - after, 1e-9)
    return peak


class Opacity(NamedTuple):
    """What one scan shows within an outline, against the other scan."""

    kept: float  # the share of it that the other scan has too: 1 if it is unchanged, and 0 if that has only lung
    denser_hu: float  # the most by which it exceeds the other scan


@dataclass(frozen=True, eq=False)
class Difference:
    """Two scans around one place, on one grid. Unlike an outline, a sum of HU is the same at any blur."""

    grids: tuple[Grid, Grid]  # the same voxels, in each scan's millimetres
    excess_hu: tuple[np.ndarray, np.ndarray]  # over the lung around
    gain_hu: np.ndarray  # from the first scan to the second
    scanned: np.ndarray  # in both
    blur_mm2: np.ndarray  # by how much the second scan's blur has the larger variance: in the plane, and across it
    is_obscured: bool  # whether the lung around it differs by more than breathing explains

    @classmethod
    def of(cls, first: Scan, second: Scan, affine: np.ndarray, centre: np.ndarray, radius_mm: float) -> Self:
        """The surroundings show how breath, kernel and contrast agent differ, and that is taken out of `gain_hu`."""
        grid, distances = _cube(centre, radius_mm + _CONTEXT_MM, 1.0)
        grids, voxel_mm = (grid, Grid(grid.shape, affine @ grid.affine)), grid.spacing[0]
        (ours, we_scanned), (theirs, they_scanned) = sampled(first, grids[0]), sampled(second, grids[1])
        ours, theirs = (
            ndimage.gaussian_filter(hu, _SMOOTHING_MM / voxel_mm).clip(max=_TISSUE_HU) for hu in (ours, theirs)
        )
        scanned = we_scanned & they_scanned
        around = scanned & (distances > radius_mm + _GAP_MM)

        mean = (ours + theirs) / 2
        slopes = np.gradient(mean, voxel_mm)
        bends = [np.gradient(slope, voxel_mm, axis=axis) for axis, slope in enumerate(slopes)]
        causes = np.stack([(bends[0] + bends[1]) / 2, bends[2] / 2, *slopes, (_TISSUE_HU - mean) / 10], -1)
        known, gain = causes[around].astype(np.float64), theirs - ours
        ridge = 5 * max(len(known), 1) * np.eye(causes.shape[-1])
        weights = np.linalg.solve(known.T @ known + ridge, known.T @ gain[around])
        excess = (ours - _lung_hu(ours[around]), theirs - _lung_hu(theirs[around]))
        in_lung = np.abs(gain[around & (np.minimum(ours, theirs) < _LUNG_HU)])
        is_obscured = bool(len(in_lung) and np.quantile(in_lung, 0.75) > _OBSCURED_HU)
        return cls(grids, excess, gain - causes @ weights, scanned, weights[:2], is_obscured)

    def _inside(self, outline: Outline, side: int) -> np.ndarray:
        fraction = interpolated(outline, self.gain_hu.shape, self.grids[side].affine)
        return fraction >= max(min(0.5, fraction.max()), 1e-3)

    def scanned_share(self, outline: Outline) -> float:
        """How much of an outline in the first scan both scans hold."""
        inside = self._inside(outline, 0)
        return float(self.scanned[inside].sum() / max(inside.sum(), 1))

    def opacity(self, outline: Outline, side: int) -> Opacity | None:
        """Within an outline in the first scan (0) or the second (1). None if it is too faint or obscured."""
        inside = self._inside(outline, side)
        if self.is_obscured or not inside.any() or (own_hu := self.excess_hu[side][inside].mean()) < _MIN_CONTRAST_HU:
            return None
        lead_hu = self.gain_hu[inside] if side else -self.gain_hu[inside]
        return Opacity(float(1 - lead_hu.mean() / own_hu), float(lead_hu.max()))

    def stands_out(self, outline: Outline, side: int) -> bool:
        """Whether an opacity fades in every direction, as a vessel or a bulge of the wall does not."""
        inside = self._inside(outline, side)
        near = ndimage.binary_dilation(inside, iterations=2)
        rim, excess_hu = ndimage.binary_dilation(near) & ~near, self.excess_hu[side]
        peak_hu = excess_hu[inside].max(initial=0)
        return bool(peak_hu > 2 * _MIN_CONTRAST_HU and excess_hu[rim].max(initial=0) < _FADED * peak_hu)


def _lung_hu(around: np.ndarray) -> float:
    lung = around[around < _LUNG_HU]
    return float(np.median(lung)) if len(lung) else _LUNG_HU
