"""Validation during training, and the model.pt that it chooses."""

import logging
from dataclasses import replace
from typing import Any

from ignite.engine import Events

from lungdet.engine import ranks
from lungdet.engine.evaluator import DetectionEvaluator
from lungdet.engine.trainer import DetectionTrainer
from lungdet.files import keep_aside
from lungdet.model.network import nonfinite_entries
from lungdet.model.weights import file_sha256, save_tensors, with_recipe
from lungdet.records import Event
from lungdet.scoring.froc import RATES

log = logging.getLogger(__name__)

_OPERATING_RATE = 1.0  # false positives a scan


class BestWeightsHandler:
    """Keeps the weights with the best CPM in `<ckpt_dir>/model.pt`; of equals, the later."""

    def __init__(self, validator: DetectionEvaluator) -> None:
        self.validator = validator
        self.best: dict[str, Any] = {}  # cpm, epoch, weights
        self.written: str | None = None  # the hash of the model.pt that is this run's own
        self.history: list[dict[str, Any]] = []

    def attach(self, trainer: DetectionTrainer) -> None:
        self.trainer, self.path = trainer, trainer.settings.models / "model.pt"
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "written": self.written, "history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _after_epoch(self) -> None:
        trainer = self.trainer
        if self.validator.cases and (trainer.in_last_epoch or trainer.state.epoch % trainer.settings.val_interval == 0):
            self._validate()
        if not trainer.in_last_epoch:
            return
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
                threshold=validator.metrics["thresholds"][RATES.index(_OPERATING_RATE)],
                patients=tuple(sorted({*recipe.patients, *(case.source.group for case in validator.cases)})),
            )
            self.best = {"cpm": cpm, "epoch": epoch, "weights": with_recipe(trainer.average.state_dict(), recipe)}
            self._write(self.best["weights"])

    def _write(self, weights: dict[str, Any]) -> None:
        if not ranks.writes():
            return
        if self.path.exists() and file_sha256(self.path) != self.written:
            keep_aside(self.path)
        save_tensors(self.path, weights)
        self.written = file_sha256(self.path)
