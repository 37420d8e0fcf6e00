"""Intersection over union, and the GIoU loss."""

import torch
from torch import Tensor

from lungdet.ops import backend
from lungdet.ops.arguments import check_same_device, check_shape, widen

GIOU_EPSILON = 1e-7  # added to the denominators, so that two flat boxes have a finite loss


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of every box in `a` (N, 6) with every box in `b` (M, 6), as (N, M).

    Boxes are corners (x1, y1, z1, x2, y2, z2). One that is flat, inverted or not finite overlaps nothing. The result is
    float32, or float64 if an input is, and has no gradient.
    """
    check_shape("a", a, "N", 6)
    check_shape("b", b, "M", 6)
    check_same_device(a=a, b=b)
    a, b = widen(a.detach(), b.detach())
    if backend.uses_kernels(a):
        from lungdet.ops.kernels.overlap import pairwise_iou

        return pairwise_iou(a, b)
    return aligned_iou(a.T.contiguous()[:, :, None], b.T.contiguous()[:, None, :])


def aligned_iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of boxes that broadcast. Coordinates come first, (6, ...), so that the long axis is vectorised."""
    intersection = _volume(torch.maximum(a[:3], b[:3]), torch.minimum(a[3:], b[3:]))
    union = _volume(a[:3], a[3:]) + _volume(b[:3], b[3:]) - intersection
    return (intersection / union).nan_to_num(0.0)


def giou_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """One minus the generalised IoU of each pair of boxes: (N, 6) and (N, 6) give (N,), from 0 to 2.

    A pair with a non-finite coordinate has a NaN loss and NaN gradients, so that the step is skipped.
    """
    check_shape("predicted", predicted, "N", 6)
    check_shape("target", target, len(predicted), 6)
    check_same_device(predicted=predicted, target=target)
    predicted, target = widen(predicted, target)
    if backend.uses_kernels(predicted):
        from lungdet.ops.kernels.overlap import GiouLoss

        return GiouLoss.apply(predicted, target, GIOU_EPSILON)

    nan_if_nonfinite = torch.where((predicted.isfinite() & target.isfinite()).all(dim=1), 1.0, torch.nan)
    a, b = predicted.T * nan_if_nonfinite, target.T * nan_if_nonfinite
    intersection = _volume(torch.maximum(a[:3], b[:3]), torch.minimum(a[3:], b[3:]))
    enclosing = _volume(torch.minimum(a[:3], b[:3]), torch.maximum(a[3:], b[3:]))
    union = _volume(a[:3], a[3:]) + _volume(b[:3], b[3:]) - intersection
    return 1 - intersection / (union + GIOU_EPSILON) + (enclosing - union) / (enclosing + GIOU_EPSILON)


def _volume(low: Tensor, high: Tensor) -> Tensor:
    x, y, z = (high - low).relu_()
    return x * y * z  # prod() does not fix the order of multiplication, which the kernels must match
