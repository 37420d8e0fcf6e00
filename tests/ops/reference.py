"""Slow, obvious versions of the ops, on lists of Python floats."""

import itertools
import math
import statistics

import numpy as np


def finite(values):
    return all(map(math.isfinite, values))


def volume(low, high):
    return math.prod(max(b - a, 0) for a, b in zip(low, high, strict=True))


def shared_and_union(a, b):
    shared = volume(map(max, a[:3], b[:3]), map(min, a[3:], b[3:]))
    return shared, volume(a[:3], a[3:]) + volume(b[:3], b[3:]) - shared


def iou(a, b):
    shared, union = shared_and_union(a, b)
    return shared / union if finite(a + b) and shared > 0 else 0.0


def giou_loss(a, b):
    if not finite(a + b):
        return math.nan
    shared, union = shared_and_union(a, b)
    hull = volume(map(min, a[:3], b[:3]), map(max, a[3:], b[3:]))
    return 1 - shared / (union + 1e-7) + (hull - union) / (hull + 1e-7)


def giou_gradient(a, b, step=1e-6):
    """The gradient in the coordinates of `a`, by central differences."""

    def moved(k, by):
        return giou_loss([value + by * (i == k) for i, value in enumerate(a)], b)

    return [(moved(k, step) - moved(k, -step)) / (2 * step) for k in range(6)]


def nms(boxes, scores, threshold, labels):
    usable = [i for i, box in enumerate(boxes) if finite([*box, scores[i]])]
    kept = []
    for i in sorted(usable, key=lambda i: -scores[i]):
        if not any(labels[i] == labels[k] and iou(boxes[i], boxes[k]) > threshold for k in kept):
            kept.append(i)
    return kept


def anchors(grid):
    """The centre and size of each anchor."""
    return [
        ([o + i * s for o, i, s in zip(grid.origin, cell, grid.stride, strict=True)], size)
        for cell in itertools.product(*map(range, grid.shape))
        for size in grid.sizes
    ]


def corners(centre, size):
    return [c + sign * s / 2 for sign in (-1, 1) for c, s in zip(centre, size, strict=True)]


def atss(boxes, grids, candidates):
    """Sorted pairs of anchor and box, from a search of every anchor."""
    owners = {}
    for number, box in enumerate(boxes):
        if not finite(box):
            continue
        middle, overlaps, start = [(box[k] + box[k + 3]) / 2 for k in range(3)], {}, 0
        for grid in grids:
            level = anchors(grid)
            distances = [sum((c - m) ** 2 for c, m in zip(centre, middle, strict=True)) for centre, _ in level]
            for i in sorted(range(len(level)), key=distances.__getitem__)[: candidates * len(grid.sizes)]:
                overlaps[start + i] = float(np.float32(iou(box, corners(*level[i]))))
            start += len(level)
        values = list(overlaps.values())
        threshold = statistics.mean(values) + (statistics.stdev(values) if len(values) > 1 else 0)
        for anchor, overlap in overlaps.items():
            if overlap >= min(np.float32(threshold), max(values)) and overlap > owners.get(anchor, (0,))[0]:
                owners[anchor] = overlap, number
    return sorted((anchor, number) for anchor, (_, number) in owners.items())


def select(logits, deltas, grid, threshold, max_boxes, image_size):
    """Rows of box, score and label, and the number of non-finite anchors."""
    logits, deltas = (maps.permute(1, 2, 3, 0).reshape(len(grid), -1).tolist() for maps in (logits, deltas))
    rows, nonfinite = [], 0
    for (centre, size), classes, delta in zip(anchors(grid), logits, deltas, strict=True):
        if not finite(classes + delta):
            nonfinite += 1
            continue
        centre = [centre[k] + delta[k] * size[k] for k in range(3)]
        size = [math.exp(min(delta[k + 3], math.log(62.5))) * size[k] for k in range(3)]
        box = [min(max(value, 0), image_size[k % 3]) for k, value in enumerate(corners(centre, size))]
        scores = [np.float32(1 / (1 + math.exp(min(-logit, 700)))) for logit in classes]
        rows += [(box, float(score), label) for label, score in enumerate(scores) if score > np.float32(threshold)]
    return sorted(rows, key=lambda row: -row[1])[:max_boxes], nonfinite
