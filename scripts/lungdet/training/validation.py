"""Judging weights on the validation scans, through the whole pipeline."""

import logging
from dataclasses import dataclass
from typing import Any

from lungdet.cohort.evaluator import DetectionEvaluator
from lungdet.cohort.loop import Cohort
from lungdet.detector.detector import SCORE_THRESHOLD
from lungdet.detector.network import frozen_copy, pop_entries
from lungdet.detector.recipe import RECIPE_KEY
from lungdet.records import Result
from lungdet.scoring.evaluation import Evaluation
from lungdet.scoring.froc import RATES
from lungdet.second_stage.stage import build_stage
from lungdet.training.crops import LUNGS_ML, CropScoring, MirrorCrops
from lungdet.training.events import log_event
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

PART_FAILURES = {"preprocessing_failed", "detection_failed", "out_of_memory"}
# What the weights or the parts around them can cause. A fault of the scan itself is the same in every epoch.
_MODEL_FAULTS = {*PART_FAILURES, "nonfinite_weights", "nonfinite_output", "preprocessing_mismatch"}
_MODEL_FAULTS |= {"constant_scores", "saturated_scores", "collapsed_boxes", "absurd_boxes", "second_stage_output"}
_OPERATING_RATE = 1.0  # false positives a scan
_FEW_SCANS, _CAUTIOUS_THRESHOLD = 10, 0.5


@dataclass(frozen=True)
class Judgement:
    """One validation."""

    evaluation: Evaluation
    unusable: int  # the number of scans that the weights made degenerate or failed
    failed: bool  # a part raised an error, which says nothing about the weights

    @property
    def cpm(self) -> float | None:
        """None if any scan is unusable, or the CPM is undefined."""
        return None if self.unusable else self.evaluation.metrics["cpm"]

    def found(self, threshold: float | None) -> int:
        """The number of nodules that are findings."""
        return sum(int((match.nodule_scores >= (threshold or 0)).sum()) for match in self.evaluation.matches)


class Validation:
    """Runs a trainer's validator. Crops among its scans are mirrored, and are no scans for the false positives."""

    def __init__(self, trainer: DetectionTrainer, validator: DetectionEvaluator) -> None:
        self.trainer, self.validator = trainer, validator
        self.whole_scans = list(range(len(validator.cases)))
        if trainer.dataset.knows_crops:
            self._allow_for_crops()

    def of_average(self) -> Judgement:
        """Of the present weight average. The validator's handlers run."""
        trainer, validator = self.trainer, self.validator
        validator.pipeline = validator.pipeline.without_measuring(precision=trainer.optimization.precision)
        with trainer.optimization.using_ema():  # so that a stock saver of @network saves what was validated
            validator.run(trainer.state.epoch)
        return self._judged(validator.results, validator.evaluation)

    def of_weights(self, weights: dict[str, Any]) -> Judgement:
        """Of the content of a weights file. No handler runs: they would take it for an epoch."""
        network = frozen_copy(self.trainer.network)
        state = dict(weights)
        del state[RECIPE_KEY]
        network.second_stage = build_stage(network, pop_entries(state), "the weights to validate")
        network.load_state_dict(state)
        precision = self.trainer.optimization.precision
        pipeline = self.validator.pipeline.without_measuring(network=network, precision=precision)
        cohort = Cohort(pipeline, self.validator.loader)
        cohort.score = self.validator.score
        cohort.run()
        return self._judged(cohort.results, cohort.evaluation)

    def _judged(self, results: list[Result], evaluation: Evaluation | None) -> Judgement:
        assert evaluation is not None
        unusable = set()
        for result in results:
            for event in result.events:
                if event.status != "ok" and event.kind != "nonfinite_voxels":  # those were logged before training
                    self.trainer.health.add(event, scan_id=result.source.scan_id, step=self.trainer.state.iteration)
                if event.status != "ok" and event.kind in _MODEL_FAULTS:
                    unusable.add(result.source.scan_id)
        failed = any(event.kind in PART_FAILURES for result in results for event in result.events)
        return Judgement(evaluation, len(unusable), failed)

    def _allow_for_crops(self) -> None:
        scoring = CropScoring(self.validator.cases, self.trainer.dataset.cache)
        if not scoring.sizes.crops:
            return
        dataset = self.validator.loader.dataset
        dataset.transform = MirrorCrops(dataset.transform)
        self.validator.score = scoring
        self.whole_scans = scoring.sizes.whole
        if scoring.sizes.whole:
            log.info("Validation counts false positives in its %d whole scans, not in its crops.", scoring.scans)
        else:
            crops = len(scoring.sizes.crops)
            message = (
                f"Validation has {crops} crops and no whole scan. It counts {LUNGS_ML / 1000:g} litres of crops as one "
                f"scan, which makes {scoring.scans:.2g} scans, so the CPM and the stored threshold are rough. Add "
                "whole scans of two or more patients, or check the threshold with `lungdet evaluate` on whole scans."
            )
            log_event(self.trainer, "validation_on_crops", message)


def operating_threshold(metrics: dict[str, Any]) -> float:
    """The score at one false positive a scan. Where the evidence is weak it is low, so that findings are shown."""
    if metrics["false_positives"] < _OPERATING_RATE * metrics["scans"]:
        return SCORE_THRESHOLD  # not the lowest detection's score, which may be that of a clear nodule
    return cautious(metrics["thresholds"][RATES.index(_OPERATING_RATE)] or SCORE_THRESHOLD, metrics["scans"])


def cautious(threshold: float, scans: float) -> float:
    """In a few scans, a single unlabelled nodule would set the threshold."""
    return min(threshold, _CAUTIOUS_THRESHOLD if scans < _FEW_SCANS else 1.0)
