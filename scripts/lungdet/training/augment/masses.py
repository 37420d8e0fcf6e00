"""Draws masses, consolidation and effusions into a coarse patch of a chest."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from lungdet.preprocess.resampling import open_grid
from lungdet.training.augment.intensity import smooth_noise

MIN_MM, MAX_MM = 22.0, 110.0
_MIN_IN_LUNG = 0.3  # of a mass's volume
_MIN_FREE_SURFACE = 0.15  # a mass with less lung around it looks like the liver or the heart
_ATTEMPTS = 6
_WALL_PROB, _SMOOTH_PROB, _INVASION_PROB = 0.65, 0.25, 0.4
_HALO_PROB, _NECROSIS_PROB, _CAVITY_PROB = 0.45, 0.25, 0.1
_BAND_PROB, _BAND_LENGTH_MM, _BAND_THICKNESS_MM = 0.3, (15.0, 60.0), (3.0, 14.0)
_HILUM_PROB, _HILUM_REACH_VOXELS, _FISSURE_PROB = 0.5, 4, 0.4
_AORTA_RADIUS_MM, _AORTA_BEND_MM, _AORTA_HU = (12.0, 22.0), 12.0, (30.0, 250.0)
_GAS_CLEARANCE_MM = 8.0
_TISSUE_HU, _AIR_HU = (0.0, 70.0), -950.0
_ROOM_AIR_HU, _DECOY_CLEARANCE_MM = -900.0, 12.0


@dataclass(eq=False)
class Canvas:
    """A patch with cubic voxels that is being drawn into. All tensors are (X, Y, Z), and all but `hu` are 0..1."""

    hu: Tensor
    lungs: Tensor
    voxel_mm: float
    mass: Tensor
    opacity: Tensor


def draw_mass(canvas: Canvas, rng: np.random.Generator, diameter_mm: float | None = None) -> bool:
    """A ball or a lobulated, ragged mass: free, or against the wall, the hilum or the diaphragm. False if none fits."""
    radius = (diameter_mm or MIN_MM + (MAX_MM - MIN_MM) * rng.random() ** 1.4) / 2 / canvas.voxel_mm
    in_lung = canvas.lungs[::2, ::2, ::2].numpy() > 0.5
    if rng.random() < _HILUM_PROB:
        central = in_lung & ndimage.maximum_filter(_mediastinum(in_lung), (_HILUM_REACH_VOXELS + 1, 1, 1))
        if central.any():
            in_lung = central
    if not len(places := np.argwhere(in_lung) * 2):
        return False
    side = 2 * int(1.75 * radius + 3)
    depth = _blob_depth(side, radius, rng)
    solid = (depth / rng.uniform(1, 1.6) + 0.5).clamp(0, 1)
    shell = ((depth > -2.5) & (depth < -1)).float()
    fits = []
    for centre in places[rng.integers(len(places), size=_ATTEMPTS)]:
        there, here = _overlap(centre - side // 2, side, canvas.hu.shape)
        share = float((solid[here] * canvas.lungs[there]).sum() / solid.sum())
        is_visible = (shell[here] * canvas.lungs[there]).sum() >= _MIN_FREE_SURFACE * shell.sum()
        if share >= _MIN_IN_LUNG and is_visible and not (solid[here] * canvas.opacity[there]).any():
            fits.append((share, there, here))
    if not fits:
        return False
    _, there, here = fits[0] if rng.random() < _WALL_PROB else max(fits, key=lambda fit: fit[0])
    if rng.random() < _BAND_PROB:
        _draw_band(canvas, np.array([(part.start + part.stop) / 2 for part in there]), radius, rng)

    hu, lungs, depth, solid = canvas.hu[there], canvas.lungs[there], depth[here], solid[here]
    tissue = rng.uniform(*_TISSUE_HU) + rng.uniform(0, 20) * smooth_noise(hu.shape, 2, rng)
    if rng.random() < _HALO_PROB:  # spicules, ground glass and collapsed lung around it
        streaks = (rng.uniform(0.2, 0.7) + 0.4 * smooth_noise(hu.shape, rng.uniform(1.2, 3), rng)).clamp(0, 1)
        hu += (1 + depth / rng.uniform(1.5, 2 + 0.4 * radius)).clamp(0, 1) * streaks * (tissue - hu).clamp(min=0)
    core = (depth - radius * rng.uniform(0.25, 0.7) + smooth_noise(hu.shape, 3, rng)).clamp(0, 1)
    if rng.random() < _NECROSIS_PROB:
        tissue -= rng.uniform(10, 45) * core
    elif rng.random() < _CAVITY_PROB:
        tissue += (_AIR_HU - tissue) * core
    replaced = solid if rng.random() < _INVASION_PROB else solid * torch.maximum(lungs, (hu < -200).float())
    hu += replaced * (tissue - hu)
    for target in (canvas.mass, canvas.opacity):
        target[there] = torch.maximum(target[there], solid * lungs)
    return True


def _draw_band(canvas: Canvas, centre: np.ndarray, radius: float, rng: np.random.Generator) -> None:
    """A plate of collapsed lung that leads away from a mass. It is not labelled."""
    normal, direction, _ = Rotation.random(random_state=rng).as_matrix()
    x, y, z = _offsets(canvas, centre, 1)
    length = radius + rng.uniform(*_BAND_LENGTH_MM) / canvas.voxel_mm
    across = (normal[0] * x + normal[1] * y + normal[2] * z).abs()
    along_x, along_y, along_z = 0.5 * length * direction
    fading = 1 - ((x - along_x) ** 2 + (y - along_y) ** 2 + (z - along_z) ** 2) / (0.8 * length) ** 2
    inside = (rng.uniform(*_BAND_THICKNESS_MM) / 2 / canvas.voxel_mm * fading - across + 0.5).clamp(0, 1) * (fading > 0)
    canvas.hu += inside * canvas.lungs * (-canvas.hu).clamp(min=0)


def draw_aorta(canvas: Canvas, rng: np.random.Generator) -> None:
    """A wide, winding descending aorta that bulges into a lung. It is common in old age, and is no mass."""
    lungs = canvas.lungs.numpy() > 0.5
    border = np.argwhere(_mediastinum(lungs) & ndimage.maximum_filter(lungs, (3, 1, 1)))
    if not len(border):
        return
    candidates = border[rng.integers(len(border), size=4)]
    start = candidates[candidates[:, 1].argmin()]  # the second axis runs from the back to the front
    x, y, z = _offsets(canvas, start, canvas.voxel_mm)
    path_x = rng.uniform(0, _AORTA_BEND_MM) * torch.sin(z / rng.uniform(30, 60) + rng.uniform(0, 2 * np.pi))
    path_y = rng.uniform(0, _AORTA_BEND_MM) * torch.sin(z / rng.uniform(30, 60) + rng.uniform(0, 2 * np.pi))
    radius_mm = rng.uniform(*_AORTA_RADIUS_MM)
    towards_lung = -1 if lungs[start[0] - 1, start[1], start[2]] else 1
    path_x += towards_lung * rng.uniform(0, 1.1) * radius_mm
    distance = ((x - path_x) ** 2 + (y - path_y) ** 2).sqrt()
    inside = ((radius_mm - distance) / canvas.voxel_mm + 0.5).clamp(0, 1)
    blood_hu = _AORTA_HU[0] if rng.random() < 0.7 else rng.uniform(*_AORTA_HU)
    canvas.hu += inside * (blood_hu - canvas.hu) * (canvas.hu < _AORTA_HU[1])
    canvas.lungs = canvas.lungs * (1 - inside)


def _mediastinum(lungs: np.ndarray) -> np.ndarray:
    """What has lung on its left and on its right, and is thicker than a vessel."""
    before = lungs.cumsum(0)
    between = (before > 0) & (before < before[-1]) & ~lungs
    return between & ndimage.maximum_filter(ndimage.minimum_filter(between, (3, 1, 3)), (3, 1, 3))


def draw_gas(canvas: Canvas, rng: np.random.Generator) -> None:
    """Stomach or bowel gas below the lungs, which leaves the organs beside it looking like masses."""
    lungs, reach = canvas.lungs.numpy() > 0, round(_GAS_CLEARANCE_MM / canvas.voxel_mm)
    lung_below = ndimage.maximum_filter(lungs.cumsum(2) > 0, (3, 3, 2 * reach + 1))
    allowed = torch.from_numpy(lungs.any(2, keepdims=True) & ~lung_below) & (canvas.mass == 0)
    pockets = smooth_noise(lungs.shape, rng.uniform(4, 9), rng) - rng.uniform(0.6, 1.5)
    canvas.hu += (4 * pockets).clamp(0, 1) * allowed * (_AIR_HU - canvas.hu)


def draw_decoy(canvas: Canvas, rng: np.random.Generator) -> None:
    """A lump in the air outside the body, as an arm or a part of the table would be. It is not labelled."""
    near_lungs = ndimage.maximum_filter(canvas.lungs.numpy() > 0, 2 * round(_DECOY_CLEARANCE_MM / canvas.voxel_mm) + 1)
    outside = (canvas.hu < _ROOM_AIR_HU) & ~torch.from_numpy(near_lungs)
    unlabelled = torch.zeros_like(canvas.hu)
    changed = Canvas(canvas.hu.clone(), outside.float(), canvas.voxel_mm, unlabelled, unlabelled.clone())
    if draw_mass(changed, rng):
        canvas.hu = torch.where(canvas.lungs > 0, canvas.hu, changed.hu)


def draw_opacity(canvas: Canvas, rng: np.random.Generator) -> None:
    """No mass, but dense too: fluid along the back of a lung, or a patchy consolidated lobe that ends at a fissure."""
    places = np.argwhere(canvas.lungs[::2, ::2, ::2].numpy() > 0.5) * 2
    if not len(places):
        return
    shape, is_fluid = canvas.hu.shape, rng.random() < 0.5
    candidates = places[rng.integers(len(places), size=5 if is_fluid else 1)]
    centre = candidates[candidates[:, 1].argmin()]  # the second axis runs from the back to the front
    x, y, z = _offsets(canvas, centre, canvas.voxel_mm)
    if is_fluid:
        surface_mm = rng.uniform(0, 0.012) * x**2 + rng.uniform(-0.35, 0.05) * z + 2 * smooth_noise(shape, 8, rng)
        filled = ((surface_mm - y) / canvas.voxel_mm).clamp(0, 1) * (x.abs() < 75)
        density = filled
    else:
        normal = Rotation.random(random_state=rng).as_matrix()[0].tolist()
        beyond_mm = normal[0] * x + normal[1] * y + normal[2] * z - rng.uniform(0, 30)
        inside_mm = rng.uniform(45, 100) - (x**2 + y**2 + z**2).sqrt() + 12 * smooth_noise(shape, 4, rng)
        filled = (-beyond_mm / canvas.voxel_mm).clamp(0, 1) * (inside_mm / rng.uniform(10, 30)).clamp(0, 1)
        density = filled * (rng.uniform(0.55, 0.9) + 0.22 * smooth_noise(shape, rng.uniform(1.2, 3), rng)).clamp(0, 1)
    near_lungs = (3 * canvas.lungs).clamp(max=1)
    canvas.hu += density * near_lungs * (rng.uniform(0, 40) - canvas.hu).clamp(min=0)
    canvas.opacity = torch.maximum(canvas.opacity, filled * canvas.lungs)


def _offsets(canvas: Canvas, centre: np.ndarray, step: float) -> list[Tensor]:
    """Of the voxels from `centre` along each axis, times `step`. They broadcast to the canvas's shape."""
    return [(along - float(at)) * step for along, at in zip(open_grid(canvas.hu.shape), centre, strict=True)]


def _blob_depth(side: int, radius: float, rng: np.random.Generator) -> Tensor:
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


def _overlap(low: np.ndarray, side: int, shape: tuple[int, ...]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The common part of a cube that starts at `low` and an array of `shape`: in the array, and in the cube."""
    start, stop = low.clip(0), np.minimum(low + side, shape)
    return tuple(map(slice, start, stop)), tuple(map(slice, start - low, stop - low))
