# mypy: allow-untyped-defs
"""Greedy non-maximum suppression on the device, with memory linear in the number of boxes.

The sorted boxes are processed in chunks. First, many programs remove the boxes that an earlier chunk suppresses. Then
one program, with the chunk in registers, repeatedly keeps the best remaining box and removes those that it suppresses.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lungdet.ops.kernels.common import iou, launch, load_box

CHUNK = 1024
TILE = 32


def suppress(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float, limit: int) -> Tensor:
    """The indices of the kept boxes. `boxes` must be sorted and contiguous. `valid` is overwritten."""
    if limit == 0:
        return labels.new_empty(0)
    chunks = triton.cdiv(len(boxes), CHUNK)
    kept = labels.new_empty(limit)
    counts = labels.new_zeros(chunks + 1, dtype=torch.int32)  # boxes kept before each chunk, and in the end
    shared = boxes, labels, valid, boxes.new_full((1,), threshold), kept, counts, len(boxes), limit
    for chunk in range(chunks):
        if chunk:
            launch(remove_kernel, CHUNK // TILE, *shared, chunk, CHUNK=CHUNK, TILE=TILE)
        launch(scan_kernel, 1, *shared, chunk, CHUNK=CHUNK, num_warps=8)
    return kept[: int(counts[-1])]


# Triton would otherwise recompile whenever one of these becomes 1 or a multiple of 16.
@triton.jit(do_not_specialize=["rows", "limit", "chunk"])
def remove_kernel(
    boxes, labels, valid, threshold, kept, counts, rows, limit, chunk, CHUNK: tl.constexpr, TILE: tl.constexpr
):
    """Clears `valid` for the boxes of this chunk that a box kept earlier suppresses."""
    row = chunk * CHUNK + tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    box, label = load_box(boxes, row, row < rows), tl.load(labels + row, row < rows, 0)
    count, largest = tl.load(counts + chunk), tl.load(threshold)
    suppressed = tl.zeros([TILE, TILE], tl.int32)
    done = 0
    while (done < count) & (count < limit):
        rank = done + tl.arange(0, TILE)[None, :]
        best = tl.load(kept + rank, rank < count, 0)
        overlap = iou(load_box(boxes, best, rank < count), box)
        suppressed |= ((overlap > largest) & (tl.load(labels + best) == label)).to(tl.int32)
        done += TILE
    tl.store(valid + row, False, (row < rows) & (tl.max(suppressed, 1, keep_dims=True) > 0))


@triton.jit(do_not_specialize=["rows", "limit", "chunk"])
def scan_kernel(boxes, labels, valid, threshold, kept, counts, rows, limit, chunk, CHUNK: tl.constexpr):
    """Greedy suppression within one chunk. Appends to `kept`."""
    row = chunk * CHUNK + tl.arange(0, CHUNK)
    box, label = load_box(boxes, row, row < rows), tl.load(labels + row, row < rows, 0)
    count, largest = tl.load(counts + chunk), tl.load(threshold)
    remaining = tl.where(tl.load(valid + row, row < rows, False), row, rows)  # `rows` means kept or removed
    best = tl.min(remaining)
    while (best < rows) & (count < limit):
        tl.store(kept + count, best)
        suppressed = (iou(load_box(boxes, best, True), box) > largest) & (tl.load(labels + best) == label)
        remaining = tl.where(suppressed | (row == best), rows, remaining)
        best = tl.min(remaining)
        count += 1
    tl.store(counts + chunk + 1, count)
