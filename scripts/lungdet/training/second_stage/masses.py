"""The mass network's batches and loss. It learns from drawn masses, and from labelled ones if there are any."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate

from lungdet.geometry import ellipsoid, from_corners, to_voxels
from lungdet.preprocess.resampling import sample_grid
from lungdet.preprocess.volume import scaled
from lungdet.records import Case
from lungdet.scoring.matching import diameters
from lungdet.second_stage.mass_network import COARSE_MM
from lungdet.training.augment.intensity import blend_neighbours
from lungdet.training.augment.masses import MIN_MM, Canvas, draw_aorta, draw_decoy, draw_gas, draw_mass, draw_opacity
from lungdet.training.second_stage.chests import Chest
from lungdet.training.second_stage.classification import vary_intensity

_PATCH, _BATCH = (48, 48, 40), 4
_LUNG_PATCH_PROB, _OPACITY_PROB, _THICK_PROB, _DENSE_LUNG_PROB, _SOFT_PROB = 0.9, 0.13, 0.4, 0.3, 0.5
_DECOY_PROB, _GAS_PROB, _AORTA_PROB = 0.12, 0.3, 0.65
_MASSES_PROBS = (0.2, 0.5, 0.3)  # of no, one and two masses in a patch
_TURN, _STRETCH, _ZOOM, _WARP_MM = 0.15, 0.12, 0.1, 11.0
_AIR_HU = -1000.0
_INSET = 0.3  # of a patch's side: the least distance from its centre to the scan's edge


def mass_channels(case: Case, chest: Chest) -> Tensor:
    """(3, X, Y, Z): HU above air, the lungs, and the labelled masses."""
    masses = np.zeros(chest.hu.shape, bool)
    for box in from_corners(to_voxels(case.nodules.boxes[diameters(case.nodules) >= MIN_MM], chest.affine)):
        masses |= ellipsoid(masses.shape, box[:3], box[3:] / 2)
    return torch.from_numpy(np.stack([chest.hu - _AIR_HU, chest.lungs, masses]).astype(np.float32))


class MassObjective(nn.Module):
    """Draws warped patches of `chests`, puts opacities into them, and returns the network's loss."""

    def __init__(self, network: nn.Module, chests: Sequence[Tensor], window_hu: Sequence[float]) -> None:
        super().__init__()
        self.network, self.chests, self.window_hu = network, chests, window_hu
        self.lung_voxels = [np.argwhere(chest[1, ::2, ::2, ::2].numpy()) * 2 for chest in chests]

    def forward(self, rng: np.random.Generator) -> Tensor:
        """Cross-entropy and Dice on one batch."""
        device = next(self.parameters()).device
        patches = [self.patch(rng) for _ in range(_BATCH)]
        images, targets = (torch.stack(column).to(device) for column in zip(*patches, strict=True))
        logits = self.network(images)
        found, axes = logits.sigmoid(), (0, 2, 3, 4)
        dice = (2 * (found * targets).sum(axes) + 100) / (found.sum(axes) + targets.sum(axes) + 100)
        return 10 * binary_cross_entropy_with_logits(logits, targets) + (1 - dice).mean()

    def patch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """An image (1, X, Y, Z), and its targets (2, X, Y, Z)."""
        index = int(rng.integers(len(self.chests)))
        if len(lung_voxels := self.lung_voxels[index]) and rng.random() < _LUNG_PATCH_PROB:
            chest, centre = self.chests[index], lung_voxels[rng.integers(len(lung_voxels))] + rng.normal(0, 4, 3)
        else:  # anywhere, so that a scan of the whole body shows its other parts
            sizes = np.array([chest.numel() for chest in self.chests])
            chest = self.chests[int(rng.choice(len(sizes), p=sizes / sizes.sum()))]
            centre = rng.uniform(0, chest.shape[1:])
        inset = np.minimum(_INSET * np.array(_PATCH), np.array(chest.shape[1:]) / 2)
        centre = centre.clip(inset, chest.shape[1:] - inset)
        above_air, lungs, masses = _warped(chest, centre, rng)
        canvas = Canvas(above_air + _AIR_HU, lungs, COARSE_MM, masses, masses.clone())
        if rng.random() < _AORTA_PROB:
            draw_aorta(canvas, rng)
        if rng.random() < _DENSE_LUNG_PROB:  # breathed out
            canvas.hu -= rng.uniform(0, 0.3) * lungs * canvas.hu.clamp(max=0)
        if rng.random() < _SOFT_PROB:  # more or less contrast agent, and less difference between fat and muscle
            canvas.hu += rng.uniform(-0.8, 0.5) * (canvas.hu - 40).clamp(0, 250)
            canvas.hu -= rng.uniform(0, 0.7) * canvas.hu.clamp(-120, 0) * (canvas.hu > -200)
        if rng.random() < _OPACITY_PROB:
            draw_opacity(canvas, rng)
        for _ in range(rng.choice(len(_MASSES_PROBS), p=_MASSES_PROBS)):
            draw_mass(canvas, rng)
        if rng.random() < _DECOY_PROB:
            draw_decoy(canvas, rng)
        if rng.random() < _GAS_PROB:
            draw_gas(canvas, rng)
        image = scaled(canvas.hu, self.window_hu)
        if rng.random() < _THICK_PROB:
            for _ in range(rng.integers(1, 3)):  # slices of up to 10 mm
                image = blend_neighbours(image, 2, rng.uniform(0.05, 0.3))
        return vary_intensity(image, rng)[None], torch.stack([canvas.mass, canvas.opacity])


def _warped(chest: Tensor, centre: np.ndarray, rng: np.random.Generator) -> Tensor:
    """A patch that is turned, stretched and bent, so that a few chests stand for many."""
    matrix = Rotation.from_rotvec(rng.normal(0, _TURN, 3)).as_matrix() * [rng.choice([-1, 1]), 1, 1]
    matrix *= np.exp(rng.normal(0, _STRETCH, 3) + rng.normal(0, _ZOOM))
    knots = np.stack(np.meshgrid(*(np.linspace(-side / 2, side / 2, 5) for side in _PATCH), indexing="ij"), -1)
    knots = centre + knots @ matrix.T + rng.normal(0, rng.uniform(0, _WARP_MM) / COARSE_MM, knots.shape)
    coarse = torch.from_numpy(knots).float().movedim(-1, 0)
    voxels = interpolate(coarse[None], _PATCH, mode="trilinear", align_corners=True)[0]
    return sample_grid(chest, np.eye(4), voxels, "border")[0]
