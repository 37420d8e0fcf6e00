"""Calibrates the combined score and sets the threshold, on cases that the classifiers did not train on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit
from torch import nn

from lungdet.geometry import to_voxels
from lungdet.inference.detector import SCORE_THRESHOLD
from lungdet.inference.second_stage import combined_logits
from lungdet.preprocess.volume import Volume
from lungdet.records import Case, Findings, Result
from lungdet.scoring.matching import Match, match
from lungdet.training.second_stage.examples import Detect, detect_mirrored, is_crop

VALIDATION_MARGIN_MM = 23.0
_NODULES_PER_SCAN = 1.34  # LUNA16's: 1,186 in 888 scans
_MIN_NODULES = 10
_REPORTED_PER_SCAN = 24  # false positives: enough for a FROC curve to reach 8 per scan, in cleaner scans too
_SLOPES = (1.0, 3.0)  # under 1, plain background would pass the lowest score that is reported


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A case's detections, with uncalibrated scores."""

    matched: Match
    is_whole_scan: bool  # a crop's false positives say nothing about the number in a scan
    is_validation: bool  # the detector has trained on the other cases' nodules


def first_stage(detect: Detect, volume: Volume) -> Findings:
    return detect_mirrored(detect, volume, VALIDATION_MARGIN_MM if is_crop(volume) else 0)


def score_case(
    case: Case, volume: Volume, detect: Detect, classifiers: Sequence[nn.Module], *, is_validation: bool
) -> HeldOut:
    found = first_stage(detect, volume)
    if classifiers:
        boxes, scores = torch.from_numpy(to_voxels(found.boxes, volume.affine)), torch.from_numpy(found.scores)
        found = Findings.of(found.boxes, scores=combined_logits(classifiers, volume, boxes, scores).double().sigmoid())
    ranked = found[np.argsort(-found.scores, kind="stable")]
    return HeldOut(match(case, Result(case.source, ranked)), not is_crop(volume), is_validation)


def fit_calibration(cases: Sequence[HeldOut]) -> tuple[float, float]:
    """Platt's slope and offset, for scans with as many nodules as LUNA16's. With too few cases, no change.

    True probabilities would leave about 5 detections in a scan over the lowest reported score, which would cut the
    FROC curve short. So the fit must keep `_REPORTED_PER_SCAN` over it, and low scores overstate the probability.
    """
    hits = np.concatenate([[], *(case.matched.nodule_scores for case in cases if case.is_validation)])
    hits, scans = hits[np.isfinite(hits)], [case.matched.false_scores for case in cases if case.is_whole_scan]
    false = np.concatenate([[], *scans])
    if len(hits) < _MIN_NODULES or not len(false):
        return 1.0, 0.0
    positive, negative = logit(hits), logit(false)
    last_reported = np.sort(negative)[-_REPORTED_PER_SCAN * len(scans) :][0]

    def loss(line: np.ndarray) -> float:
        missed = np.logaddexp(0, -np.polyval(line, positive)).mean() * _NODULES_PER_SCAN
        return float(missed + np.logaddexp(0, np.polyval(line, negative)).sum() / len(scans))

    reported = {"type": "ineq", "fun": lambda line: np.polyval(line, last_reported) - logit(SCORE_THRESHOLD)}
    slope, offset = minimize(loss, [1.5, 0.0], bounds=[_SLOPES, (None, None)], constraints=reported).x
    return float(slope), float(offset)


def choose_threshold(cases: Sequence[HeldOut], calibration: tuple[float, float], rate: float = 1.0) -> float | None:
    """The calibrated score that gives `rate` false positives per whole scan, or None if there are not so many."""
    scans = [case.matched.false_scores for case in cases if case.is_whole_scan]
    false, allowed = -np.sort(-np.concatenate([[], *scans])), round(rate * len(scans))
    if not 0 < allowed < len(false):
        return None
    midway = logit(false[allowed - 1 : allowed + 1]).mean()
    return round(float(expit(np.polyval(calibration, midway))), 3)
