# mypy: allow-untyped-defs
"""The launcher and the shared box arithmetic. Inside a kernel a box is a tuple of its six coordinates."""

from typing import Any

import torch
import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument, rounding as torch does: without fused multiply-adds."""
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **constants, enable_fp_fusion=False)


@triton.jit
def load_box(boxes, row, mask):
    """Rows of a contiguous (N, 6) tensor. Masked rows are flat, so they overlap nothing."""
    at = boxes + row.to(tl.int64) * 6
    return (
        tl.load(at, mask, 0.0),
        tl.load(at + 1, mask, 0.0),
        tl.load(at + 2, mask, 0.0),
        tl.load(at + 3, mask, 0.0),
        tl.load(at + 4, mask, 0.0),
        tl.load(at + 5, mask, 0.0),
    )


@triton.jit
def is_finite(value):
    """False for NaN too, as every comparison with it is."""
    return tl.abs(value) < INF


@triton.jit
def box_is_finite(box):
    """Whether all six coordinates are."""
    low = is_finite(box[0]) & is_finite(box[1]) & is_finite(box[2])
    return low & is_finite(box[3]) & is_finite(box[4]) & is_finite(box[5])


@triton.jit
def divide(a, b):
    """Correctly rounded, as torch divides."""
    if a.dtype == tl.float32:  # decided at compile time
        quotient = tl.div_rn(a, b)  # `/` is approximate in float32
    else:
        quotient = a / b
    return quotient


@triton.jit
def side(box, axis: tl.constexpr):
    """The length along an axis; 0 for an inverted box."""
    length = box[axis + 3] - box[axis]
    return tl.where(length < 0, 0.0, length)  # NaN stays NaN


@triton.jit
def volume(box):
    """Multiplied in the same order as in torch, so the bits are equal."""
    return side(box, 0) * side(box, 1) * side(box, 2)


@triton.jit
def intersection(a, b):
    """The box that two boxes share; inverted if they do not overlap."""
    return (
        tl.maximum(a[0], b[0]),
        tl.maximum(a[1], b[1]),
        tl.maximum(a[2], b[2]),
        tl.minimum(a[3], b[3]),
        tl.minimum(a[4], b[4]),
        tl.minimum(a[5], b[5]),
    )


@triton.jit
def iou(a, b):
    """0 if either box is flat, inverted or not finite."""
    shared = volume(intersection(a, b))
    ratio = divide(shared, volume(a) + volume(b) - shared)
    return tl.where(ratio > 0, ratio, 0.0)  # a NaN coordinate makes the volume NaN, and so gives 0
