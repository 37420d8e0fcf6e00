"""Non-maximum suppression."""

import numpy as np
import torch
from torch import Tensor

from lungdet.ops import backend
from lungdet.ops.arguments import check_range, check_same_device, check_shape, widen
from lungdet.ops.overlap import aligned_iou

CHUNK = 384  # for 3,000 boxes, 256 to 512 are about as fast, and 128 and 1,024 are slower


def nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, *, labels: Tensor | None = None, max_boxes: int | None = None
) -> Tensor:
    """The indices (int64) of the boxes that greedy suppression keeps, best first, with ties to the lower index.

    `boxes` is (N, 6) corners (x1, y1, z1, x2, y2, z2); `scores` and `labels` are (N,). A box is dropped when its IoU
    with a kept box of the same label is above `iou_threshold`. One with a non-finite coordinate or score is never kept
    and suppresses nothing.
    """
    check_shape("boxes", boxes, "N", 6)
    check_shape("scores", scores, len(boxes))
    labels = torch.zeros_like(scores, dtype=torch.int64) if labels is None else labels
    check_shape("labels", labels, len(boxes))
    check_same_device(boxes=boxes, scores=scores, labels=labels)
    check_range("iou_threshold", iou_threshold, 0, 1)
    limit = len(boxes) if max_boxes is None else max_boxes
    check_range("max_boxes", limit, 0)

    boxes, _ = widen(boxes.detach(), boxes)
    order = scores.argsort(descending=True, stable=True)
    valid = ((0 * boxes).sum(dim=1) + 0 * scores == 0)[order]  # 0 * x is NaN unless x is finite
    boxes, labels, limit = boxes.index_select(0, order), labels[order].long(), min(limit, len(boxes))
    if backend.uses_kernels(boxes):
        from lungdet.ops.kernels.suppression import suppress

        return order[suppress(boxes, labels, valid, iou_threshold, limit)]
    arrays = (tensor.contiguous().cpu().numpy() for tensor in (boxes.T, labels, valid))
    return order[torch.from_numpy(_suppress(*arrays, threshold=iou_threshold, limit=limit))]


def _suppress(boxes: np.ndarray, labels: np.ndarray, valid: np.ndarray, *, threshold: float, limit: int) -> np.ndarray:
    """Scan sorted boxes (6, N) a chunk at a time, and stop as soon as `limit` boxes are kept."""

    def conflicts(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions in `first` (ascending) and `second` of the pairs where the first box suppresses the second."""
        a, b = boxes.take(first, axis=1), boxes.take(second, axis=1)
        # Few pairs touch, and NumPy finds them much faster than torch could compute every IoU.
        touch = np.ones((len(first), len(second)), dtype=bool)
        for axis in range(3):
            touch &= a[axis, :, None] < b[axis + 3]
            touch &= a[axis + 3, :, None] > b[axis]
        i, j = np.divmod(np.flatnonzero(touch), len(second))
        competing = (first[i] < second[j]) & (labels[first[i]] == labels[second[j]])
        i, j = i[competing], j[competing]
        iou = aligned_iou(torch.from_numpy(a.take(i, axis=1)), torch.from_numpy(b.take(j, axis=1)))
        above = (iou > threshold).numpy()
        return i[above], j[above]

    remaining, kept = np.flatnonzero(valid), np.empty(0, dtype=np.int64)
    while len(remaining) and len(kept) < limit:
        chunk, remaining = remaining[:CHUNK], remaining[CHUNK:]
        chunk = np.delete(chunk, conflicts(kept, chunk)[1])
        dropped = set()
        for better, worse in zip(*(side.tolist() for side in conflicts(chunk, chunk)), strict=True):
            if better not in dropped:
                dropped.add(worse)
        kept = np.concatenate([kept, np.delete(chunk, list(dropped))])
    return kept[:limit]
