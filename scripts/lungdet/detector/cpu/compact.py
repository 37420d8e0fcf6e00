"""The `compact` network on a CPU, slab by slab. Its output differs from `RetinaNet`'s only in rounding.

Run layer by layer, a chest's feature maps take over 1 GB of fresh memory, and the page faults cost a sixth of the time.
Here the largest maps exist only as slabs, and the others are overwritten. Maps are (X, Y, Z, channels).
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv3d

from lungdet.detector.backbones import CompactFeatures
from lungdet.detector.cpu.convolutions import cpu_dtype, use_onednn_for_pointwise
from lungdet.detector.cpu.threads import stop_if_cancelled
from lungdet.detector.cpu.winograd import Fp32Convolution, NarrowBf16Convolution, padded_planes
from lungdet.detector.network import DetectionNetwork, RetinaNet

_MIN_PLANE = 2**13  # voxels in one X plane; with fewer, the many small calls cost more than they save
_SLAB_VALUES = 2**22  # in a direct convolution's input
_STEM_VOXELS = 2**21
# For a batch of one with fewer values than this in its channels, X and Y, torch takes a convolution 7 times as slow.
_MIN_FAST_VALUES = 20_481
_TWO_AXES_FROM = 32  # channels


class _Layer:
    """A 3 x 3 x 3 `ConvUnit` whose BatchNorm has been folded, without its ReLU6."""

    def __init__(self, unit: Any, dtype: torch.dtype) -> None:
        conv = unit[0]
        self.weight, self.bias, self.stride = conv.weight.to(dtype), conv.bias.to(dtype), conv.stride[0]
        self.winograd: Fp32Convolution | NarrowBf16Convolution | None = None
        if dtype == torch.float32 and self.stride == 1:
            self.winograd = Fp32Convolution(self.weight, self.bias, along_y=conv.in_channels >= _TWO_AXES_FROM)
        elif dtype == torch.bfloat16 and self.stride == 1 and not torch.cpu._is_amx_tile_supported():
            self.winograd = NarrowBf16Convolution(conv.weight, conv.bias)  # AMX leaves little time to save

    def planes(self, cells: Tensor, start: int, stop: int) -> Tensor:
        """The output's planes `start:stop`."""
        stop_if_cancelled()
        if self.winograd:
            return self.winograd(cells, start, stop, cells.new_empty(stop - start, *cells.shape[1:3], len(self.bias)))
        return self.direct(padded_planes(cells, self.stride * start - 1, self.stride * (stop - 1) + 2))

    def direct(self, source: Tensor) -> Tensor:
        """Without padding along X."""
        # As a batch of planes, the image is not too small for the fast convolution.
        batch = source.unfold(0, 3, self.stride).movedim(-1, 1) if source.shape[-1] == 1 else source[None]
        return conv3d(batch.movedim(-1, 1), self.weight, self.bias, self.stride, (0, 1, 1)).movedim(1, -1).flatten(0, 1)

    def slabs(self, cells: Tensor) -> Iterator[tuple[slice, Tensor]]:
        length = len(cells) // self.stride
        if self.winograd:
            step = self.winograd.thickness(cells)
            parts = [slice(low, min(low + step, length)) for low in range(0, length, step)]
        else:
            _, height, depth, channels = cells.shape
            thickness = max(_SLAB_VALUES / depth, _MIN_FAST_VALUES) / (self.stride * height * channels)
            parts = _even_parts(length, thickness)
        for part in parts:
            yield part, self.planes(cells, part.start, part.stop)

    def __call__(self, cells: Tensor, out: Tensor | None = None) -> Tensor:
        """With its ReLU6."""
        if out is None:
            out = cells.new_empty(*(side // self.stride for side in cells.shape[:3]), len(self.bias))
        for part, slab in self.slabs(cells):
            torch.clamp(slab, 0, 6, out=out[part])
        return out


def is_plain_compact_on_cpu(network: DetectionNetwork) -> bool:
    """Whether no layer has been replaced, and no hook would miss its call."""
    if type(network) is not RetinaNet or type(network.feature_extractor) is not CompactFeatures:
        return False
    if network.recipe.architecture != "compact" or next(network.parameters()).device.type != "cpu":
        return False
    with torch.random.fork_rng(devices=[]):
        return repr(network) == repr(RetinaNet(network.recipe)) and not has_hooks(network)


def has_hooks(network: nn.Module) -> bool:
    """A `forward` that was assigned to a module counts as one."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    return any(one._forward_hooks or one._forward_pre_hooks or "forward" in vars(one) for one in network.modules())


class SlabbedCompact(DetectionNetwork):
    """`network` is the `inference_copy` of a network that `is_plain_compact_on_cpu`."""

    def __init__(self, network: RetinaNet) -> None:
        super().__init__(network.recipe)
        self.network = network
        use_onednn_for_pointwise(network)

    def forward(self, images: Tensor) -> Tensor:
        """A batch, a small image or a network with hooks takes the ordinary way."""
        if len(images) > 1 or math.prod(images.shape[3:]) < _MIN_PLANE or has_hooks(self.network):
            return self.network(images)
        features: Any = self.network.feature_extractor
        dtype = cpu_dtype(images)
        *stem, fine_residual = features.body["fine"]
        down, coarse_residual = features.body["coarse"]

        fine = _stem(images[0].movedim(0, -1), *(_Layer(unit, dtype) for unit in stem))
        spare = _add_residual(fine, *(_Layer(unit, dtype) for unit in fine_residual.branch))
        coarse = _Layer(down, dtype)(fine)
        _add_residual(coarse, *(_Layer(unit, dtype) for unit in coarse_residual.branch))
        x, y = coarse.shape[:2]
        top_down = features.top_down(coarse[None].movedim(-1, 1))[0].movedim(0, -1)
        fine.view(x, 2, y, 2, -1).add_(top_down.repeat_interleave(2, 2).reshape(x, 1, y, 1, -1))
        fine = _Layer(features.fine_level[0], dtype)(fine, out=spare)

        levels = ((features.fine_level[1], fine), (features.coarse_level, coarse))
        slabs = (slab for unit, cells in levels for _, slab in _Layer(unit, dtype).slabs(cells))
        # Both heads see one cell at a time, so they too can run slab by slab.
        return torch.cat([self.network._heads(slab.clamp_(0, 6)[None].movedim(-1, 1)) for slab in slabs], 2)


def _stem(image: Tensor, first: _Layer, second: _Layer, third: _Layer) -> Tensor:
    """The three layers down to stride 4. Each slab gets the planes around it from the layer before."""
    length, height, depth = (side // 2 for side in image.shape[:3])
    out = first.weight.new_empty(length // 2, height // 2, depth // 2, len(third.bias))
    thickness = max(_STEM_VOXELS / (16 * depth), _MIN_FAST_VALUES / (2 * len(first.bias))) / height
    for part in _even_parts(len(out), thickness):
        low, high = max(2 * part.start - 1, 0), 2 * part.stop  # the planes of the second layer
        below = max(low - 1, 0)
        cells = first.planes(image, below, min(high + 1, length)).clamp_(0, 6)
        cells = second.planes(cells, low - below, high - below).clamp_(0, 6)
        torch.clamp(third.direct(padded_planes(cells, 2 * part.start - 1 - low, len(cells))), 0, 6, out=out[part])
    return out


def _add_residual(cells: Tensor, first: _Layer, second: _Layer) -> Tensor:
    """In place. Returns a map of the same shape that is no longer needed."""
    between = first(cells)
    for part, slab in second.slabs(between):
        cells[part] += slab.clamp_(0, 6)
    return between


def _even_parts(length: int, at_least: float) -> list[slice]:
    count = max(length // math.ceil(at_least), 1)
    return [slice(length * number // count, length * (number + 1) // count) for number in range(count)]
