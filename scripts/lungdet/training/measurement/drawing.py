"""Nodules that are drawn into a crop, so that their true outline is known: ellipsoids, masses and neighbours.

Each function works in the crop's own frame, which is in millimetres and has its origin at the crop's centre.
"""

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from lungdet.measurement.crops import CROP_SHAPE, CROP_SIDE, centred_affine, grid_points, resample
from lungdet.training.augment.intensity import smooth_noise
from lungdet.training.augment.synthetic import direction
from lungdet.training.measurement.examples import TISSUE_HU

_ORIGIN = np.zeros(3)
_INTERIORS = {
    "solid": 0.39,
    "ground-glass": 0.22,
    "part-solid": 0.23,
    "calcified": 0.04,
    "cavitary": 0.04,
    "cyst": 0.08,
}
_ROUND_PROB, _UPRIGHT_PROB, _OBLIQUE_PROB, _BLUR_PROB, _BINARY_PROB = 0.2, 0.4, 0.3, 0.5, 0.5
_WALL_PROB, _VESSEL_PROB = 0.2, 0.2
_HALO_PROB, _NECROSIS_PROB, _CAVITY_PROB, _FAINT_PROB, _INVASION_PROB = 0.5, 0.25, 0.15, 0.08, 0.3
_MIN_CYST_RADIUS_MM, _CYST_WALL_MM, _LUMP_PROB = 3.5, (0.5, 1.8), 0.6
_AIR_HU = -1000.0


def ellipsoid_axes(length_mm: float, rng: np.random.Generator, flattest: float = 0.4) -> np.ndarray:
    """3 x 3: each column is one half axis."""
    shares = np.ones(3) if rng.random() < _ROUND_PROB else rng.permutation([1, *rng.uniform(flattest, 1, 2)])
    turn = np.eye(3) if rng.random() < _UPRIGHT_PROB else Rotation.random(random_state=rng).as_matrix()
    return turn * np.maximum(shares * length_mm, min(length_mm, 3.5)) / 2


def depth_mm(points: Tensor, centre: np.ndarray, axes: np.ndarray) -> Tensor:
    """About how far each point lies under the surface of an ellipsoid. It is exact near the surface."""
    inverse = torch.from_numpy(np.linalg.inv(axes)).float()
    unit = (points - torch.from_numpy(centre).float()) @ inverse.T
    radius = unit.norm(dim=-1) + 1e-6
    return (1 - radius) * radius / ((unit @ inverse).norm(dim=-1) + 1e-6 * inverse.norm())


def draw_ellipsoid(
    lung: Tensor | None, voxel_mm: float, centre: np.ndarray, axes: np.ndarray, rng: np.random.Generator
) -> tuple[Tensor, Tensor, float]:
    """(HU, fraction inside, slice in mm) of an ellipsoid as any scanner would show it, in `lung` or in a phantom."""
    points = _crop_points(voxel_mm)
    interior = rng.choice(list(_INTERIORS), p=list(_INTERIORS.values()))
    scanner = _Scanner(voxel_mm, 2 * np.linalg.norm(axes, axis=0).min(), rng)
    level = rng.uniform(-1000, -750) if lung is None else float(lung[lung < TISSUE_HU].median().nan_to_num(-850))
    is_faint = interior in ("ground-glass", "part-solid")
    value = rng.uniform(min(level + 90, -400), -300) if is_faint else rng.uniform(-150, 150)
    filled = scanner.ellipsoid(centre, axes)
    fraction = (depth_mm(points, centre, axes) / voxel_mm + 0.5).clamp(0, 1)
    if lung is None:
        hu = level + filled * (value - level)
    else:
        contrast: float | Tensor = value - level if is_faint else (value - lung).clamp(min=0)
        hu = lung + filled * contrast
        fraction = fraction * _lung_share(lung)
    if interior == "cyst":
        hu = _hollowed(hu, scanner, centre, axes, rng)
    elif interior not in ("solid", "ground-glass"):
        core = rng.uniform(0.25, 0.8)
        offset = axes @ direction(rng) * rng.uniform(0, 0.7) * (1 - core)
        core_hu = {"part-solid": rng.uniform(-100, 100), "calcified": rng.uniform(250, 1200)}.get(interior, level)
        if interior == "calcified" and rng.random() < 0.5:
            hu = hu + filled * (core_hu - value)
        else:
            hu = hu + scanner.ellipsoid(centre + offset, axes * core) * (core_hu - value)
    if lung is None and rng.random() < _WALL_PROB:
        normal = direction(rng)
        distance = np.linalg.norm(axes.T @ normal) * rng.uniform(0.5, 1.6) + centre @ normal
        wall = ((points @ torch.from_numpy(normal).float() - distance) / max(voxel_mm, 0.8) + 0.5).clamp(0, 1)
        hu, fraction = hu + wall * (rng.uniform(0, 60) - hu), fraction * (1 - wall)
    if lung is None and rng.random() < _VESSEL_PROB:
        radius = min(rng.uniform(0.6, 2.5), 0.45 * np.linalg.norm(axes, axis=0).min())
        vessel_axes = Rotation.random(random_state=rng).as_matrix() * [radius, radius, 500]
        vessel = scanner.ellipsoid(centre + axes @ direction(rng) * rng.uniform(0, 1.5), vessel_axes)
        hu = hu + vessel * (rng.uniform(0, 100) - hu).clamp(min=0)
    return hu, fraction, float(scanner.slice_mm)


