"""checkpoint.pt: everything that a run needs to continue as if it had never stopped."""

import logging
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from lungdet import distributed
from lungdet.detector import checkpoint_file
from lungdet.detector.network import nonfinite_entries
from lungdet.detector.weights import save_tensors, stored_recipe
from lungdet.errors import LungdetError, StoppedBySignalError
from lungdet.files import keep_copy
from lungdet.labels.leakage import traces
from lungdet.records import Case
from lungdet.second_stage.stage import stage_of, weights_entries
from lungdet.settings import CHECKPOINT_FILE
from lungdet.training.events import log_event
from lungdet.training.saved_state import get_state, set_state, stateful_parts
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

_SLAB_STEP = 8  # every eighth slab of a scan is enough to notice that it is another one
# Parts that may change on resume, because the steps that were taken do not depend on them.
_REPLACEABLE = {"train#handlers", "train#dataloader", "preprocessing", "inferer", "postprocessing", "source files"}


class CheckpointHandler:
    """Saves the trainer and the state of every handler after each epoch, and resumes from that.

    No random state is saved because none is kept: every draw is seeded by the step's number.

    Args:
        ckpt_dir: The folder of checkpoint.pt. A checkpoint of another run is copied first.
        minutes: The longest time between two checkpoints.
        resume: Continue from the checkpoint, if there is one.
        keys: The run's config keys. A resume names each one that has changed.
        parts: See `describe_parts`. A resume with another network, loss, optimizer or augmentation is refused.
    """

    attach_last = True  # it must see what the other handlers did

    def __init__(
        self,
        ckpt_dir: str | Path,
        minutes: float = 5.0,
        resume: bool = False,
        keys: dict[str, Any] | None = None,
        parts: dict[str, Any] | None = None,
    ) -> None:
        self.path = Path(ckpt_dir) / CHECKPOINT_FILE
        self.minutes, self.resume, self.keys = minutes, resume, keys or {}
        self.parts = parts or {"layout": "", "digests": {}, "overridden": []}
        self.stop_requested = threading.Event()
        self._owns_file = False
        self._run: dict[str, Any] = {}

    def attach(self, trainer: DetectionTrainer) -> None:
        """With `resume`, this also restores the trainer and its other handlers."""
        self._saved_at = time.monotonic()
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
        trainer.add_event_handler(Events.TERMINATE, self._save)
        if self.resume and self.path.exists():
            self._resume(trainer, checkpoint_file.read_checkpoint(self.path))
        elif self.resume:
            log.warning("There is no %s to resume, so training starts from the beginning.", self.path)

    def _after_step(self, trainer: DetectionTrainer) -> None:
        state = trainer.state
        stop = distributed.on_any_rank(self.stop_requested.is_set(), state.device)
        if state.iteration % state.epoch_length == 0 or trainer.out_of_time:
            return  # the end of the epoch saves, after validation
        if stop or time.monotonic() - self._saved_at >= 60 * self.minutes:
            self._save(trainer)
        if stop:
            _stop(trainer)

    def _after_epoch(self, trainer: DetectionTrainer) -> None:
        self._save(trainer)
        if distributed.on_any_rank(self.stop_requested.is_set(), trainer.state.device) and not trainer.in_last_epoch:
            _stop(trainer)

    def _save(self, trainer: DetectionTrainer) -> None:
        self._saved_at = time.monotonic()
        optimization, network = trainer.optimization, trainer.network
        if not distributed.is_main_process() or nonfinite_entries(network.state_dict()):
            return
        if not self._owns_file:
            keep_copy(self.path)
        content = {
            "format_version": checkpoint_file.FORMAT_VERSION,
            # So that the file serves as --weights.
            "model": weights_entries(optimization.ema.state_dict(), network.recipe, stage_of(network)),
            "identity": _identity(trainer),
            checkpoint_file.KNOWS_CROPS: trainer.dataset.knows_crops,
            "run": self._describe_run(trainer),
            "learnt": optimization.state_dict(),
            "scheduler": get_state(optimization.scheduler) if optimization.has_torch_scheduler else None,
            "iteration": trainer.state.iteration,
            "seconds": trainer.state.seconds,
            "precision": (optimization.first_precision, optimization.precision),
            "scaler": optimization.scaler.state_dict(),
            "handlers": {name: get_state(part) for name, part in stateful_parts(trainer.handlers).items()},
        }
        save_tensors(self.path, content)
        self._owns_file = True

    def _describe_run(self, trainer: DetectionTrainer) -> dict[str, Any]:
        if self._run:
            return self._run
        dataset = trainer.dataset
        voxels = {}
        for index, case in enumerate(dataset.cases):
            with suppress(LungdetError):  # the batch that draws this scan reports it
                slabs = np.ascontiguousarray(dataset.prepared(index).scan.hu[::_SLAB_STEP])
                voxels[case.source.scan_id] = zlib.crc32(slabs.data)
        validators = trainer.validators
        data = {
            "voxels of training scans": voxels,
            "excluded findings": {case.source.scan_id: case.excluded.boxes.round(2).tolist() for case in dataset.cases},
            "validation scans or their labels": {c.source.scan_id: _labels(c) for v in validators for c in v.cases},
        }
        keys = self.keys | {"the number of ranks": distributed.world_size(), "max_epochs": trainer.planned_epochs}
        self._run = {"keys": keys, "data": data, "parts": self.parts}
        return self._run

    def _resume(self, trainer: DetectionTrainer, content: dict[str, Any]) -> None:
        state, optimization, network = trainer.state, trainer.optimization, trainer.network
        if not content.get(checkpoint_file.KNOWS_CROPS):
            if trainer.dataset.sizes.crops:
                log.warning(
                    "%s is of a run that treats crops as whole scans, and it continues so. To sample, mirror and "
                    "validate them as crops, start a new run from it with --weights.",
                    self.path,
                )
            trainer.dataset.treat_crops_as_scans()
            state.epoch_length = len(trainer.dataset)
        parts = checkpoint_file.changed_parts(content["run"]["parts"], self.parts)
        essential = [name for name in parts if name not in _REPLACEABLE and not name.startswith("validate#")]
        recipe = stored_recipe(self.path, content["model"])
        if recipe:
            essential += network.recipe.other_plan_than(recipe)
        checkpoint_file.require_same_run(self.path, content, _identity(trainer), essential)
        state.seconds, state.iteration = content["seconds"], content["iteration"]
        changes = checkpoint_file.changed_keys_and_data(content["run"], self._describe_run(trainer))
        for change in (*changes, *(f"{name} changed" for name in parts)):
            log_event(trainer, "resumed_with_change", f"Since {self.path} was written, {change}.")
        if not content["run"]["keys"]:
            log.warning("%s does not record its run's keys, so a change to them cannot be noticed.", self.path)

        optimization.load_state_dict(content["learnt"])
        if optimization.has_torch_scheduler and content["scheduler"] is not None:
            set_state(optimization.scheduler, content["scheduler"])
        asked, reached = content["precision"]
        if asked == optimization.first_precision:
            optimization.set_precision(reached)
            optimization.scaler.load_state_dict(content["scaler"])
        if recipe:
            network.recipe = replace(network.recipe, patients=traces(hashes=network.recipe.patients + recipe.patients))
        self._restore_handlers(trainer, content)
        # Some handlers reset themselves or load weights when the run starts.
        trainer.add_event_handler(Events.STARTED, self._restore_again, content)

        state.epoch = state.max_epochs if trainer.out_of_time else state.iteration // state.epoch_length
        self._owns_file = True
        if trainer.in_last_epoch:
            log.info("The run in %s has finished. Raise --epochs or --max_minutes to continue it.", self.path)
        else:
            log.info("Resuming %s after step %d.", self.path, state.iteration)

    def _restore_handlers(self, trainer: DetectionTrainer, content: dict[str, Any]) -> None:
        for name, part in stateful_parts(trainer.handlers).items():
            if name in content["handlers"]:
                set_state(part, content["handlers"][name])

    def _restore_again(self, trainer: DetectionTrainer, content: dict[str, Any]) -> None:
        if trainer.state.iteration == content["iteration"]:
            trainer.network.load_state_dict(content["learnt"]["network"])
            self._restore_handlers(trainer, content)


def _identity(trainer: DetectionTrainer) -> dict[str, Any]:
    """What must be the same for a run to resume."""
    cases, recipe = trainer.dataset.cases, trainer.network.recipe
    return {
        "architecture": recipe.architecture,
        "classes": list(recipe.classes),
        "anchor_offset": recipe.anchor_offset,
        "seed": trainer.seed,
        "steps in an epoch": trainer.state.epoch_length,
        "starting weights": bool(trainer.network.origin),
        "training scans": [case.source.scan_id for case in cases],
        "labels": [_labels(case) for case in cases],
    }


def _labels(case: Case) -> list[list]:
    nodules = case.nodules if case.as_given is None else case.as_given
    return [nodules.boxes.round(2).tolist(), nodules.labels.tolist()]  # the last bits vary by machine


def _stop(trainer: DetectionTrainer) -> None:
    raise StoppedBySignalError(
        f"Stopped by a signal after step {trainer.state.iteration}. Continue with --resume True."
    )
