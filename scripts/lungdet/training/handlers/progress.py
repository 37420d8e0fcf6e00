"""Showing how training goes: a bar on a terminal, plain lines in the log, and TensorBoard."""

import logging
import math
from typing import Any

import torch
from ignite.engine import Events
from tqdm import tqdm

from lungdet import distributed
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

_COLUMNS = ("step", "loss", "gradient_norm", "learning_rate", "loss_scale", "skipped")


class ProgressHandler:
    def attach(self, trainer: DetectionTrainer) -> None:
        self.trainer = trainer
        self.rows: list[tuple] = []
        trainer.add_event_handler(Events.STARTED, self._open)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)
        trainer.add_event_handler(Events.COMPLETED, self._close)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]

    def steps(self, first: int = 0) -> list[dict[str, Any]]:
        return [dict(zip(_COLUMNS, row, strict=True)) for row in self.rows[first:]]

    def _open(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        state, settings = self.trainer.state, self.trainer.settings
        self.trainer.board = (
            SummaryWriter(settings.outputs, purge_step=state.iteration + 1) if distributed.is_main_process() else None
        )
        total = None if settings.max_minutes else state.max_epochs * state.epoch_length
        self.bar = tqdm(
            total=total, initial=state.iteration, unit="step", disable=None if distributed.is_main_process() else True
        )

    def _after_step(self) -> None:
        trainer, output = self.trainer, self.trainer.state.output
        numbers = distributed.all_mean(torch.stack([output["loss"].detach(), output["gradient_norm"]])).tolist()
        loss, norm = (number if math.isfinite(number) else None for number in numbers)
        scale = trainer.scaler.get_scale() if trainer.scaler.is_enabled() else None
        rate = trainer.peak_rates[0] * trainer.rate()
        self.rows.append((trainer.state.iteration, loss, norm, rate, scale, output["skipped"]))
        self.bar.set_postfix(loss=loss, refresh=False)
        self.bar.update()
        for name, value in zip(_COLUMNS[1:5], self.rows[-1][1:5], strict=True):
            if trainer.board and value is not None:
                trainer.board.add_scalar(f"train/{name}", value, trainer.state.iteration)

    def _after_epoch(self) -> None:
        trainer, state = self.trainer, self.trainer.state
        steps = self.steps((state.epoch - 1) * state.epoch_length)
        taken = [step for step in steps if not step["skipped"] and None not in (step["loss"], step["gradient_norm"])]
        loss, norm = (sum(step[name] for step in taken) / (len(taken) or math.nan) for name in _COLUMNS[1:3])
        log.info(
            "Epoch %d%s: loss %.4f, gradient norm %.2f, learning rate %.2g, %d of %d steps skipped, %.0f s in all.",
            state.epoch,
            "" if trainer.settings.max_minutes else f"/{state.max_epochs}",
            loss,
            norm,
            trainer.peak_rates[0] * trainer.rate(),
            len(steps) - len(taken),
            len(steps),
            trainer.seconds,
        )

    def _close(self) -> None:
        self.bar.close()
        if self.trainer.board:
            self.trainer.board.close()
