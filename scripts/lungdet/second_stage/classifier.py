"""The second stage's classifier: is the detection at the centre of this crop a nodule?"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lungdet.detector.backbones import CompactFeatures
from lungdet.preprocess.resampling import sample_grid, sample_mirrored

CROP_SIDE = 24
_LINEAR_SHARE = 0.6  # samples lie 0.6 times the mean step apart at the centre, and 1.8 times at the edge
_EVEN = np.linspace(-1, 1, CROP_SIDE)
_PLACES = _LINEAR_SHARE * _EVEN + (1 - _LINEAR_SHARE) * _EVEN**3


class _Float64Linear(nn.Linear):
    """No bias. Evaluated in float64, as the last bits of a long float32 sum depend on the number of threads."""

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            return linear(features, self.weight)
        return linear(features.double(), self.weight.double()).to(features.dtype)


class CropClassifier(nn.Module):
    """Its body is that of the `compact` detector, so that training can start from a detector's features."""

    def __init__(self) -> None:
        super().__init__()
        self.body = CompactFeatures().body
        features = (48 + 96) * 3**3
        self.head = nn.Sequential(
            nn.Flatten(),
            _Float64Linear(features, 64, bias=False),
            nn.BatchNorm1d(64),
            nn.ReLU(inplace=True),
            nn.Linear(64, 1),
        )
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, crops: Tensor) -> Tensor:
        """From (B, 1, 24, 24, 24) crops, scaled to 0..1, to (B,) logits."""
        fine = self.body["fine"](crops)
        return self.head(torch.cat([fine[:, :, 2:5, 2:5, 2:5], self.body["coarse"](fine)], 1))[:, 0]


def crop_reach_mm(diameter_mm: float) -> float:
    """Half the side of the crop around a detection."""
    return 16 + 0.45 * diameter_mm


def sample_crop(image: Tensor, centre: np.ndarray, axes: np.ndarray) -> Tensor:
    """A (1, 24, 24, 24) crop of an (X, Y, Z) image, which is mirrored past its edges.

    `centre` is in voxels. Each column of `axes` leads from there to one face of the crop, in voxels. The samples are
    densest at the centre, so a small crop holds both a nodule's detail and its surroundings.
    """
    reach = np.abs(axes).sum(1) + 1
    low = np.floor(centre - reach).clip(0, np.array(image.shape) - 1).astype(int)
    block = image[tuple(map(slice, low, np.maximum(np.ceil(centre + reach).astype(int), low) + 1))].float()
    if np.array_equal(axes, np.diag(axes.diagonal())):  # only training turns its crops
        return sample_mirrored(block.contiguous(), (centre - low)[:, None] + np.outer(axes.diagonal(), _PLACES))[None]
    z = torch.from_numpy(_PLACES).to(block)
    return sample_grid(block[None], np.c_[axes, centre - low], (z[:, None, None], z[:, None], z), "reflection")[0]
