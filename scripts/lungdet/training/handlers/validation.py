"""Validation during training, and the model.pt that it chooses."""

import logging
from dataclasses import replace
from typing import Any

from ignite.engine import Events

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.files import keep_aside
from lungdet.inference.detector import SCORE_THRESHOLD
from lungdet.inference.evaluator import DetectionEvaluator
from lungdet.model.network import nonfinite_entries
from lungdet.model.weights import file_sha256, save_tensors, with_recipe
from lungdet.records import Event
from lungdet.scoring.froc import RATES
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

_OPERATING_RATE = 1.0  # false positives a scan
_FEW_SCANS, _CAUTIOUS_THRESHOLD = 10, 0.5
_TRIAL_STEPS, _TELLING_NODULES = 100, 3  # with fewer of either, finding nothing is only a warning


class BestWeightsHandler:
    """Keeps the weights with the best CPM in `<ckpt_dir>/model.pt`; of equals, the later."""

    def __init__(self, validator: DetectionEvaluator) -> None:
        self.validator = validator
        self.best: dict[str, Any] = {}  # cpm, epoch, weights
        self.written: str | None = None  # the hash of the model.pt that is this run's own
        self.history: list[dict[str, Any]] = []
        self.finished = False

    def attach(self, trainer: DetectionTrainer) -> None:
        self.trainer, self.path = trainer, trainer.settings.models / "model.pt"
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "written": self.written, "history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _after_epoch(self) -> None:
        if self.trainer.in_last_epoch:
            self._finish()
        elif self.validator.cases and self.trainer.state.epoch % self.trainer.settings.val_interval == 0:
            self._validate()

    def conclude(self) -> None:
        """After a run, also one that was resumed at or past its end. Raises if the network has learnt nothing."""
        if not self.finished:
            self._finish()
        nodules, steps = sum(len(case.nodules) for case in self.validator.cases), self.trainer.schedule.steps
        if nodules and not self.best.get("cpm"):
            message = (
                f"After {steps} steps {self.path} finds none of the {nodules} validation nodules, so its empty results "
                "mean nothing. Train for longer or with another --learning_rate, and run `lungdet check`."
            )
            self.trainer.health.add(Event("nothing_learnt", message), step=self.trainer.state.iteration)
            if steps >= _TRIAL_STEPS and nodules >= _TELLING_NODULES:
                raise LungdetError(message)

    def _finish(self) -> None:
        trainer, self.finished = self.trainer, True
        if self.validator.cases and trainer.state.iteration not in [entry["step"] for entry in self.history]:
            self._validate()
        if self.best:
            self._write(self.best["weights"])
            log.info("%s holds epoch %d, validation CPM %.3f.", self.path, self.best["epoch"], self.best["cpm"])
        elif not nonfinite_entries(state := trainer.average.state_dict()):
            self._write(with_recipe(state, trainer.network.recipe))
            log.warning("There was no usable validation, so %s holds the last finite weights.", self.path)

    def _validate(self) -> None:
        trainer, validator = self.trainer, self.validator
        epoch, step = trainer.state.epoch, trainer.state.iteration
        validator.network, validator.precision = trainer.average, trainer.precision
        validator.run(epoch)

        for result in validator.results:
            for event in result.events:
                if event.status != "ok" and event.kind != "nonfinite_voxels":  # those were logged on intake
                    trainer.health.add(event, scan_id=result.source.scan_id, step=step)
        cpm = validator.metrics["cpm"]
        if unusable := sum(result.status in ("degenerate", "failed") for result in validator.results):
            message = f"Epoch {epoch} cannot be the best: {unusable} validation scans are degenerate or failed."
            trainer.health.add(Event("validation_unusable", message), step=step)
            cpm = None
        best = cpm is not None and cpm >= self.best.get("cpm", 0)
        self.history.append({"epoch": epoch, "step": step, "cpm": cpm, "best": best})
        log.info("Validation CPM: %s%s", "undefined" if cpm is None else f"{cpm:.3f}", " (best)" if best else "")
        if trainer.board and cpm is not None:
            trainer.board.add_scalar("validation/cpm", cpm, step)
        if best:
            recipe = trainer.network.recipe
            recipe = replace(
                recipe,
                threshold=operating_threshold(validator.metrics),
                patients=tuple(sorted({*recipe.patients, *(case.source.group for case in validator.cases)})),
            )
            self.best = {"cpm": cpm, "epoch": epoch, "weights": with_recipe(trainer.average.state_dict(), recipe)}
            self._write(self.best["weights"])

    def _write(self, weights: dict[str, Any]) -> None:
        if not distributed.is_main_process():
            return
        if self.path.exists() and file_sha256(self.path) != self.written:
            keep_aside(self.path)
        save_tensors(self.path, weights)
        self.written = file_sha256(self.path)


def operating_threshold(metrics: dict[str, Any]) -> float:
    """The score at one false positive a scan. In doubt it errs towards showing a finding."""
    if metrics["false_positives"] < _OPERATING_RATE * metrics["scans"]:
        return SCORE_THRESHOLD  # not the lowest mark's score, which may be the surest nodule's
    threshold = metrics["thresholds"][RATES.index(_OPERATING_RATE)] or SCORE_THRESHOLD
    # In a scan or two, a single unlabelled nodule would set it.
    return min(threshold, _CAUTIOUS_THRESHOLD) if metrics["scans"] < _FEW_SCANS else threshold
