"""Steps a torch learning-rate scheduler. The trainer attaches this itself."""

import statistics
from collections.abc import Sequence
from typing import Any

from ignite.engine import Events
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from lungdet.errors import LungdetError, require_choice


class SchedulerHandler:
    def __init__(self, scheduler: LRScheduler, interval: str) -> None:
        per_step = isinstance(scheduler, CyclicLR | OneCycleLR) if interval == "auto" else interval == "step"
        self.scheduler, self.per_step = scheduler, per_step and not isinstance(scheduler, ReduceLROnPlateau)
        self.losses: list[float] = []

    def attach(self, trainer: Any) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = list(state["losses"])

    def _after_step(self, trainer: Any) -> None:
        if trainer.state.skipped is None:
            self.losses.append(trainer.state.output[0]["loss"])
            if self.per_step:
                self.scheduler.step()

    def _after_epoch(self, trainer: Any) -> None:
        losses, self.losses = self.losses, []
        if isinstance(self.scheduler, ReduceLROnPlateau):
            mean_loss = statistics.fmean(losses) if losses else None
            metric = trainer.state.validation_cpm if self.scheduler.mode == "max" else mean_loss
            if metric is not None:
                self.scheduler.step(metric)
        elif not self.per_step:
            self.scheduler.step()


def scheduling_handlers(scheduler: Any, interval: str, handlers: Sequence[Any]) -> list[SchedulerHandler]:
    """What steps `scheduler`, unless it needs no stepping or one of `handlers` does that."""
    require_choice("scheduler_interval", interval, ("auto", "epoch", "step"))
    stepped = [handler.lr_scheduler for handler in handlers if hasattr(handler, "lr_scheduler")]
    if scheduler is not None and any(other is not scheduler for other in stepped):
        raise LungdetError(
            "A handler in train#handlers has a learning-rate scheduler of its own, which conflicts with lr_scheduler. "
            'Put it in lr_scheduler, and give the handler "@lr_scheduler".'
        )
    return [SchedulerHandler(scheduler, interval)] if isinstance(scheduler, LRScheduler) and not stepped else []
