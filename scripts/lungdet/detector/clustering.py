"""Weighted box clustering: one set of detections from those of several networks, or of several mirrored passes."""

from collections.abc import Sequence

import numpy as np
import torch

from lungdet.detector.detector import MAX_DETECTIONS, SCORE_THRESHOLD, Detections
from lungdet.ops import box_iou


def cluster_boxes(sets: Sequence[Detections], min_iou: float, votes: Sequence[int] | None = None) -> Detections:
    """Fuse sets of detections that share a grid. The result has no events.

    The best detection that is left starts a cluster. Each other set adds at most one of the same class that overlaps
    it by more than `min_iou`. The cluster's score is the mean over all sets, with 0 for a set that missed it. Its box
    is the mean of its boxes, weighted by score times overlap. A set with several `votes` counts that many times.

    The order of the sets does not matter, and copies of one set give that set, bit for bit.
    """
    counts = np.ones(len(sets)) if votes is None else np.asarray(votes, np.float64)
    boxes = torch.cat([found.boxes.double() for found in sets]).numpy()
    scores = torch.cat([found.scores.double() for found in sets]).numpy()
    labels = torch.cat([found.labels for found in sets]).numpy()
    owners = np.repeat(np.arange(len(sets)), [len(found.scores) for found in sets])
    ranks = np.concatenate([np.arange(len(found.scores)) for found in sets])
    # Equal scores keep their order within a set. Between sets, only the detections themselves decide.
    order = np.lexsort((counts[owners], labels, *boxes.T, ranks, -scores))
    boxes, scores, labels, owners = boxes[order], scores[order], labels[order], owners[order]

    fused_boxes, fused_scores = boxes.copy(), np.full(len(scores), -np.inf)  # in the row of each cluster's first
    is_free = np.ones(len(scores), bool)
    for first in range(len(scores)):
        if not is_free[first]:
            continue
        overlaps = box_iou(torch.from_numpy(boxes[first, None]), torch.from_numpy(boxes))[0].numpy()
        overlaps[first] = 1  # also if it is flat
        weights = overlaps * scores
        candidates = np.flatnonzero(is_free & (labels == labels[first]) & (overlaps > min(min_iou, 0.99)))
        candidates = candidates[np.argsort(-weights[candidates], kind="stable")]
        _, best_of_each_set = np.unique(owners[candidates], return_index=True)
        rows = candidates[np.sort(best_of_each_set)]
        is_free[rows] = False
        # As offsets from the first, so that equal values have exactly that mean.
        row_votes = counts[owners[rows]]
        fused_boxes[first] += np.average(boxes[rows] - boxes[first], 0, (row_votes * weights[rows]).clip(1e-12))
        mean_score = scores[first] + np.average(scores[rows] - scores[first], weights=row_votes)
        fused_scores[first] = mean_score * (row_votes.sum() / counts.sum())

    best_first = np.argsort(-fused_scores, kind="stable")
    # Never stricter than the sets themselves were.
    lowest = scores.min(initial=SCORE_THRESHOLD)
    most = max(MAX_DETECTIONS, ranks.max(initial=0) + 1)
    kept = best_first[fused_scores[best_first] >= lowest][:most]
    return Detections(
        torch.from_numpy(fused_boxes[kept]).to(sets[0].boxes.dtype),
        torch.from_numpy(fused_scores[kept]).to(sets[0].scores.dtype),
        torch.from_numpy(labels[kept]),
        (),
    )
