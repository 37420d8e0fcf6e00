# mypy: allow-untyped-defs
"""Greedy suppression that stays on the device, in memory that grows only with the number of boxes.

The sorted boxes are taken a chunk at a time. Many programs strike out those that an earlier chunk suppresses; then one
program, holding the chunk in registers, keeps the best box left and drops its rivals until none is left.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lungdet.ops.kernels.common import iou, launch, load_box

CHUNK = 1024
TILE = 32


def suppress(boxes: Tensor, labels: Tensor, alive: Tensor, threshold: float, limit: int) -> Tensor:
    """The rows kept of sorted, contiguous boxes. `alive` is overwritten."""
    if limit == 0:
        return labels.new_empty(0)
    chunks = triton.cdiv(len(boxes), CHUNK)
    kept = labels.new_empty(limit)
    counts = labels.new_zeros(chunks + 1, dtype=torch.int32)  # boxes kept before each chunk, and in the end
    shared = boxes, labels, alive, boxes.new_full((1,), threshold), kept, counts, len(boxes), limit
    for chunk in range(chunks):
        if chunk:
            launch(strike_kernel, CHUNK // TILE, *shared, chunk, CHUNK=CHUNK, TILE=TILE)
        launch(scan_kernel, 1, *shared, chunk, CHUNK=CHUNK, num_warps=8)
    return kept[: int(counts[-1])]


# Triton would otherwise compile again for each mix of these that are 1 or a multiple of 16.
@triton.jit(do_not_specialize=["rows", "limit", "chunk"])
def strike_kernel(
    boxes, labels, alive, threshold, kept, counts, rows, limit, chunk, CHUNK: tl.constexpr, TILE: tl.constexpr
):
    row = chunk * CHUNK + tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    box, label = load_box(boxes, row, row < rows), tl.load(labels + row, row < rows, 0)
    count, largest = tl.load(counts + chunk), tl.load(threshold)
    struck = tl.zeros([TILE, TILE], tl.int32)
    done = 0
    while (done < count) & (count < limit):
        rank = done + tl.arange(0, TILE)[None, :]
        winner = tl.load(kept + rank, rank < count, 0)
        overlap = iou(load_box(boxes, winner, rank < count), box)
        struck |= ((overlap > largest) & (tl.load(labels + winner) == label)).to(tl.int32)
        done += TILE
    tl.store(alive + row, False, (row < rows) & (tl.max(struck, 1, keep_dims=True) > 0))


@triton.jit(do_not_specialize=["rows", "limit", "chunk"])
def scan_kernel(boxes, labels, alive, threshold, kept, counts, rows, limit, chunk, CHUNK: tl.constexpr):
    row = chunk * CHUNK + tl.arange(0, CHUNK)
    box, label = load_box(boxes, row, row < rows), tl.load(labels + row, row < rows, 0)
    count, largest = tl.load(counts + chunk), tl.load(threshold)
    waiting = tl.where(tl.load(alive + row, row < rows, False), row, rows)  # `rows` marks a box that is settled
    winner = tl.min(waiting)
    while (winner < rows) & (count < limit):
        tl.store(kept + count, winner)
        rival = (iou(load_box(boxes, winner, True), box) > largest) & (tl.load(labels + winner) == label)
        waiting = tl.where(rival | (row == winner), rows, waiting)
        winner = tl.min(waiting)
        count += 1
    tl.store(counts + chunk + 1, count)
