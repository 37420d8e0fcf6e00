"""Adaptive training sample selection (Zhang et al., 2020) on regular grids of anchors."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from lungdet.ops import backend
from lungdet.ops.anchors import AnchorGrid, corners, geometry
from lungdet.ops.arguments import ArgumentError, check_range, check_shape
from lungdet.ops.overlap import aligned_iou

MAX_CANDIDATES = 32  # the search covers a cube with this many cells on each side


def atss_assign(boxes: Tensor, grids: Sequence[AnchorGrid], *, candidates: int = 4) -> tuple[Tensor, Tensor]:
    """The positive anchors for `boxes` (N, 6), in ascending order over all levels, and the index of each one's box.

    A box's candidates are the anchors of the `candidates` nearest cells on each level. A candidate is positive if its
    IoU reaches the candidates' mean plus their standard deviation, or is the highest. An anchor that is positive for
    two boxes is assigned to the higher IoU. A box that is flat, inverted, not finite or overlaps no anchor gets none.
    """
    check_shape("boxes", boxes, "N", 6)
    anchors, owners = atss_assign_batch(boxes[None], grids, candidates=candidates)
    positives = (anchors >= 0).nonzero()[:, 0]
    return anchors[positives], owners[positives]


def atss_assign_batch(boxes: Tensor, grids: Sequence[AnchorGrid], *, candidates: int = 4) -> tuple[Tensor, Tensor]:
    """`atss_assign` for boxes (B, N, 6). Anchors and boxes are counted through the whole batch.

    Its pairs are among others whose anchor is -1. Their number is fixed, so it never waits for the device.
    """
    check_range("candidates", candidates, 1, MAX_CANDIDATES)
    counts = [len(grid.sizes) for grid in grids]
    if len(set(counts)) != 1:
        raise ArgumentError(f"grids must be one or more levels with equally many anchor sizes, not {counts}.")
    # In float64, mathematically equal distances stay equal, and sums hardly depend on their order.
    rows, levels = boxes.detach().flatten(0, 1).double(), geometry(tuple(grids), boxes.device)
    if backend.uses_kernels(rows):
        from lungdet.ops.kernels.atss import positive_candidates

        positives, iou = positive_candidates(rows, levels, candidates)
    else:
        positives, iou = _positive_candidates(rows, levels, candidates)
    images = torch.arange(len(rows), device=rows.device)[:, None] // max(boxes.shape[1], 1)
    return _resolve_conflicts(positives.add(images, alpha=sum(map(len, grids))).where(positives >= 0, -1), iou)


def _positive_candidates(boxes: Tensor, levels: Tensor, candidates: int) -> tuple[Tensor, Tensor]:
    """Each box's candidates, (N, S): their index, or -1 if not positive, and their float32 IoU."""
    boxes = boxes.where(boxes.isfinite().all(dim=1, keepdim=True), 0.0)
    shape, stride, origin, sizes = levels[:, 0:1], levels[:, 1:2], levels[:, 2:3], levels[:, None, 3:]
    cell, exists = _nearest_cells((boxes[:, None, None, :3] + boxes[:, None, None, 3:]) / 2, levels, candidates)

    anchors = corners((origin + cell * stride)[..., None, :], sizes).flatten(1, 3)
    iou = aligned_iou(boxes.T[:, :, None], anchors.permute(2, 0, 1)).float()
    per_cell = sizes.shape[2]
    exists = exists.flatten(1).repeat_interleave(per_cell, dim=1)
    iou = iou * exists

    count = exists.sum(dim=1, keepdim=True)
    mean = iou.sum(dim=1, keepdim=True, dtype=torch.float64) / count
    variance = ((iou - mean) * exists).square().sum(dim=1, keepdim=True) / (count - 1).clamp(min=1)
    threshold = torch.minimum((mean + variance.sqrt()).float(), iou.amax(dim=1, keepdim=True))

    (x, y, z), cells = cell.unbind(-1), shape.prod(dim=-1)
    flat = (cells.cumsum(dim=0) - cells + (x * shape[..., 1] + y) * shape[..., 2] + z).long()
    index = (flat[..., None] * per_cell + torch.arange(per_cell, device=boxes.device)).flatten(1)
    return index.where((iou >= threshold) & (iou > 0), -1), iou


def _nearest_cells(centre: Tensor, levels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cells (N, levels, count, 3) nearest to each centre, and whether they exist: a level may have too few.

    They are among the `count` nearest along each axis, so only that cube is searched, however large the grid.
    """
    shape, stride, origin = levels[:, 0:1], levels[:, 1:2], levels[:, 2:3]
    first = torch.minimum(((centre - origin) / stride - count / 2).ceil(), shape - count).clamp(min=0)
    cube = _cube(count, centre.device)
    steps = first + cube[:count, 2:]
    x, y, z = (origin + steps * stride - centre).square().where(steps < shape, torch.inf).unbind(-1)
    distance = (x[..., :, None, None] + y[..., None, :, None] + z[..., None, None, :]).flatten(2)
    distance, nearest = distance.sort(stable=True)
    return first + cube[nearest[..., :count]], distance[..., :count] < torch.inf


@functools.cache
def _cube(side: int, device: torch.device) -> Tensor:
    return torch.cartesian_prod(*[torch.arange(side, dtype=torch.float64, device=device)] * 3)


def _resolve_conflicts(positives: Tensor, iou: Tensor) -> tuple[Tensor, Tensor]:
    """Assign each positive anchor to the box with the highest IoU. Ties go to the first box."""
    # A float32 from 0 to 1 has the order of its low 30 bits, so one key sorts by anchor and then by descending IoU.
    order = ((positives << 30) - iou.view(torch.int32)).flatten().argsort(stable=True)
    anchor = positives.take(order)
    is_first = anchor.diff(prepend=anchor.new_full((1,), -1)) != 0
    return anchor.where(is_first, -1), order // positives.shape[1]
