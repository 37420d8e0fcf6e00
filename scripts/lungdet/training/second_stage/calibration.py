"""Calibrates the combined score and sets the threshold, on cases that the classifiers did not train on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit

from lungdet.detector.detector import SCORE_THRESHOLD
from lungdet.errors import LungdetError
from lungdet.geometry import to_voxels
from lungdet.records import Case, Findings, Result
from lungdet.scoring.froc import RATES
from lungdet.scoring.matching import Match, match
from lungdet.second_stage.lung_distance import LungDistance
from lungdet.second_stage.rescoring import combined_logits
from lungdet.second_stage.stage import Calibration, SecondStage
from lungdet.training.second_stage.examples import Detect, TrainingVolume, detect_mirrored

log = logging.getLogger(__name__)

_MARGIN_MM = 23.0  # of mirror image around a crop
_NODULES_PER_SCAN = 1.34  # LUNA16's: 1,186 in 888 scans
_MIN_NODULES, _FEW_SCANS = 10, 3
_REPORTED_PER_SCAN = 24  # false positives: enough for a FROC curve to reach 8 per scan, in cleaner scans too
_SLOPES = (1.0, 3.0)  # under 1, plain background would pass the lowest score that is reported
_CAUTIOUS_THRESHOLD = 0.3  # where the evidence is weak the threshold is low, so that findings are shown
_NOTICEABLY_WORSE = 0.02


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A case's detections, with uncalibrated scores."""

    matched: Match
    detector_alone: Match
    is_whole_scan: bool  # a crop's false positives say nothing about the number in a scan
    is_validation: bool  # the detector has trained on the other cases' nodules


def score_case(
    case: Case, volume: TrainingVolume, detect: Detect, stage: SecondStage, *, is_validation: bool
) -> HeldOut:
    """Detect, rescore with the stage's classifiers, and match both sets of scores to the labels."""
    found = detect_mirrored(detect, volume, _MARGIN_MM if volume.is_crop else 0)
    boxes, scores = torch.from_numpy(to_voxels(found.boxes, volume.affine)), torch.from_numpy(found.scores)
    try:
        logits = combined_logits(stage.classifiers, volume, boxes, scores, LungDistance.of(volume, stage.window_hu))
    except FloatingPointError as error:
        raise LungdetError(f"The trained classifier gives {error}. Train again with a lower --learning_rate.") from None
    rescored = Findings.of(found.boxes, scores=logits.double().sigmoid())
    both, alone = (match(case, Result(case.source, findings)) for findings in (rescored, found))
    return HeldOut(both, alone, not volume.is_crop, is_validation)


def calibrated(stage: SecondStage, cases: Sequence[HeldOut]) -> SecondStage:
    """`stage` with its calibration and threshold. Raises if it loses every nodule that the detector finds."""
    false = [case.matched.false_scores for case in cases if case.is_whole_scan]
    calibration = fit_calibration(_validation_scores(cases, "matched"), false) or stage.calibration
    threshold, scans = choose_threshold(false, calibration), len(false)
    if scans < _FEW_SCANS:
        log.warning("With %d held-out whole scans, the threshold of %g is a guess. Add whole scans.", scans, threshold)
    else:
        log.info("The threshold %g gives 1 false positive a scan in %d held-out whole scans.", threshold, scans)

    hits, detector_hits = (_validation_scores(cases, name) for name in ("matched", "detector_alone"))
    found = (expit(np.polyval(calibration, logit(hits[np.isfinite(hits)]))) >= threshold).sum()
    log.info("It finds %d of %d validation nodules.", found, len(hits))
    if not found and np.isfinite(detector_hits).sum() >= _MIN_NODULES:
        raise LungdetError(
            "The second stage finds none of the validation nodules, so no weights were written. "
            "Train with more --steps, or start from --second_stage shipped."
        )
    return replace(stage, calibration=calibration, threshold=threshold)


