# mypy: allow-untyped-defs
"""Pairwise IoU, and the GIoU loss with its gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lungdet.ops.kernels.common import box_is_finite, divide, intersection, iou, launch, load_box, side, volume

TILE = 32
BLOCK = 128


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """(N, 6) and (M, 6) give (N, M)."""
    result = a.new_empty(len(a), len(b))
    tiles = triton.cdiv(len(a), TILE) * triton.cdiv(len(b), TILE)
    launch(iou_kernel, tiles, a.contiguous(), b.contiguous(), result, len(a), len(b), TILE=TILE)
    return result


class GiouLoss(torch.autograd.Function):
    """`giou_loss` with a fused gradient. It has no second derivative."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, epsilon: float) -> Tensor:
        """(N, 6) and (N, 6) give (N,)."""
        a, b, loss = a.contiguous(), b.contiguous(), a.new_empty(len(a))
        launch(giou_kernel, triton.cdiv(len(a), BLOCK), a, b, loss, len(a), EPSILON=epsilon, BLOCK=BLOCK)
        ctx.save_for_backward(a, b)
        ctx.epsilon = epsilon
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        """Computes only the gradients that are needed."""

        def gradient(own: Tensor, other: Tensor) -> Tensor:
            result = torch.empty_like(own)
            arguments = own, other, upstream.contiguous(), result, len(own)
            launch(giou_gradient_kernel, triton.cdiv(len(own), BLOCK), *arguments, EPSILON=ctx.epsilon, BLOCK=BLOCK)
            return result

        (a, b), needed = ctx.saved_tensors, ctx.needs_input_grad  # the loss is symmetric, so one kernel computes both
        return gradient(a, b) if needed[0] else None, gradient(b, a) if needed[1] else None, None


@triton.jit
def iou_kernel(a, b, result, rows, columns, TILE: tl.constexpr):
    """One program for each square tile of the result."""
    across = tl.cdiv(columns, TILE)
    row = tl.program_id(0) // across * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(0) % across * TILE + tl.arange(0, TILE)[None, :]
    overlap = iou(load_box(a, row, row < rows), load_box(b, column, column < columns))
    tl.store(result + row.to(tl.int64) * columns + column, overlap, (row < rows) & (column < columns))


@triton.jit
def giou_kernel(first, second, result, rows, EPSILON: tl.constexpr, BLOCK: tl.constexpr):
    """The loss of each pair of boxes; NaN if a coordinate is not finite."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = load_box(first, row, row < rows), load_box(second, row, row < rows)
    shared, hull = volume(intersection(a, b)), volume(_hull(a, b))
    union = volume(a) + volume(b) - shared
    loss = 1 - divide(shared, union + EPSILON) + divide(hull - union, hull + EPSILON)
    tl.store(result + row, tl.where(box_is_finite(a) & box_is_finite(b), loss, float("nan")), row < rows)


@triton.jit
def giou_gradient_kernel(own, other, upstream, result, rows, EPSILON: tl.constexpr, BLOCK: tl.constexpr):
    """The gradient of the loss with respect to `own`, times `upstream`."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = load_box(own, row, row < rows), load_box(other, row, row < rows)
    scale = tl.where(box_is_finite(a) & box_is_finite(b), tl.load(upstream + row, row < rows, 0.0), float("nan"))
    inner, outer = intersection(a, b), _hull(a, b)
    shared = volume(inner)
    union, hull = volume(a) + volume(b) - shared + EPSILON, volume(outer) + EPSILON

    # The loss is 2 - shared / union - union / hull. These are its derivatives by the three volumes that depend on `a`.
    by_own = scale * (shared / union / union - 1 / hull)
    by_shared = -scale / union - by_own
    by_hull = scale * (union / hull / hull)
    for axis in tl.static_range(3):
        own_face = by_own * _face(a, axis)
        inner_face, outer_face = by_shared * _face(inner, axis), by_hull * _face(outer, axis)
        low, high = _step(a[axis], b[axis]), _step(b[axis + 3], a[axis + 3])  # 1 where `a` bounds the intersection
        at = result + row.to(tl.int64) * 6 + axis
        tl.store(at, -(own_face + low * inner_face + (1 - low) * outer_face), row < rows)
        tl.store(at + 3, own_face + high * inner_face + (1 - high) * outer_face, row < rows)


@triton.jit
def _hull(a, b):
    return (
        tl.minimum(a[0], b[0]),
        tl.minimum(a[1], b[1]),
        tl.minimum(a[2], b[2]),
        tl.maximum(a[3], b[3]),
        tl.maximum(a[4], b[4]),
        tl.maximum(a[5], b[5]),
    )


@triton.jit
def _face(box, axis: tl.constexpr):
    """The derivative of a box's volume by its length along an axis."""
    return tl.where(side(box, axis) > 0, side(box, (axis + 1) % 3) * side(box, (axis + 2) % 3), 0.0)


@triton.jit
def _step(a, b):
    """Equal values share the gradient, as in torch.maximum."""
    return tl.where(a == b, 0.5, (a > b).to(a.dtype))
