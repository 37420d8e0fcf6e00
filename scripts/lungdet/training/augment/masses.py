"""Draws masses, consolidation and effusions into a coarse patch of a chest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from lungdet.preprocess.resampling import open_grid, sample_grid
from lungdet.training.augment.intensity import smooth_noise
from lungdet.training.augment.stamps import LUNG_HU, Stamp
from lungdet.training.augment.synthetic import direction

MIN_MM, MAX_MM = 22.0, 110.0
_MIN_IN_LUNG = 0.3  # of a mass's volume
_MIN_FREE_SURFACE = 0.15  # a mass with less lung around it looks like the liver or the heart
_ATTEMPTS = 6
_WALL_PROB, _SMOOTH_PROB, _INVASION_PROB = 0.65, 0.25, 0.4
_HALO_PROB, _NECROSIS_PROB, _CAVITY_PROB = 0.45, 0.25, 0.1
_BAND_PROB, _BAND_LENGTH_MM, _BAND_THICKNESS_MM = 0.35, (15.0, 60.0), (3.0, 14.0)
_HILUM_PROB, _FISSURE_PROB, _REAL_PROB, _FLUID_PROB, _AIRLESS_PROB = 0.5, 0.4, 0.3, 0.35, 0.45
_SPRAWLING_PROB, _BRIGHT_PROB, _BRIGHT_HU = 0.4, 0.1, (80.0, 400.0)
_TISSUE_HU, AIR_HU = (0.0, 85.0), -950.0


@dataclass(eq=False)
class Canvas:
    """A patch with cubic voxels that is being drawn into. Its axes run to the right, the front and the head.

    All tensors are (X, Y, Z), and all but `hu` are 0..1.
    """

    hu: Tensor
    lungs: Tensor
    mediastinum: Tensor
    abdomen: Tensor
    mass: Tensor
    opacity: Tensor
    voxel_mm: float

    def lung_places(self, beside: Tensor | None = None, reach: int = 1) -> np.ndarray:
        """(N, 3): every second voxel of the lungs, or of their part within `reach` such steps of the mask `beside`."""
        places = self.lungs[::2, ::2, ::2].numpy() > 0.5
        if beside is not None:
            places &= ndimage.maximum_filter(beside[::2, ::2, ::2].numpy() > 0.5, 2 * reach + 1)
        return np.argwhere(places) * 2

    def offsets_mm(self, centre: np.ndarray) -> list[Tensor]:
        """Of the voxels from the voxel `centre`, along each axis. They broadcast to the canvas's shape."""
        grid = open_grid(self.hu.shape)
        return [(along - float(at)) * self.voxel_mm for along, at in zip(grid, centre, strict=True)]


