"""Choosing the weights that model.pt holds."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events

from lungdet import distributed
from lungdet.cohort.evaluator import DetectionEvaluator
from lungdet.detector.network import nonfinite_entries, pop_entries
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import file_sha256, load_tensors, serialized, stored_recipe
from lungdet.errors import LungdetError
from lungdet.files import keep_copy, write_bytes
from lungdet.labels.checks import overlap_problems
from lungdet.labels.leakage import seen_in, traces
from lungdet.records import Case
from lungdet.second_stage.stage import build_stage, stage_of, threshold_of, weights_entries
from lungdet.settings import CHECKPOINT_FILE, WEIGHTS_FILE
from lungdet.training.events import log_event
from lungdet.training.second_stage.calibration import recalibrated
from lungdet.training.trainer import DetectionTrainer
from lungdet.training.validation import PART_FAILURES, Judgement, Validation, cautious, operating_threshold

log = logging.getLogger(__name__)

Entries = dict[str, Any]  # the content of a weights file

_MIN_STEPS, _MIN_NODULES = 100, 3  # with fewer of either, finding nothing is only a warning


class BestWeightsHandler:
    """Validates the weight average with its second stage, and keeps the weights with the best CPM in model.pt.

    Starting weights are validated first, and stay until they are beaten. Other ties go to the later. Without a usable
    validation it keeps the last weights. A model.pt of another run is copied first.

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
        self.needs_validation = False  # whether the starting weights also stay if there is no nodule to validate on
        self.best: dict[str, Any] = {}  # cpm, found, weights, and the epoch, which is 0 for the starting weights
        self.written: str | None = None  # the hash of the model.pt that this run may replace without a copy
        self.history: list[dict[str, Any]] = []
        self.added_stage: Entries = {}  # what train_second_stage gave model.pt before a resume
        self.verdict = ""  # whether training helped, once it has finished
        self._start: Entries | None = None
        self._validation: Validation | None = None
        self._is_prepared = self._is_resumed = False
        self._finished_at: int | None = None

    def attach(self, trainer: DetectionTrainer) -> None:
        """Also warns of patients who are in both the training and the validation set."""
        for event in overlap_problems(trainer.dataset.cases, self._cases):
            trainer.health.add(event)
        self._start = _starting_weights(trainer)  # before a resume replaces them
        trainer.add_event_handler(Events.EPOCH_STARTED, self._prepare)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
        trainer.add_event_handler(Events.TERMINATE, self.finish)  # early stopping

    def state_dict(self) -> dict[str, Any]:
        """The best weights so far, and every validation's result."""
        # A finished run's weights are a result: a resumed run that replaces them must keep a copy.
        written = self.written if self._finished_at is None else None
        return {"best": self.best, "written": written, "history": self.history, "added_stage": self.added_stage}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint's state. The next epoch first compares it with model.pt."""
        vars(self).update(state, _is_resumed=True)

    def finish(self, trainer: DetectionTrainer) -> None:
        """Validate the last weights, write model.pt and set `verdict`. A second call does nothing."""
        if self._finished_at == trainer.state.iteration:
            return
        self._finished_at = trainer.state.iteration
        self._prepare(trainer)  # a run that is resumed at its end never starts
        if self._validation and trainer.state.iteration not in self._validated_steps:
            self._validate(trainer, self._validation)
        network = trainer.network
        judged = self._nodules > 0 and bool(self._validated_steps)
        network.recipe = replace(network.recipe, nothing_learnt=judged and not self.best.get("cpm"))
        if self.best:
            self._write(self.best["weights"])
        elif not nonfinite_entries(state := trainer.optimization.ema.state_dict()):
            self._write(weights_entries(state, self._recipe(trainer, None), stage_of(network)))
        self._say_verdict(trainer)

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
        if self.validator:
            for result in self.validator.results:
                if any(event.kind in PART_FAILURES for event in result.events):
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
    def _cases(self) -> Sequence[Case]:
        return self.validator.cases if self.validator else []

    @property
    def _nodules(self) -> int:
        return sum(len(case.nodules) for case in self._cases)

    def _prepare(self, trainer: DetectionTrainer) -> None:
        """Before the first step: find the weights that training has to beat."""
        if self._is_prepared:
            return
        self._is_prepared = True
        if self.validator:
            self._validation = Validation(trainer, self.validator)
        if self._is_resumed:
            self._take_over(trainer)
        else:
            self._start = _starting_weights(trainer)  # a handler may have loaded some
        if self._start is None or any(entry["epoch"] == 0 for entry in self.history):
            return
        if self._validation and self._nodules:
            self._validate_start(trainer, self._validation, self._start)
        elif self.needs_validation and trainer.network.origin and not self.best:
            self._keep({"cpm": None, "found": 0, "epoch": 0, "weights": self._start})

    def _take_over(self, trainer: DetectionTrainer) -> None:
        """On a resume: keep a second stage that model.pt has got since, and judge the best as others now will be."""
        network = trainer.network
        is_stale = bool(self.best) and "found" not in self.best
        own = self.best["weights"] if self.best else trainer.optimization.ema.state_dict()
        stored = distributed.from_main_process(lambda: load_tensors(self.path) if self.path.exists() else {})
        stage = pop_entries(dict(stored))
        if stage and _holds(stored, _detector_state(trainer, own)):
            if not _holds(own, stage):
                self.added_stage, is_stale = stage, True
            if self.best:
                self.best = self.best | {"weights": stored}
        if added := build_stage(network, self.added_stage, self.path):
            network.second_stage = replace(added, patients=traces(hashes=added.patients))
            network.recipe = replace(network.recipe, patients=traces(hashes=network.recipe.patients + added.patients))
        if is_stale and self.best:
            self._judge_best_again(trainer)

    def _judge_best_again(self, trainer: DetectionTrainer) -> None:
        """It has another stage than it was validated with, or it is from a version that trained without one."""
        weights = self.best["weights"]
        stage = stage_of(trainer.network)
        recipe = replace(self._recipe(trainer, None), threshold=_recipe_of(weights).threshold)
        weights = weights_entries(_detector_state(trainer, weights), recipe, stage)
        self.best = self.best | {"weights": weights, "found": 0}
        if self._validation and self._nodules:
            judged = self._validation.of_weights(weights)
            self.best |= {"cpm": judged.cpm or 0.0, "found": judged.found(threshold_of(recipe, stage))}

    def _validate_start(self, trainer: DetectionTrainer, validation: Validation, weights: Entries) -> None:
        judged = validation.of_weights(weights)
        if seen := seen_in(_recipe_of(weights).patients, [case.source for case in self._cases]):
            log.info("The starting weights have seen %d validation scans' patients, which favours them.", len(seen))
        is_best = bool(judged.cpm) and judged.cpm >= self.best.get("cpm", 0)
        if is_best:  # a resumed run may have marked others
            self.history = [entry | {"best": False} for entry in self.history]
        self.history.insert(0, {"epoch": 0, "step": 0, "cpm": judged.cpm, "best": is_best, "failed": judged.failed})
        log.info("Validation CPM of the starting weights: %s", _text(judged.cpm))
        if is_best:
            recipe = _recipe_of(weights)
            stage = build_stage(trainer.network, pop_entries(dict(weights)), self.path)
            threshold = recipe.threshold
            if not threshold_of(recipe, stage):
                threshold = operating_threshold(judged.evaluation.metrics)
            recipe = replace(self._recipe(trainer, validation), threshold=threshold)
            weights = weights_entries(_detector_state(trainer, weights), recipe, stage)
            found = judged.found(threshold_of(recipe, stage))
            self._keep({"cpm": judged.cpm, "found": found, "epoch": 0, "weights": weights})

    def _after_epoch(self, trainer: DetectionTrainer) -> None:
        if trainer.in_last_epoch:
            self.finish(trainer)
        elif self._validation and trainer.state.epoch % self.interval == 0:
            self._validate(trainer, self._validation)

    def _validate(self, trainer: DetectionTrainer, validation: Validation) -> None:
        epoch = trainer.state.epoch
        judged = validation.of_average()
        if judged.unusable:
            message = f"Epoch {epoch} cannot be the best: {judged.unusable} validation scans are degenerate or failed."
            log_event(trainer, "validation_unusable", message)
        cpm = trainer.state.validation_cpm = judged.cpm
        candidate = self._candidate(trainer, validation, judged) if self._is_higher(cpm) else None
        entry = {"epoch": epoch, "step": trainer.state.iteration, "cpm": cpm, "failed": judged.failed}
        self.history.append(entry | {"best": candidate is not None})
        log.info("Validation CPM: %s%s", _text(cpm), " (best)" if candidate else "")
        if candidate:
            self._keep(candidate)

    def _is_higher(self, cpm: float | None) -> bool:
        if cpm is None or not self.best:
            return cpm is not None
        if self.best["epoch"] == 0:  # the starting weights win a tie
            return cpm > self.best["cpm"]
        return cpm >= self.best["cpm"]

    def _candidate(self, trainer: DetectionTrainer, validation: Validation, judged: Judgement) -> dict[str, Any] | None:
        """The weight average with a threshold for it. None if it must keep an old one, and misses nodules at that."""
        recipe = replace(self._recipe(trainer, validation), nothing_learnt=not judged.cpm)
        stage = stage_of(trainer.network)
        if stage is None or not stage.classifiers:
            recipe = replace(recipe, threshold=operating_threshold(judged.evaluation.metrics))
        found = judged.found(threshold_of(recipe, stage))
        if stage is not None and stage.classifiers:
            if refitted := recalibrated(stage, judged.evaluation.matches, validation.whole_scans):
                stage = replace(refitted, threshold=cautious(refitted.threshold or 0, len(validation.whole_scans)))
            elif found < self.best.get("found", 0):
                log.info("These weights rank the nodules well, but find fewer at the threshold than the best do.")
                return None
        weights = weights_entries(trainer.optimization.ema.state_dict(), recipe, stage)
        return {"cpm": judged.cpm, "found": found, "epoch": trainer.state.epoch, "weights": weights}

    def _recipe(self, trainer: DetectionTrainer, validation: Validation | None) -> Recipe:
        """Behind classifiers the detector's own scores are not validated, so it keeps the threshold that it had."""
        recipe, stage = trainer.network.recipe, stage_of(trainer.network)
        validated = (case.source for case in validation.validator.cases) if validation else ()
        threshold = trainer.starting_threshold if stage and stage.classifiers else None
        return replace(recipe, patients=traces(validated, recipe.patients), threshold=threshold)

    def _say_verdict(self, trainer: DetectionTrainer) -> None:
        start = next((entry["cpm"] for entry in self.history if entry["epoch"] == 0), None)
        cpm, epoch = self.best.get("cpm"), self.best.get("epoch")
        if epoch == 0:
            why = f"no validation beat their CPM of {_text(cpm)}" if cpm else "there was no nodule to validate on"
            self.verdict = (
                f"Training did not improve on the starting weights: {why}. {self.path} holds the starting weights. "
                f"The trained ones are in {self.path.with_name(CHECKPOINT_FILE)}, which serves as --weights."
            )
            log_event(trainer, "not_improved", self.verdict)
        elif not self.best:
            self.verdict = f"There was no usable validation, so {self.path} holds the last weights."
            if trainer.network.origin:
                self.verdict += " Whether training helped is not known."
            log.warning("%s", self.verdict)
        else:
            self.verdict = f"{self.path} holds epoch {epoch}, validation CPM {_text(cpm)}."
            if start is not None and cpm > start:
                self.verdict += f" Training helped: the starting weights had {_text(start)}."
            elif trainer.network.origin and self._start is None:
                self.verdict += (
                    " The starting weights are for other classes or another plan, so they were not compared."
                )
            log.info("%s", self.verdict)

    def _keep(self, best: dict[str, Any]) -> None:
        self.best = best
        self._write(best["weights"])

    def _write(self, weights: Entries) -> None:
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


def _starting_weights(trainer: DetectionTrainer) -> Entries | None:
    network = trainer.network
    if not network.is_pretrained:
        return None
    threshold = trainer.starting_threshold if network.recipe.threshold is None else network.recipe.threshold
    return weights_entries(network.state_dict(), replace(network.recipe, threshold=threshold), stage_of(network))


def _detector_state(trainer: DetectionTrainer, weights: Entries) -> Entries:
    """Without the recipe and the second stage."""
    return {name: weights[name] for name in trainer.network.state_dict()}


def _recipe_of(weights: Entries) -> Recipe:
    recipe = stored_recipe(Path(WEIGHTS_FILE), weights)
    assert recipe is not None
    return recipe


def _holds(entries: Entries, part: Entries) -> bool:
    return all(name in entries and torch.equal(entries[name].cpu(), value.cpu()) for name, value in part.items())


def _text(cpm: float | None) -> str:
    return "undefined" if cpm is None else f"{cpm:.3f}"
