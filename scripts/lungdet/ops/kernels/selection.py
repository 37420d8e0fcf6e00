# mypy: allow-untyped-defs
"""Sigmoid, threshold, decode and clip. One pass counts, and a prefix sum gives the second pass its output rows."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lungdet.ops.anchors import MAX_LOG_SCALE
from lungdet.ops.kernels.common import is_finite, launch

BLOCK = 256


def decode_passing(
    logits: Tensor, deltas: Tensor, level: Tensor, threshold: float, image_size: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Boxes, scores and labels above the threshold, in the anchors' order, and the number of non-finite anchors.

    `logits` (X, Y, Z, A, C) and `deltas` (X, Y, Z, A, 6) are read in place, whatever their dtype and strides.
    """
    # As integer arguments, these would make Triton recompile for many new scan sizes.
    shape, *strides = torch.tensor([logits.shape, logits.stride(), deltas.stride()], device=logits.device)
    maps = logits, deltas, shape, *strides, threshold
    blocks = triton.cdiv(logits.numel(), BLOCK)
    passing, nonfinite = shape.new_empty(blocks), shape.new_empty(blocks)
    launch(count_kernel, blocks, *maps, passing, nonfinite, BLOCK=BLOCK)

    ends = passing.cumsum(dim=0)
    total = int(ends[-1])
    boxes, scores = logits.new_empty(total, 6, dtype=torch.float32), logits.new_empty(total, dtype=torch.float32)
    labels = shape.new_empty(total)
    if total:
        arguments = *maps, level, scores.new_tensor(image_size), passing, ends, boxes, scores, labels
        launch(decode_kernel, blocks, *arguments, MAX_LOG_SCALE=MAX_LOG_SCALE, BLOCK=BLOCK)
    return boxes, scores, labels, nonfinite.sum()


@triton.jit
def count_kernel(
    logits, deltas, shape, logit_strides, delta_strides, threshold, passing, nonfinite, BLOCK: tl.constexpr
):
    """First pass: the number of selected logits and of non-finite anchors in each block."""
    position = _position(shape, BLOCK)
    _, passes, nonfinite_anchor = _score(logits, deltas, shape, logit_strides, delta_strides, threshold, position)
    tl.store(passing + tl.program_id(0), tl.sum(passes.to(tl.int32)))
    tl.store(nonfinite + tl.program_id(0), tl.sum((nonfinite_anchor & (position[4] == 0)).to(tl.int32)))


@triton.jit
def decode_kernel(
    logits,
    deltas,
    shape,
    logit_strides,
    delta_strides,
    threshold,
    level,
    image_size,
    passing,
    ends,
    boxes,
    scores,
    labels,
    MAX_LOG_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Second pass: each block writes its boxes, in the rows that `ends` gives it."""
    count = tl.load(passing + tl.program_id(0))
    if count > 0:  # most of a scan is background
        position = _position(shape, BLOCK)
        score, passes, _ = _score(logits, deltas, shape, logit_strides, delta_strides, threshold, position)
        row = tl.load(ends + tl.program_id(0)) - count + tl.cumsum(passes.to(tl.int32), 0) - 1
        tl.store(scores + row, score, passes)
        tl.store(labels + row, position[4], passes)

        largest = tl.full([], MAX_LOG_SCALE, tl.float64)
        for axis in tl.static_range(3):
            size, limit = tl.load(level + 9 + 3 * position[3] + axis), tl.load(image_size + axis)
            centre = tl.load(level + 6 + axis) + position[axis] * tl.load(level + 3 + axis)
            centre += _load(deltas, delta_strides, position, axis, passes).to(tl.float64) * size
            log_scale = _load(deltas, delta_strides, position, axis + 3, passes).to(tl.float64)
            half = tl.exp(tl.minimum(log_scale, largest)) * size / 2
            tl.store(boxes + row * 6 + axis, _clip(centre - half, limit), passes)
            tl.store(boxes + row * 6 + axis + 3, _clip(centre + half, limit), passes)


@triton.jit
def _position(shape, BLOCK: tl.constexpr):
    """The (x, y, z, anchor size, class) of each of this program's logits."""
    item = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    anchor, label = _divmod(item, tl.load(shape + 4))
    cell, size = _divmod(anchor, tl.load(shape + 3))
    column, z = _divmod(cell, tl.load(shape + 2))
    x, y = _divmod(column, tl.load(shape + 1))
    return x, y, z, size, label


@triton.jit
def _score(logits, deltas, shape, logit_strides, delta_strides, threshold, position):
    """Each logit's score, whether it is selected, and whether its anchor has any non-finite value."""
    inside, classes = position[0] < tl.load(shape), tl.load(shape + 4)
    logit = _load(logits, logit_strides, position, position[4], inside)
    finite = is_finite(logit)
    for channel in tl.static_range(6):
        finite &= is_finite(_load(deltas, delta_strides, position, channel, inside))
    step = 1
    while step < classes:
        finite &= is_finite(_load(logits, logit_strides, position, (position[4] + step) % classes, inside))
        step += 1
    score = (1 / (1 + tl.exp(-logit.to(tl.float64)))).to(tl.float32)
    return score, inside & finite & (score > threshold), ~finite


@triton.jit
def _load(maps, strides, position, channel, mask):
    offset = channel * tl.load(strides + 4)
    for axis in tl.static_range(4):
        offset += position[axis] * tl.load(strides + axis)
    value = tl.load(maps + offset, mask, 0.0)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value


@triton.jit
def _divmod(a, b):
    return a // b, a % b


@triton.jit
def _clip(coordinate, limit):
    return tl.minimum(tl.maximum(coordinate.to(tl.float32), 0.0), limit)