def draw_mass(
    canvas: Canvas, rng: np.random.Generator, diameter_mm: float | None = None, stamps: Sequence[Stamp] = ()
) -> bool:
    """A drawn mass, or one of `stamps` enlarged. It lies free, or on the wall, the hilum or the diaphragm.

    Returns False if none fits.
    """
    radius = (diameter_mm or MIN_MM + (MAX_MM - MIN_MM) * rng.random() ** 1.4) / 2 / canvas.voxel_mm
    places = canvas.lung_places(canvas.mediastinum, 2) if rng.random() < _HILUM_PROB else np.empty((0, 3))
    if not len(places) and not len(places := canvas.lung_places()):
        return False
    side, excess = 2 * int(1.75 * radius + 3), None
    if stamps and rng.random() < _REAL_PROB:
        depth, excess = _enlarged(stamps[int(rng.integers(len(stamps)))], side, radius, rng)
    elif rng.random() < _SPRAWLING_PROB:
        depth = _sprawling_depth(side, radius, rng)
    else:
        depth = blob_depth(side, radius, rng)
    solid = (depth / rng.uniform(1, 1.6) + 0.5).clamp(0, 1)
    shell = ((depth > -2.5) & (depth < -1)).float()
    fits = []
    for centre in places[rng.integers(len(places), size=_ATTEMPTS)]:
        there, here = overlap(centre - side // 2, side, canvas.hu.shape)
        share = float((solid[here] * canvas.lungs[there]).sum() / solid.sum())
        is_visible = (shell[here] * canvas.lungs[there]).sum() >= _MIN_FREE_SURFACE * shell.sum()
        if share >= _MIN_IN_LUNG and is_visible and not (solid[here] * canvas.opacity[there]).any():
            fits.append((share, there, here))
    if not fits:
        return False
    _, there, here = fits[0] if rng.random() < _WALL_PROB else max(fits, key=lambda fit: fit[0])
    if rng.random() < _BAND_PROB:
        _draw_band(canvas, np.array([(part.start + part.stop) / 2 for part in there]), radius, rng)

    hu, lungs, solid = canvas.hu[there], canvas.lungs[there], solid[here]
    if excess is None:
        _fill(hu, lungs, depth[here], solid, radius, rng)
    else:  # tissue replaces air, so density adds up only until the voxel is full
        full = (excess[here] + LUNG_HU).clamp(rng.uniform(*_TISSUE_HU), _TISSUE_HU[1])
        hu.copy_(torch.minimum(hu + excess[here], torch.where(hu < -200, full, hu + solid * (full - hu).clamp(min=0))))
    if rng.random() < _BRIGHT_PROB:  # it takes up contrast agent, or holds calcium
        patches = (smooth_noise(hu.shape, max(2, radius / 2), rng) + rng.uniform(0, 1.5)).clamp(0, 1)
        hu += rng.uniform(*_BRIGHT_HU) * patches * solid * lungs
    for target in (canvas.mass, canvas.opacity):
        target[there] = torch.maximum(target[there], solid * lungs)
    return True


def _fill(hu: Tensor, lungs: Tensor, depth: Tensor, solid: Tensor, radius: float, rng: np.random.Generator) -> None:
    """Give a drawn mass its tissue, in place."""
    tissue = rng.uniform(*_TISSUE_HU) + rng.uniform(0, 20) * smooth_noise(hu.shape, 2, rng)
    if rng.random() < _HALO_PROB:  # spicules, ground glass and collapsed lung around it
        streaks = (rng.uniform(0.2, 0.7) + 0.4 * smooth_noise(hu.shape, rng.uniform(1.2, 3), rng)).clamp(0, 1)
        hu += (1 + depth / rng.uniform(1.5, 2 + 0.4 * radius)).clamp(0, 1) * streaks * (tissue - hu).clamp(min=0)
    core = (depth - radius * rng.uniform(0.25, 0.7) + smooth_noise(hu.shape, 3, rng)).clamp(0, 1)
    if rng.random() < _NECROSIS_PROB:
        tissue -= rng.uniform(0.3, 1) * core * tissue.clamp(min=0)
    elif rng.random() < _CAVITY_PROB:
        tissue += (AIR_HU - tissue) * core
    replaced = solid if rng.random() < _INVASION_PROB else solid * torch.maximum(lungs, (hu < -200).float())
    hu += replaced * (tissue - hu)


def _enlarged(stamp: Stamp, side: int, radius: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A real nodule in a cube, turned and enlarged: its depth as for `blob_depth`, and its HU above the lung."""
    turn = Rotation.random(random_state=rng).as_matrix() * np.exp(rng.normal(0, 0.12, 3))
    steps = turn * stamp.diameter_mm / (2 * radius) / stamp.spacing_mm[:, None]
    to_stamp = np.c_[steps, stamp.middle - steps @ np.full(3, side / 2)]
    both = torch.from_numpy(np.stack([stamp.core, stamp.excess]))
    core, excess = sample_grid(both, to_stamp, open_grid((side,) * 3), "zeros")[0]
    near = torch.from_numpy(ndimage.maximum_filter(core.numpy() > 0.5, 5))
    depth = torch.where(core > 0, 1.6 * (core - 0.5), torch.where(near, -2.0, -3.0))
    # Enlarging widens the blur of its edge, which more contrast narrows again.
    return depth, excess.clamp(min=0) * rng.uniform(1, 1.6)


def _draw_band(canvas: Canvas, centre: np.ndarray, radius: float, rng: np.random.Generator) -> None:
    """A plate of collapsed lung that leads away from a mass. It is not labelled."""
    normal, heading, _ = Rotation.random(random_state=rng).as_matrix()
    x, y, z = canvas.offsets_mm(centre)
    length_mm = radius * canvas.voxel_mm + rng.uniform(*_BAND_LENGTH_MM)
    across_mm = (normal[0] * x + normal[1] * y + normal[2] * z).abs()
    along_x, along_y, along_z = 0.5 * length_mm * heading
    fading = 1 - ((x - along_x) ** 2 + (y - along_y) ** 2 + (z - along_z) ** 2) / (0.8 * length_mm) ** 2
    depth_mm = rng.uniform(*_BAND_THICKNESS_MM) / 2 * fading - across_mm
    inside = (depth_mm / canvas.voxel_mm + 0.5).clamp(0, 1) * (fading > 0)
    canvas.hu += inside * canvas.lungs * (-canvas.hu).clamp(min=0)


def draw_opacity(canvas: Canvas, rng: np.random.Generator) -> None:
    """No mass, but dense too: fluid along the back of a lung, or a consolidated or airless lobe."""
    if not len(places := canvas.lung_places()):
        return
    shape, candidates = canvas.hu.shape, places[rng.integers(len(places), size=5)]
    if rng.random() < _FLUID_PROB:
        x, y, z = canvas.offsets_mm(candidates[candidates[:, 1].argmin()])
        surface_mm = rng.uniform(0, 0.012) * x**2 + rng.uniform(-0.35, 0.05) * z + 2 * smooth_noise(shape, 8, rng)
        density = filled = ((surface_mm - y) / canvas.voxel_mm).clamp(0, 1) * (x.abs() < 75)
    elif rng.random() < _AIRLESS_PROB:  # an upper lobe, as an airless lower one looks like a high diaphragm
        x, y, z = canvas.offsets_mm(candidates[candidates[:, 2].argmax()])
        fissure_mm = rng.normal(0, 0.3) * x + rng.normal(0, 0.5) * y + 3 * smooth_noise(shape, 6, rng)
        filled = ((z - fissure_mm) / canvas.voxel_mm + rng.uniform(0, 8)).clamp(0, 1) * _same_lung(canvas, x, y, z)
        density = filled * (2.6 - smooth_noise(shape, 1.3, rng) * rng.uniform(0, 1.1)).clamp(0, 1)  # open bronchi
    else:
        x, y, z = canvas.offsets_mm(candidates[0])
        normal = Rotation.random(random_state=rng).as_matrix()[0].tolist()
        beyond_mm = normal[0] * x + normal[1] * y + normal[2] * z - rng.uniform(0, 30)
        inside_mm = rng.uniform(45, 100) - (x**2 + y**2 + z**2).sqrt() + 12 * smooth_noise(shape, 4, rng)
        filled = (-beyond_mm / canvas.voxel_mm).clamp(0, 1) * (inside_mm / rng.uniform(10, 30)).clamp(0, 1)
        density = filled * (rng.uniform(0.55, 0.9) + 0.22 * smooth_noise(shape, rng.uniform(1.2, 3), rng)).clamp(0, 1)
    near_lungs = torch.maximum((3 * canvas.lungs).clamp(max=1), (canvas.hu < -150) * _grown(canvas.lungs > 0.3))
    canvas.hu += density * near_lungs * (rng.uniform(0, 60) - canvas.hu).clamp(min=0)
    canvas.opacity = torch.maximum(canvas.opacity, filled * canvas.lungs)


def _same_lung(canvas: Canvas, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """The lung in which the offsets are 0. Where two lungs touch, only their thin bridge is cut."""
    parts = torch.from_numpy(ndimage.label(ndimage.minimum_filter(canvas.lungs.numpy() > 0.5, 3))[0])
    nearest = torch.where(parts > 0, x**2 + y**2 + z**2, torch.inf).argmin()
    return _grown((parts == parts.flatten()[nearest]) & (parts > 0), 3) * (x.abs() < 110)


def _grown(mask: Tensor, voxels: int = 1) -> Tensor:
    return torch.from_numpy(ndimage.maximum_filter(mask.numpy(), 2 * voxels + 1)).float()


def blob_depth(side: int, radius: float, rng: np.random.Generator) -> Tensor:
    """For each voxel of a cube, about how many voxels it lies under the surface of a blob at the centre."""
    irregularity = rng.uniform(0, 0.3) if rng.random() < _SMOOTH_PROB else rng.uniform(0.3, 1)
    axes = np.exp(rng.normal(0, 0.42 * irregularity, 3)).clip(0.55, 1.6)
    matrix = torch.from_numpy(Rotation.random(random_state=rng).as_matrix() / axes * np.cbrt(axes.prod())).float()
    along = (torch.arange(side) - side / 2 + torch.from_numpy(rng.random((3, 1))).float())[..., None] * matrix[:, None]
    points = along[0, :, None, None] + along[1, :, None] + along[2]
    distance = points.square().sum(-1).sqrt()
    lobes = smooth_noise(distance.shape, max(2, radius * rng.uniform(0.5, 0.9)), rng)
    depth = radius - distance + irregularity * (0.16 * radius * lobes + 0.4 * smooth_noise(distance.shape, 1.6, rng))
    if rng.random() < _FISSURE_PROB:  # it ends flat at a fissure
        return torch.minimum(depth, radius * rng.uniform(0.2, 0.7) - points[..., 0])
    return depth


def _sprawling_depth(side: int, radius: float, rng: np.random.Generator) -> Tensor:
    """As `blob_depth`, for a chain of lumps, as a cancer forms along the bronchi."""
    grid, heading = open_grid((side,) * 3), direction(rng)
    lumps = []
    for along in np.linspace(-1, 1, rng.integers(3, 6)):
        centre = side / 2 + radius * (along * heading * rng.uniform(0.6, 1) + rng.normal(0, 0.22, 3))
        distance = sum((axis - float(at)) ** 2 for axis, at in zip(grid, centre, strict=True)) ** 0.5
        lumps.append(radius * rng.uniform(0.45, 0.78) - distance)
    roughness = rng.uniform(0.03, 0.15) * radius * smooth_noise((side,) * 3, max(2, radius / 2.5), rng)
    return torch.stack(lumps).amax(0) + roughness


def overlap(low: np.ndarray, side: int, shape: tuple[int, ...]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The common part of a cube that starts at `low` and an array of `shape`: in the array, and in the cube."""
    start, stop = low.clip(0), np.minimum(low + side, shape)
    return tuple(map(slice, start, stop)), tuple(map(slice, start - low, stop - low))
