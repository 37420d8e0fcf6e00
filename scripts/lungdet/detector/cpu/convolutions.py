"""Faster convolutions for a frozen network on a CPU. They differ from torch's own only in rounding."""

import math
from functools import cached_property
from typing import Any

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


class FastTower(nn.Module):
    """A `zoo_tower` in one buffer. Layer by layer, the page faults of eight fresh maps cost a fifth of the time."""

    def __init__(self, tower: nn.Sequential) -> None:
        super().__init__()
        self.direct = tower

    def forward(self, images: Tensor) -> Tensor:
        """Input and output are (B, channels, X, Y, Z)."""
        cells = images[0].movedim(0, -1)
        if len(images) > 1 or cpu_dtype(images) != torch.float32 or cells[0].numel() < _MIN_PLANE:
            return self.direct(images)
        layers: list[Any] = list(self.direct)
        units = list(zip(layers[::3], layers[1::3], strict=True))
        buffer = cells.new_empty(len(cells) + len(units) - 1, *cells.shape[1:])
        # Each output begins one plane before its input, and so overwrites only what has been read.
        for start, (conv, norm) in zip(reversed(range(len(units))), units, strict=True):
            convolve = winograd.Fp32Convolution(conv.direct.weight, conv.bias, along_y=conv.wide)
            cells = convolve(cells, 0, len(cells), buffer[start : start + len(cells)])
            _group_norm_and_relu(cells.flatten(1, 2), norm)
        return cells[None].movedim(-1, 1)


def _group_norm_and_relu(planes: Tensor, norm: nn.GroupNorm) -> None:
    """In place, on (planes, cells, channels)."""
    moments = torch.stack([torch.stack([plane.mean(0), plane.square().mean(0)]) for plane in planes]).double().mean(0)
    groups = moments.view(2, norm.num_groups, -1)
    mean, square = groups.mean(2, keepdim=True).expand_as(groups).flatten(1)
    scale = norm.weight * ((square - mean**2).clamp(min=0) + norm.eps).rsqrt()
    scale, shift = scale.float(), (norm.bias - mean * scale).float()
    for plane in planes:
        torch.addcmul(shift, plane, scale, out=plane).relu_()


class FastBottleneck(nn.Module):
    """A ResNet block whose BatchNorm has been folded. It adds to its input in place, which spares a fresh map."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.direct = block

    def forward(self, images: Tensor) -> Tensor:
        """Input and output are (B, channels, X, Y, Z)."""
        block, last = self.direct, self.direct.conv3
        if cpu_dtype(images) != torch.float32:
            return block(images)
        branch = block.conv2(block.conv1(images).relu_()).relu_()
        if block.downsample is not None:
            images = block.downsample(images)
        cells = images.movedim(1, -1).contiguous()
        cells.flatten(0, 3).addmm_(branch.movedim(1, -1).flatten(0, 3), last.direct.weight.flatten(1).T)
        return cells.add_(last.bias).relu_().movedim(-1, 1)


def use_fast_convolutions(network: nn.Module) -> None:
    """Replace the convolutions that `FastConv` can speed up, and then the zoo's towers and blocks."""
    for parent in reversed(list(network.modules())):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Conv3d and _can_speed_up(child):
                setattr(parent, name, FastConv(child))
            elif type(child) is nn.Sequential and list(map(type, child)) == [FastConv, nn.GroupNorm, nn.ReLU] * 4:
                setattr(parent, name, FastTower(child))
            elif type(child).__name__ == "ResNetBottleneck" and _is_folded(child):
                setattr(parent, name, FastBottleneck(child))


def _is_folded(block: Any) -> bool:
    return {type(block.bn1), type(block.bn2), type(block.bn3)} == {nn.Identity} and type(block.conv3) is FastConv


def _can_speed_up(conv: nn.Conv3d) -> bool:
    if (conv.stride, conv.dilation, conv.groups, conv.padding_mode) != ((1, 1, 1), (1, 1, 1), 1, "zeros"):
        return False
    if (conv.kernel_size, conv.padding) == ((3, 3, 3), (1, 1, 1)):
        return min(conv.in_channels, conv.out_channels) >= _NARROW
    return (conv.kernel_size, conv.padding) == ((1, 1, 1), (0, 0, 0))
