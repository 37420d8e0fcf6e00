"""Validation during training, and the weights file that it chooses."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ignite.engine import Events

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.files import keep_copy, write_bytes
from lungdet.inference.detector import SCORE_THRESHOLD
from lungdet.inference.evaluator import DetectionEvaluator
from lungdet.labels.checks import overlap_problems
from lungdet.model.network import nonfinite_entries
from lungdet.model.weights import file_sha256, serialized, with_recipe
from lungdet.scoring.froc import RATES
from lungdet.settings import WEIGHTS_FILE
from lungdet.training.crops import LUNGS_ML, CropScoring, MirrorCrops
from lungdet.training.events import log_event
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

_OPERATING_RATE = 1.0  # false positives a scan
_FEW_SCANS, _CAUTIOUS_THRESHOLD = 10, 0.5
_MIN_STEPS, _MIN_NODULES = 100, 3  # with fewer of either, finding nothing is only a warning
_PART_FAILURES = {"preprocessing_failed", "detection_failed", "out_of_memory"}
# What the weights or the parts around them can cause. A fault of the scan itself is the same in every epoch.
_MODEL_FAULTS = {*_PART_FAILURES, "nonfinite_weights", "nonfinite_output", "preprocessing_mismatch"}
_MODEL_FAULTS |= {"constant_scores", "saturated_scores", "collapsed_boxes", "absurd_boxes"}


class BestWeightsHandler:
    """Validates the weight average, and keeps the weights with the best CPM in model.pt. Ties go to the later.

    Without a usable validation it keeps the last weights. A model.pt of another run is copied first.

    Args:
        validator: The evaluator to run; None for no validation.
        ckpt_dir: The folder of model.pt.
        interval: Epochs between validations. The last epoch is always validated.
    """

    def __init__(self, validator: DetectionEvaluator | None, ckpt_dir: str | Path, interval: int = 10) -> None:
        if not isinstance(validator, DetectionEvaluator | None):
            raise LungdetError(f"validate#evaluator is a {type(validator).__name__}. Keep lungdet.DetectionEvaluator.")
        self.validator = validator if validator and validator.cases else None
        self.path, self.interval = Path(ckpt_dir) / WEIGHTS_FILE, interval
        self.best: dict[str, Any] = {}  # cpm, epoch, weights
        self.written: str | None = None  # the hash of the model.pt that this run may replace without a copy
        self.history: list[dict[str, Any]] = []
        self._finished_at: int | None = None
        self._scoring: CropScoring | None = None

    def attach(self, trainer: DetectionTrainer) -> None:
        for event in overlap_problems(trainer.dataset.cases, self.validator.cases if self.validator else []):
            trainer.health.add(event)
        trainer.add_event_handler(Events.STARTED, self._allow_for_crops)  # a resume may first turn that off
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
        trainer.add_event_handler(Events.TERMINATE, self.finish)  # early stopping

    def state_dict(self) -> dict[str, Any]:
        # A finished run's weights are a result: a resumed run that replaces them must keep a copy.
        written = self.written if self._finished_at is None else None
        return {"best": self.best, "written": written, "history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def finish(self, trainer: DetectionTrainer) -> None:
        if self._finished_at == trainer.state.iteration:
            return
        self._finished_at = trainer.state.iteration
        if self.validator and trainer.state.iteration not in self._validated_steps:
            self._validate(trainer, self.validator)
        network, judged = trainer.network, self._nodules > 0 and bool(self._validated_steps)
        network.recipe = replace(network.recipe, nothing_learnt=judged and not self.best.get("cpm"))
        if self.best:
            self._write(self.best["weights"])
            log.info("%s holds epoch %d, validation CPM %.3f.", self.path, self.best["epoch"], self.best["cpm"])
        elif not nonfinite_entries(state := trainer.optimization.ema.state_dict()):
            self._write(with_recipe(state, network.recipe))
            log.warning("There was no usable validation, so %s holds the last weights.", self.path)

    def conclude(self, trainer: DetectionTrainer) -> None:
        """Call this after a run, also one that was resumed at its end. Raises if the run has no useful result."""
        self.finish(trainer)
        if self.best:
            self._write(self.best["weights"])  # a stock saver may have replaced the file
        elif names := nonfinite_entries(trainer.optimization.ema.state_dict()):
            raise LungdetError(
                f"Training ended with NaN or infinity in {names[0]}, so there are no weights. "
                "Keep lungdet.SkipStepHandler and lungdet.RollbackHandler in train#handlers."
            )
        for result in self.validator.results if self.validator else ():
            if any(event.kind in _PART_FAILURES for event in result.events):
                raise LungdetError(f"The weights are in {self.path}, but validation failed. {result.error}")
        if trainer.network.recipe.nothing_learnt:
            steps = trainer.optimization.steps
            message = (
                f"After {steps} steps {self.path} finds none of the {self._nodules} validation nodules, so every scan "
                "will be degenerate with it. Train for longer or with another --learning_rate, and run `lungdet check`."
            )
            log_event(trainer, "nothing_learnt", message)
            if steps >= _MIN_STEPS and self._nodules >= _MIN_NODULES:
                raise LungdetError(message)

    @property
    def _validated_steps(self) -> list[int]:
        """A validation that could not be run says nothing about the weights."""
        return [entry["step"] for entry in self.history if not entry.get("failed")]

    @property
    def _nodules(self) -> int:
        return sum(len(case.nodules) for case in self.validator.cases) if self.validator else 0

    def _allow_for_crops(self, trainer: DetectionTrainer) -> None:
        if not self.validator or self._scoring or not trainer.dataset.knows_crops:
            return
        self._scoring = scoring = CropScoring(self.validator.cases, trainer.dataset.cache)
        if not scoring.sizes.crops:
            return
        dataset, crops = self.validator.loader.dataset, len(scoring.sizes.crops)
        self.validator.score, dataset.transform = scoring, MirrorCrops(dataset.transform)
        if scoring.sizes.whole:
            log.info("Validation counts false positives in its %d whole scans, not in its crops.", scoring.scans)
        else:
            message = (
                f"Validation has {crops} crops and no whole scan. It counts {LUNGS_ML / 1000:g} litres of crops as one "
                f"scan, which makes {scoring.scans:.2g} scans, so the CPM and the stored threshold are rough. Add "
                "whole scans of two or more patients, or check the threshold with `lungdet evaluate` on whole scans."
            )
            log_event(trainer, "validation_on_crops", message)

    def _after_epoch(self, trainer: DetectionTrainer) -> None:
        if trainer.in_last_epoch:
            self.finish(trainer)
        elif self.validator and trainer.state.epoch % self.interval == 0:
            self._validate(trainer, self.validator)

    def _validate(self, trainer: DetectionTrainer, validator: DetectionEvaluator) -> None:
        epoch, step = trainer.state.epoch, trainer.state.iteration
        self._allow_for_crops(trainer)  # a run that is resumed at its end never starts
        validator.pipeline = validator.pipeline.refreshed(precision=trainer.optimization.precision, exact_fp32=True)
        with trainer.optimization.using_ema():  # so that a stock saver of @network saves what was validated
            validator.run(epoch)
        assert validator.evaluation is not None
        metrics = validator.evaluation.metrics

        unusable = set()
        for result in validator.results:
            for event in result.events:
                if event.status != "ok" and event.kind != "nonfinite_voxels":  # those were logged before training
                    trainer.health.add(event, scan_id=result.source.scan_id, step=step)
                if event.status != "ok" and event.kind in _MODEL_FAULTS:
                    unusable.add(result.source.scan_id)
        if unusable:
            message = f"Epoch {epoch} cannot be the best: {len(unusable)} validation scans are degenerate or failed."
            log_event(trainer, "validation_unusable", message)
        cpm = trainer.state.validation_cpm = None if unusable else metrics["cpm"]
        failed = any(event.kind in _PART_FAILURES for result in validator.results for event in result.events)
        is_best = cpm is not None and cpm >= self.best.get("cpm", 0)
        self.history.append({"epoch": epoch, "step": step, "cpm": cpm, "best": is_best, "failed": failed})
        log.info("Validation CPM: %s%s", "undefined" if cpm is None else f"{cpm:.3f}", " (best)" if is_best else "")
        if is_best:
            recipe = trainer.network.recipe
            patients = set(recipe.patients).union(*(case.source.identities for case in validator.cases))
            recipe = replace(
                recipe, threshold=operating_threshold(metrics), patients=tuple(sorted(patients)), nothing_learnt=not cpm
            )
            weights = with_recipe(trainer.optimization.ema.state_dict(), recipe)
            self.best = {"cpm": cpm, "epoch": epoch, "weights": weights}
            self._write(weights)

    def _write(self, weights: dict[str, Any]) -> None:
        if not distributed.is_main_process():
            return
        content = serialized(weights)
        sha256 = hashlib.sha256(content).hexdigest()
        existing = file_sha256(self.path) if self.path.exists() else None
        if existing not in (self.written, sha256):
            keep_copy(self.path)
        if existing != sha256:
            write_bytes(self.path, content)
        self.written = sha256


def operating_threshold(metrics: dict[str, Any]) -> float:
    """The score at one false positive a scan. Where the evidence is weak it is low, so that findings are shown."""
    if metrics["false_positives"] < _OPERATING_RATE * metrics["scans"]:
        return SCORE_THRESHOLD  # not the lowest detection's score, which may be that of a clear nodule
    threshold = metrics["thresholds"][RATES.index(_OPERATING_RATE)] or SCORE_THRESHOLD
    # In one or two scans, a single unlabelled nodule would set it.
    return min(threshold, _CAUTIOUS_THRESHOLD if metrics["scans"] < _FEW_SCANS else 1.0)
