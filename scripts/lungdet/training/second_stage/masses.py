"""The mass network's batches and loss. It learns from drawn and enlarged masses, and from labelled ones if any."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate, softplus

from lungdet.geometry import ellipsoid, from_corners, to_voxels
from lungdet.preprocess.resampling import sample_grid
from lungdet.preprocess.volume import scaled
from lungdet.records import Case
from lungdet.scoring.matching import diameters
from lungdet.second_stage.mass_network import COARSE_MM
from lungdet.training.augment import organs
from lungdet.training.augment.intensity import add_noise, blend_neighbours, shift_density
from lungdet.training.augment.masses import MIN_MM, Canvas, draw_mass, draw_opacity
from lungdet.training.augment.stamps import Stamp
from lungdet.training.loop import run_network
from lungdet.training.second_stage.chests import Chest

_PATCH, _ANATOMIES, _PATCHES_EACH = (48, 48, 40), 2, 2
_LUNG_PATCH_PROB, _OPACITY_PROB, _THICK_PROB, _DENSE_LUNG_PROB = 0.92, 0.15, 0.4, 0.3
_FLAT_PROB, _BACK_TO_FRONT_PROB = 0.2, 0.2
_ORGAN_PROBS = {
    organs.thin_mediastinum: 0.3,
    organs.vary_contrast: 0.6,
    organs.draw_aorta: 0.3,
    organs.draw_arch: 0.3,
    organs.draw_abdomen: 0.4,
    organs.draw_fat_pad: 0.25,
    organs.draw_arm: 0.1,
}
_MASSES_PROBS = (0.15, 0.45, 0.4)  # of no, one and two masses in a patch
_TURN, _STRETCH, _ZOOM, _WARP_MM = 0.15, 0.13, 0.1, 13.0
_BULGES_PROBS = (0.35, 0.4, 0.25)
_BULGE_WIDTH_MM, _BULGE_PER_WIDTH, _MAX_BULGE_MM = (24.0, 70.0), (0.35, 1.25), 55.0
_LUNG_SHIFT_HU, _TISSUE_SHIFT_HU, _LEVELS_HU, _NOISE_HU = 30.0, 12.0, (-850, 40), 35.0
_AIR_HU = -1000.0
_INSET = 0.3  # of a patch's side: the least distance from its centre to the scan's edge
_MIN_STAMP_MM = 14.0
_HARD_VOXELS, _HARD_WEIGHT = 400, 0.08  # as many as a mass of 36 mm has


@dataclass(frozen=True, eq=False)
class MassChest:
    """A chest to cut patches from."""

    channels: Tensor  # (4, X, Y, Z): HU above air, the lungs, the labelled masses, and mediastinum less abdomen
    lung_voxels: np.ndarray  # (N, 3)
    surface: np.ndarray  # (M, 6): a voxel where an organ meets the lung, and the direction into the lung

    @classmethod
    def of(cls, case: Case, chest: Chest) -> Self:
        """Nodules of 22 mm or more count as masses."""
        masses = np.zeros(chest.hu.shape, bool)
        for box in from_corners(to_voxels(case.nodules.boxes[diameters(case.nodules) >= MIN_MM], chest.affine)):
            masses |= ellipsoid(masses.shape, box[:3], box[3:] / 2)
        mediastinum, abdomen = chest.mediastinum, chest.abdomen
        channels = np.stack([chest.hu - _AIR_HU, chest.lungs, masses, mediastinum * 1.0 - abdomen])
        # An enlarged hilum is a mass until proven otherwise, so nothing bulges near a lung's centre.
        border = (mediastinum & ~chest.hila | abdomen) & ndimage.binary_dilation(chest.lungs)
        slopes = np.stack(np.gradient(ndimage.gaussian_filter(chest.lungs * 1.0, 2.5)), -1)[border]
        directions = slopes / np.linalg.norm(slopes, axis=1, keepdims=True).clip(1e-9)
        lung_voxels = np.argwhere(chest.lungs[::2, ::2, ::2]) * 2
        return cls(torch.from_numpy(channels).float(), lung_voxels, np.c_[np.argwhere(border), directions])


class MassObjective(nn.Module):
    """Draws warped patches of `chests`, varies their organs, puts opacities into them, and returns the loss."""

    def __init__(
        self,
        network: nn.Module,
        chests: Sequence[MassChest],
        window_hu: Sequence[float],
        stamps: Sequence[Stamp] = (),
        precision: str = "fp32",
    ) -> None:
        super().__init__()
        self.network, self.chests, self.window_hu, self.precision = network, chests, window_hu, precision
        self.stamps = [stamp for stamp in stamps if stamp.diameter_mm >= _MIN_STAMP_MM]

    def forward(self, rng: np.random.Generator) -> Tensor:
        """The loss on one batch. Patches that share their anatomy differ only by disease, and take less time."""
        anatomies = [self.anatomy(rng) for _ in range(_ANATOMIES)]
        patches = [self.patch(canvas, rng) for canvas in anatomies for _ in range(_PATCHES_EACH)]
        images, targets = (torch.stack(column) for column in zip(*patches, strict=True))
        logits = run_network(self.network, self.precision, images)
        return mass_loss(logits, targets)

    def anatomy(self, rng: np.random.Generator) -> Canvas:
        """A patch of a chest that may be nobody's."""
        chest = self.chests[int(rng.integers(len(self.chests)))]
        if len(chest.lung_voxels) and rng.random() < _LUNG_PATCH_PROB:
            centre = chest.lung_voxels[rng.integers(len(chest.lung_voxels))] + rng.normal(0, 4, 3)
        else:  # anywhere, so that a scan of the whole body shows its other parts
            sizes = np.array([chest.channels.numel() for chest in self.chests])
            chest = self.chests[int(rng.choice(len(sizes), p=sizes / sizes.sum()))]
            centre = rng.uniform(0, chest.channels.shape[1:])
        shape = np.array(chest.channels.shape[1:])
        inset = np.minimum(_INSET * np.array(_PATCH), shape / 2)
        above_air, lungs, masses, place = _warped(chest, centre.clip(inset, shape - inset), rng)
        mediastinum, abdomen = place.clamp(min=0), (-place).clamp(min=0)
        canvas = Canvas(above_air + _AIR_HU, lungs, mediastinum, abdomen, masses, masses.clone(), COARSE_MM)
        for draw, probability in _ORGAN_PROBS.items():
            if rng.random() < probability:
                draw(canvas, rng)
        return canvas

    def patch(self, canvas: Canvas, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """An image (1, X, Y, Z), and its targets (2, X, Y, Z)."""
        canvas = replace(canvas, hu=canvas.hu.clone(), mass=canvas.mass.clone(), opacity=canvas.opacity.clone())
        if rng.random() < _DENSE_LUNG_PROB:  # breathed out
            canvas.hu -= rng.uniform(0, 0.3) * canvas.lungs * canvas.hu.clamp(max=0)
        if rng.random() < _FLAT_PROB:  # hardly any fat between the organs
            canvas.hu += rng.uniform(0.3, 1) * (30 - canvas.hu).clamp(0, 140) * (canvas.hu > -200)
        if rng.random() < _OPACITY_PROB:
            draw_opacity(canvas, rng)
        for _ in range(rng.choice(len(_MASSES_PROBS), p=_MASSES_PROBS)):
            draw_mass(canvas, rng, stamps=self.stamps)
        hu = shift_density(canvas.hu, rng.normal(0, _LUNG_SHIFT_HU), rng.normal(0, _TISSUE_SHIFT_HU), _LEVELS_HU)
        hu = add_noise(hu, _NOISE_HU * rng.random() ** 2, rng)
        softness = rng.uniform(-0.15, 0.2)  # another kernel, or motion
        for axis in (0, 1):
            hu = blend_neighbours(hu, axis, softness)
        if rng.random() < _THICK_PROB:
            for _ in range(rng.integers(1, 3)):  # slices of up to 10 mm
                hu = blend_neighbours(hu, 2, rng.uniform(0.05, 0.3))
        flips = [axis for axis, probability in ((1, 0.5), (2, _BACK_TO_FRONT_PROB)) if rng.random() < probability]
        return scaled(hu, self.window_hu)[None].flip(flips), torch.stack([canvas.mass, canvas.opacity]).flip(flips)


def mass_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy, Dice, and more for the hardest negatives: the voxels far from any opacity that score highest."""
    is_near = ndimage.maximum_filter(targets[:, 1].numpy() > 0.1, (1, 5, 5, 5))
    is_near, targets = torch.from_numpy(is_near).to(logits.device), targets.to(logits.device)
    found, axes = logits.sigmoid(), (0, 2, 3, 4)
    dice = (2 * (found * targets).sum(axes) + 100) / (found.sum(axes) + targets.sum(axes) + 100)
    hardest = logits.amax(1).masked_fill(is_near, -20).flatten().topk(_HARD_VOXELS, sorted=False).values
    cross_entropy = binary_cross_entropy_with_logits(logits, targets)
    return 10 * cross_entropy + (1 - dice).mean() + _HARD_WEIGHT * softplus(hardest).mean()


def _warped(chest: MassChest, centre: np.ndarray, rng: np.random.Generator) -> Tensor:
    """A patch that is turned, stretched and bent, so that a few chests stand for many."""
    matrix = Rotation.from_rotvec(rng.normal(0, _TURN, 3)).as_matrix()
    matrix *= np.exp(rng.normal(0, _STRETCH, 3) + rng.normal(0, _ZOOM))
    knots = np.stack(np.meshgrid(*(np.linspace(-side / 2, side / 2, 5) for side in _PATCH), indexing="ij"), -1)
    knots = centre + knots @ matrix.T + rng.normal(0, rng.uniform(0, _WARP_MM) / COARSE_MM, knots.shape)
    coarse = torch.from_numpy(knots).float().movedim(-1, 0)
    voxels = interpolate(coarse[None], [side // 2 for side in _PATCH], mode="trilinear", align_corners=True)[0]
    surface = chest.surface[(np.abs(chest.surface[:, :3] - centre) < 0.4 * np.array(_PATCH)).all(1)]
    for _ in range(rng.choice(len(_BULGES_PROBS), p=_BULGES_PROBS) if len(surface) else 0):
        place, direction = np.split(surface[rng.integers(len(surface))], 2)
        voxels = _bulged(voxels, place, direction, rng)
    voxels = interpolate(voxels[None], _PATCH, mode="trilinear", align_corners=True)[0]
    return sample_grid(chest.channels, np.eye(4), voxels, "border")[0]


def _bulged(voxels: Tensor, place: np.ndarray, direction: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Push the organ at `place` into the lung: a large heart, a wide artery, or a high or uneven diaphragm."""
    width = np.exp(rng.uniform(*np.log(_BULGE_WIDTH_MM))) / COARSE_MM
    push = direction * min(width * rng.uniform(*_BULGE_PER_WIDTH), _MAX_BULGE_MM / COARSE_MM)
    top, push_voxels = (torch.from_numpy(one).float().view(3, 1, 1, 1) for one in (place + push, push))
    return voxels - push_voxels * torch.exp(-(voxels - top).square().sum(0) / (2 * width**2))
