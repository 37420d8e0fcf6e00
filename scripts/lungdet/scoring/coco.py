"""Average precision and recall of boxes, with the settings and key names of the model zoo's bundle."""

from collections.abc import Sequence

import numpy as np

from lungdet.records import Findings
from lungdet.scoring.matching import MAX_DETECTIONS, Match

KEYS = (
    "mAP_IoU_0.10_0.50_0.05_MaxDet_100",
    "mAR_IoU_0.10_0.50_0.05_MaxDet_100",
    "AP_IoU_0.10_MaxDet_100",
    "AR_IoU_0.10_MaxDet_100",
)
IOUS = np.linspace(0.1, 0.5, 9)
RECALLS = np.linspace(0, 1, 101)


def coco_by_class(matches: Sequence[Match]) -> dict[int, np.ndarray]:
    """The metrics in KEYS, for each class that has a nodule."""
    labels = np.unique(np.concatenate([match.case.nodules.labels for match in matches]))
    return {int(label): _one_class(matches, label) for label in labels}


def _one_class(matches: Sequence[Match], label: int) -> np.ndarray:
    scores, correct, total = [], [], 0
    for match in matches:
        nodules = match.case.nodules[match.case.nodules.labels == label]
        detections = match.result.findings[match.result.findings.labels == label]
        detections = detections[np.argsort(-detections.scores, kind="stable")[:MAX_DETECTIONS]]
        scores.append(detections.scores)
        correct.append(_assign(_iou(detections, nodules)) & match.usable)
        total += len(nodules)

    ranked = np.concatenate(correct)[np.argsort(-np.concatenate(scores), kind="stable")]
    precisions = np.array([_average_precision(column, total) for column in ranked.T])
    recalls = ranked.sum(axis=0) / total
    return np.array([precisions.mean(), recalls.mean(), precisions[0], recalls[0]])


def _iou(a: Findings, b: Findings) -> np.ndarray:
    (centre_a, size_a), (centre_b, size_b) = np.split(a.boxes[:, None], 2, axis=2), np.split(b.boxes[None], 2, axis=2)
    low = np.maximum(centre_a - size_a / 2, centre_b - size_b / 2)
    high = np.minimum(centre_a + size_a / 2, centre_b + size_b / 2)
    shared = (high - low).clip(min=0).prod(axis=2)
    union = size_a.prod(axis=2) + size_b.prod(axis=2) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)


def _assign(iou: np.ndarray) -> np.ndarray:
    """(detections, IOUS): whether each detection, in order of score, overlaps an unmatched nodule enough."""
    iou = iou[:, ::-1]  # COCO gives a tie to the later nodule
    correct = np.zeros((len(iou), len(IOUS)), bool)
    unmatched = np.ones((len(IOUS), iou.shape[1]), bool)
    for row in np.flatnonzero((iou >= IOUS[0]).any(axis=1)):
        overlaps = iou[row] * unmatched
        correct[row] = overlaps.max(axis=1) >= IOUS
        unmatched[correct[row], overlaps.argmax(axis=1)[correct[row]]] = False
    return correct


def _average_precision(correct: np.ndarray, total: int) -> float:
    found = correct.cumsum()
    precision = found / np.arange(1, len(found) + 1)
    envelope = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
    # MONAI stores recall in float32, which decides on which side of a step such as 0.7 it falls.
    recall = found.astype(np.float32) / np.float32(total)
    return float(envelope[np.searchsorted(recall, RECALLS)].mean())
