"""The `compact` network in 8-bit integers on a CPU, through torch's oneDNN operators.

It needs no calibration, as ReLU6 bounds every feature map. The heads stay in float32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lungdet.detector.cpu.compact import is_plain_compact_on_cpu
from lungdet.detector.network import DetectionNetwork, RetinaNet, nonfinite_entries
from lungdet.errors import LungdetError

_RELU6, _LAST_CODE = 6.0, 255
_SLAB = 4  # planes that are held as floats at a time, to stay in the processor's cache


def require_int8(network: DetectionNetwork) -> None:
    """Raise unless this machine can run this network in int8."""
    remedy = "Give another --precision."
    if not next(network.parameters()).is_cpu:
        raise LungdetError(f"precision is int8, which runs only on a CPU. {remedy} Or give --device cpu.")
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()):
        raise LungdetError(f"precision is int8, which needs an x86 CPU with AVX2, and a torch with oneDNN. {remedy}")
    if not is_plain_compact_on_cpu(network):
        raise LungdetError(f"precision is int8, which runs only the built-in compact network, unchanged. {remedy}")


def fits_int8(image: Tensor) -> bool:
    """Whether its values lie from 0 to 1, but for rounding."""
    low, high = image.aminmax()
    return bool(low > -0.5 / _LAST_CODE and high < 1 + 0.5 / _LAST_CODE)


class _Map(NamedTuple):
    codes: Tensor  # (B, channels, X, Y, Z), uint8
    top: float  # the value of the last code


class Int8Compact(DetectionNetwork):
    """`network` is the `inference_copy` of a network that passes `require_int8`. See also `fits_int8`."""

    def __init__(self, network: RetinaNet) -> None:
        super().__init__(network.recipe)
        self.network = network
        self.is_finite = not nonfinite_entries(network.state_dict())  # folding a BatchNorm can make NaN

    def forward(self, images: Tensor) -> Tensor:
        """Takes and returns floats, as `RetinaNet` does."""
        features: Any = self.network.feature_extractor
        fine = _run(_quantized(images), *features.body["fine"])
        coarse = _run(fine, *features.body["coarse"])
        merged = _sum(fine, _upsampled(_run(coarse, features.top_down)))
        levels = _run(merged, *features.fine_level), _run(coarse, features.coarse_level)
        slabs = (slab * (level.top / _LAST_CODE) for level in levels for slab in level.codes.split(_SLAB, 2))
        output = torch.cat([self.network._heads(slab) for slab in slabs], 2)
        # Integers would hide the fault. After NaN, the detector runs the scan again in fp32.
        return output if self.is_finite else output.fill_(torch.nan)


def _quantized(images: Tensor) -> _Map:
    codes = torch.empty(images.shape, dtype=torch.uint8)
    for slab, out in zip(images.split(_SLAB, 2), codes.split(_SLAB, 2), strict=True):
        out.copy_((slab * _LAST_CODE).round_().clamp_(0, _LAST_CODE))
    return _Map(codes, 1.0)


def _run(source: _Map, *blocks: Any) -> _Map:
    for block in blocks:
        is_residual = hasattr(block, "branch")
        source = _sum(source, _run(source, *block.branch)) if is_residual else _convolve(source, block[0])
    return source


def _convolve(source: _Map, conv: Any) -> _Map:
    """The output saturates at 0 and 6, which is the unit's ReLU6."""
    # Without VNNI a CPU adds two products in 16 bits, which larger weights could overflow.
    largest = 127 if torch.cpu._is_vnni_supported() else 63
    steps = conv.weight.abs().amax((1, 2, 3, 4)).clamp(min=1e-30) / largest
    weight = (conv.weight / steps.view(-1, 1, 1, 1, 1)).round().to(torch.int8).contiguous()
    step = source.top / _LAST_CODE
    layout = (conv.stride, conv.padding, (1, 1, 1), 1)
    packed = torch.ops.onednn.qconv_prepack(weight, steps, step, 0, *layout, source.codes.shape)
    operands = (source.codes, step, 0, packed, steps, torch.zeros_like(steps, dtype=torch.long), conv.bias)
    codes = torch.ops.onednn.qconv_pointwise(*operands, *layout, _RELU6 / _LAST_CODE, 0, None, "none", [], None)
    return _Map(codes, _RELU6)


def _sum(first: _Map, second: _Map) -> _Map:
    total = _Map(torch.empty_like(first.codes), first.top + second.top)
    for one, other, out in zip(*(each.codes.split(_SLAB, 2) for each in (first, second, total)), strict=True):
        out.copy_(one.float().lerp_(other.float(), second.top / total.top).round_())
    return total


def _upsampled(source: _Map) -> _Map:
    cells = source.codes.movedim(1, -1)
    for axis in (3, 2, 1):
        cells = cells.repeat_interleave(2, axis)
    return _Map(cells.movedim(-1, 1), source.top)
