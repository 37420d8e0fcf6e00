"""Runs the detector over the training data, once, and collects the classifier's examples."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from lungdet.model.weights import load_tensors, save_tensors
from lungdet.preprocess.volume import Volume
from lungdet.records import Case, Findings
from lungdet.training.second_stage.chests import coarse_chest, lumps_in_gas
from lungdet.training.second_stage.examples import (
    Detect,
    Example,
    case_examples,
    detect_flipped,
    detect_mirrored,
    false_positives,
    is_crop,
)

log = logging.getLogger(__name__)

Load = Callable[[Case], Volume]

_MINING_MARGIN_MM = 7.0
_SCAN_NEGATIVES, _LEAST_PER_SCAN = 4000, 10  # from all whole scans together; each takes about 0.6 MB of memory


@dataclass(frozen=True)
class CachedDetect:
    """Keeps what `detect` returns in `folder`, so that a resumed run does not detect again."""

    detect: Detect
    folder: Path
    weights_id: str

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        digest = hashlib.sha256(f"{self.weights_id} {tuple(image.shape)}".encode())
        digest.update(image.contiguous().numpy().data)
        path = self.folder / f"{digest.hexdigest()[:24]}.pt"
        if not path.exists():
            save_tensors(path, dict(zip(("boxes", "scores"), self.detect(image), strict=True)))
        saved = load_tensors(path)
        return saved["boxes"], saved["scores"]


def mine(
    cases: Sequence[Case], background: Sequence[Case], load: Load, detect: Detect, window_hu: Sequence[float]
) -> tuple[list[Example], list[Case]]:
    """The examples, and those of `cases` that are whole scans. In `background` scans the lungs are not labelled."""
    examples: list[Example] = []
    whole_scans = []
    for number, case in enumerate(cases, 1):
        if is_crop(volume := load(case)):
            negatives = false_positives(case, volume, detect_mirrored(detect, volume, _MINING_MARGIN_MM))
            examples += case_examples(case, volume, negatives, window_hu)
        else:
            whole_scans.append(case)
        if number % 100 == 0:
            log.info("Mining: read %d of %d scans and crops", number, len(cases))

    for case in (*whole_scans, *background):
        quota = max(_LEAST_PER_SCAN, _SCAN_NEGATIVES // (len(whole_scans) + len(background)))
        volume = load(case)
        chest = coarse_chest(volume, window_hu)
        unread = chest.lung_points if case in background else None
        found = _joined(detect_mirrored(detect, volume, 0), detect_flipped(detect, volume))
        negatives = false_positives(case, volume, found, unread)[:quota]
        lumps = false_positives(case, volume, lumps_in_gas(chest))[: quota // 3] if chest.lungs.any() else found[:0]
        examples += case_examples(case, volume, _joined(negatives, lumps), window_hu)
        log.info(
            "Mining: %d false positives and %d lumps in gas in %s", len(negatives), len(lumps), case.source.scan_id
        )
    return examples, whole_scans


def _joined(first: Findings, second: Findings) -> Findings:
    return Findings.of(np.r_[first.boxes, second.boxes], scores=np.r_[first.scores, second.scores])
