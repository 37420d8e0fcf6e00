"""Rescores the detector's detections with the crop classifiers, and adds the masses."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from lungdet.detector.detector import SCORE_THRESHOLD, Detections
from lungdet.devices import without_tf32
from lungdet.geometry import from_corners, to_world, voxel_spacing
from lungdet.preprocess.volume import Volume
from lungdet.records import Event
from lungdet.second_stage.classifier import CROP_SIDE, crop_reach_mm, sample_crop
from lungdet.second_stage.lung_distance import LungDistance
from lungdet.second_stage.masses import find_opacities, merge_masses, unexplained_opacities
from lungdet.second_stage.stage import SecondStage, rescaled

MIN_DETECTOR_SCORE = 0.1  # about 100 of the shipped detector's detections in a chest reach this
CLASSIFIER_SHARE = 0.5  # of the combined logit
_BACKGROUND_LOGIT = -4.6  # what a classifier is trained to give to background
_PROMISING_LOGIT = -1.8  # a detection under this after one view gets no more views
_FAR_FROM_LUNG_MM, _FAR_PENALTY = (8.0, 18.0), 2.0  # the mask may be wrong, so it lowers a logit and discards nothing
_FLIPS = ((), (2, 3, 4))
_BATCH = 32


@torch.inference_mode()
def apply_second_stage(
    stage: SecondStage, volume: Volume, found: Detections, window_hu: Sequence[float], threshold: float | None = None
) -> Detections:
    """`volume` was scaled from `window_hu`. Only a detection at or over `threshold` can explain an opacity."""
    if any(event.is_error for event in found.events):
        return found
    threshold = stage.threshold if threshold is None else threshold
    volume = replace(volume, image=rescaled(volume.image, window_hu, stage.window_hu))
    try:
        if not stage.is_finite:
            raise FloatingPointError("NaN or infinity in its weights")
        lungs = LungDistance.of(volume, stage.window_hu)
        if stage.classifiers:
            logits = combined_logits(stage.classifiers, volume, found.boxes, found.scores, lungs)
            found = replace(found, scores=(stage.calibration.slope * logits + stage.calibration.offset).sigmoid())
        if stage.mass_network is not None:
            opacities = find_opacities(stage.mass_network, volume, stage.window_hu, lungs)
            found = merge_masses(found, opacities)
            found = replace(found, events=(*found.events, *unexplained_opacities(found, opacities, threshold)))
    except FloatingPointError as error:
        message = f"The second stage is broken ({error}). Use other weights, or --second_stage False."
        return found.with_event(Event("second_stage_output", message, "degenerate"))
    order = found.scores.argsort(descending=True, stable=True)
    kept = order[found.scores[order] >= SCORE_THRESHOLD]
    return replace(found, boxes=found.boxes[kept], scores=found.scores[kept], labels=found.labels[kept])


@torch.inference_mode()
def combined_logits(
    classifiers: Sequence[nn.Module], volume: Volume, boxes: Tensor, scores: Tensor, lungs: LungDistance | None
) -> Tensor:
    """A mean of the detector's logit and the classifiers', for corner boxes in voxels. It is not calibrated."""
    detector = torch.logit(scores.float(), eps=1e-4)
    second = torch.full_like(detector, _BACKGROUND_LOGIT)
    rows = (scores >= MIN_DETECTOR_SCORE).nonzero()[:, 0]
    if len(rows):
        for classifier in classifiers:
            _require_response(classifier)
        crops = _crops(volume, boxes[rows])
        first_view, *other_views = itertools.product(classifiers, _FLIPS)
        second[rows] = first = _classify(*first_view, crops)
        promising = torch.lerp(detector[rows], first, CLASSIFIER_SHARE) > _PROMISING_LOGIT
        if promising.any():
            others = [_classify(*view, crops[promising]) for view in other_views]
            second[rows[promising]] = torch.stack([first[promising], *others]).mean(0)
    if not second.isfinite().all():
        raise FloatingPointError("NaN or infinity")
    logits = torch.lerp(detector, second, CLASSIFIER_SHARE)
    if lungs is None:
        return logits
    world = to_world(boxes.numpy(), volume.affine)
    gaps_mm = lungs(world[:, :3]) - world[:, 3:].max(1, initial=0) / 2
    return logits - torch.from_numpy(np.interp(gaps_mm, _FAR_FROM_LUNG_MM, (0, _FAR_PENALTY))).float()


@lru_cache(maxsize=16)  # each classifier is probed once, and a dead one fails every time
def _require_response(classifier: nn.Module) -> None:
    """A dead classifier would lower every score, and the scan would look healthy."""
    probes = torch.full((2, 1, *(CROP_SIDE,) * 3), 0.1)
    probes[1, :, 8:-8, 8:-8, 8:-8] = 0.75
    empty, with_nodule = _classify(classifier, (), probes)
    if (empty - with_nodule).abs() < 1e-6:
        raise FloatingPointError("the same score with and without a nodule")


def _crops(volume: Volume, boxes: Tensor) -> Tensor:
    spacing = voxel_spacing(volume.affine)
    crops = []
    for box in from_corners(boxes.double().numpy()):
        reach_mm = crop_reach_mm((box[3:] * spacing).mean())
        crops.append(sample_crop(volume.image, box[:3], np.diag(reach_mm / spacing)))
    return torch.stack(crops)


def _classify(classifier: nn.Module, flips: tuple[int, ...], crops: Tensor) -> Tensor:
    device = next(classifier.parameters()).device
    with without_tf32(device):
        logits = [classifier(batch.flip(flips).to(device)).flatten() for batch in crops.split(_BATCH)]
    return torch.cat(logits).float().cpu()
