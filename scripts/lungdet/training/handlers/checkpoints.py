"""checkpoint.pt: everything that a run needs to go on as if it had never stopped."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from ignite.engine import Events

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.files import keep_aside
from lungdet.model.network import RECIPE_KEY, nonfinite_entries
from lungdet.model.weights import load_tensors, save_tensors, stored_recipe, with_recipe
from lungdet.settings import CHECKPOINT_FILE
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_stop_requested = threading.Event()


@contextmanager
def stopping_gently() -> Iterator[threading.Event]:
    """Within this, SIGTERM and Ctrl-C end training after a checkpoint. A second signal ends it at once."""
    signals = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()

    def request(number: int, _frame: object) -> None:
        _stop_requested.set()
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, request) for number in signals}
    try:
        yield _stop_requested
    finally:
        _stop_requested.clear()
        for number, handler in before.items():
            signal.signal(number, handler)


class CheckpointHandler:
    """Saves the trainer and every handler that has a `state_dict`. It comes last in the list, to see them all.

    No random state is saved because none is kept: every draw is seeded by the step's number.
    """

    def attach(self, trainer: DetectionTrainer) -> None:
        self.trainer, self.path = trainer, trainer.settings.models / CHECKPOINT_FILE
        self.saved_at, self.owned = time.monotonic(), False
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
        if trainer.settings.resume and self.path.exists():
            self._resume(load_tensors(self.path))
        elif trainer.settings.resume:
            log.warning("There is no %s to resume, so training starts from the beginning.", self.path)

    def _stateful(self) -> dict[str, Any]:
        return {type(handler).__name__: handler for handler in self.trainer.handlers if hasattr(handler, "state_dict")}

    def _identity(self) -> dict[str, Any]:
        trainer, cases = self.trainer, self.trainer.data_loader.dataset.cases
        return {
            "architecture": trainer.network.recipe.architecture,
            "seed": trainer.settings.seed,
            "steps in an epoch": trainer.state.epoch_length,
            "starting weights": trainer.settings.weights is not None,
            "training scans": [case.source.scan_id for case in cases],
            # Rounded, as the last bits may differ on another machine.
            "labels": [[case.nodules.boxes.round(2).tolist(), case.nodules.labels.tolist()] for case in cases],
        }

    def _after_step(self) -> None:
        trainer, state = self.trainer, self.trainer.state
        stop = distributed.all_mean(torch.tensor(float(_stop_requested.is_set()), device=state.device)).item() > 0
        if state.iteration % state.epoch_length == 0 or trainer.out_of_time:
            return  # the end of the epoch saves, once it has validated
        if stop or time.monotonic() - self.saved_at >= 60 * trainer.settings.checkpoint_minutes:
            self._save()
        if stop:
            self._stop()

    def _save(self) -> None:
        trainer = self.trainer
        self.saved_at = time.monotonic()
        if distributed.is_main_process() and not nonfinite_entries(trainer.network.state_dict()):
            if not self.owned:
                keep_aside(self.path)
            content = {
                "format_version": FORMAT_VERSION,
                "model": with_recipe(trainer.average.state_dict(), trainer.network.recipe),  # for --weights
                "identity": self._identity(),
                "learnt": trainer.learnt(),
                "iteration": trainer.state.iteration,
                "seconds": trainer.seconds,
                "precision": (trainer.first_precision, trainer.precision),
                "scaler": trainer.scaler.state_dict(),
                "handlers": {name: handler.state_dict() for name, handler in self._stateful().items()},
            }
            save_tensors(self.path, content)
            self.owned = True

    def _after_epoch(self) -> None:
        self._save()
        if any(distributed.all_gather([_stop_requested.is_set()])) and not self.trainer.in_last_epoch:
            self._stop()

    def _stop(self) -> None:
        raise LungdetError(f"Stopped by a signal after step {self.trainer.state.iteration}. Go on with --resume True.")

    def _resume(self, content: dict[str, Any]) -> None:
        trainer, state = self.trainer, self.trainer.state
        if content.get("format_version") != FORMAT_VERSION:
            raise LungdetError(f"{self.path} is not a checkpoint that this lungdet can read. Upgrade lungdet.")
        for name, value in self._identity().items():
            if content["identity"][name] != value:
                raise LungdetError(
                    f"{self.path} is of a run with other {name}. Resume with the keys and scans that began it, "
                    f"or start a new run from it with --weights {self.path}."
                )
        trainer.restore(content["learnt"])
        seen = {*trainer.network.recipe.patients, *stored_recipe(self.path, content["model"][RECIPE_KEY]).patients}
        trainer.network.recipe = replace(trainer.network.recipe, patients=tuple(sorted(seen)))
        asked, reached = content["precision"]
        if asked == trainer.first_precision:
            trainer.set_precision(reached)
            trainer.scaler.load_state_dict(content["scaler"])
        for name, handler in self._stateful().items():
            if name in content["handlers"]:
                handler.load_state_dict(content["handlers"][name])
        trainer.seconds, state.iteration = content["seconds"], content["iteration"]
        state.epoch = state.max_epochs if trainer.out_of_time else state.iteration // state.epoch_length
        self.owned = True
        if trainer.in_last_epoch:
            log.info("The run in %s has finished. Raise --epochs or --max_minutes to go on.", self.path)
        else:
            log.info("Resuming %s after step %d.", self.path, state.iteration)
