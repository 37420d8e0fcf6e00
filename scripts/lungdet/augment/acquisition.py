"""Random changes of pose, and of the way in which a scan was acquired."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import interpolate


def random_pose(rng: np.random.Generator, spacing_mm: np.ndarray) -> np.ndarray:
    """A 3 x 3 matrix from a patch's voxels to its scan's: mirrored at random, often turned and scaled."""
    pose = np.diag(rng.choice([-1.0, 1.0], 3))
    if rng.random() < 0.5:
        pose = pose[[1, 0, 2]]
    if rng.random() < 0.6:
        turn = Rotation.from_euler("zxy", [rng.uniform(0, 2 * np.pi), *rng.uniform(-0.5, 0.5, 2)])
        pose = turn.as_matrix() @ pose * np.exp(rng.uniform(-0.3, 0.2) + rng.normal(0, 0.08, 3))
    return pose * spacing_mm / spacing_mm[:, None]


def reacquire(hu: Tensor, spacing_mm: np.ndarray, rng: np.random.Generator) -> Tensor:
    """The patch as another scanner might have given it. Nothing moves, so boxes stay as they are."""
    if rng.random() < 0.5:  # noise, which the kernel below then colours
        hu = hu + rng.uniform(5, 55) * rng.random() ** 0.5 * torch.from_numpy(rng.standard_normal(hu.shape, np.float32))
    if rng.random() < 0.5:  # a softer or a sharper kernel
        side = rng.uniform(-0.25, 0.22)
        hu = torch.einsum("ai,ijk->ajk", _three_taps(hu.shape[0], side), hu)
        hu = _three_taps(hu.shape[1], side) @ hu
    if rng.random() < 0.25:  # thicker slices
        hu = hu @ _slab_average(hu.shape[2], rng.uniform(1.5, 3.5) / spacing_mm[2]).T
    if rng.random() < 0.6:  # depth of breath moves the lung's density, and contrast agent the tissue's
        lung: float | Tensor = rng.uniform(-50, 80)
        tissue = rng.uniform(-40, 70)
        if rng.random() < 0.4:  # so do gravity and trapped air, from place to place
            coarse = torch.from_numpy(rng.normal(lung, 30, (1, 1, 3, 3, 3)).astype(np.float32))
            lung = interpolate(coarse, hu.shape, mode="trilinear")[0, 0]
        hu = hu + lung + (tissue - lung) * (hu + 850) / 900
    return hu


def _three_taps(size: int, side: float) -> Tensor:
    distance = (torch.arange(size)[:, None] - torch.arange(size)).abs()
    weights = (distance == 0) * (1 - 2 * side) + (distance == 1) * side
    return weights / weights.sum(1, keepdim=True)


def _slab_average(size: int, thickness: float) -> Tensor:
    distance = (torch.arange(size)[:, None] - torch.arange(size)).abs()
    weights = (1 - distance / max(thickness, 1)).clamp_min(0)
    return weights / weights.sum(1, keepdim=True)