def recalibrated(stage: SecondStage, matches: Sequence[Match], whole: Sequence[int]) -> SecondStage | None:
    """`stage` for the detector with which it gave `matches`. None if too few of them are `whole` scans to tell."""
    if len(whole) < _FEW_SCANS:
        return None

    def uncalibrated(scores: np.ndarray) -> np.ndarray:
        logits = logit(scores[np.isfinite(scores)].clip(max=1 - 1e-7))
        return expit((logits - stage.calibration.offset) / stage.calibration.slope)

    hits = uncalibrated(np.concatenate([one.nodule_scores for one in matches]))
    false = [uncalibrated(matches[index].false_scores) for index in whole]
    calibration = fit_calibration(hits, false) or stage.calibration
    return replace(stage, calibration=calibration, threshold=choose_threshold(false, calibration))


def is_worse(cases: Sequence[HeldOut], before: Sequence[HeldOut] | None) -> bool:
    """Whether new classifiers lose to those that gave `before` or, without any, to the detector alone."""
    if not len(_validation_scores(cases, "matched")) or not any(case.is_whole_scan for case in cases):
        return False
    new, alone = (mean_sensitivity(cases, name) for name in ("matched", "detector_alone"))
    log.info("Mean sensitivity on validation: %.3f for the detector alone, %.3f with this stage.", alone, new)
    if before is None:
        return new < alone - _NOTICEABLY_WORSE
    old = mean_sensitivity(before, "matched")
    log.info("With the classifiers that training started from, it is %.3f.", old)
    return new < old


def mean_sensitivity(cases: Sequence[HeldOut], name: str) -> float:
    """Of the validation nodules, at the false positive rates of all held-out whole scans."""
    scans = [getattr(case, name).false_scores for case in cases if case.is_whole_scan]
    false = np.sort(np.concatenate(scans))
    allowed = (np.array(RATES) * len(scans)).astype(int)
    first_excess = np.r_[false[::-1], np.zeros(allowed.max() + 1)][allowed]
    return float((_validation_scores(cases, name) > first_excess[:, None]).mean())


def _validation_scores(cases: Sequence[HeldOut], name: str) -> np.ndarray:
    return np.concatenate([[], *(getattr(case, name).nodule_scores for case in cases if case.is_validation)])


def fit_calibration(hits: np.ndarray, scans: Sequence[np.ndarray]) -> Calibration | None:
    """Platt's slope and offset, for scans with as many nodules as LUNA16's. None with too few cases.

    `hits` are the uncalibrated scores of nodules, and `scans` those of each whole scan's false positives.

    True probabilities would leave about 5 detections in a scan over the lowest reported score, which would cut the
    FROC curve short. So the fit must keep `_REPORTED_PER_SCAN` over it, and low scores overstate the probability.
    """
    hits, false = hits[np.isfinite(hits)], np.concatenate([[], *scans])
    if len(hits) < _MIN_NODULES or not len(false):
        return None
    positive, negative = logit(hits), logit(false)
    last_reported = np.sort(negative)[-_REPORTED_PER_SCAN * len(scans) :][0]

    def loss(line: np.ndarray) -> float:
        missed = np.logaddexp(0, -np.polyval(line, positive)).mean() * _NODULES_PER_SCAN
        return float(missed + np.logaddexp(0, np.polyval(line, negative)).sum() / len(scans))

    reported = {"type": "ineq", "fun": lambda line: np.polyval(line, last_reported) - logit(SCORE_THRESHOLD)}
    slope, offset = minimize(loss, [1.5, 0.0], bounds=[_SLOPES, (None, None)], constraints=reported).x
    return Calibration(float(slope), float(offset))


def choose_threshold(scans: Sequence[np.ndarray], calibration: Calibration) -> float:
    """The calibrated score that gives one false positive in each whole scan."""
    false = -np.sort(-np.concatenate([[], *scans]))
    if not scans:
        return _CAUTIOUS_THRESHOLD
    if len(false) <= len(scans):
        return SCORE_THRESHOLD
    midway = logit(false[len(scans) - 1 : len(scans) + 1]).mean()
    threshold = max(round(float(expit(np.polyval(calibration, midway))), 3), SCORE_THRESHOLD)
    # In one or two scans, a single unlabelled nodule would set it.
    return min(threshold, _CAUTIOUS_THRESHOLD) if len(scans) < _FEW_SCANS else threshold
