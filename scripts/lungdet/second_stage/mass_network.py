"""A small U-Net that outlines masses and other large opacities in a coarse copy of the scan."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool3d, interpolate, pad

COARSE_MM = 4.0
MASS, OPACITY = 0, 1  # the output channels. An opacity is anything dense in the place of lung, masses included
_WIDTHS, _MULTIPLE = (16, 48, 80), 8
_PRIOR_LOGIT = -4.0


def _unit(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    """An even kernel halves the resolution, and keeps the output centred on the input."""
    conv = nn.Conv3d(inputs, outputs, kernel, stride=2 - kernel % 2, padding=(kernel - 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = _unit(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


class MassNetwork(nn.Module):
    """Its output channels are `MASS` and `OPACITY`."""

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = _WIDTHS
        self.fine = _unit(2, fine, 4)
        self.middle = nn.Sequential(_unit(fine, middle, 2), _Residual(middle))
        self.coarse = nn.Sequential(_unit(middle, coarse, 2), *(_Residual(coarse) for _ in range(3)))
        self.to_middle, self.middle_up = nn.Conv3d(coarse, middle, 1), _unit(middle, middle)
        self.to_fine, self.fine_up = nn.Conv3d(middle, fine, 1), _unit(fine, fine)
        self.logits = nn.Conv3d(fine, 2 * 2**3, 1)  # for each of a cell's eight voxels
        nn.init.constant_(self.logits.get_parameter("bias"), _PRIOR_LOGIT)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        """From (B, 1, X, Y, Z) images of any size, scaled to 0..1, to (B, 2, X, Y, Z) logits."""
        x, y, z = images.shape[2:]
        padded = pad(images, (0, -z % _MULTIPLE, 0, -y % _MULTIPLE, 0, -x % _MULTIPLE), mode="replicate")
        whole = 4 * padded - 1.6  # about zero mean and unit variance in a chest
        soft_tissue = (14 * (padded - 0.72)).clamp(-2, 2)  # tells fat from muscle from contrast agent
        fine = self.fine(torch.cat([whole, soft_tissue], 1).contiguous(memory_format=torch.channels_last_3d))
        middle = self.middle(fine)
        middle = self.middle_up(middle + interpolate(self.to_middle(self.coarse(middle)), scale_factor=2.0))
        fine = self.fine_up(fine + interpolate(self.to_fine(middle), scale_factor=2.0))
        cells = self.logits(fine).unflatten(1, (2, 2, 2, 2)).permute(0, 1, 5, 2, 6, 3, 7, 4)
        return cells.reshape(len(images), 2, *(2 * side for side in fine.shape[2:]))[..., :x, :y, :z]


def coarsen(image: Tensor, spacing_mm: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """An (X, Y, Z) image averaged to `COARSE_MM`, and the affine from its voxels to those of `image`."""
    kernel = np.round(COARSE_MM / spacing_mm).clip(1, image.shape).astype(int)
    pooled = avg_pool3d(image[None, None], kernel.tolist())
    covered = pooled.shape[2:] * kernel
    shape = np.round(covered * spacing_mm / COARSE_MM).clip(1).astype(int)
    to_image = np.diag([*(covered / shape), 1.0])
    to_image[:3, 3] = (covered / shape - 1) / 2
    return interpolate(pooled, shape.tolist(), mode="trilinear")[0, 0], to_image


def probabilities(network: nn.Module, coarse: Tensor) -> Tensor:
    """(2, X, Y, Z), averaged over the image and its left-right mirror image."""
    plain, mirrored = network(torch.stack([coarse, coarse.flip(0)])[:, None])
    return ((plain + mirrored.flip(1)) / 2).sigmoid()
