"""Runs the detector over the training data, once, and collects the classifier's examples."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from lungdet.anatomy.reading import read_scan
from lungdet.detector.detector import Detector
from lungdet.detector.network import DetectionNetwork, nonfinite_entries
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import load_tensors, save_tensors
from lungdet.errors import LungdetError
from lungdet.preprocess.crops import is_crop
from lungdet.preprocess.volume import to_volume
from lungdet.records import Case, Findings, Result
from lungdet.second_stage.stage import rescaled
from lungdet.training.second_stage.chests import coarse_chest, lumps_in_gas
from lungdet.training.second_stage.examples import (
    Detect,
    Example,
    TrainingVolume,
    case_examples,
    detect_flipped,
    detect_mirrored,
    false_positives,
)

log = logging.getLogger(__name__)

_MINING_MARGIN_MM = 7.0
_SCAN_NEGATIVES, _LEAST_PER_SCAN = 4000, 10  # from all whole scans together; each takes about 0.6 MB of memory


def load_volume(case: Case, recipe: Recipe) -> TrainingVolume:
    """The whole scan on the recipe's grid. Raises LungdetError if it is unusable."""
    scan = read_scan(case.source)
    if error := Result(case.source, events=scan.events).error:
        raise LungdetError(f"{case.source.path} is unusable. {error}")
    volume = to_volume(scan, recipe.spacing_mm, recipe.window_hu, recipe.multiple, crop=False)
    return TrainingVolume(volume.image, volume.affine, volume.events, volume.note, is_crop(scan), lungs=scan.lungs)


class CachedDetector:
    """Runs the detector on images that were scaled from `window_hu`, and keeps what it finds in `folder`."""

    def __init__(self, network: DetectionNetwork, precision: str, folder: Path, window_hu: Sequence[float]) -> None:
        if network.recipe.nothing_learnt or nonfinite_entries(network.state_dict()):
            raise LungdetError(
                "The detector has learnt nothing or holds NaN, and no second stage can fix that. Retrain it."
            )
        self.network, self.precision, self.folder, self.window_hu = network, precision, folder, window_hu

    @cached_property
    def _detector(self) -> Detector:
        return Detector(self.network)

    @cached_property
    def _identity(self) -> bytes:
        recipe = replace(self.network.recipe, patients=(), threshold=None, split=())
        digest = hashlib.sha256(f"{recipe.to_json()} {self.precision} {self.window_hu}".encode())
        for value in self.network.state_dict().values():
            digest.update(value.double().cpu().contiguous().numpy().tobytes())
        return digest.digest()

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        digest = hashlib.sha256(self._identity + str(tuple(image.shape)).encode())
        digest.update(image.contiguous().numpy().data)
        path = self.folder / f"{digest.hexdigest()[:24]}.pt"
        if path.exists():
            saved = load_tensors(path)
            return saved["boxes"], saved["scores"]
        found = self._detector(rescaled(image, self.window_hu, self.network.recipe.window_hu), self.precision)
        if error := next((event for event in found.events if event.is_error), None):
            log.warning("The detections in one image are not used. %s", error.message)
            return found.boxes[:0], found.scores[:0]
        save_tensors(path, {"boxes": found.boxes, "scores": found.scores})
        return found.boxes, found.scores


def mine(
    cases: Sequence[Case], background: Sequence[Case], recipe: Recipe, detect: Detect
) -> tuple[list[Example], list[Case]]:
    """The examples, and those of `cases` that are whole scans. In `background` scans the lungs are not labelled."""
    examples: list[Example] = []
    whole_scans = []
    for number, case in enumerate(cases, 1):
        volume = load_volume(case, recipe)
        if volume.is_crop:
            negatives = false_positives(case, volume, detect_mirrored(detect, volume, _MINING_MARGIN_MM))
            examples += case_examples(case, volume, negatives, recipe.window_hu)
        else:
            whole_scans.append(case)
        if number % 100 == 0:
            log.info("Mining: read %d of %d scans and crops", number, len(cases))

    for case in (*whole_scans, *background):
        quota = max(_LEAST_PER_SCAN, _SCAN_NEGATIVES // (len(whole_scans) + len(background)))
        volume = load_volume(case, recipe)
        chest = coarse_chest(volume, recipe.window_hu)
        unread = chest.lung_points if case in background else None
        found = _joined(detect_mirrored(detect, volume, 0), detect_flipped(detect, volume))
        negatives = false_positives(case, volume, found, unread)[:quota]
        lumps = found[:0]
        if chest.lungs.any():
            lumps = false_positives(case, volume, lumps_in_gas(chest))[: quota // 3]
        examples += case_examples(case, volume, _joined(negatives, lumps), recipe.window_hu)
        counts = len(negatives), len(lumps)
        log.info("Mining: %d false positives and %d lumps in gas in %s", *counts, case.source.scan_id)
    return examples, whole_scans


def _joined(first: Findings, second: Findings) -> Findings:
    return Findings.of(np.r_[first.boxes, second.boxes], scores=np.r_[first.scores, second.scores])
