"""Shows how training goes: a bar on a terminal, a line for each epoch in the log, and TensorBoard's curves."""

import logging
import math
from pathlib import Path
from typing import Any

from ignite.engine import Events
from tqdm import tqdm

from lungdet import distributed
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

_CURVES = ("loss", "gradient_norm", "learning_rate", "loss_scale")
_COLUMNS = ("step", *_CURVES, "skipped")


class ProgressHandler:
    """Also keeps the record of steps that the training report draws.

    Args:
        log_dir: Where TensorBoard's events go; None for nowhere.
    """

    def __init__(self, log_dir: str | Path | None = None) -> None:
        self.log_dir = log_dir
        self.rows: list[tuple] = []
        self._writer: Any = None

    def attach(self, trainer: DetectionTrainer) -> None:
        """TensorBoard's files and the bar open when the run starts."""
        trainer.add_event_handler(Events.STARTED, self._open)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
        trainer.add_event_handler(Events.EPOCH_STARTED | Events.COMPLETED, self._write_validation)
        trainer.add_event_handler(Events.COMPLETED, self._close)

    def state_dict(self) -> dict[str, Any]:
        """The record of all steps so far."""
        return {"rows": self.rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint's state."""
        self.rows = list(state["rows"])

    def steps(self, first: int = 0) -> list[dict[str, Any]]:
        """The record from index `first` on. A missing or non-finite value is None."""
        return [dict(zip(_COLUMNS, row, strict=True)) for row in self.rows[first:]]

    def _open(self, trainer: DetectionTrainer) -> None:
        from torch.utils.tensorboard import SummaryWriter

        state = trainer.state
        main = distributed.is_main_process()
        if main and self.log_dir:
            self._writer = SummaryWriter(self.log_dir, purge_step=state.iteration + 1)
        total = None if trainer.max_minutes else state.max_epochs * state.epoch_length
        self._bar = tqdm(total=total, initial=state.iteration, unit="step", disable=None if main else True)

    def _after_step(self, trainer: DetectionTrainer) -> None:
        state, numbers = trainer.state, trainer.state.output[0]
        finite = {name: numbers[name] for name in _CURVES if math.isfinite(numbers.get(name, math.nan))}
        self.rows.append((state.iteration, *map(finite.get, _CURVES), state.skipped))
        self._bar.set_postfix(loss=finite.get("loss"), refresh=False)
        self._bar.update()
        if self._writer:
            for name, value in finite.items():
                self._writer.add_scalar(f"train/{name}", value, state.iteration)

    def _after_epoch(self, trainer: DetectionTrainer) -> None:
        state = trainer.state
        steps = self.steps((state.epoch - 1) * state.epoch_length)
        taken = [step for step in steps if not step["skipped"] and None not in (step["loss"], step["gradient_norm"])]
        loss, norm = (sum(step[name] for step in taken) / (len(taken) or math.nan) for name in _CURVES[:2])
        log.info(
            "Epoch %d%s: loss %.4f, gradient norm %.2f, learning rate %.2g, %d of %d steps skipped, %.0f s in all.",
            state.epoch,
            "" if trainer.max_minutes else f"/{state.max_epochs}",
            loss,
            norm,
            trainer.optimization.learning_rate,
            len(steps) - len(taken),
            len(steps),
            state.seconds,
        )

    def _write_validation(self, trainer: DetectionTrainer) -> None:
        if self._writer and trainer.state.validation_cpm is not None:
            self._writer.add_scalar("validation/cpm", trainer.state.validation_cpm, trainer.state.iteration)

    def _close(self) -> None:
        self._bar.close()
        if self._writer:
            self._writer.close()
