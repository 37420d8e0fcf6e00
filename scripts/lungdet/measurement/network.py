"""The outline network: a small 3D U-Net that segments the nodule at the centre of a crop."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from lungdet.measurement.crops import CROP_SIDE

_WIDTHS = (24, 48, 80)
_SHIFT_VOXELS_MM = (0.65, 1.2, 2.6)  # in the crops of a small nodule, a large nodule and a mass


def _block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv3d(inputs, outputs, kernel, stride, padding=(kernel - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))


class OutlineNetwork(nn.Module):
    """No convolution runs at full resolution, which would triple the cost. The last layer gives each voxel an offset
    and a gain for its own intensity, so the edge still follows the image."""

    radius: Tensor

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = _WIDTHS
        self.down = nn.ModuleList([_block(6, fine, 4, 2), _block(fine, middle, 3, 2), _block(middle, coarse, 3, 2)])
        self.encoders = nn.ModuleList(_block(width, width) for width in _WIDTHS)
        self.up = nn.ModuleList([_block(middle, fine, 1), _block(coarse, middle, 1)])
        self.decoders = nn.ModuleList(_block(width, width) for width in (fine, middle))
        self.context = nn.Linear(coarse, coarse)
        self.head = nn.Conv3d(fine, 2 * 2**3, 1)
        with torch.no_grad():
            self.head.get_parameter("bias").copy_(torch.tensor([-3.0, 0.0]).repeat_interleave(2**3))
        squares = torch.linspace(-1, 1, CROP_SIDE) ** 2
        radius = (squares[:, None, None] + squares[:, None] + squares).sqrt()
        self.register_buffer("radius", radius, persistent=False)
        self.logit_shifts = (0.0, 0.0)  # for small and large nodules; calibration sets them after training

    def logit_shift(self, voxel_mm: float) -> float:
        """What to add to the logits, so that volumes are unbiased. There are too few real masses to set theirs."""
        return float(np.interp(voxel_mm, _SHIFT_VOXELS_MM, (*self.logit_shifts, 0.0)))

    def forward(self, crops_hu: Tensor, voxel_mm: Tensor, slice_mm: Tensor) -> Tensor:
        """From (B, 32, 32, 32) crops in HU to logits of that shape.

        `voxel_mm` (B,) is the size of each crop's voxels, and `slice_mm` (B,) the longest side of its scan's.
        """
        lung_window = (crops_hu.clamp(-1100, 200) + 500) / 350
        tissue_window = ((crops_hu + 150).clamp(0, 1500) / 150).log1p()
        centrality = 3 * torch.exp(-3 * self.radius).expand_as(crops_hu)  # says which of several nodules is meant
        scale = voxel_mm.log().view(-1, 1, 1, 1).expand_as(crops_hu)
        glass_window = 2 * ((crops_hu + 750) / 200).tanh()
        thickness = (slice_mm / voxel_mm).log1p().view(-1, 1, 1, 1).expand_as(crops_hu) - 1
        inputs = [lung_window, tissue_window, centrality, scale, glass_window, thickness]  # add new ones last
        features = torch.stack(inputs, -1).permute(0, 4, 1, 2, 3)

        skips = []
        for down, encoder in zip(self.down, self.encoders, strict=True):
            features = down(features)
            features = features + encoder(features)
            skips.append(features)
        features = features + self.context(features.mean((2, 3, 4)))[..., None, None, None]
        for level in (1, 0):
            features = skips[level] + interpolate(self.up[level](features), scale_factor=2.0)
            features = features + self.decoders[level](features)

        blocks = self.head(features).unflatten(1, (2, 2, 2, 2))  # (B, offset or gain, x, y, z within a block, X, Y, Z)
        offset, gain = blocks.permute(1, 0, 5, 2, 6, 3, 7, 4).reshape(2, *crops_hu.shape)
        return offset + gain * lung_window
