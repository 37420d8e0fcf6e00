# mypy: allow-untyped-defs
"""ATSS: one program per box finds its candidate anchors and selects the positive ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lungdet.ops.kernels.common import INF, box_is_finite, iou, launch, load_box


def positive_candidates(boxes: Tensor, levels: Tensor, candidates: int) -> tuple[Tensor, Tensor]:
    """Each box's candidates, (N, S): their index, or -1 if not positive, and their float32 IoU."""
    sizes = levels.shape[1] - 3
    slots = triton.next_power_of_2(len(levels) * candidates * sizes)
    positives = boxes.new_empty(len(boxes), slots, dtype=torch.int64)
    overlaps = torch.empty_like(positives, dtype=torch.float32)
    constants = {"LEVELS": len(levels), "SIZES": sizes, "CELLS": candidates, "SLOTS": slots}
    lanes = triton.next_power_of_2(candidates**3)
    launch(atss_kernel, len(boxes), boxes.contiguous(), levels, positives, overlaps, **constants, LANES=lanes)
    return positives, overlaps


@triton.jit
def atss_kernel(
    boxes,
    levels,
    positives,
    overlaps,
    LEVELS: tl.constexpr,
    SIZES: tl.constexpr,
    CELLS: tl.constexpr,
    SLOTS: tl.constexpr,  # one for each level, cell and size, in that order, and then padding
    LANES: tl.constexpr,  # one for each cell of the cube that is searched, and then padding
):
    """One program for each box: it writes that box's row of `positives` and `overlaps`."""
    row = tl.program_id(0).to(tl.int64)
    box = load_box(boxes, row, box_is_finite(load_box(boxes, row, True)))
    slot, lane = tl.arange(0, SLOTS), tl.arange(0, LANES)

    picked = tl.full([SLOTS], -1, tl.int32)  # each slot's lane; -1 where a level has too few cells
    cells_before = tl.zeros([SLOTS], tl.float64)
    for level in range(LEVELS):
        grid = levels + level * (9 + 3 * SIZES)
        distance = _distance(box, grid, lane, CELLS, 0) + _distance(box, grid, lane, CELLS, 1)
        distance = tl.where(lane < CELLS * CELLS * CELLS, distance + _distance(box, grid, lane, CELLS, 2), INF)
        for rank in range(CELLS):
            least = tl.min(distance)
            nearest = tl.min(tl.where(distance == least, lane, LANES))
            picked = tl.where(slot // SIZES == level * CELLS + rank, tl.where(least < INF, nearest, -1), picked)
            distance = tl.where(lane == nearest, INF, distance)
        cells = tl.load(grid) * tl.load(grid + 1) * tl.load(grid + 2)
        cells_before += tl.where(slot // (CELLS * SIZES) > level, cells, 0.0)

    exists = picked >= 0
    grids = levels + tl.where(exists, slot // (CELLS * SIZES), 0) * (9 + 3 * SIZES)
    x, x1, x2 = _anchor(box, grids, picked, slot % SIZES, CELLS, 0)
    y, y1, y2 = _anchor(box, grids, picked, slot % SIZES, CELLS, 1)
    z, z1, z2 = _anchor(box, grids, picked, slot % SIZES, CELLS, 2)
    overlap = tl.where(exists, iou(box, (x1, y1, z1, x2, y2, z2)), 0.0).to(tl.float32)

    count = tl.sum(exists.to(tl.float64))
    mean = tl.sum(overlap.to(tl.float64)) / count
    deviation = tl.where(exists, overlap.to(tl.float64) - mean, 0.0)
    threshold = (mean + tl.sqrt(tl.sum(deviation * deviation) / tl.maximum(count - 1, 1.0))).to(tl.float32)
    is_positive = ((overlap >= threshold) | (overlap == tl.max(overlap))) & (overlap > 0)

    cell = cells_before + (x * tl.load(grids + 1) + y) * tl.load(grids + 2) + z
    tl.store(positives + row * SLOTS + slot, tl.where(is_positive, cell.to(tl.int64) * SIZES + slot % SIZES, -1))
    tl.store(overlaps + row * SLOTS + slot, overlap)


@triton.jit
def _cell(box, grid, lane, CELLS: tl.constexpr, axis: tl.constexpr):
    """Along one axis, the number and position of a cell in the cube of those nearest to the box."""
    shape, stride, origin = tl.load(grid + axis), tl.load(grid + 3 + axis), tl.load(grid + 6 + axis)
    centre = (box[axis] + box[axis + 3]) / 2
    first = tl.maximum(tl.minimum(tl.ceil((centre - origin) / stride - CELLS / 2), shape - CELLS), 0.0)
    cell = first + lane // CELLS ** (2 - axis) % CELLS
    return cell, origin + cell * stride


@triton.jit
def _distance(box, grid, lane, CELLS: tl.constexpr, axis: tl.constexpr):
    """The squared distance along one axis; infinite for a cell beyond the grid."""
    cell, position = _cell(box, grid, lane, CELLS, axis)
    offset = position - (box[axis] + box[axis + 3]) / 2
    return tl.where(cell < tl.load(grid + axis), offset * offset, INF)


@triton.jit
def _anchor(box, grid, lane, size, CELLS: tl.constexpr, axis: tl.constexpr):
    """Along one axis, an anchor's cell and its low and high coordinate."""
    cell, position = _cell(box, grid, lane, CELLS, axis)
    half = tl.load(grid + 9 + 3 * size + axis) / 2
    return cell, position - half, position + half
