"""Selects the highest-scoring boxes from a head's output maps. Only the selected anchors are decoded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lungdet.ops import backend
from lungdet.ops.anchors import AnchorGrid, corners, decode_boxes, geometry
from lungdet.ops.arguments import ArgumentError, check_range, check_same_device, check_shape


class Selection(NamedTuple):
    """The K best detections of one pyramid level."""

    boxes: Tensor  # (K, 6) float32, clipped to the image, so a box may be empty
    scores: Tensor  # (K,) float32, best first
    labels: Tensor  # (K,) int64
    nonfinite: Tensor  # 0-d int64: anchors with a non-finite logit or delta, none of which is selected


def select_boxes(
    logits: Tensor, deltas: Tensor, grid: AnchorGrid, *, threshold: float, max_boxes: int, image_size: Sequence[int]
) -> Selection:
    """The best `max_boxes` pairs of anchor and class whose score is above `threshold`, on one level of one image.

    `logits` is (A * C, X, Y, Z) and `deltas` (A * 6, X, Y, Z), with the channels grouped by anchor. Scores and
    boxes are computed in float64 and then rounded, because devices disagree about the last bit of a float32 exp().
    """
    per_cell = len(grid.sizes)
    check_shape("logits", logits, "A * C", *grid.shape)
    check_shape("deltas", deltas, per_cell * 6, *grid.shape)
    if len(logits) == 0 or len(logits) % per_cell:
        raise ArgumentError(f"logits must have a channel per class for each of {per_cell} anchors, not {len(logits)}.")
    if len(image_size) != 3:
        raise ArgumentError(f"image_size must be three numbers, not {image_size}.")
    check_same_device(logits=logits, deltas=deltas)
    check_range("threshold", threshold, 0, 1)
    check_range("max_boxes", max_boxes, 0)

    # Views as (X, Y, Z, A, C) and (X, Y, Z, A, 6), which is the anchors' order.
    logits, deltas = (maps.detach().movedim(0, -1).unflatten(-1, (per_cell, -1)) for maps in (logits, deltas))
    level = geometry((grid,), logits.device)[0]
    if backend.uses_kernels(logits):
        from lungdet.ops.kernels.selection import decode_passing

        boxes, scores, labels, nonfinite = decode_passing(logits, deltas, level, float(threshold), image_size)
        best = scores.argsort(descending=True, stable=True)[:max_boxes]
        return Selection(boxes[best], scores[best], labels[best], nonfinite)

    logits, nonfinite = _mask_nonfinite(logits, deltas)
    where, scores = _top_scores(logits, threshold, max_boxes)
    x, y, z, size, labels = where.T
    anchors = corners(level[2] + where[:, :3] * level[1], level[3 + size])
    boxes = decode_boxes(deltas[x, y, z, size], anchors).clamp(min=0).minimum(level.new_tensor([*image_size] * 2))
    return Selection(boxes.float(), scores, labels.contiguous(), nonfinite)


def _mask_nonfinite(logits: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
    """Logits that are -inf for every anchor with a non-finite value, and the number of those anchors."""
    # If the sum is finite, so is every term. This check needs one pass and no temporary tensor.
    if logits.sum().isfinite() and deltas.sum().isfinite():
        return logits, logits.new_zeros((), dtype=torch.int64)
    bad = torch.stack([(0 * a).sum(dim=-1) + (0 * b).sum(dim=-1) != 0 for a, b in zip(logits, deltas, strict=True)])
    return logits.masked_fill(bad[..., None], -torch.inf), bad.count_nonzero()


def _top_scores(logits: Tensor, threshold: float, count: int) -> tuple[Tensor, Tensor]:
    """The positions (K, 5) and scores of the best logits."""
    limit = torch.tensor(threshold, dtype=torch.float32)
    if 0 < count < logits.numel():  # every anchor may pass the threshold; topk alone leaves ties unspecified
        least = logits.flatten().topk(count, sorted=False).values.min().cpu().double().sigmoid().float()
        limit = limit.maximum(least.nextafter(torch.zeros(())))
    passing = (logits >= limit.double().logit().item()).cpu().numpy()  # avoids most sigmoids
    found = np.unravel_index(np.flatnonzero(passing), passing.shape)  # 15 times as fast as torch's nonzero()
    where = torch.from_numpy(np.stack(found, axis=1)).to(logits.device)
    scores = logits[where.unbind(1)].double().sigmoid().float()
    keep = scores > limit
    where, scores = where[keep], scores[keep]
    best = scores.argsort(descending=True, stable=True)[:count]
    return where[best], scores[best]
