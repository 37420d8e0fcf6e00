"""Faster convolutions for a frozen network on a CPU. They differ from torch's own only in rounding."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lungdet.detector.cpu import winograd

_NARROW = 16  # channels; with fewer, Winograd's transforms cost more than they save
_WIDE = 128  # from here on they pay in bf16, and along a second axis in fp32
_MIN_PLANE = 2**16  # values in one X plane; with fewer, the many small calls cost more than they save


def cpu_dtype(images: Tensor) -> torch.dtype:
    """What a convolution of `images` would run in."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else images.dtype


def use_onednn_for_pointwise(network: nn.Module) -> None:
    """On one thread, torch takes another 1 x 1 x 1 convolution, which is slower and rounds otherwise.

    It does not if the convolution is dilated, which changes nothing for a kernel of one voxel.
    """
    for conv in network.modules():
        if type(conv) is nn.Conv3d and conv.kernel_size == (1, 1, 1) and conv.weight.is_cpu:
            conv.dilation = (2, 1, 1)


class FastConv(nn.Module):
    """Chooses how to run a 1 x 1 x 1 or 3 x 3 x 3 convolution, by its width, its input's size and the precision."""

    def __init__(self, conv: nn.Conv3d) -> None:
        super().__init__()
        self.direct = conv
        self.bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias
        self.pointwise = conv.kernel_size == (1, 1, 1)
        self.wide = not self.pointwise and min(conv.in_channels, conv.out_channels) >= _WIDE

    @cached_property
    def _bf16_filters(self) -> Tensor:
        return winograd.bf16_filters(self.direct.weight)

    def forward(self, images: Tensor) -> Tensor:
        """Input and output are (B, channels, X, Y, Z), as for `nn.Conv3d`."""
        dtype = cpu_dtype(images)
        cells = images.movedim(1, -1)
        if dtype == torch.bfloat16 and self.wide:
            cells = winograd.convolve_bf16(cells, self._bf16_filters, self.bias)
        elif dtype != torch.float32 or math.prod(cells.shape[2:]) < _MIN_PLANE:
            return self.direct(images)
        elif self.pointwise:  # on one thread, torch's own is several times slower
            cells = linear(cells, self.direct.weight.flatten(1), self.bias)
        else:
            cells = winograd.convolve_fp32(cells, self.direct.weight, self.bias, along_y=self.wide)
        return cells.movedim(-1, 1)


def use_fast_convolutions(network: nn.Module) -> None:
    """Replace the convolutions that `FastConv` can speed up."""
    for parent in list(network.modules()):
        for name, conv in list(parent.named_children()):
            if type(conv) is nn.Conv3d and _can_speed_up(conv):
                setattr(parent, name, FastConv(conv))


def _can_speed_up(conv: nn.Conv3d) -> bool:
    if (conv.stride, conv.dilation, conv.groups, conv.padding_mode) != ((1, 1, 1), (1, 1, 1), 1, "zeros"):
        return False
    if (conv.kernel_size, conv.padding) == ((3, 3, 3), (1, 1, 1)):
        return min(conv.in_channels, conv.out_channels) >= _NARROW
    return (conv.kernel_size, conv.padding) == ((1, 1, 1), (0, 0, 0))
