"""Anchor grids, and the encoding of boxes relative to anchors."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lungdet.ops.arguments import ArgumentError, widen

MAX_LOG_SCALE = math.log(1000 / 16)  # keeps exp() finite; the value that MONAI's weights were trained with


@dataclass(frozen=True)
class AnchorGrid:
    """The anchors of one pyramid level: each of `sizes`, centred on every cell. Cell i is at origin + i * stride."""

    shape: tuple[int, int, int]
    stride: tuple[int, int, int]
    sizes: tuple[tuple[float, float, float], ...]
    origin: tuple[float, float, float] = (0, 0, 0)

    def __post_init__(self) -> None:
        extents = (self.shape, self.stride, *self.sizes)
        if not self.sizes or len(self.origin) != 3 or any(len(row) != 3 or min(row) <= 0 for row in extents):
            raise ArgumentError(
                f"Shape, stride and each size must be three positive numbers, and origin three numbers: {self}."
            )

    def __len__(self) -> int:
        return math.prod(self.shape) * len(self.sizes)

    def boxes(self, device: torch.device | str | None = None) -> Tensor:
        """All anchors, (X * Y * Z * A, 6) float32, ordered by x, then y, then z, then size."""
        _, stride, origin, *_ = table = geometry((self,), device)[0]
        axes = [origin[axis] + stride[axis] * torch.arange(self.shape[axis], device=device) for axis in range(3)]
        return corners(torch.cartesian_prod(*axes)[:, None].float(), table[3:].float()).flatten(0, 1)


@functools.lru_cache(maxsize=64)
def geometry(grids: tuple[AnchorGrid, ...], device: torch.device | str | None) -> Tensor:
    """(levels, 3 + A, 3) float64: shape, stride, origin, then the sizes. Cached, since a copy to a GPU synchronises."""
    rows = [(grid.shape, grid.stride, grid.origin, *grid.sizes) for grid in grids]
    return torch.tensor(rows, dtype=torch.float64, device=device)


def corners(centre: Tensor, size: Tensor) -> Tensor:
    """Boxes (..., 6) from centres and sizes (..., 3), which broadcast."""
    half = size / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `corners`."""
    low, high = boxes[..., :3], boxes[..., 3:]
    return (low + high) / 2, high - low


def encode_boxes(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Regression targets (..., 6): the offset of the centre in anchor sizes, then the log of the size ratio."""
    (centre, size), (anchor_centre, anchor_size) = map(centre_and_size, widen(boxes, anchors))
    return torch.cat([(centre - anchor_centre) / anchor_size, (size / anchor_size).log()], dim=-1)


def decode_boxes(deltas: Tensor, anchors: Tensor) -> Tensor:
    """The inverse of `encode_boxes`, up to a scale of 62.5. A non-finite delta gives a non-finite box."""
    deltas, anchors = widen(deltas, anchors)
    centre, size = centre_and_size(anchors)
    shift, log_scale = deltas[..., :3], deltas[..., 3:]
    # 0 * x keeps an infinity non-finite. Clamping alone would hide the overflow, and the step would not be skipped.
    log_scale = log_scale.clamp(max=MAX_LOG_SCALE) + 0 * log_scale
    return corners(centre + shift * size, log_scale.exp() * size)