def _hollowed(
    hu: Tensor, scanner: "_Scanner", centre: np.ndarray, axes: np.ndarray, rng: np.random.Generator
) -> Tensor:
    """Air takes the place of all but a thin wall, and perhaps a lump on that wall."""
    radii = np.linalg.norm(axes, axis=0)
    if radii.min() < _MIN_CYST_RADIUS_MM:
        return hu
    air = scanner.ellipsoid(centre, axes * (1 - rng.uniform(*_CYST_WALL_MM) / radii))
    if rng.random() < _LUMP_PROB:
        size = rng.uniform(0.25, 0.55)
        lump = scanner.ellipsoid(centre + axes @ direction(rng) * (1 - 0.8 * size), axes * size)
        air = air * (1 - rng.uniform(0.5, 1) * lump)
    return hu + air * (rng.uniform(_AIR_HU, -900) - hu)


def draw_mass(
    chest: Tensor, voxel_mm: float, centre: np.ndarray, axes: np.ndarray, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """(HU, fraction inside) of a lobulated mass. Only its part in the lung counts, because no more of it shows."""
    radius = np.cbrt(abs(np.linalg.det(axes)))
    roughness = rng.uniform(0, 0.15) * radius * smooth_noise(CROP_SHAPE, rng.uniform(4, 8), rng)
    depth = (depth_mm(_crop_points(voxel_mm), centre, axes) + roughness) / voxel_mm
    depth += rng.uniform(0, 0.5) * smooth_noise(CROP_SHAPE, 2, rng)
    tissue = rng.uniform(0, 70) + rng.uniform(0, 15) * smooth_noise(CROP_SHAPE, 2.7, rng)
    if rng.random() < _FAINT_PROB:
        tissue += rng.uniform(-650, -200) + 100 * smooth_noise(CROP_SHAPE, 2.3, rng)
    hu = chest
    if rng.random() < _HALO_PROB:  # spicules and ground glass around it
        streaks = (rng.uniform(0, 0.4) + 0.3 * smooth_noise(CROP_SHAPE, rng.uniform(1.3, 2.7), rng)).clamp(0, 1)
        hu = hu + (1 + depth / rng.uniform(1.5, 5)).clamp(0, 1) * streaks * (tissue - hu).clamp(min=0)
    core = (depth - radius / voxel_mm * rng.uniform(0.15, 0.6) + 0.7 * smooth_noise(CROP_SHAPE, 4, rng)).clamp(0, 1)
    if rng.random() < _NECROSIS_PROB:
        tissue -= rng.uniform(10, 45) * core
    elif rng.random() < _CAVITY_PROB:
        tissue += (_AIR_HU - tissue) * core
    lung, filled = _lung_share(chest), (depth / rng.uniform(1, 1.8) + 0.5).clamp(0, 1)
    fraction = (depth + 0.5).clamp(0, 1) * lung
    own = _central_part(fraction > 0.5)  # not a piece in the other lung
    replaced = torch.maximum(lung, (chest < -200).float()) * own
    if rng.random() < _INVASION_PROB:  # no fat is left between the mass and what it touches
        replaced = torch.maximum(replaced, ((chest > -200) & (chest < 0)).float())
    return hu + filled * replaced * (tissue - hu), fraction * own


def draw_neighbour(hu: Tensor, fraction: Tensor, voxel_mm: float, rng: np.random.Generator) -> Tensor:
    """`hu` with another nodule, clear of the one in `fraction`. Unchanged if the drawn place is too near."""
    side = voxel_mm * CROP_SIDE
    axes, points = ellipsoid_axes(side * rng.uniform(0.15, 0.6), rng, 0.7), _crop_points(voxel_mm)
    for reach in (0.35, 0.45, 0.55):
        depth = depth_mm(points, direction(rng) * side * reach, axes) / max(voxel_mm, 0.8)
        if not ((depth > -1.5) & (fraction > 0.5)).any():
            return hu + (depth / rng.uniform(1, 2.5) + 0.5).clamp(0, 1) * (rng.uniform(-150, 80) - hu).clamp(min=0)
    return hu


class _Scanner:
    """A random grid of voxels and a random blur. No voxel is so long that it hides a shape `thinnest_mm` across."""

    def __init__(self, voxel_mm: float, thinnest_mm: float, rng: np.random.Generator) -> None:
        pixel, slice_mm = rng.uniform(0.5, 1.1), 0.5 * 10 ** rng.random()
        spacing = np.array([pixel, pixel * rng.choice([1, 1, rng.uniform(0.7, 1.5)]), min(slice_mm, thinnest_mm / 1.8)])
        self.slice_mm = spacing.max()
        self.spacing = np.maximum(spacing, 0.75 * voxel_mm)  # finer ones would be averaged for the crop
        self.is_binary = rng.random() < _BINARY_PROB and bool((self.spacing <= 1.5 * spacing).all())
        self.blur_mm = rng.uniform(0.3, 1.2) * np.array([1, 1, rng.uniform(1, 1.5)]) * (rng.random() < _BLUR_PROB)
        tilt = rng.normal(0, 0.4, 3) * (rng.random() < _OBLIQUE_PROB)
        self.steps = Rotation.from_rotvec(tilt).as_matrix() * self.spacing
        self.crop = centred_affine(_ORIGIN, np.eye(3) * voxel_mm)
        self.shape = np.ceil(CROP_SIDE * voxel_mm / self.spacing).astype(int).tolist()
        self.affine = centred_affine(self.steps @ rng.uniform(-0.5, 0.5, 3), self.steps, self.shape)

    def ellipsoid(self, centre: np.ndarray, axes: np.ndarray) -> Tensor:
        """How much of each of the crop's voxels it seems to fill."""
        if self.is_binary:
            filled = (depth_mm(grid_points(self.shape, self.affine), centre, axes) > 0).float()
        else:  # a thick slice is the mean of thin ones
            parts = int(np.ceil(self.spacing[2] / self.spacing[0]))
            thin = (*self.shape[:2], self.shape[2] * parts)
            middle = self.affine[:3, :3] @ ((np.array(self.shape) - 1) / 2) + self.affine[:3, 3]
            points = grid_points(thin, centred_affine(middle, self.steps / [1, 1, parts], thin))
            filled = (depth_mm(points, centre, axes) / self.spacing[0] + 0.5).clamp(0, 1)
            filled = filled.unflatten(2, (-1, parts)).mean(3)
        blurred = ndimage.gaussian_filter(filled.numpy(), self.blur_mm / self.spacing, truncate=3)
        return resample(blurred, self.affine, self.crop, mirror=False)


def _lung_share(hu: Tensor) -> Tensor:
    """How much of each voxel belongs to the lung nearest the crop's centre, with its small vessels."""
    air = (-hu / 750).clamp(0, 1)
    closed = torch.from_numpy(ndimage.grey_closing(air.numpy(), 3))
    return (1.25 * closed - 0.125).clamp(0, 1) * _central_part(closed > 0.3)


def _central_part(mask: Tensor) -> Tensor:
    """The connected part that fills most of the crop's middle, grown by one voxel."""
    parts, _ = ndimage.label(mask.numpy())
    middle = parts[(slice(CROP_SIDE // 2 - 4, CROP_SIDE // 2 + 4),) * 3]
    own = parts == 1 + np.bincount(middle.ravel(), minlength=2)[1:].argmax()
    return torch.from_numpy(ndimage.maximum_filter(own, 3))


def _crop_points(voxel_mm: float) -> Tensor:
    return grid_points(CROP_SHAPE, centred_affine(_ORIGIN, np.eye(3) * voxel_mm))
