"""Normal anatomy that a few chests do not show, drawn into a coarse patch. It can look like a mass, and is none."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from lungdet.training.augment.intensity import smooth_noise
from lungdet.training.augment.masses import AIR_HU, Canvas, blob_depth, overlap

_AORTA_RADIUS_MM, _AORTA_BEND_MM, _ARCH_RADIUS_MM = (11.0, 22.0), 14.0, (28.0, 50.0)
_BLOOD_HU, _CONTRAST_HU, _CONTRAST_PROB, _PLAQUE_PROB = (25.0, 55.0), (110.0, 400.0), 0.35, 0.4
_FAT_HU, _FAT_PAD_MM, _ARM_MM = (-125.0, -70.0), (25.0, 85.0), (25.0, 100.0)
_BONE_HU, _ROOM_AIR_HU = 250.0, -900.0


def draw_aorta(canvas: Canvas, rng: np.random.Generator) -> None:
    """A wide, winding descending aorta that bulges into a lung, as is common in old age."""
    if not len(border := canvas.lung_places(canvas.mediastinum)):
        return
    candidates = border[rng.integers(len(border), size=4)]
    x, y, z = canvas.offsets_mm(candidates[candidates[:, 1].argmin()] + rng.normal(0, 1.5, 3))
    _draw_tube(canvas, ((x - _winding(z, rng)) ** 2 + (y - _winding(z, rng)) ** 2).sqrt(), rng)


def draw_arch(canvas: Canvas, rng: np.random.Generator) -> None:
    """An unfolded aortic arch at the top of the mediastinum, whose two limbs run down."""
    if not len(border := canvas.lung_places(canvas.mediastinum)):
        return
    candidates = border[rng.integers(len(border), size=4)]
    candidates = candidates[np.abs(candidates[:, 1] - np.median(border[:, 1])).argsort()[:2]]
    x, y, z = canvas.offsets_mm(candidates[candidates[:, 2].argmax()] + rng.normal(0, 1.5, 3))
    radius_mm, turn = rng.uniform(*_ARCH_RADIUS_MM), rng.normal(0, 0.45)
    along, across = np.cos(turn) * y + np.sin(turn) * x, np.cos(turn) * x - np.sin(turn) * y
    from_path = (along**2 + (z + radius_mm).clamp(min=0) ** 2).sqrt() - radius_mm
    _draw_tube(canvas, (from_path**2 + (across - _winding(z, rng)) ** 2).sqrt(), rng)


def _winding(z_mm: Tensor, rng: np.random.Generator) -> Tensor:
    return rng.uniform(0, _AORTA_BEND_MM) * torch.sin(z_mm / rng.uniform(25, 60) + rng.uniform(0, 2 * np.pi))


def _draw_tube(canvas: Canvas, from_axis_mm: Tensor, rng: np.random.Generator) -> None:
    shape = canvas.hu.shape
    radius_mm = rng.uniform(*_AORTA_RADIUS_MM) * (1 + 0.08 * smooth_noise(shape, 14, rng))
    depth = (radius_mm - from_axis_mm) / canvas.voxel_mm
    blood_hu = torch.tensor(rng.uniform(*(_CONTRAST_HU if rng.random() < _CONTRAST_PROB else _BLOOD_HU)))
    if rng.random() < _PLAQUE_PROB:
        blood_hu = blood_hu + 250 * (smooth_noise(shape, 1.6, rng) - 1).clamp(0, 1) * (depth < 1)
    inside = (depth + 0.5).clamp(0, 1)
    is_bone = (canvas.hu > _BONE_HU) & (canvas.mediastinum < 0.5)
    canvas.hu += inside * (blood_hu - canvas.hu) * ~is_bone
    canvas.lungs = canvas.lungs * (1 - inside)


def vary_contrast(canvas: Canvas, rng: np.random.Generator) -> None:
    """Wash the contrast agent out of the heart and the great vessels, or fill some of them with it."""
    blood = canvas.mediastinum * ((canvas.hu + 10) / 40).clamp(0, 1)
    canvas.hu -= blood * rng.uniform(0.6, 1) * (canvas.hu - 40).clamp(min=0)
    if rng.random() < _CONTRAST_PROB:
        chambers = (2 * smooth_noise(blood.shape, 9, rng) + rng.uniform(0, 3)).clamp(0, 1)
        canvas.hu += blood * chambers * rng.uniform(*_CONTRAST_HU)


def thin_mediastinum(canvas: Canvas, rng: np.random.Generator) -> None:
    """Lung takes the place of the fat between the organs, which then stand out, as in emphysema."""
    organs = ndimage.maximum_filter(ndimage.minimum_filter(canvas.hu.numpy() > -30, 2), 2, origin=-1)
    near_lung = ndimage.maximum_filter(canvas.lungs.numpy() > 0.5, 2 * int(rng.integers(2, 5)) + 1)
    freed = ndimage.uniform_filter((near_lung & ~ndimage.binary_dilation(organs)).astype(np.float32), 3)
    share = (2.5 * torch.from_numpy(freed)).clamp(max=1) * canvas.mediastinum * torch.from_numpy(~organs)
    canvas.hu += share * (rng.uniform(-930, -830) - canvas.hu).clamp(max=0)
    canvas.lungs = torch.maximum(canvas.lungs, share)


def draw_abdomen(canvas: Canvas, rng: np.random.Generator) -> None:
    """Round organs in fat, and gas in the stomach and bowel, which only a thin diaphragm parts from the lung."""
    shape, clearance = canvas.hu.shape, int(rng.integers(1, 3))
    near_lung = ndimage.maximum_filter(canvas.lungs.numpy() > 0.5, 2 * clearance + 1)
    allowed = canvas.abdomen * torch.from_numpy(~near_lung)
    if rng.random() < 0.5:
        fat = (5 * smooth_noise(shape, rng.uniform(7, 16), rng) + rng.uniform(-2, 4)).clamp(0, 1)
        canvas.hu += fat * canvas.abdomen * (canvas.hu > -200) * (rng.uniform(*_FAT_HU) - canvas.hu)
    pockets = smooth_noise(shape, rng.uniform(4, 14), rng) - rng.uniform(0.1, 1.5)
    canvas.hu += (5 * pockets).clamp(0, 1) * allowed * (rng.uniform(-1000, AIR_HU) - canvas.hu)


def draw_fat_pad(canvas: Canvas, rng: np.random.Generator) -> None:
    """Fat that bulges from beside the heart, or through the diaphragm."""
    places = canvas.lung_places(torch.maximum(canvas.abdomen, canvas.mediastinum))
    inside = _blob(canvas, places, rng.uniform(*_FAT_PAD_MM), rng) * (canvas.hu < _FAT_HU[1])
    strands = rng.uniform(0, 50) * smooth_noise(inside.shape, 1.8, rng).clamp(min=0)
    canvas.hu += inside * (rng.uniform(*_FAT_HU) + strands - canvas.hu)
    canvas.lungs = canvas.lungs * (1 - inside)


def draw_arm(canvas: Canvas, rng: np.random.Generator) -> None:
    """A lump in the air outside the body, as an arm or a part of the table would be."""
    near_lungs = torch.from_numpy(ndimage.maximum_filter(canvas.lungs.numpy() > 0, 7))
    outside = (canvas.hu < _ROOM_AIR_HU) & ~near_lungs
    inside = _blob(canvas, np.argwhere(outside.numpy()), rng.uniform(*_ARM_MM), rng) * ~near_lungs
    canvas.hu += inside * (rng.uniform(*_BLOOD_HU) - canvas.hu)


def _blob(canvas: Canvas, places: np.ndarray, diameter_mm: float, rng: np.random.Generator) -> Tensor:
    """How much of each voxel a blob at one of `places` fills. Nothing, if there is no place."""
    filled, radius = torch.zeros_like(canvas.hu), diameter_mm / 2 / canvas.voxel_mm
    if len(places):
        side = 2 * int(1.75 * radius + 3)
        there, here = overlap(places[rng.integers(len(places))] - side // 2, side, canvas.hu.shape)
        filled[there] = (blob_depth(side, radius, rng)[here] + 0.5).clamp(0, 1)
    return filled
