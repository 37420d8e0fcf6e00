"""The classification and box heads. They pass NaN and infinity on; `Predictions` says where those are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from lungdet.ops import AnchorGrid

PRIOR = 0.01  # the score of every anchor before training


def _conv(inputs: int, outputs: int, kernel: int, bias: float = 0.0) -> nn.Conv3d:
    conv = nn.Conv3d(inputs, outputs, kernel, padding=kernel // 2)
    nn.init.normal_(conv.weight, std=0.01)
    conv.bias = nn.Parameter(torch.full((outputs,), bias))
    return conv


def zoo_tower(channels: int) -> nn.Sequential:
    """Four units of convolution, GroupNorm and ReLU, as in the model zoo's heads."""
    units = [(_conv(channels, channels, 3), nn.GroupNorm(8, channels), nn.ReLU(inplace=True)) for _ in range(4)]
    return nn.Sequential(*(layer for unit in units for layer in unit))


def compact_tower(channels: int) -> nn.Sequential:
    """One pointwise convolution, so that a head sees one cell at a time."""
    return nn.Sequential(nn.Conv3d(channels, channels, 1), nn.ReLU6(inplace=True))


class ClassificationHead(nn.Module):
    """A tower and a last convolution that scores the anchors."""

    def __init__(self, tower: nn.Module, channels: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.conv = tower
        self.cls_logits = _conv(channels, outputs, kernel, bias=math.log(PRIOR / (1 - PRIOR)))

    def forward(self, features: Tensor) -> Tensor:
        """One level's features to (B, anchors * classes, X, Y, Z) logits."""
        return self.cls_logits(self.conv(features))


class BoxHead(nn.Module):
    """A tower and a last convolution that moves and resizes the anchors."""

    def __init__(self, tower: nn.Module, channels: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.conv = tower
        self.bbox_reg = _conv(channels, outputs, kernel)

    def forward(self, features: Tensor) -> Tensor:
        """One level's features to (B, anchors * 6, X, Y, Z) offsets from the anchors."""
        return self.bbox_reg(self.conv(features))


@dataclass(frozen=True)
class Predictions:
    """A batch's head outputs in float32, with one row for each anchor. A loss receives this."""

    logits: Tensor  # (B, N, classes)
    deltas: Tensor  # (B, N, 6)
    grids: Sequence[AnchorGrid]

    @classmethod
    def of(cls, output: Tensor, grids: Sequence[AnchorGrid]) -> Self:
        """Unpack what `RetinaNet.forward` returns."""
        cells = output.float().transpose(1, 2)
        rows = (len(output), sum(map(len, grids)), -1)
        first_delta = output.shape[1] - 6 * len(grids[0].sizes)
        return cls(cells[..., :first_delta].reshape(rows), cells[..., first_delta:].reshape(rows), grids)

    @property
    def anchors(self) -> Tensor:
        """(N, 6) corners in voxels."""
        return torch.cat([grid.boxes(self.logits.device) for grid in self.grids])

    def nonfinite(self) -> tuple[Tensor, ...]:
        """For each level, a (B, anchors) mask of those with a non-finite output. It never waits for the device."""
        # Times zero, only a non-finite value stays NaN. This is several times faster than isfinite and all.
        tainted = (self.logits.detach() * 0).sum(-1) + (self.deltas.detach() * 0).sum(-1)
        return tainted.isnan().split([len(grid) for grid in self.grids], dim=1)
